"""Image resampling. Reorientation, cropping, interpolation and the HU map are one pass.

Where the axes of both grids align, `separable.py` applies one table of weights along each. The kernels here sample
any other grid.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend.device import Device, as_volume
from ..backend.packs import CELL_PACK, blend_cells
from ..backend.vocabulary import Array, Crew, cpu_kernel, kernel, lanes, lowest_bit, share, team
from .intensity import IMAGE_TYPES, Knots, apply_ramps, is_fused, map_intensity, ramps
from .sampling import (
    FRACTION,
    Sampling,
    coefficient_table,
    fraction,
    is_inside,
    linear_table,
    locate,
    place_row,
    row_places,
    spline_table,
    start_row,
    trilinear,
)
from .separable import apply_tables


def resample(array: Array, shape: Sequence[int], order: int = 1) -> Array:
    """Resample an image to another shape over the same extent. It is not smoothed before it shrinks.

    Order 1 equals torch's `interpolate(align_corners=False)`. Order 3 is the interpolating B-spline with mirrored
    edges, like SimpleITK's `sitkBSpline`.

    Args:
        array: A 3-D image, in HU or any other unit.
        shape: The number of voxels along each axis of the result.
        order: 1 for linear interpolation, or 3 for a cubic B-spline.

    Returns:
        A float32 image.

    >>> resample(np.array([[[0, 10, 20, 30]]], np.float32), (1, 1, 2)).ravel().tolist()
    [5.0, 25.0]
    """
    _, source = as_volume(array, IMAGE_TYPES, "float32")
    return sample_image(source, Sampling.same_extent(source.shape, shape), order)


def sample_image(
    array: Array, sampling: Sampling, order: int = 1, knots: Knots | None = None, outside: float = 0.0
) -> Array:
    """Interpolate an image on any grid, which may be oblique, and map its values in the same pass.

    Args:
        array: A 3-D image, in HU or any other unit.
        sampling: The grid of the result, in the source's voxel indices.
        order: 1 for linear interpolation, or 3 for a cubic B-spline.
        knots: (HU, value) pairs, as for `map_intensity`. With None, values are not mapped.
        outside: The source's value beyond its edge, before the map. The edge is half a voxel past the outer voxel
            centres.

    Returns:
        A float32 image of the shape `sampling.shape`.

    >>> image = np.array([[[0, 10, 20, 30]]], np.float32)
    >>> shifted = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0.5]])  # half a voxel along the last axis
    >>> sample_image(image, Sampling((1, 1, 3), shifted)).ravel().tolist()
    [5.0, 15.0, 25.0]
    """
    if order not in (1, 3):
        raise ValueError(f"order must be 1 (linear) or 3 (cubic), got {order}")
    if knots is not None and not is_fused(knots):
        return map_intensity(sample_image(array, sampling, order, None, outside), knots)
    device, source = as_volume(array, IMAGE_TYPES, "float32")
    if separated := sampling.separate(source.shape):
        (lines, strides), out = separated, device.xp.empty(sampling.shape, np.float32)
        table = linear_table if order == 1 else spline_table
        apply_tables(device, source, list(map(table, lines, source.shape)), knots, out, strides)
        return out
    if order == 3:
        return sample_spline(spline_coefficients(source), sampling, knots, outside)
    return _sample_oblique(device, source, sampling, 1, knots, outside)


def spline_coefficients(array: Array) -> Array:
    """The cubic B-spline through a volume's voxels, with mirrored edges. Each depends on those within 16 voxels."""
    device, source = as_volume(array, IMAGE_TYPES, "float32")
    out, strides = device.xp.empty(source.shape, np.float32), (source.shape[1] * source.shape[2], source.shape[2], 1)
    apply_tables(device, source, list(map(coefficient_table, source.shape)), None, out, strides)
    return out


def sample_spline(coefficients: Array, sampling: Sampling, knots: Knots | None = None, outside: float = 0.0) -> Array:
    """As `sample_image` of order 3, from `spline_coefficients`."""
    if knots is not None and not is_fused(knots):
        return map_intensity(sample_spline(coefficients, sampling, None, outside), knots)
    return _sample_oblique(*as_volume(coefficients, (), "float32"), sampling, 3, knots, outside)


