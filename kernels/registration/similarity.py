"""Similarity measures of two volumes under a rigid pose, with their first and second derivatives.

Derivatives are with respect to a small motion of the points before the pose is applied: a rotation vector in radians
about their centre, then a shift in millimetres. Sums are integers, or are taken over fixed blocks of points, so the
number of threads changes no result.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..backend.device import device_of, scratch, to_host
from ..backend.vocabulary import Array, Crew, atomic_add, dot, items, kernel, lanes, share, sync, team
from ..resampling.sampling import project
from .points import Points, fetch, interpolate, teams_for
from .pyramid import Level, Window, floats

BLOCK = 128
SUBDIVISIONS = 4
"""The Parzen window is a cubic B-spline, taken as linear between this many knots in each bin."""
MAX_POINTS = 2**22
_FRACTION_BITS = 16
_COUNT_SHIFT = 40
_POINTS_AHEAD = 8
_FLOOR = 1e-4
"""This share of the variance always counts as unexplained, so that equal volumes have a finite similarity."""
_GPU_HISTOGRAMS = 32


@dataclass(frozen=True)
class Similarity:
    """On the host, in float64, with one entry along the first axis for each pose."""

    value: Array
    """In nats. Higher is more alike."""
    gradient: Array
    curvature: Array
    """A positive semi-definite estimate of minus the Hessian."""
    count: Array
    """The number of points that were used."""


def correlation(points: Points, moving: Level, poses: Array, window: Window, reach: float = np.inf) -> Similarity:
    """-log(1 - r²) / 2 for the correlation r, with the sign of r, at many poses in one launch.

    That is the mutual information of jointly Gaussian values, and its Gauss-Newton step is the one of a
    least-squares fit with a free gain and offset. Points more than `reach` voxels outside `moving` are left out.
    """
    device, matrices = device_of(points.rows), points.into(moving, poses)
    teams, blocks = teams_for(device, len(points) * len(matrices)), -(-len(points) // BLOCK)
    pairs, sums = _pairs(9), device.xp.empty((len(matrices), blocks, 45), np.float32)
    arguments = (points.rows, moving.array, device.xp.asarray(matrices), floats(*window, reach))
    device.launch(_correlate, teams, *arguments, device.xp.asarray(pairs), scratch(device, teams, 9 * BLOCK), sums)
    gram = _symmetric(to_host(sums.sum(axis=1, dtype=np.float64)), 9)
    count, totals = gram[:, 8, 8], gram[:, 8, :8]
    c = gram[:, :8, :8] - totals[:, :, None] * totals[:, None, :] / np.maximum(count, 1)[:, None, None]
    floor = 1e-6 * np.maximum(count, 1) * (window[1] - window[0]) ** 2
    mm, ff, mf = np.maximum(c[:, 6, 6], floor), np.maximum(c[:, 7, 7], floor), c[:, 6, 7]
    gain = mf / mm
    residual = np.maximum(ff - gain * mf, 0) + _FLOOR * ff
    jm, jf, sign = c[:, :6, 6], c[:, :6, 7], np.sign(mf)
    gradient = (sign * gain / residual)[:, None] * (jf - gain[:, None] * jm)
    projected = c[:, :6, :6] - jm[:, :, None] * jm[:, None, :] / mm[:, None, None]
    curvature = (gain**2 / residual)[:, None, None] * projected
    return Similarity(sign * np.log((1 + _FLOOR) * ff / residual) / 2, gradient, curvature, count)


def coefficient(value: float) -> float:
    """The correlation r, from the `value` that `correlation` returns."""
    return float(np.sign(value) * np.sqrt(min((1 + _FLOOR) * -np.expm1(-2 * abs(value)), 1)))


def mutual_information(points: Points, moving: Level, pose: Array, window: Window, bins: int) -> Similarity:
    """Mattes' mutual information at one pose: plain bins for fixed values, a Parzen window for moving ones.

    The curvature is the sum of the outer products of the points' gradients, as in Berndt, Hall, Hall and Hausman.
    """
    if not 0 < len(points) <= MAX_POINTS:
        raise ValueError(f"mutual information takes 1 to {MAX_POINTS:,} points, got {len(points):,}")
    device, matrix = device_of(points.rows), points.into(moving, pose)
    xp, count, knots = device.xp, len(points), bins * SUBDIVISIONS
    teams, matrix = teams_for(device, count), xp.asarray(matrix[0])
    scale = (*floats(*window, knots / (window[1] - window[0])), bins)
    slopes, cells = xp.empty((count, 3), np.float32), xp.empty(count, np.int64)
    copies = xp.zeros((min(teams, _GPU_HISTOGRAMS), bins * knots), np.int64)
    device.launch(_joint_histogram, teams, points.rows, moving.array, matrix, scale, slopes, cells, copies)
    packed = to_host(copies.sum(axis=0)).reshape(bins, knots)
    upper = (packed & ((1 << _COUNT_SHIFT) - 1)) / (1 << _FRACTION_BITS)
    parzen = _parzen(bins)
    joint = (((packed >> _COUNT_SHIFT) - upper) @ parzen[:-1] + upper @ parzen[1:]) / count + 1e-12
    pointwise = np.log(joint / joint.sum(axis=0) / joint.sum(axis=1, keepdims=True))
    scores = xp.asarray((pointwise @ np.diff(parzen, axis=0).T * scale[2]).astype(np.float32).ravel())
    sums = xp.empty((-(-count // BLOCK), 28), np.float32)
    arguments = (points.rows, matrix, slopes, cells, scores, xp.asarray(_pairs(7)))
    device.launch(_score, teams, *arguments, scratch(device, teams, 9 * BLOCK), sums)
    gram = _symmetric(to_host(sums.sum(axis=0, dtype=np.float64))[None] / count, 7)
    return Similarity((joint * pointwise).sum()[None], gram[:, 6, :6], gram[:, :6, :6], np.array([count], float))


@cache
def _parzen(bins: int) -> Array:
    """For a value on each knot, the weight that the Parzen window gives each bin."""
    distance = np.abs(np.arange(bins * SUBDIVISIONS + 1)[:, None] / SUBDIVISIONS - np.arange(-1, bins + 2))
    return np.where(distance < 1, 2 / 3 - distance**2 + distance**3 / 2, np.maximum(2 - distance, 0) ** 3 / 6)


@cache
def _pairs(columns: int) -> Array:
    """Where the two columns of each product start in a team's scratch memory."""
    return np.ascontiguousarray(np.transpose(np.triu_indices(columns)) * BLOCK, np.int64)


