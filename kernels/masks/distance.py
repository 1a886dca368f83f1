"""The exact Euclidean distance transform.

Distances along x come straight from the mask's bits. Along y and then z, each voxel takes the lowest of the
parabolas that stand on its column. The winning parabola never moves back as the voxel moves on, so the middle
voxel of a column halves the search for all the others, and neighbouring columns share one search.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..backend.device import Device, as_spacing, device_of, scratch
from ..backend.packs import CPU_PACK, filled, if_less, least, load, most, plus, square_root, store
from ..backend.vocabulary import Array, Crew, kernel, lanes, leading_zeros, lowest_bit, share, team
from .bits import Bits

_GPU_BAND = 64
_NOWHERE = 1 << 40


def distance_transform(mask: Array, spacing: ArrayLike = 1.0) -> Array:
    """The distance from each voxel's centre to the nearest zero voxel's, as float32 in the units of `spacing`.

    This is SciPy's `distance_transform_edt`. The volume's border is not background, and a mask with no zero at
    all is measured, as SciPy measures it, from the voxel at index (-1, 0, 0).

    >>> to_vessel = distance_transform(~vessel, (2.5, 0.8, 0.8))
    """
    bits, steps = Bits.of(mask), as_spacing(spacing)
    if (~bits).any():
        return distances(bits, steps)
    xp = device_of(bits.words).xp
    lines = np.ogrid[1 : bits.shape[0] + 1, : bits.shape[1], : bits.shape[2]]
    z, y, x = (xp.asarray(((line * step) ** 2).astype(np.float32)) for line, step in zip(lines, steps, strict=True))
    return (z + y + x) ** 0.5


def signed_distance(mask: Array, spacing: ArrayLike = 1.0) -> Array:
    """The distance to the nearest voxel on the other side of a mask's surface: negative inside, as float32.

    An empty mask gives infinity everywhere, and a full one minus infinity.

    >>> level_set = signed_distance(liver, (2.5, 0.8, 0.8))
    """
    bits, steps = Bits.of(mask), as_spacing(spacing)
    out = distances(~bits, steps)
    if box := bits.box(margin=1):
        out[box] -= distances(bits.crop(box), steps)
    return out


def distances(bits: Bits, spacing: Array) -> Array:
    """The distance to the nearest clear bit; infinity if there is none."""
    if axes := bits.wider_axes():
        turned = distances(bits.transposed(axes), spacing[axes])
        return device_of(turned).xp.ascontiguousarray(turned.transpose(axes))
    return across_planes(within_planes(bits, spacing), spacing[0])


def within_planes(bits: Bits, spacing: Array) -> Array:
    """The squared distance to the nearest clear bit of the same plane. Any slab can be done alone."""
    device, (depth, height, width) = device_of(bits.words), bits.shape
    out = device.xp.zeros((depth * height, width), np.float32)
    device.launch(_along_rows, device.teams(len(out)), (~bits).rows, np.float32(spacing[2]), out)
    _sweep(device, out, (depth, height * width), (height, width), spacing[1], finish=False)
    return out.reshape(bits.shape)


def across_planes(squares: Array, step: float) -> Array:
    """Turn the result of `within_planes` into distances, in place. Any band of rows can be done alone."""
    depth, height, width = squares.shape
    _sweep(device_of(squares), squares.reshape(-1, width), (height, width), (depth, height * width), step, finish=True)
    return squares


def _sweep(
    device: Device, out: Array, slabs: tuple[int, int], column: tuple[int, int], step: float, finish: bool
) -> None:
    """Go along one axis. `column` is that axis's length and stride, and `slabs` the other's."""
    width = out.shape[1]
    pack, band = (1, min(_GPU_BAND, width)) if device.is_gpu else (CPU_PACK, 1)
    teams = device.teams(slabs[0] * -(-width // (pack * band)))
    tiles = scratch(device, teams, column[0] * band * pack)
    winners = device.xp.empty((teams, column[0], 2, band), np.int32)
    layout = (*slabs, *column, width, pack)
    device.launch(_along_columns, teams, out.reshape(-1), layout, np.float32(step), finish, tiles, winners)


@kernel
def _along_rows(crew: Crew, zeros: Array, step: Any, out: Array) -> None:
    """The squared distance to the nearest set bit of the row."""
    count = zeros.shape[1]
    for row in share(crew, out.shape[0]):
        before, ahead = -_NOWHERE, 0
        for w in range(count):
            while ahead <= w or (ahead < count and not zeros[row, ahead]):
                ahead += 1
            after = ahead * 64 + lowest_bit(zeros[row, ahead]) if ahead < count else _NOWHERE
            word, part = zeros[row, w], out[row][w * 64 : w * 64 + 64]
            if ~word:
                _along_word(word, _gap(w * 64 - before), _gap(after - w * 64), step, part)
            if word:
                before = w * 64 + 63 - leading_zeros(word)


def _gap(voxels: Any) -> Any:
    return np.float32(voxels) if voxels < _NOWHERE // 2 else np.float32(np.inf)


def _along_word(word: Any, before: Any, after: Any, step: Any, out: Array) -> None:
    for bit in lanes(out.size):
        below, above, at = word << (np.uint64(63) - np.uint64(bit)), word >> np.uint64(bit), np.float32(np.int32(bit))
        left = np.float32(np.int32(leading_zeros(below))) if below else before + at
        right = np.float32(np.int32(lowest_bit(above))) if above else after - at
        nearest = (left if left < right else right) * step
        out[bit] = nearest * nearest


@kernel
def _along_columns(crew: Crew, out: Array, layout: Any, step: Any, finish: bool, tiles: Array, winners: Array) -> None:
    """A task is a band of columns. Each lane copies its pack of them to a tile, and writes the result back."""
    slabs, slab_stride, length, stride, width, pack = layout
    band = winners.shape[3]
    bands = (width + band * pack - 1) // (band * pack)
    for task in share(crew, slabs * bands):
        for n in lanes(band):
            lane = np.int64(n)
            x = (task % bands * band + lane) * pack
            if x < width:
                column, tile = out[task // bands * slab_stride + x :], tiles[team(crew)][lane * pack :]
                strides = (stride, band * pack, width - x)
                _solve(column, tile, winners[team(crew)], lane, length, strides, step, finish)


def _solve(
    column: Array, tile: Array, winners: Array, lane: Any, length: int, strides: Any, step: Any, finish: bool
) -> None:
    stride, pitch, count = strides
    first, last, highest = length, -1, filled(0)
    for i in range(length):
        values = load(column, i * stride, count)
        store(tile, i * pitch, CPU_PACK, values)
        highest = if_less(highest, values, values, highest)
        if column[np.uint64(i * stride)] < np.float32(np.inf):  # then so is the whole row
            first, last = min(first, i), i
    top = most(highest)
    if last < 0 or top == np.float32(0):
        return
    reach = np.int64(min(np.float32(math.sqrt(top)) / step, np.float32(length))) + 1
    half = 1 << (63 - leading_zeros(np.uint64(length)))
    while half:
        for i in range(half - 1, length, 2 * half):
            low = np.int64(winners[np.uint64(i - half), 0, np.uint64(lane)]) if i >= half else first
            high = np.int64(winners[np.uint64(i + half), 1, np.uint64(lane)]) if i + half < length else last
            low, high = max(min(low, high), i - reach), min(max(low, high), i + reach)
            best, winner = filled(np.inf), filled(low)
            for j in range(low, high + 1):
                apart = np.float32(j - i) * step
                value = plus(load(tile, j * pitch, CPU_PACK), filled(apart * apart))
                best, winner = if_less(value, best, value, best), if_less(value, best, filled(j), winner)
            store(column, i * stride, count, square_root(best) if finish else best)
            if half > 1:
                winners[np.uint64(i), 0, np.uint64(lane)] = least(winner)
                winners[np.uint64(i), 1, np.uint64(lane)] = most(winner)
        half >>= 1
