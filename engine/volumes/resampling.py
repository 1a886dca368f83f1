"""Resample a volume piece by piece, so that only a bounded part of the source is needed at a time.

The pieces follow from the grids alone, so a volume in memory and a spilled one give the same bits.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ...kernels import Sampling
from ...kernels.backend.device import Device, to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.resampling.images import spline_coefficients
from ...kernels.resampling.sampling import PREFILTER_TAPS
from ...storage.grid import Box, Grid, shape_of, whole, widened
from ...storage.volume import Volume
from ...storage.zarr.spill import allocate, folder_of, spilling, split
from .geometry import covering, sampling

PIECE_BYTES = 2**26
_WORTH_A_COPY = 3
"""Whole planes need no copy. They are taken unless they hold this many times what is needed."""


def resampled(
    source: Volume, target: Grid, sample: Callable[[Array, Sampling], Array], device: Device, halo: int = 1
) -> Array:
    """`sample` of a source on the target grid, on `device`. The source may be on the host or the GPU, or spilled.

    `halo` is how far `sample` reads from the nearest voxel.
    """
    limit = PIECE_BYTES // max(source.array.dtype.itemsize, 2)
    out = None
    for piece, box in _pieces(source.grid, target, whole(target.shape), halo, limit):
        where = sampling(source.grid.crop(box), target.crop(piece))
        values = sample(device.xp.asarray(source.array[box]), where)
        if values.shape == target.shape:
            return values
        out = device.xp.empty(target.shape, values.dtype) if out is None else out
        out[piece] = values
    assert out is not None
    return out


def coefficients(source: Array, device: Device) -> Array:
    """`spline_coefficients` of a volume, a slab at a time. They are spilled if the volume is, or else on `device`."""
    with spilling(folder := folder_of(source)):
        out = allocate(source.shape, np.float32) if folder else device.xp.empty(source.shape, np.float32)
    for slab in split(whole(source.shape)):
        box = widened(slab, PREFILTER_TAPS // 2, source.shape)
        own = slice(slab[0].start - box[0].start, slab[0].stop - box[0].start)
        values = spline_coefficients(device.xp.asarray(source[box]))[own]
        out[slab] = to_host(values) if folder else values
    return out


def _pieces(source: Grid, target: Grid, piece: Box, halo: int, limit: int) -> Iterator[tuple[Box, Box]]:
    """Boxes of the target, each with the box of the source that it reads."""

    def needed(part: Box) -> Box:
        box = widened(covering(source, target, part, reach=0), halo, source.shape)
        planes = (box[0], *whole(source.shape[1:]))
        return planes if _size(planes) <= _WORTH_A_COPY * _size(box) else box

    if _size(box := needed(piece)) <= limit or _size(piece) == 1:
        yield piece, box
        return
    ways = [_halves(piece, axis) for axis, n in enumerate(shape_of(piece)) if n > 1]
    for half in min(ways, key=lambda halves: sum(_size(needed(half)) for half in halves)):
        yield from _pieces(source, target, half, halo, limit)


def _halves(box: Box, axis: int) -> list[Box]:
    start, stop = box[axis].start, box[axis].stop
    middle = (start + stop) // 2
    return [(*box[:axis], side, *box[axis + 1 :]) for side in (slice(start, middle), slice(middle, stop))]


def _size(box: Box) -> int:
    return math.prod(shape_of(box))
