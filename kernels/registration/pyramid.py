"""Smoothed, coarser copies of a volume."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.device import as_volume, scratch
from ..backend.vocabulary import Array, Crew, kernel, lanes, prefetch, share, sync, team
from ..resampling.intensity import IMAGE_TYPES

Window = tuple[float, float]
"""The lowest and highest value that are compared. Others are clipped to them."""


@dataclass(frozen=True)
class Level:
    """A contiguous volume on its device, and on the host the 4×4 affine from its index to millimetres."""

    array: Array
    affine: Array

    @property
    def spacing(self) -> Array:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def shrink(self, factors: Sequence[int], window: Window, strides: Sequence[int] = (1, 1)) -> "Level":
        """Clip, smooth and keep one voxel in `factors` along each axis, as float32.

        The filter is a tent that falls to zero at the next coarse voxel. The edge value holds outside.
        With `strides`, the result is that of `array[::strides[0], ::strides[1]]`: the rest is never read.
        """
        device, source = as_volume(self.array, IMAGE_TYPES, "float32")
        steps = np.array([*strides, 1]) * factors
        out = device.xp.empty((-(-np.array(source.shape) // steps)).tolist(), np.float32)
        teams = device.teams(out.shape[0] * out.shape[1])
        lines = scratch(device, teams, source.shape[2] + 3 * int(factors[2]))
        limits = tuple(map(int, (*factors, *strides))), floats(*window)
        device.launch(_shrink, teams, source, *limits, lines, out)
        scaling = np.diag([*steps, 1.0])
        scaling[:3, 3] = (steps - [*strides, 1]) / 2
        return Level(out, self.affine @ scaling)


def floats(*values: float) -> tuple[Any, ...]:
    """Numbers as float32 scalars, to pass to a kernel."""
    return tuple(map(np.float32, values))


def clip(value: Any, window: Any) -> Any:
    value = window[0] if value < window[0] else value
    return window[1] if value > window[1] else value


def _taps(factor: int) -> int:
    return 2 * factor - factor % 2


def _weight(tap: int, factor: int) -> Any:
    return np.float32(2 * factor - abs(2 * tap + 1 - _taps(factor))) / np.float32(2 * factor * factor)


def _under(coarse: int, tap: int, factor: int, stride: int, count: int) -> Any:
    """The index of the fine voxel that one tap of a coarse voxel's filter reads."""
    return np.uint64(min(max(coarse * factor - factor // 2 + tap, 0), (count - 1) // stride) * stride)


@kernel
def _shrink(crew: Crew, source: Array, sizes: Any, window: Any, lines: Array, out: Array) -> None:
    """A task blends rows into a line, repeats the line's ends, and filters along it."""
    fz, fy, fx, sz, sy = sizes
    depth, height, width = source.shape
    padded = lines[team(crew)]
    line = padded[fx // 2 :]
    for task in share(crew, out.shape[0] * out.shape[1]):
        z, y = task // out.shape[1], task % out.shape[1]
        for x in lanes(width):
            line[x] = 0
        for a in range(_taps(fz)):
            plane = source[_under(z, a, fz, sz, depth)]
            for b in range(_taps(fy)):
                row, weight = plane[_under(y, b, fy, sy, height)], _weight(a, fz) * _weight(b, fy)
                for x in lanes(width):
                    line[x] += weight * clip(np.float32(row[x]), window)
            for b in range(fy):
                ahead = plane[_under(y + 2, b, fy, sy, height)]
                for x in range(0, width, 16):
                    prefetch(ahead, x)
        sync()
        for x in lanes(fx // 2):
            padded[x] = line[0]
        for x in lanes(2 * fx):
            line[width + np.int64(x)] = line[width - 1]
        sync()
        target = out[z, y]
        for x in lanes(target.size):
            target[x] = 0
        for c in range(_taps(fx)):
            weight = _weight(c, fx)
            for x in lanes(target.size):
                target[x] += weight * padded[np.uint64(np.int64(x) * fx + c)]
        sync()
