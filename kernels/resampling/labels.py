"""Label resampling: the argmax of linearly interpolated one-hot channels, without the channels.

Only the eight voxels around a sample can win, so the cost does not grow with the number of classes.
Weights are integers: every device finds the same winner, and the lowest label takes a tie.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend.device import as_volume, device_of
from ..backend.packs import CELL_PACK, copy_cells
from ..backend.vocabulary import Array, Crew, bits_changed, cpu_kernel, kernel, lanes, lowest_bit, share, sync, team
from .sampling import FRACTION, Sampling, Shape, cell, is_inside, linear_table, locate, place_row, row_places, start_row

LABEL_TYPES = ("uint8", "int16", "uint16", "int32", "int64")
_BLOCK = 256
_WEIGHT_BITS = 20
_WHOLE = 1 << _WEIGHT_BITS


def resample_labels(labels: Array, shape: Sequence[int]) -> Array:
    """Resample a label map to another shape over the same extent.

    Each voxel takes the label with the largest linear interpolation weight, or the lowest label on a tie. That equals
    resampling one-hot channels and taking their argmax.

    Args:
        labels: A 3-D map of whole numbers.
        shape: The number of voxels along each axis of the result.

    Returns:
        A label map of the same type.

    >>> resample_labels(np.array([[[0, 7]]], np.uint8), (1, 1, 4)).ravel().tolist()
    [0, 0, 7, 7]
    """
    xp = device_of(labels).xp
    labels = xp.asarray(labels)
    _, source = as_volume(labels, LABEL_TYPES, "int64")
    if labels.dtype.kind in "fu" and source.dtype == np.int64 and bool((source != labels).any()):
        raise ValueError("labels must be whole numbers that fit in int64")
    return sample_labels(source, Sampling.same_extent(source.shape, shape)).astype(labels.dtype, copy=False)


def sample_labels(labels: Array, sampling: Sampling) -> Array:
    """Resample a label map on any grid, which may be oblique, by the rule of `resample_labels`.

    Args:
        labels: A 3-D map of whole numbers.
        sampling: The grid of the result, in the source's voxel indices.

    Returns:
        A label map of the shape `sampling.shape`, with 0 outside the source.

    >>> labels = np.array([[[1, 2, 3]]], np.uint8)
    >>> shifted = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1.0]])  # one voxel along the last axis
    >>> sample_labels(labels, Sampling((1, 1, 3), shifted)).ravel().tolist()
    [2, 3, 0]
    """
    device, source = as_volume(labels, LABEL_TYPES, "int64")
    xp = device.xp
    out = xp.empty(sampling.shape, source.dtype)
    if separated := sampling.separate(source.shape):
        lines, strides = separated
        tables = [xp.asarray(_table(line, count)) for line, count in zip(lines, source.shape, strict=True)]
        teams = device.teams(len(lines[0]) * len(lines[1]))
        stretch = len(lines[2]) if device.is_gpu else int(62 * len(lines[2]) / (np.ptp(lines[2]) + 2)) + 1
        mixed = source.dtype.type(np.iinfo(source.dtype).max)
        cells = xp.full((teams, source.shape[2] + 64), mixed, source.dtype)
        device.launch(_separable_labels, teams, source, *tables, stretch, mixed, cells, out.reshape(-1), strides)
    else:
        teams = device.teams(out.shape[0] * out.shape[1])
        position = sampling.fixed_point(device, teams)
        if (places := row_places(device, source, teams, out.shape[2])) is not None:
            device.launch(_oblique_label_packs, teams, source, position, places, out)
        else:
            device.launch(_oblique_labels, teams, source, *position, out)
    return out


def _table(line: Array, count: int) -> Array:
    """Rows: the lower neighbour, the upper neighbour and the upper one's weight."""
    first, weights = linear_table(line, count)
    return np.array([first, np.minimum(first + 1, count - 1), np.rint(weights[:, 1] * _WHOLE)], np.uint32)


@kernel
def _separable_labels(
    crew: Crew,
    source: Array,
    zs: Array,
    ys: Array,
    xs: Array,
    stretch: int,
    mixed: Any,
    scratch: Array,
    out: Array,
    strides: Shape,
) -> None:
    """A first sweep finds the cells whose corners agree. Only the others, marked `mixed`, need a vote."""
    cells = scratch[team(crew)]
    last = source.shape[2] - 1
    for task in share(crew, zs.shape[1] * ys.shape[1]):
        z, y = task // ys.shape[1], task % ys.shape[1]
        a, b = source[zs[0, z], ys[0, y]], source[zs[0, z], ys[1, y]]
        c, d = source[zs[1, z], ys[0, y]], source[zs[1, z], ys[1, y]]
        # The last block overlaps the one before it, so that every block is a whole vector.
        for start in range(0, last, _BLOCK):
            _mark_cells(a, b, c, d, max(min(start, last - _BLOCK), 0), min(last, _BLOCK), mixed, cells)
        sync()
        row = out[z * strides[0] + y * strides[1] :]
        tz, ty = np.int64(zs[2, z]), np.int64(ys[2, y])
        for start in range(0, xs.shape[1], stretch):
            count = min(stretch, xs.shape[1] - start)
            label = _sole_label(cells, np.int64(xs[0, start]), np.int64(xs[0, start + count - 1]), mixed)
            if label != mixed:
                for n in lanes(count):
                    row[np.uint64((start + np.int64(n)) * strides[2])] = label
                continue
            for n in lanes(count):
                x = np.uint64(start) + np.uint64(n)
                x0 = xs[0, x]
                label = cells[x0]
                if label == mixed:
                    x1 = xs[1, x]
                    corners = (a[x0], a[x1], b[x0], b[x1], c[x0], c[x1], d[x0], d[x1])
                    label = _vote(corners, tz, ty, np.int64(xs[2, x]))
                row[np.uint64(np.int64(x) * strides[2])] = label
        sync()


