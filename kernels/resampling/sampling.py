"""Where each output voxel lies in the source, as per-axis tables or as a fixed-point matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np

from ..backend.vocabulary import Array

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

        None if the grids are oblique or the output reaches outside the source.

        Args:
            source: The source's shape, in voxels.
        """
        linear, last = self.matrix[:, :3], np.array(self.shape) - 1
        axes = np.abs(linear).argmax(axis=1)
        skew = linear.copy()
        skew[range(3), axes] = 0
        if len(set(axes)) < 3 or (np.abs(skew) @ last / 2).max() > ALIGNED_VOXELS:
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

    def fixed_point(self, xp: Any) -> tuple[tuple[int, ...], Array]:
        """The matrix and the slice positions as fixed-point integers, in the form that the oblique kernels take.

        Args:
            xp: The module of the device's arrays: NumPy or CuPy.
        """
        slices = np.zeros(1) if self.slices is None else self.slices
        matrix = tuple(round(float(value) * ONE) for value in self.matrix.ravel())
        return matrix, xp.asarray(np.rint(slices * ONE).astype(np.int64))


def locate(matrix: Any, slices: Array, shape: Any, z: int, y: int, x: Any) -> tuple[bool, Any, Any, Any]:
    """Whether an output voxel is inside the source, and its fixed-point source index."""
    k = matrix[0] * z + matrix[1] * y + matrix[2] * x + matrix[3]
    j = matrix[4] * z + matrix[5] * y + matrix[6] * x + matrix[7]
    i = matrix[8] * z + matrix[9] * y + matrix[10] * x + matrix[11]
    if slices.size > 1:
        low, high = 0, slices.size - 1
        while high - low > 1:
            middle = (low + high) >> 1
            if slices[middle] <= k:
                low = middle
            else:
                high = middle
        part = np.float32(k - slices[low]) / np.float32(slices[high] - slices[low])
        k = low * ONE + np.int64(part * np.float32(ONE))
    inside = _within(k, shape[0]) and _within(j, shape[1]) and _within(i, shape[2])
    return inside, k, j, i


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
