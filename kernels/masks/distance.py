"""The exact Euclidean distance transform.

Distances along x come straight from the mask's bits. Along y and then z, each voxel takes the lowest of the
parabolas that stand on its column. Each device has its own way to find it:

- On the CPU, neighbouring columns share one search in vector registers. The winning parabola never moves back as the
  voxel moves on, so the middle voxel of a column halves the search for all the others.
- On a GPU, each thread takes one column and keeps the parabolas that can win on a stack (Meijster's scan).
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..backend.device import Device, as_spacing, device_of, scratch
from ..backend.packs import CPU_PACK, filled, if_less, least, load, most, plus, square_root, store
from ..backend.vocabulary import Array, Crew, cpu_kernel, items, kernel, lanes, leading_zeros, lowest_bit, share, team
from .bits import Bits

Layout: TypeAlias = tuple[int, int, int, int, int]
"""Columns in a flat volume: the count and stride of their slabs, their own length and stride, and a slab's width."""

_NOWHERE = 1 << 40


def distance_transform(mask: Array, spacing: ArrayLike = 1.0) -> Array:
    """The exact distance from each voxel's centre to that of the nearest zero voxel.

    It equals SciPy's `distance_transform_edt`. The volume's border is not background. As in SciPy, a mask with no zero
    at all is measured from the voxel at index (-1, 0, 0).

    Args:
        mask: A 3-D array, in which every voxel that is not zero counts.
        spacing: The size of a voxel in millimetres: one number, or three in the array's axis order.

    Returns:
        float32 distances, in the unit of `spacing`.

    >>> mask = np.array([[[0, 1, 1, 1, 0, 0, 1]]], bool)
    >>> distance_transform(mask, (2.5, 0.5, 0.5)).ravel().tolist()
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0, 0.5]
    """
    bits, steps = Bits.of(mask), as_spacing(spacing)
    if (~bits).any():
        return distances(bits, steps)
    xp = device_of(bits.words).xp
    lines = np.ogrid[1 : bits.shape[0] + 1, : bits.shape[1], : bits.shape[2]]
    z, y, x = (xp.asarray(((line * step) ** 2).astype(np.float32)) for line, step in zip(lines, steps, strict=True))
    return (z + y + x) ** 0.5


