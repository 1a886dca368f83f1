"""Image resampling. Reorientation, cropping, interpolation and the HU map are one pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend.device import Device, as_volume, get_threads, scratch
from ..backend.vocabulary import Array, Crew, dot, kernel, lanes, prefetch, share, sync, team
from .intensity import IMAGE_TYPES, Knots, apply_ramps, ramps
from .sampling import (
    FRACTION,
    ONE,
    PREFILTER_TAPS,
    SPLINE_TAPS,
    Sampling,
    Shape,
    cell,
    coefficient_table,
    linear_table,
    locate,
    spline_table,
)

_RING_VOXELS = 200_000
"""About what a core's second-level cache holds."""
_ROWS_AHEAD = 4


def resample(array: Array, shape: Sequence[int], order: int = 1) -> Array:
    """Resample a volume to `shape` over the same extent, as float32.

    Order 1 is linear, as torch's `interpolate(align_corners=False)`. Order 3 is the interpolating cubic
    B-spline with mirrored edges, as SimpleITK's `sitkBSpline`. Neither smooths before it shrinks.

    >>> half = resample(ct, (60, 256, 256))
    """
    _, source = as_volume(array, IMAGE_TYPES, "float32")
    return sample_image(source, Sampling.same_extent(source.shape, shape), order)


def sample_image(
    array: Array, sampling: Sampling, order: int = 1, knots: Knots | None = None, outside: float = 0.0
) -> Array:
    """Interpolate a volume on any grid and map the values through `knots`, as float32.

    The source reaches half a voxel past its outer voxel centres. Beyond that its value is `outside`.
    """
    if order not in (1, 3):
        raise ValueError(f"order must be 1 (linear) or 3 (cubic), got {order}")
    device, source = as_volume(array, IMAGE_TYPES, "float32")
    if separated := sampling.separate(source.shape):
        (lines, strides), out = separated, device.xp.empty(sampling.shape, np.float32)
        table = linear_table if order == 1 else spline_table
        _filter(device, source, list(map(table, lines, source.shape)), knots, out, strides)
        return out
    if order == 3:
        return sample_spline(spline_coefficients(source), sampling, knots, outside)
    return _sample_oblique(device, source, sampling, 1, knots, outside)


def spline_coefficients(array: Array) -> Array:
    """The cubic B-spline through a volume's voxels, with mirrored edges. Each depends on those within 16 voxels."""
    device, source = as_volume(array, IMAGE_TYPES, "float32")
    out, strides = device.xp.empty(source.shape, np.float32), (source.shape[1] * source.shape[2], source.shape[2], 1)
    _filter(device, source, list(map(coefficient_table, source.shape)), None, out, strides)
    return out


def sample_spline(coefficients: Array, sampling: Sampling, knots: Knots | None = None, outside: float = 0.0) -> Array:
    """As `sample_image` of order 3, from `spline_coefficients`."""
    return _sample_oblique(*as_volume(coefficients, (), "float32"), sampling, 3, knots, outside)


def _sample_oblique(
    device: Device, source: Array, sampling: Sampling, order: int, knots: Knots | None, outside: float
) -> Array:
    out, position = device.xp.empty(sampling.shape, np.float32), sampling.fixed_point(device.xp)
    teams = device.teams(out.shape[0] * out.shape[1])
    device.launch(_oblique, teams, source, *position, order, np.float32(outside), ramps(knots), out)
    return out


