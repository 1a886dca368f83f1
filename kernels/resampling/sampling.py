"""Where each output voxel lies in the source, as per-axis tables or as a fixed-point matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np

from ..backend.device import Device
from ..backend.packs import CELL_PACK
from ..backend.vocabulary import Array, Crew, lanes, sync, team

Shape = tuple[int, int, int]

ALIGNED_VOXELS = 5e-5
"""Axes count as aligned when ignoring their skew moves no sample further than this."""

SPLINE_TAPS = 16
"""A cubic spline's weights fall by 3.7 a voxel; beyond eight voxels they sum to under 3e-5."""
PREFILTER_TAPS = 32

# Oblique positions are 32.32 fixed point: exact on every device, with no float64 arithmetic on a GPU.
FRACTION = 32
ONE = 1 << FRACTION
HALF = ONE >> 1
_STRAIGHT, _WARPED, _WARPED_BY_ROWS = range(3)


@dataclass(frozen=True)
class Warp:
    """Displacements at the nodes of a coarse grid. They are linear in between, and the edge's hold outside."""

    offsets: Array
    """float32 on the host, of the shape (3, z, y, x): what is added to the source index along each axis."""
    matrix: Array
    """The 3×4 matrix from an output index, followed by 1, to a node's index."""


@dataclass(frozen=True)
class Sampling:
    """An output grid, given in the voxel indices of a source array.

    >>> Sampling.same_extent((4, 4, 4), (2, 2, 2)).matrix[0].tolist()
    [2.0, 0.0, 0.0, 0.5]
    """

    shape: Shape
    """The number of voxels along each axis of the output."""
    matrix: Array
    """The 3×4 matrix from an output index, followed by 1, to a source index."""
    slices: Array | None = None
    """The ascending positions of unevenly spaced source slices. The matrix's first row then gives such a position."""
    warp: Warp | None = None
    """A displacement field, which is added to what the matrix gives."""

    @staticmethod
    def same_extent(source: Sequence[int], shape: Sequence[int]) -> "Sampling":
        """The grid that covers the same extent as the source, in another number of voxels.

        Args:
            source: The source's shape, in voxels.
            shape: The output's shape, in voxels.
        """
        if len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"the new shape must be three positive integers, got {tuple(shape)}")
        step = np.divide(source, shape)
        matrix = np.column_stack([np.diag(step), step / 2 - 0.5])
        return Sampling((index(shape[0]), index(shape[1]), index(shape[2])), matrix)

    def separate(self, source: Sequence[int]) -> tuple[list[Array], Shape] | None:
        """For each source axis, the coordinates sampled on it and the output's stride along it.

        None if the grids are oblique or warped, or the output reaches outside the source.

        Args:
            source: The source's shape, in voxels.
        """
        linear, last = self.matrix[:, :3], np.array(self.shape) - 1
        axes = np.abs(linear).argmax(axis=1)
        skew = linear.copy()
        skew[range(3), axes] = 0
        if self.warp or len(set(axes)) < 3 or (np.abs(skew) @ last / 2).max() > ALIGNED_VOXELS:
            return None
        starts = self.matrix[:, 3] + skew @ last / 2
        lines = [starts[a] + linear[a, axes[a]] * np.arange(self.shape[axes[a]]) for a in range(3)]
        if self.slices is not None:
            below = np.clip(np.searchsorted(self.slices, lines[0]) - 1, 0, len(self.slices) - 2)
            lines[0] = below + (lines[0] - self.slices[below]) / np.diff(self.slices)[below]
        if any(line.min() < -0.5 or line.max() >= n - 0.5 for line, n in zip(lines, source, strict=True)):
            return None
        strides = (self.shape[1] * self.shape[2], self.shape[2], 1)
        return lines, (strides[axes[0]], strides[axes[1]], strides[axes[2]])

    def fixed_point(self, device: Device, teams: int) -> tuple[tuple[int, ...], Array, tuple[Any, ...]]:
        """The matrix, the slice positions and the warp, in the form that the oblique kernels take.

        Args:
            device: Where the kernel runs.
            teams: The number of teams that it is launched with.
        """
        xp, slices = device.xp, np.zeros(1) if self.slices is None else self.slices
        offsets, to_node, kind = xp.empty((3, 1, 1, 1), np.float32), _fixed(np.zeros(12)), _STRAIGHT
        if self.warp:
            offsets, to_node = xp.asarray(np.ascontiguousarray(self.warp.offsets)), _fixed(self.warp.matrix)
            kind = _WARPED if to_node[2] or to_node[6] else _WARPED_BY_ROWS
        warp = kind, to_node, offsets, xp.empty((teams, 3, offsets.shape[3]), np.float32)
        return _fixed(self.matrix), xp.asarray(np.rint(slices * ONE).astype(np.int64)), warp