def signed_distance(mask: Array, spacing: ArrayLike = 1.0) -> Array:
    """The distance from each voxel to the nearest one on the other side of a mask's surface, negative inside.

    Args:
        mask: A 3-D array, in which every voxel that is not zero counts.
        spacing: The size of a voxel in millimetres: one number, or three in the array's axis order.

    Returns:
        float32 distances, in the unit of `spacing`. An empty mask gives infinity, and a full one minus infinity.

    >>> mask = np.array([[[0, 0, 1, 1, 1, 0]]], bool)
    >>> signed_distance(mask, 2.0).ravel().tolist()
    [4.0, 2.0, -2.0, -4.0, -2.0, 2.0]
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
    zeros, layout, step = (~bits).rows, (depth, height * width, height, width, width), np.float32(spacing[2])
    gaps = device.xp.empty((*zeros.shape, 2), np.float32)
    device.launch(_find_gaps, device.teams(len(zeros)), zeros, gaps)
    if device.is_gpu:  # distances along x are worked out as they are needed, which spares a pass over the volume
        out = device.xp.empty(bits.shape, np.float32)
        _scan_columns(device, out, layout, spacing[1], (zeros, gaps, step))
    else:
        out = np.zeros(bits.shape, np.float32)
        device.launch(_along_rows, device.teams(len(zeros)), zeros, gaps, step, out.reshape(-1, width))
        _search_columns(device, out, layout, spacing[1], finish=False)
    return out


def across_planes(squares: Array, step: float) -> Array:
    """Turn the result of `within_planes` into distances, in place. Any band of rows can be done alone."""
    device, (depth, height, width) = device_of(squares), squares.shape
    layout = (height, width, depth, height * width, width)
    if device.is_gpu:
        _scan_columns(device, squares, layout, step, None)
    else:
        _search_columns(device, squares, layout, step, finish=True)
    return squares


def _search_columns(device: Device, out: Array, layout: Layout, step: float, finish: bool) -> None:
    slabs, _, length, _, width = layout
    teams = device.teams(slabs * -(-width // CPU_PACK))
    tiles, winners = scratch(device, teams, length * CPU_PACK), np.empty((teams, length, 2), np.int32)
    device.launch(_search_packs, teams, out.reshape(-1), layout, np.float32(step), finish, tiles, winners)


def _scan_columns(device: Device, out: Array, layout: Layout, step: float, rows: Any) -> None:
    """Along y from the `rows` of a mask or, with None, along z from the squares in `out` to distances."""
    xp, (slabs, _, length, _, width) = device.xp, layout
    stack = xp.empty(out.size, np.uint16 if length <= 2**16 else np.int32), xp.empty(out.size, np.float32)
    unused = (xp.empty((1, 1), np.uint64), xp.empty((1, 1, 2), np.float32), np.float32(0))
    arguments = (out.reshape(-1), layout, np.float32(step), rows is not None, *(rows or unused), *stack)
    device.launch(_scan, device.teams(slabs * width // 64 + 1), *arguments)


@kernel
def _find_gaps(crew: Crew, zeros: Array, gaps: Array) -> None:
    """From each word's first voxel: how far the row's nearest set bit is in earlier words, and in later ones."""
    count = zeros.shape[1]
    for row in items(crew, zeros.shape[0]):
        before, after = -_NOWHERE, _NOWHERE
        for w in range(count):
            back = count - 1 - w
            gaps[row, w, 0], gaps[row, back, 1] = _gap(w * 64 - before), _gap(after - back * 64)
            if zeros[row, w]:
                before = w * 64 + 63 - leading_zeros(zeros[row, w])
            if zeros[row, back]:
                after = back * 64 + lowest_bit(zeros[row, back])


def _gap(voxels: Any) -> Any:
    return np.float32(voxels) if voxels < _NOWHERE // 2 else np.float32(np.inf)


def _along_row(word: Any, bit: Any, before: Any, after: Any, step: Any) -> Any:
    """The squared distance from one voxel of a word to the nearest set bit of its row."""
    below, above, at = word << (np.uint64(63) - np.uint64(bit)), word >> np.uint64(bit), np.float32(np.int32(bit))
    left = np.float32(np.int32(leading_zeros(below))) if below else before + at
    right = np.float32(np.int32(lowest_bit(above))) if above else after - at
    nearest = (left if left < right else right) * step
    return nearest * nearest


def _squared(voxels: Any, step: Any) -> Any:
    apart = np.float32(voxels) * step
    return apart * apart


@kernel
def _scan(
    crew: Crew,
    out: Array,
    layout: Layout,
    step: Any,
    from_bits: bool,
    zeros: Array,
    gaps: Array,
    x_step: Any,
    sites: Array,
    heights: Array,
) -> None:
    """The stack lies in `sites` and `heights`, laid out as the volume. Its top two, a and b, are also in registers."""
    slabs, slab_stride, length, stride, width = layout
    for item in items(crew, slabs * width):
        slab = item // width
        x = item - slab * width
        base, w, top = slab * slab_stride + x, np.uint64(x >> 6), -1
        a, b, height_a, height_b = 0, 0, np.float32(0), np.float32(0)
        for q in range(length):
            if from_bits:
                row = np.uint64(slab * length + q)
                height = _along_row(zeros[row, w], x & 63, gaps[row, w, 0], gaps[row, w, 1], x_step)
            else:
                height = out[np.uint64(base + q * stride)]
            if height < np.float32(np.inf):
                while top > 0 and _is_hidden(b - a, q - b, height_a, height_b, height, step):
                    top, b, height_b = top - 1, a, height_a
                    below = np.uint64(base + max(top - 1, 0) * stride)
                    a, height_a = np.int64(sites[below]), heights[below]
                top, a, height_a, b, height_b = top + 1, b, height_b, q, height
                sites[np.uint64(base + top * stride)], heights[np.uint64(base + top * stride)] = q, height
        for q in range(length - 1, -1, -1):
            best = height_b + _squared(q - b, step) if top >= 0 else np.float32(np.inf)
            while top > 0 and height_a + _squared(q - a, step) <= best:
                top, b, height_b, best = top - 1, a, height_a, height_a + _squared(q - a, step)
                below = np.uint64(base + max(top - 1, 0) * stride)
                a, height_a = np.int64(sites[below]), heights[below]
            out[np.uint64(base + q * stride)] = best if from_bits else np.float32(math.sqrt(best))


def _is_hidden(left: Any, right: Any, before: Any, height: Any, after: Any, step: Any) -> bool:
    """Whether a parabola is nowhere the lowest, between those that stand `left` and `right` voxels from it."""
    near, far = np.float32(left), np.float32(right)
    return (height - before) * far - (after - height) * near >= step * step * near * far * (near + far)


@cpu_kernel
def _along_rows(crew: Crew, zeros: Array, gaps: Array, step: Any, out: Array) -> None:
    for row in share(crew, out.shape[0]):
        for w in range(zeros.shape[1]):
            word, before, after, part = zeros[row, w], gaps[row, w, 0], gaps[row, w, 1], out[row][w * 64 : w * 64 + 64]
            if ~word:
                for bit in lanes(part.size):
                    part[bit] = _along_row(word, bit, before, after, step)


@cpu_kernel
def _search_packs(
    crew: Crew, out: Array, layout: Layout, step: Any, finish: bool, tiles: Array, winners: Array
) -> None:
    """A task is a pack of neighbouring columns. It is copied to a tile, and the result is written back."""
    slabs, slab_stride, length, stride, width = layout
    packs = (width + CPU_PACK - 1) // CPU_PACK
    for task in share(crew, slabs * packs):
        x = task % packs * CPU_PACK
        column = out[task // packs * slab_stride + x :]
        _search(column, tiles[team(crew)], winners[team(crew)], length, stride, width - x, step, finish)


def _search(
    column: Array, tile: Array, winners: Array, length: int, stride: int, count: int, step: Any, finish: bool
) -> None:
    first, last, highest = length, -1, filled(0)
    for i in range(length):
        values = load(column, i * stride, count)
        store(tile, i * CPU_PACK, CPU_PACK, values)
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
            low = np.int64(winners[np.uint64(i - half), 0]) if i >= half else first
            high = np.int64(winners[np.uint64(i + half), 1]) if i + half < length else last
            low, high = max(min(low, high), i - reach), min(max(low, high), i + reach)
            best, winner = filled(np.inf), filled(low)
            for j in range(low, high + 1):
                value = plus(load(tile, j * CPU_PACK, CPU_PACK), filled(_squared(j - i, step)))
                best, winner = if_less(value, best, value, best), if_less(value, best, filled(j), winner)
            store(column, i * stride, count, square_root(best) if finish else best)
            if half > 1:
                winners[np.uint64(i), 0] = least(winner)
                winners[np.uint64(i), 1] = most(winner)
        half >>= 1