def _sample_oblique(
    device: Device, source: Array, sampling: Sampling, order: int, knots: Knots | None, outside: float
) -> Array:
    out, teams = device.xp.empty(sampling.shape, np.float32), device.teams(sampling.shape[0] * sampling.shape[1])
    position, rest = sampling.fixed_point(device, teams), (np.float32(outside), ramps(knots), out)
    if order == 1 and (places := row_places(device, source, teams, out.shape[2])) is not None:
        device.launch(_oblique_packs, teams, source, position, places, *rest)
    else:
        device.launch(_oblique, teams, source, *position, order, *rest)
    return out


@cpu_kernel
def _oblique_packs(crew: Crew, source: Array, position: Any, room: Array, outside: Any, curve: Any, out: Array) -> None:
    """The last pack of a row overlaps the one before it."""
    places = room[team(crew)]
    for task in share(crew, out.shape[0] * out.shape[1]):
        z, y = task // out.shape[1], task % out.shape[1]
        row = out[z, y]
        place_row(crew, position[0], position[1], position[2], z, y, places)
        for start in range(0, row.size, CELL_PACK):
            first = min(start, row.size - CELL_PACK)
            left = blend_cells(source, places, first, row)
            while left:
                at, left = np.uint64(first + lowest_bit(left)), left & (left - np.uint64(1))
                k, j, i = places[0, at], places[1, at], places[2, at]
                row[at] = trilinear(source, k, j, i) if is_inside(source.shape, k, j, i) else outside
        for x in lanes(row.size):
            row[x] = apply_ramps(row[x], curve)


@kernel
def _oblique(
    crew: Crew, source: Array, matrix: Any, slices: Array, warp: Any, order: int, outside: Any, curve: Any, out: Array
) -> None:
    for task in share(crew, out.shape[0] * out.shape[1]):
        z, y = task // out.shape[1], task % out.shape[1]
        row = out[z, y]
        start_row(crew, warp, z, y)
        for x in lanes(row.size):
            k, j, i = locate(crew, matrix, slices, warp, z, y, np.int64(x))
            if not is_inside(source.shape, k, j, i):
                row[x] = outside
            elif order == 1:
                row[x] = trilinear(source, k, j, i)
            else:
                row[x] = _tricubic(source, k, j, i)
        for x in lanes(row.size):
            row[x] = apply_ramps(row[x], curve)


def _reflect(index: Any, count: int) -> Any:
    index = abs(index)
    return np.uint32(min(abs(min(index, 2 * count - 2 - index)), count - 1))


def _spline(position: Any, count: int) -> tuple[Any, Any]:
    """The four coefficients around a position, and their weights."""
    base, t = position >> FRACTION, fraction(position)
    u, sixth, half = np.float32(1) - t, np.float32(1 / 6), np.float32(0.5)
    weights = (
        u * u * u * sixth,
        np.float32(2 / 3) - t * t + t * t * t * half,
        np.float32(2 / 3) - u * u + u * u * u * half,
        t * t * t * sixth,
    )
    before, after = _reflect(base - 1, count), _reflect(base + 2, count)
    return (before, _reflect(base, count), _reflect(base + 1, count), after), weights


def _spline_row(row: Array, x: Any, w: Any) -> Any:
    near = w[0] * np.float32(row[x[0]]) + w[1] * np.float32(row[x[1]])
    return near + w[2] * np.float32(row[x[2]]) + w[3] * np.float32(row[x[3]])


def _spline_plane(plane: Array, y: Any, wy: Any, x: Any, wx: Any) -> Any:
    near = wy[0] * _spline_row(plane[y[0]], x, wx) + wy[1] * _spline_row(plane[y[1]], x, wx)
    return near + wy[2] * _spline_row(plane[y[2]], x, wx) + wy[3] * _spline_row(plane[y[3]], x, wx)


def _tricubic(coefficients: Array, k: Any, j: Any, i: Any) -> Any:
    z, wz = _spline(k, coefficients.shape[0])
    y, wy = _spline(j, coefficients.shape[1])
    x, wx = _spline(i, coefficients.shape[2])
    total = np.float32(0)
    for t in range(4):
        total += wz[t] * _spline_plane(coefficients[z[t]], y, wy, x, wx)
    return total