def _symmetric(products: Array, columns: int) -> Array:
    first, second = _pairs(columns).T // BLOCK
    places = np.empty((columns, columns), int)
    places[first, second] = places[second, first] = range(len(first))
    return products[:, places]


def _put_motion(columns: Array, n: Any, point: Array, m: Array, dk: Any, dj: Any, di: Any) -> None:
    """Convert a gradient along the moving array's axes into the derivatives for the six rigid motions."""
    gx, gy = m[0] * dk + m[4] * dj + m[8] * di, m[1] * dk + m[5] * dj + m[9] * di
    gz, x, y, z = m[2] * dk + m[6] * dj + m[10] * di, point[0], point[1], point[2]
    columns[n], columns[n + BLOCK], columns[n + 2 * BLOCK] = y * gz - z * gy, z * gx - x * gz, x * gy - y * gx
    columns[n + 3 * BLOCK], columns[n + 4 * BLOCK], columns[n + 5 * BLOCK] = gx, gy, gz


def _multiply(columns: Array, pairs: Array, sums: Array) -> None:
    sync()
    for p in lanes(sums.size):
        sums[p] = dot(columns, pairs[p, 0], columns, pairs[p, 1], BLOCK)
    sync()


def _near(position: Any, count: int, reach: Any) -> bool:
    return (position >= -reach) & (position <= np.float32(count - 1) + reach)