def row_places(device: Device, source: Array, teams: int, width: int) -> Array | None:
    """Room for `place_row`, or None where voxels are sampled one by one: on a GPU, and in very thin or huge arrays."""
    if device.is_gpu or source.size >= 2**31 or min(source.shape) < 2 or width < CELL_PACK:
        return None
    return np.empty((teams, 3, width), np.int64)


class ClampedSampling(Sampling):
    """A grid whose axes are the source's. Beyond the source's edge, however far, the edge's value holds."""

    def separate(self, source: Sequence[int]) -> tuple[list[Array], Shape]:
        lines = (self.matrix[a, 3] + self.matrix[a, a] * np.arange(self.shape[a]) for a in range(3))
        strides = (self.shape[1] * self.shape[2], self.shape[2], 1)
        return [line.clip(0, n - 1) for line, n in zip(lines, source, strict=True)], strides


def _fixed(matrix: Array) -> tuple[int, ...]:
    return tuple(round(float(value) * ONE) for value in matrix.ravel())


def fraction(position: Any) -> Any:
    """How far a fixed-point position is past a voxel centre, as float32."""
    return np.float32(position & (ONE - 1)) * np.float32(1 / ONE)


def lerp(a: Any, b: Any, t: Any) -> Any:
    return np.float32(a) + (np.float32(b) - np.float32(a)) * t


def trilinear(source: Array, k: Any, j: Any, i: Any) -> Any:
    """The value at a fixed-point index that lies below the array's shape."""
    z0, z1, dz = cell(k, source.shape[0])
    y0, y1, dy = cell(j, source.shape[1])
    x0, x1, dx = cell(i, source.shape[2])
    tx, ty = fraction(dx), fraction(dy)
    a, b = lerp(source[z0, y0, x0], source[z0, y0, x1], tx), lerp(source[z0, y1, x0], source[z0, y1, x1], tx)
    c, d = lerp(source[z1, y0, x0], source[z1, y0, x1], tx), lerp(source[z1, y1, x0], source[z1, y1, x1], tx)
    return lerp(lerp(a, b, ty), lerp(c, d, ty), fraction(dz))


def project(matrix: Any, a: Any, b: Any, c: Any) -> tuple[Any, Any, Any]:
    """Apply a 3×4 matrix, given as a row of twelve numbers, to a point."""
    k = matrix[0] * a + matrix[1] * b + matrix[2] * c + matrix[3]
    j = matrix[4] * a + matrix[5] * b + matrix[6] * c + matrix[7]
    return k, j, matrix[8] * a + matrix[9] * b + matrix[10] * c + matrix[11]


def _node(to_node: Any, shape: Any, z: int, y: int, x: Any) -> tuple[Any, Any, Any]:
    k, j, i = project(to_node, z, y, x)
    return min(k, (shape[1] - 1) * ONE), min(j, (shape[2] - 1) * ONE), min(i, (shape[3] - 1) * ONE)


def start_row(crew: Crew, warp: Any, z: int, y: int) -> None:
    """Where output rows run along the warp's rows of nodes, blend the four around this one, once for all its voxels."""
    kind, to_node, offsets, lines = warp
    if kind == _WARPED_BY_ROWS:
        k, j, _ = _node(to_node, offsets.shape, z, y, 0)
        sync()
        for axis in range(3):
            for x in lanes(offsets.shape[3]):
                lines[team(crew), axis, x] = trilinear(offsets[axis], k, j, np.int64(x) * ONE)
        sync()


def _shift(crew: Crew, warp: Any, z: int, y: int, x: Any, by_rows: bool) -> tuple[Any, Any, Any]:
    _, to_node, offsets, lines = warp
    k, j, i = _node(to_node, offsets.shape, z, y, x)
    if by_rows:
        (first, second, part), own = cell(i, offsets.shape[3]), lines[team(crew)]
        t = fraction(part)
        a, b = lerp(own[0, first], own[0, second], t), lerp(own[1, first], own[1, second], t)
        c = lerp(own[2, first], own[2, second], t)
    else:
        a, b, c = trilinear(offsets[0], k, j, i), trilinear(offsets[1], k, j, i), trilinear(offsets[2], k, j, i)
    return np.int64(a * np.float32(ONE)), np.int64(b * np.float32(ONE)), np.int64(c * np.float32(ONE))


def _among(slices: Array, k: Any) -> Any:
    """From a position along uneven slices to an index."""
    low, high = 0, slices.size - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if slices[middle] <= k:
            low = middle
        else:
            high = middle
    part = np.float32(k - slices[low]) / np.float32(slices[high] - slices[low])
    return low * ONE + np.int64(part * np.float32(ONE))


