"""Bicubic height fields: which voxels lie under one, and how far points are from it.

A patch has its own frame, in millimetres. It covers |x| ≤ half[0] and |y| ≤ half[1], and its height z is the
polynomial whose coefficient of (x / half[0])**i × (y / half[1])**j is `powers[i, j]`.
"""

import math
from typing import Any

import numpy as np

from .backend.device import as_volume, device_of
from .backend.vocabulary import Array, Crew, items, kernel, lanes, share
from .registration.pyramid import floats
from .resampling.sampling import project

UNDER, BEYOND = 1, 2
_STARTS = 12
"""The search for a point's nearest place starts from straight above it, and from the nearest of this many squared
samples.
"""
_STEPS = 40
_SETTLED_MM = 1e-3


def under_patch(mask: Array, into_frame: Array, half: Array, powers: Array) -> Array:
    """Classify the voxels of a mask: `UNDER` the patch, `BEYOND` its rim but lower than the rim, or else 0.

    `into_frame` is the 3×4 matrix from an index to the patch's frame.
    """
    device, source = as_volume(mask, ("uint8",), "uint8")
    matrix = np.asarray(into_frame) / np.array([*half, 1])[:, None]
    out, rows = device.xp.empty_like(source), source.shape[0] * source.shape[1]
    tables = (device.xp.asarray(np.ravel(table).astype(np.float32)) for table in (matrix, powers))
    device.launch(_under, device.teams(rows), source, *tables, out)
    return out


def patch_distances(points: Array, half: Array, powers: Array) -> Array:
    """The distance in mm of each row of x, y and z from the patch, as float32. It is negative unless the point is under
    it.
    """
    device = device_of(points)
    points, out = device.xp.ascontiguousarray(points, dtype=np.float32), device.xp.empty(len(points), np.float32)
    u, v = np.meshgrid(*[np.linspace(-1, 1, _STARTS)] * 2)
    starts = np.reshape([u * half[0], v * half[1], np.polynomial.polynomial.polyval2d(u, v, powers)], (3, -1))
    tables = (device.xp.asarray(table.astype(np.float32)) for table in (np.ravel(powers), starts))
    if len(out):
        device.launch(_distances, device.teams(len(out) // 128 + 1), points, floats(*half), *tables, out)
    return out


def _cubic(a: Any, b: Any, c: Any, d: Any, t: Any) -> tuple[Any, Any]:
    return a + t * (b + t * (c + t * d)), b + t * (np.float32(2) * c + t * np.float32(3) * d)


def height_at(p: Array, u: Any, v: Any) -> tuple[Any, Any, Any]:
    """The height, and its derivatives by u and v."""
    a, b = _cubic(p[0], p[1], p[2], p[3], v), _cubic(p[4], p[5], p[6], p[7], v)
    c, d = _cubic(p[8], p[9], p[10], p[11], v), _cubic(p[12], p[13], p[14], p[15], v)
    height, by_u = _cubic(a[0], b[0], c[0], d[0], u)
    return height, by_u, _cubic(a[1], b[1], c[1], d[1], u)[0]


def _inside(t: Any, limit: Any) -> Any:
    t = t if t < limit else limit
    return t if t > -limit else -limit


@kernel
def _under(crew: Crew, mask: Array, matrix: Array, powers: Array, out: Array) -> None:
    depth, height, width = mask.shape
    for task in share(crew, depth * height):
        k, j = task // height, task % height
        given, found = mask[k, j], out[k, j]
        for i in lanes(width):
            u, v, z = project(matrix, np.float32(k), np.float32(j), np.float32(np.int32(i)))
            s, t = _inside(u, np.float32(1)), _inside(v, np.float32(1))
            side = UNDER if (s == u) & (t == v) else BEYOND
            found[i] = side if (given[i] != 0) & (z < height_at(powers, s, t)[0]) else 0


def _descend(powers: Array, half: Any, point: Any, x: Any, y: Any) -> Any:
    """The least squared distance near a place on the patch, by Gauss-Newton steps that are halved until they gain."""
    one, zero = np.float32(1), np.float32(0)
    best, step_x, step_y = np.float32(np.inf), zero, zero
    for _ in range(_STEPS):
        s, t = _inside(x + step_x, half[0]), _inside(y + step_y, half[1])
        z, p, q = height_at(powers, s / half[0], t / half[1])
        dx, dy, dz = point[0] - s, point[1] - t, point[2] - z
        square = dx * dx + dy * dy + dz * dz
        if square < best:
            best, x, y, p, q = square, s, t, p / half[0], q / half[1]
            pull_x, pull_y = dx + dz * p, dy + dz * q
            is_held_x, is_held_y = abs(x) >= half[0] and pull_x * x > zero, abs(y) >= half[1] and pull_y * y > zero
            p, pull_x = (zero, zero) if is_held_x else (p, pull_x)
            q, pull_y = (zero, zero) if is_held_y else (q, pull_y)
            along = (p * pull_x + q * pull_y) / (one + p * p + q * q)
            step_x, step_y = pull_x - p * along, pull_y - q * along
        else:
            step_x, step_y = step_x * np.float32(0.5), step_y * np.float32(0.5)
        if abs(step_x) + abs(step_y) < np.float32(_SETTLED_MM):
            break
    return best


@kernel
def _distances(crew: Crew, points: Array, half: Any, powers: Array, starts: Array, out: Array) -> None:
    for n in items(crew, out.size):
        x, y, z = point = points[n, 0], points[n, 1], points[n, 2]
        least, nearest = np.float32(np.inf), 0
        for m in range(starts.shape[1]):
            dx, dy, dz = starts[0, m] - x, starts[1, m] - y, starts[2, m] - z
            square = dx * dx + dy * dy + dz * dz
            if square < least:
                least, nearest = square, m
        for start in range(2):
            s, t = (x, y) if start else (starts[0, nearest], starts[1, nearest])
            square = _descend(powers, half, point, s, t)
            least = square if square < least else least
        is_under = abs(x) <= half[0] and abs(y) <= half[1] and z < height_at(powers, x / half[0], y / half[1])[0]
        out[n] = np.float32(math.sqrt(least)) if is_under else -np.float32(math.sqrt(least))
