"""Keep a displacement field smooth and free of folds while it follows the images.

Fields are float32 of the shape (3, z, y, x), in node spacings along z, y and x.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.device import device_of
from ..backend.vocabulary import Array, Crew, kernel, lanes, share
from .pyramid import floats

_DAMPING = np.float32(1e-3)
_SWEEPS, _RADIUS = 20, 0.98
"""Chebyshev's weights are chosen for this spectral radius. Nearer to 1 it needs more sweeps, or steps overshoot."""
_ROUNDS_PER_WAIT, _MOST_ROUNDS = 4, 400


@dataclass(frozen=True)
class Springs:
    """What holds neighbouring nodes together."""

    stiffness: float
    sliding: float
    """Beyond this strain they give way, as in total variation, so that organs can slide past each other."""
    bending: float
    """They rest in this share of the smoothed field. At 0 they resist all strain, and at 1 only its changes."""
    bulk: float = 0
    """The share of solid tissue's change in volume that each step adds to its pressure. Above 1, steps oscillate."""
    swelling: float = 0.1
    """Solid tissue yields once its volume has changed by more than this share."""


def step(field: Array, terms: Array, springs: Springs, pressure: Array, scale: float = 1) -> Array:
    """The field after one Gauss-Newton step on `Matcher.measure`'s terms, by Jacobi sweeps with Chebyshev's weights.

    `pressure` has a value for each node. It starts at 0, and each step adds to it where solid tissue has swollen.
    `scale` is the factor by which the pose changes volumes.
    """
    device = device_of(field)
    xp, teams = device.xp, device.teams(field.shape[1] * field.shape[2])
    rest, spare = xp.empty_like(field), xp.empty_like(field)
    device.launch(_blur, teams, field, (1, 0, 0), np.float32(1), rest)
    device.launch(_blur, teams, rest, (0, 1, 0), np.float32(1), spare)
    device.launch(_blur, teams, spare, (0, 0, 1), np.float32(springs.bending), rest)
    system = xp.empty((*field.shape[1:], 15), np.float32)
    device.launch(_press, teams, field, terms, floats(springs.bulk, springs.swelling**-2, scale), pressure)
    device.launch(
        _assemble, teams, field, terms, rest, pressure, floats(springs.stiffness, springs.sliding**-2), system
    )
    current, previous, weight = field.copy(), field.copy(), 1.0
    for sweep in range(_SWEEPS):
        device.launch(_sweep, teams, system, current, np.float32(weight), previous)
        current, previous, weight = previous, current, 1 / (1 - _RADIUS**2 * (weight if sweep else 2) / 4)
    return current


def unfolded(field: Array, least: float) -> Array:
    """Smooth a field where it shrinks a cell's corner to under `least` of its volume, until it does so nowhere."""
    device = device_of(field)
    xp, teams = device.xp, device.teams(field.shape[1] * field.shape[2])
    volumes, spare, field = xp.empty(field.shape[1:], np.float32), xp.empty_like(field), field.copy()
    for n in range(_MOST_ROUNDS):
        device.launch(_measure_corners, teams, field, volumes)
        if n % _ROUNDS_PER_WAIT == 0 and float(volumes.min()) >= least:
            break
        device.launch(_relax, teams, field, volumes, np.float32(1.5 * least), spare)
        field, spare = spare, field
    return field


def refined(field: Array, shape: tuple[int, int, int]) -> Array:
    """The same displacements on a lattice with the same first node and half the spacing."""
    device = device_of(field)
    out = device.xp.empty((3, *shape), np.float32)
    device.launch(_refine, device.teams(shape[0] * shape[1]), field, out)
    return out


def _around(index: Any, count: int) -> tuple[Any, Any, Any]:
    """The nodes before, at and after an index. At an edge, the node stands in for its missing neighbour."""
    index = np.int64(index)
    return np.uint64(max(index - 1, 0)), np.uint64(index), np.uint64(min(index + 1, count - 1))


def _difference(field: Array, a: Any, b: Any) -> tuple[Any, Any, Any]:
    z, y = (
        field[0, a[0], a[1], a[2]] - field[0, b[0], b[1], b[2]],
        field[1, a[0], a[1], a[2]] - field[1, b[0], b[1], b[2]],
    )
    return z, y, field[2, a[0], a[1], a[2]] - field[2, b[0], b[1], b[2]]


def _neighbour(zs: Any, ys: Any, xs: Any, side: int) -> tuple[Any, Any, Any]:
    z = zs[0] if side == 0 else zs[2] if side == 1 else zs[1]
    y = ys[0] if side == 2 else ys[2] if side == 3 else ys[1]
    return z, y, xs[0] if side == 4 else xs[2] if side == 5 else xs[1]