def _filter(
    device: Device,
    source: Array,
    tables: list[tuple[Array, Array]],
    knots: Knots | None,
    out: Array,
    strides: Shape,
) -> None:
    """Apply one table along each axis of the source."""
    xp = device.xp
    (z_first, z_weights), (y_first, y_weights), (x_first, x_weights) = tables
    taps = z_weights.shape[1]
    left, width = int(x_first.min()), int(np.ptp(x_first)) + taps
    if device.is_gpu:
        band, run = 2, 4 * taps
        teams = device.teams(-(-len(z_first) // run) * -(-len(y_first) // band))
    else:  # the work is even, so each thread takes one slab
        teams = get_threads()
        band = min(max(_RING_VOXELS // (taps * len(x_first)), 1), len(y_first))
        run = -(-len(z_first) // teams)
    device.launch(
        _separable,
        teams,
        source,
        xp.asarray(z_first),
        xp.asarray(z_weights.astype(np.float32)),
        xp.asarray(y_first),
        xp.asarray(y_weights.astype(np.float32)),
        xp.asarray((x_first - left).astype(np.uint32)),
        xp.asarray(x_weights.astype(np.float32).ravel()),
        (left, min(left + width, source.shape[2]), run, band),
        ramps(knots),
        scratch(device, teams, width),
        scratch(device, teams * (taps + 1), band * len(x_first)).reshape(teams, taps + 1, -1),
        out.reshape(-1),
        strides,
    )


@kernel
def _separable(
    crew: Crew,
    source: Array,
    z_first: Array,
    z_weights: Array,
    y_first: Array,
    y_weights: Array,
    x_first: Array,
    x_weights: Array,
    limits: tuple[int, int, int, int],
    curve: Any,
    lines: Array,
    rings: Array,
    out: Array,
    strides: Shape,
) -> None:
    """A task is a band of rows through a run of planes.

    Each source plane is resampled in-plane once, into a ring that stays in cache; output planes blend the
    ring.
    """
    left, right, run, band = limits
    line, ring = lines[team(crew)], rings[team(crew)]
    taps, width = z_weights.shape[1], x_first.size
    bands = (y_first.size + band - 1) // band
    for task in share(crew, (z_first.size + run - 1) // run * bands):
        top, start = task % bands * band, task // bands * run
        rows = min(band, y_first.size - top)
        held = -taps
        for z in range(start, min(start + run, z_first.size)):
            first = z_first[z]
            for k in range(first, first + taps):
                if k < held or k >= held + taps:
                    plane = source[min(k, source.shape[0] - 1)]
                    for y in range(rows):
                        _blend_rows(plane, y_first[top + y], y_weights[top + y], left, right, line)
                        _fetch_rows(
                            plane, y_first[min(top + y + _ROWS_AHEAD, y_first.size - 1)] + taps - 2, left, right
                        )
                        sync()
                        _gather(line, x_first, x_weights, taps, ring[k & (taps - 1)][y * width :])
                        sync()
            held = first
            joined = rows if strides[1] == width and strides[2] == 1 else 1
            for y in range(0, rows, joined):
                part = out[z * strides[0] + (top + y) * strides[1] :]
                _blend_planes(ring, first, y * width, joined * width, z_weights[z], curve, part, strides[2])
            sync()


def _blend_rows(plane: Array, first: int, weights: Array, left: int, right: int, line: Array) -> None:
    last = plane.shape[0] - 1
    if weights.size == 2:
        a, b = plane[first][left:right], plane[min(first + 1, last)][left:right]
        wa, wb = weights[0], weights[1]
        for x in lanes(a.size):
            line[x] = wa * np.float32(a[x]) + wb * np.float32(b[x])
        return
    for x in lanes(right - left):
        line[x] = 0
    for t in range(0, weights.size, 4):
        a, b = plane[min(first + t, last)][left:right], plane[min(first + t + 1, last)][left:right]
        c, d = plane[min(first + t + 2, last)][left:right], plane[min(first + t + 3, last)][left:right]
        wa, wb, wc, wd = weights[t], weights[t + 1], weights[t + 2], weights[t + 3]
        for x in lanes(a.size):
            near = wa * np.float32(a[x]) + wb * np.float32(b[x])
            line[x] += near + wc * np.float32(c[x]) + wd * np.float32(d[x])


def _fetch_rows(plane: Array, first: int, left: int, right: int) -> None:
    """Let two rows arrive from memory while the present one is gathered."""
    for j in range(first, min(first + 2, plane.shape[0])):
        for x in range(left, right, 32):
            prefetch(plane[j], x)


def _gather(line: Array, first: Array, weights: Array, taps: int, row: Array) -> None:
    if taps == 2:
        for x in lanes(first.size):
            row[x] = dot(line, first[x], weights, np.int64(x) * 2, 2)
    elif taps == SPLINE_TAPS:
        for x in lanes(first.size):
            row[x] = dot(line, first[x], weights, np.int64(x) * SPLINE_TAPS, SPLINE_TAPS)
    else:
        for x in lanes(first.size):
            row[x] = dot(line, first[x], weights, np.int64(x) * PREFILTER_TAPS, PREFILTER_TAPS)


def _blend_planes(
    ring: Array, first: int, at: int, count: int, weights: Array, curve: Any, out: Array, stride: int
) -> None:
    wrap = weights.size - 1
    a, b = ring[first & wrap][at:], ring[(first + 1) & wrap][at:]
    wa, wb = weights[0], weights[1]
    if weights.size > 2:
        total = ring[weights.size]
        for x in lanes(count):
            total[x] = 0
        for t in range(0, weights.size, 4):
            a, b = ring[(first + t) & wrap][at:], ring[(first + t + 1) & wrap][at:]
            c, d = ring[(first + t + 2) & wrap][at:], ring[(first + t + 3) & wrap][at:]
            wa, wb, wc, wd = weights[t], weights[t + 1], weights[t + 2], weights[t + 3]
            for x in lanes(count):
                total[x] += wa * a[x] + wb * b[x] + wc * c[x] + wd * d[x]
        a, b, wa, wb = total, total, np.float32(1), np.float32(0)
    if stride == 1:
        for x in lanes(count):
            out[x] = apply_ramps(wa * a[x] + wb * b[x], curve)
    else:
        for x in lanes(count):
            out[np.uint64(np.int64(x) * stride)] = apply_ramps(wa * a[x] + wb * b[x], curve)


@kernel
def _oblique(
    crew: Crew, source: Array, matrix: Any, slices: Array, order: int, outside: Any, curve: Any, out: Array
) -> None:
    for task in share(crew, out.shape[0] * out.shape[1]):
        z, y = task // out.shape[1], task % out.shape[1]
        row = out[z, y]
        for x in lanes(row.size):
            inside, k, j, i = locate(matrix, slices, source.shape, z, y, np.int64(x))
            if not inside:
                row[x] = outside
            elif order == 1:
                row[x] = _trilinear(source, k, j, i)
            else:
                row[x] = _tricubic(source, k, j, i)
        for x in lanes(row.size):
            row[x] = apply_ramps(row[x], curve)


def _fraction(position: Any) -> Any:
    return np.float32(position & (ONE - 1)) * np.float32(1 / ONE)


def _lerp(a: Any, b: Any, t: Any) -> Any:
    return np.float32(a) + (np.float32(b) - np.float32(a)) * t


def _trilinear(source: Array, k: Any, j: Any, i: Any) -> Any:
    z0, z1, dz = cell(k, source.shape[0])
    y0, y1, dy = cell(j, source.shape[1])
    x0, x1, dx = cell(i, source.shape[2])
    tx, ty = _fraction(dx), _fraction(dy)
    a, b = (
        _lerp(source[z0, y0, x0], source[z0, y0, x1], tx),
        _lerp(source[z0, y1, x0], source[z0, y1, x1], tx),
    )
    c, d = (
        _lerp(source[z1, y0, x0], source[z1, y0, x1], tx),
        _lerp(source[z1, y1, x0], source[z1, y1, x1], tx),
    )
    return _lerp(_lerp(a, b, ty), _lerp(c, d, ty), _fraction(dz))


def _reflect(index: Any, count: int) -> Any:
    index = abs(index)
    return np.uint32(min(abs(min(index, 2 * count - 2 - index)), count - 1))


def _spline(position: Any, count: int) -> tuple[Any, Any]:
    """The four coefficients around a position, and their weights."""
    base, t = position >> FRACTION, _fraction(position)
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