def locate(crew: Crew, matrix: Any, slices: Array, warp: Any, z: int, y: int, x: Any) -> tuple[Any, Any, Any]:
    """An output voxel's fixed-point source index. `start_row` comes first."""
    k, j, i = project(matrix, z, y, x)
    if warp[0] != _STRAIGHT:
        a, b, c = _shift(crew, warp, z, y, x, warp[0] == _WARPED_BY_ROWS)
        k, j, i = k + a, j + b, i + c
    return _among(slices, k) if slices.size > 1 else k, j, i


def place_row(crew: Crew, matrix: Any, slices: Array, warp: Any, z: int, y: int, places: Array) -> None:
    """`locate` for a whole row on the CPU, with loops of their own for the usual cases."""
    (k, j, i), ks, js, iz = project(matrix, z, y, 0), places[0], places[1], places[2]
    start_row(crew, warp, z, y)
    if slices.size > 1 or warp[0] == _WARPED:
        for x in lanes(ks.size):
            ks[x], js[x], iz[x] = locate(crew, matrix, slices, warp, z, y, np.int64(x))
    elif warp[0] == _WARPED_BY_ROWS:
        for x in lanes(ks.size):
            a, b, c = _shift(crew, warp, z, y, np.int64(x), True)
            ks[x], js[x], iz[x] = k + a, j + b, i + c
            k, j, i = k + matrix[2], j + matrix[6], i + matrix[10]
    else:
        _count_up(ks, k, matrix[2])
        _count_up(js, j, matrix[6])
        _count_up(iz, i, matrix[10])


def _count_up(line: Array, value: Any, step: Any) -> None:
    for x in lanes(line.size):
        line[x] = value
        value += step


def is_inside(shape: Any, k: Any, j: Any, i: Any) -> bool:
    return _within(k, shape[0]) and _within(j, shape[1]) and _within(i, shape[2])


def _within(position: Any, count: int) -> bool:
    return position >= -HALF and position < count * ONE - HALF


def cell(position: Any, count: int) -> tuple[Any, Any, Any]:
    """The voxels on either side of a fixed-point position, and how far it is towards the second."""
    position = max(position, 0)
    low = position >> FRACTION
    return np.uint32(low), np.uint32(min(low + 1, count - 1)), position & (ONE - 1)


def linear_table(line: Array, count: int) -> tuple[Array, Array]:
    """The first of two neighbours for each coordinate, and their weights. The edge value holds outside."""
    line = np.rint(line.clip(0, count - 1) * 2**30) / 2**30  # a voxel centre stays exactly one
    first = np.minimum(line.astype(np.int64), max(count - 2, 0))
    return first, np.column_stack([1 - (line - first), line - first])


def spline_table(line: Array, count: int) -> tuple[Array, Array]:
    """As `linear_table`, for the interpolating cubic B-spline with mirrored edges.

    The spline's prefilter is folded into the weights, so no volume of coefficients is needed.
    """
    taps = _window(line)
    distance = line[:, None] - taps
    base = np.floor(distance)
    weights = np.zeros_like(distance)
    for step in (-1, 0, 1, 2):
        t = np.abs(distance - base - step)
        weights += np.where(t < 1, 2 / 3 - t**2 + t**3 / 2, (2 - t) ** 3 / 6) * _prefilter(base + step)
    return _mirror(taps, weights, count)


def coefficient_table(count: int) -> tuple[Array, Array]:
    """The table that turns samples into cubic B-spline coefficients."""
    line = np.arange(count)
    taps = _window(line, PREFILTER_TAPS)
    return _mirror(taps, _prefilter(line[:, None] - taps), count)


def _window(line: Array, width: int = SPLINE_TAPS) -> Array:
    return np.floor(line).astype(np.int64)[:, None] + np.arange(1 - width // 2, 1 + width // 2)


def _prefilter(distance: Array) -> Array:
    return (np.sqrt(3) * (np.sqrt(3) - 2) ** np.arange(PREFILTER_TAPS))[np.abs(distance).astype(np.int64)]


def _mirror(taps: Array, weights: Array, count: int) -> tuple[Array, Array]:
    """Fold the weights of taps beyond either edge onto their mirror images."""
    period = max(2 * count - 2, 1)
    mirrored = np.minimum(taps % period, -taps % period)
    first = np.clip(mirrored.min(axis=1), 0, max(count - taps.shape[1], 0))
    folded = np.zeros_like(weights)
    np.add.at(folded, (np.arange(len(taps))[:, None], mirrored - first[:, None]), weights)
    return first, folded / folded.sum(axis=1, keepdims=True)