def _tap(part: Array, z: int, y: int, x: Any, direction: Any, n: int) -> Any:
    k, j = min(max(z + n * direction[0], 0), part.shape[0] - 1), min(max(y + n * direction[1], 0), part.shape[1] - 1)
    return part[np.uint64(k), np.uint64(j), np.uint64(min(max(x + n * direction[2], 0), part.shape[2] - 1))]


@kernel
def _blur(crew: Crew, field: Array, direction: Any, gain: Any, out: Array) -> None:
    """The binomial filter of five taps along one axis."""
    _, depth, height, width = field.shape
    for task in share(crew, 3 * depth * height):
        axis, z, y = task // (depth * height), task // height % depth, task % height
        part = field[axis]
        for lane in lanes(width):
            x = np.int64(lane)
            near = _tap(part, z, y, x, direction, -1) + _tap(part, z, y, x, direction, 1)
            far = _tap(part, z, y, x, direction, -2) + _tap(part, z, y, x, direction, 2)
            out[axis, z, y, x] = (
                (np.float32(6) * part[z, y, x] + np.float32(4) * near + far) * gain * np.float32(1 / 16)
            )


def _slope(field: Array, after: Any, before: Any, axis: int) -> tuple[Any, Any, Any]:
    (z, y, x), per = _difference(field, after, before), np.float32(1) / np.float32(after[axis] - before[axis])
    return z * per, y * per, x * per


def _determinant(a: Any, b: Any, c: Any) -> Any:
    """The Jacobian determinant, from the field's derivatives along z, y and x."""
    one = np.float32(1)
    across = (a[1] * b[2] - a[2] * (b[1] + one)) * c[0] + (a[2] * b[0] - (a[0] + one) * b[2]) * c[1]
    return across + ((a[0] + one) * (b[1] + one) - a[1] * b[0]) * (c[2] + one)