def _sole_label(cells: Array, first: Any, last: Any, mixed: Any) -> Any:
    """The label of every cell between two, if they are near and agree."""
    low, steps = min(first, last), abs(last - first)
    if steps > 63 or bits_changed(cells, low) & ((np.uint64(1) << np.uint64(steps)) - np.uint64(1)):
        return mixed
    return cells[low]


def _mark_cells(a: Array, b: Array, c: Array, d: Array, start: int, count: int, mixed: Any, cells: Array) -> None:
    for n in lanes(count):
        i, j = np.uint64(start) + np.uint64(n), np.uint64(start + 1) + np.uint64(n)
        cells[i] = a[i] if _agree((a[i], a[j], b[i], b[j], c[i], c[j], d[i], d[j])) else mixed


@kernel
def _oblique_labels(crew: Crew, source: Array, matrix: Any, slices: Array, warp: Any, out: Array) -> None:
    for task in share(crew, out.shape[0] * out.shape[1]):
        z, y = task // out.shape[1], task % out.shape[1]
        row = out[z, y]
        start_row(crew, warp, z, y)
        for x in lanes(row.size):
            k, j, i = locate(crew, matrix, slices, warp, z, y, np.int64(x))
            row[x] = _label_at(source, k, j, i)


@cpu_kernel
def _oblique_label_packs(crew: Crew, source: Array, position: Any, room: Array, out: Array) -> None:
    places = room[team(crew)]
    for task in share(crew, out.shape[0] * out.shape[1]):
        z, y = task // out.shape[1], task % out.shape[1]
        row = out[z, y]
        place_row(crew, position[0], position[1], position[2], z, y, places)
        for start in range(0, row.size, CELL_PACK):
            first = min(start, row.size - CELL_PACK)
            left = copy_cells(source, places, first, row)
            while left:
                at, left = np.uint64(first + lowest_bit(left)), left & (left - np.uint64(1))
                row[at] = _label_at(source, places[0, at], places[1, at], places[2, at])


def _label_at(source: Array, k: Any, j: Any, i: Any) -> Any:
    if not is_inside(source.shape, k, j, i):
        return 0
    z0, z1, dz = cell(k, source.shape[0])
    y0, y1, dy = cell(j, source.shape[1])
    x0, x1, dx = cell(i, source.shape[2])
    a, b, c, d, drop = source[z0, y0], source[z0, y1], source[z1, y0], source[z1, y1], FRACTION - _WEIGHT_BITS
    corners = (a[x0], a[x1], b[x0], b[x1], c[x0], c[x1], d[x0], d[x1])
    return corners[0] if _agree(corners) else _vote(corners, dz >> drop, dy >> drop, dx >> drop)


def _agree(c: Any) -> bool:
    near = (c[0] == c[1]) & (c[0] == c[2]) & (c[0] == c[3])
    return near & (c[0] == c[4]) & (c[0] == c[5]) & (c[0] == c[6]) & (c[0] == c[7])


def _edge(a: Any, b: Any, label: Any, t: Any) -> Any:
    return (_WHOLE - t if a == label else 0) + (t if b == label else 0)


def _weight(c: Any, label: Any, tz: Any, ty: Any, tx: Any) -> Any:
    near = _edge(c[0], c[1], label, tx) * (_WHOLE - ty) + _edge(c[2], c[3], label, tx) * ty
    far = _edge(c[4], c[5], label, tx) * (_WHOLE - ty) + _edge(c[6], c[7], label, tx) * ty
    return near * (_WHOLE - tz) + far * tz


def _vote(c: Any, tz: Any, ty: Any, tx: Any) -> Any:
    """The corners' label with the most weight. Most cells hold two labels, which needs no search."""
    low = min(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7])
    high = max(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7])
    best = _weight(c, low, tz, ty, tx)
    if _next_label(c, low, high) == high:
        return low if 2 * best >= _WHOLE * _WHOLE * _WHOLE else high
    winner = label = low
    while label != high:
        label = _next_label(c, label, high)
        weight = _weight(c, label, tz, ty, tx)
        winner = label if weight > best else winner
        best = max(best, weight)
    return winner


def _above(value: Any, label: Any, high: Any) -> Any:
    return value if value > label else high


def _next_label(c: Any, n: Any, high: Any) -> Any:
    near = min(_above(c[0], n, high), _above(c[1], n, high), _above(c[2], n, high), _above(c[3], n, high))
    far = min(_above(c[4], n, high), _above(c[5], n, high), _above(c[6], n, high), _above(c[7], n, high))
    return min(near, far)