@kernel
def _correlate(
    crew: Crew, rows: Array, moving: Array, matrices: Array, limits: Any, pairs: Array, tables: Array, sums: Array
) -> None:
    """A task is a block of points at one pose. Its columns are the six motions, both values, and 1."""
    columns, reach = tables[team(crew)], limits[2]
    depth, height, width = moving.shape
    for task in share(crew, sums.shape[0] * sums.shape[1]):
        pose, block = task // sums.shape[1], task % sums.shape[1]
        m = matrices[pose]
        for lane in lanes(BLOCK):
            n = np.int64(lane)
            point = rows[min(block * BLOCK + n, rows.shape[0] - 1)]
            at = project(m, point[0], point[1], point[2])
            near = _near(at[0], depth, reach) & _near(at[1], height, reach) & _near(at[2], width, reach)
            w = np.float32(1) if near & (block * BLOCK + n < rows.shape[0]) else np.float32(0)
            value, dk, dj, di = interpolate(moving, at, limits)
            _put_motion(columns, n, point, m, dk * w, dj * w, di * w)
            columns[n + 6 * BLOCK], columns[n + 7 * BLOCK], columns[n + 8 * BLOCK] = value * w, point[3] * w, w
        _multiply(columns, pairs, sums[pose, block])


@kernel
def _joint_histogram(
    crew: Crew, rows: Array, moving: Array, m: Array, scale: Any, slopes: Array, cells: Array, copies: Array
) -> None:
    """A counter holds the points between two knots and, in its low bits, the sum of their fractions."""
    low, _, per_value, bins = scale
    counts, knots = copies[team(crew) % copies.shape[0]], bins * SUBDIVISIONS
    for n in items(crew, rows.shape[0]):
        point, slope, ahead = rows[n], slopes[n], rows[min(n + _POINTS_AHEAD, rows.shape[0] - 1)]
        fetch(moving, project(m, ahead[0], ahead[1], ahead[2]))
        value, slope[0], slope[1], slope[2] = interpolate(moving, project(m, point[0], point[1], point[2]), scale)
        place = np.int64((value - low) * per_value * np.float32(1 << _FRACTION_BITS))
        row = max(min(np.int64((point[3] - low) * per_value) // SUBDIVISIONS, bins - 1), 0)
        cells[n] = (row * knots << _FRACTION_BITS) + max(min(place, (knots << _FRACTION_BITS) - 1), 0)
    # Apart from the loop above, whose cache misses overlap only while no atomic comes between them.
    for n in items(crew, rows.shape[0]):
        fraction = cells[n] & ((1 << _FRACTION_BITS) - 1)
        atomic_add(counts, cells[n] >> _FRACTION_BITS, (1 << _COUNT_SHIFT) + fraction)


@kernel
def _score(
    crew: Crew,
    rows: Array,
    m: Array,
    slopes: Array,
    cells: Array,
    scores: Array,
    pairs: Array,
    tables: Array,
    sums: Array,
) -> None:
    """A task is a block of points. Its columns are what each of the six motions does to the metric, and 1."""
    columns = tables[team(crew)]
    for block in share(crew, sums.shape[0]):
        for lane in lanes(BLOCK):
            n = np.int64(lane)
            at = np.uint64(min(block * BLOCK + n, rows.shape[0] - 1))
            w = scores[cells[at] >> _FRACTION_BITS] if block * BLOCK + n < rows.shape[0] else np.float32(0)
            _put_motion(columns, n, rows[at], m, slopes[at, 0] * w, slopes[at, 1] * w, slopes[at, 2] * w)
            columns[n + 6 * BLOCK] = 1
        _multiply(columns, pairs, sums[block])