@kernel
def _press(crew: Crew, field: Array, terms: Array, settings: Any, pressure: Array) -> None:
    """Pressure shortens a node's springs, so that solid tissue regains its volume."""
    _, depth, height, width = field.shape
    for task in share(crew, depth * height):
        zs, ys = _around(task // height, depth), _around(task % height, height)
        for lane in lanes(width):
            xs = _around(lane, width)
            z, y, x = zs[1], ys[1], xs[1]
            a, b = _slope(field, (zs[2], y, x), (zs[0], y, x), 0), _slope(field, (z, ys[2], x), (z, ys[0], x), 1)
            excess = settings[2] * _determinant(a, b, _slope(field, (z, y, xs[2]), (z, y, xs[0]), 2)) - np.float32(1)
            pressure[z, y, x] += (
                settings[0] * terms[9, z, y, x] * excess / (np.float32(1) + excess * excess * settings[1])
            )


@kernel
def _assemble(
    crew: Crew, field: Array, terms: Array, rest: Array, pressure: Array, settings: Any, system: Array
) -> None:
    """For each node: its six springs, the inverse of its 3×3 matrix, and its right-hand side."""
    _, depth, height, width = field.shape
    for task in share(crew, depth * height):
        zs, ys = _around(task // height, depth), _around(task % height, height)
        for lane in lanes(width):
            xs = _around(lane, width)
            z, y, x = zs[1], ys[1], xs[1]
            row, own = system[z, y, x], (z, y, x)
            springs = rz = ry = rx = np.float32(0)
            for side in range(6):
                other = _neighbour(zs, ys, xs, side)
                (dz, dy, dx), (pz, py, px) = _difference(field, own, other), _difference(rest, own, other)
                strain = (dz - pz) * (dz - pz) + (dy - py) * (dy - py) + (dx - px) * (dx - px)
                row[side] = spring = settings[0] / np.float32(math.sqrt(np.float32(1) + strain * settings[1]))
                squeeze = (pressure[z, y, x] + pressure[other[0], other[1], other[2]]) * np.float32(0.5)
                pz -= squeeze * (np.float32(z) - np.float32(other[0]))
                py -= squeeze * (np.float32(y) - np.float32(other[1]))
                px -= squeeze * (np.float32(x) - np.float32(other[2]))
                springs, rz, ry, rx = springs + spring, rz + spring * pz, ry + spring * py, rx + spring * px
            damping = _DAMPING * settings[0]
            zz, zy, zx = terms[0, z, y, x] + damping, terms[1, z, y, x], terms[2, z, y, x]
            yy, yx, xx = terms[3, z, y, x] + damping, terms[4, z, y, x], terms[5, z, y, x] + damping
            uz, uy, ux = field[0, z, y, x], field[1, z, y, x], field[2, z, y, x]
            row[12] = rz + zz * uz + zy * uy + zx * ux + terms[6, z, y, x]
            row[13] = ry + zy * uz + yy * uy + yx * ux + terms[7, z, y, x]
            row[14] = rx + zx * uz + yx * uy + xx * ux + terms[8, z, y, x]
            zz, yy, xx = zz + springs, yy + springs, xx + springs
            a, b, c = yy * xx - yx * yx, zx * yx - zy * xx, zy * yx - zx * yy
            over = np.float32(1) / (zz * a + zy * b + zx * c)
            row[6], row[7], row[8] = a * over, b * over, c * over
            row[9], row[10], row[11] = (
                (zz * xx - zx * zx) * over,
                (zy * zx - zz * yx) * over,
                (zz * yy - zy * zy) * over,
            )


def _pulled(part: Array, s: Array, zs: Any, ys: Any, xs: Any) -> Any:
    z, y, x = zs[1], ys[1], xs[1]
    total = s[0] * part[zs[0], y, x] + s[1] * part[zs[2], y, x] + s[2] * part[z, ys[0], x]
    return total + s[3] * part[z, ys[2], x] + s[4] * part[z, y, xs[0]] + s[5] * part[z, y, xs[2]]


@kernel
def _sweep(crew: Crew, system: Array, field: Array, weight: Any, out: Array) -> None:
    """`out` holds the field of the sweep before, and becomes that of the next."""
    _, depth, height, width = field.shape
    for task in share(crew, depth * height):
        zs, ys = _around(task // height, depth), _around(task % height, height)
        for lane in lanes(width):
            xs = _around(lane, width)
            z, y, x = zs[1], ys[1], xs[1]
            s = system[z, y, x]
            a, b = s[12] + _pulled(field[0], s, zs, ys, xs), s[13] + _pulled(field[1], s, zs, ys, xs)
            c = s[14] + _pulled(field[2], s, zs, ys, xs)
            uz, uy, ux = (
                s[6] * a + s[7] * b + s[8] * c,
                s[7] * a + s[9] * b + s[10] * c,
                s[8] * a + s[10] * b + s[11] * c,
            )
            out[0, z, y, x] += weight * (uz - out[0, z, y, x])
            out[1, z, y, x] += weight * (uy - out[1, z, y, x])
            out[2, z, y, x] += weight * (ux - out[2, z, y, x])


@kernel
def _measure_corners(crew: Crew, field: Array, volumes: Array) -> None:
    """For each node, the least Jacobian determinant at the eight corners of cells that meet there."""
    _, depth, height, width = field.shape
    one = np.float32(1)
    for task in share(crew, depth * height):
        zs, ys = _around(task // height, depth), _around(task % height, height)
        for lane in lanes(width):
            xs, least = _around(lane, width), one
            z, y, x = zs[1], ys[1], xs[1]
            for i in range(2):
                a = _difference(field, (zs[2] if i else z, y, x), (z if i else zs[0], y, x))
                for j in range(2):
                    b = _difference(field, (z, ys[2] if j else y, x), (z, y if j else ys[0], x))
                    for k in range(2):
                        c = _difference(field, (z, y, xs[2] if k else x), (z, y, x if k else xs[0]))
                        least = min(least, _determinant(a, b, c))
            volumes[z, y, x] = least


@kernel
def _relax(crew: Crew, field: Array, volumes: Array, least: Any, out: Array) -> None:
    """A node that is at or beside a shrunken corner moves to the mean of itself and its neighbours."""
    _, depth, height, width = field.shape
    for task in share(crew, depth * height):
        zs, ys = _around(task // height, depth), _around(task % height, height)
        for lane in lanes(width):
            xs = _around(lane, width)
            z, y, x = zs[1], ys[1], xs[1]
            near = min(volumes[zs[0], y, x], volumes[zs[2], y, x], volumes[z, ys[0], x], volumes[z, ys[2], x])
            near = min(near, volumes[z, y, xs[0]], volumes[z, y, xs[2]], volumes[z, y, x])
            for axis in range(3):
                u = field[axis]
                out[axis, z, y, x] = u[z, y, x]
                if near < least:
                    total = u[zs[0], y, x] + u[zs[2], y, x] + u[z, ys[0], x] + u[z, ys[2], x] + u[z, y, x]
                    out[axis, z, y, x] = (total + u[z, y, xs[0]] + u[z, y, xs[2]]) * np.float32(1 / 7)


@kernel
def _refine(crew: Crew, field: Array, out: Array) -> None:
    _, depth, height, width = out.shape
    for task in share(crew, depth * height):
        z, y = task // height, task % height
        for lane in lanes(width):
            x = np.int64(lane)
            for axis in range(3):
                total = np.float32(0)
                for corner in range(8):
                    total += field[
                        axis, (z + (corner >> 2)) >> 1, (y + (corner >> 1 & 1)) >> 1, (x + (corner & 1)) >> 1
                    ]
                out[axis, z, y, x] = total * np.float32(2 / 8)
