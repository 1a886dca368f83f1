"""Lower a surface's cost by moving its control points, keeping the margin, and the rim outside the liver."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import legendre, polynomial
from scipy.optimize import minimize

from ....kernels.backend.vocabulary import Array
from ..bezier import NODES, POWERS, Frame, Patch
from .candidates import Survey, directions

_ROUNDS, _ITERATIONS = 2, 15
_BINS = 20
"""The rectangle has this many bins along each side. Only the tightest point in each bin becomes a constraint."""
_SCALES = np.sqrt(2 * np.arange(4) + 1)
_MODES = np.column_stack([np.pad(legendre.leg2poly(row), (0, 3 - n)) for n, row in enumerate(np.diag(_SCALES))])
"""The optimiser's basis: Legendre polynomials of unit mean square, as columns of power coefficients.

They condition the problem far better than control heights do.
"""
_NET = np.linalg.solve(POWERS, _MODES)
_KINKS = np.vstack([np.kron(np.diff(_NET, 2, axis=0), _NET), np.kron(_NET, np.diff(_NET, 2, axis=0))])
_STIFFNESS = 0.02 * np.eye(16) + 2e-4 * _KINKS.T @ _KINKS
"""Penalises large or kinked changes of height, so that the control points stay easy to edit.

It is a share of the starting cost, for changes measured in half widths of the rectangle.
"""
_UPWARDS = directions(160)[80:]
_RIM_GAP_MM = 1.0
_LIFTS = 12


@dataclass(frozen=True)
class Refined:
    patch: Patch
    cost: float
    removed_ml: float


def refine(patch: Patch, survey: Survey, outline: Array, margin_mm: float) -> Refined:
    """Optimise a surface's heights by SLSQP. `outline` is the tumour's surface, as points in LPS."""
    frame = patch.frame
    survey = survey.only((np.abs(frame.local(survey.points)[:, :2]) - frame.half).max(axis=1) <= 0)
    points, outline, skin = (frame.local(points) for points in (survey.points, outline, survey.skin))
    beyond = (np.abs(skin[:, :2]) - frame.half).max(axis=1)
    rim = skin[np.abs(beyond) < 0.75 * survey.border_mm]
    start = np.linalg.solve(_MODES, np.linalg.solve(_MODES, patch.powers).T).T.ravel()
    bases, unit = np.vstack([_basis(frame, points, *orders) for orders in ((0, 0), (1, 0), (0, 1))]), frame.half.mean()

    def price(modes: Array) -> tuple[float, Array, float]:
        height, p, q = (bases @ modes).reshape(3, -1)
        stretch = np.sqrt(1 + p * p + q * q)
        depth = (height - points[:, 2]) / stretch
        cost, slope, ml = survey.price(depth)
        tilt = -slope * depth / stretch**2
        return float(cost), np.concatenate([slope / stretch, tilt * p, tilt * q]) @ bases, float(ml)

    scale = max(price(start)[0], 1e-3)

    def objective(change: Array) -> tuple[float, Array]:
        cost, gradient, _ = price(start + unit * change)
        return cost / scale + float(change @ _STIFFNESS @ change), gradient * unit / scale + 2 * _STIFFNESS @ change

    change, rows, bounds = np.zeros(16), np.zeros((0, 16)), np.zeros(0)
    for _ in range(_ROUNDS):
        modes = start + unit * change
        tops = _pressing(frame, modes, outline, 1, 2 * _BINS)
        shell = _pressing(frame, modes, (tops[:, None] + margin_mm * _UPWARDS).reshape(-1, 3), 1, _BINS)
        lows = _pressing(frame, modes, rim, -1, _BINS)
        over, under = _basis(frame, shell), _basis(frame, lows)
        rows = np.vstack([rows, over, -under])
        room = np.maximum(lows[:, 2] - _RIM_GAP_MM - under @ start, 0)
        bounds = np.concatenate([bounds, (over @ start - shell[:, 2]) / unit, room / unit])
        limits = {"type": "ineq", "fun": lambda x, a, b: a @ x + b, "jac": lambda x, a, b: a, "args": (rows, bounds)}
        settings = {"maxiter": _ITERATIONS, "ftol": 1e-3}
        result = minimize(objective, change, jac=True, method="SLSQP", constraints=limits, options=settings)
        if np.isfinite(result.x).all() and (rows @ result.x + bounds).min() * unit > -_RIM_GAP_MM:
            change = result.x
    cost, _, ml = price(modes := start + unit * change)
    return Refined(Patch.through(frame, polynomial.polygrid2d(NODES, NODES, _powers(modes))), cost, ml)


def _powers(modes: Array) -> Array:
    return _MODES @ modes.reshape(4, 4) @ _MODES.T


def _places(frame: Frame, points: Array) -> Array:
    return np.clip(points[:, :2].T / frame.half[:, None], -1, 1)


def _basis(frame: Frame, points: Array, by_x: int = 0, by_y: int = 0) -> Array:
    """The height of each basis polynomial over each point, or its derivative of order `by_x` and `by_y`."""
    sides = zip(_places(frame, points), (by_x, by_y), frame.half, strict=True)
    u, v = (polynomial.polyvander(t, 3 - n) @ polynomial.polyder(_MODES, n) / half**n for t, n, half in sides)
    return (u[:, :, None] * v[:, None]).reshape(-1, 16)


def _pressing(frame: Frame, modes: Array, points: Array, sign: int, bins: int) -> Array:
    """In each bin, the point that is highest relative to the surface; with a `sign` of -1, the lowest."""
    u, v = places = _places(frame, points)
    heights = np.einsum("ij,ij->i", polynomial.polyvander(u, 3) @ _powers(modes), polynomial.polyvander(v, 3))
    excess, (row, column) = sign * (points[:, 2] - heights), np.minimum((places + 1) / 2 * bins, bins - 1).astype(int)
    highest, which = np.full(bins * bins, -np.inf), row * bins + column
    np.maximum.at(highest, which, excess)
    winners = np.flatnonzero(excess == highest[which])
    return points[winners[np.unique(which[winners], return_index=True)[1]]]


def lift(patch: Patch, outline: Array, margin_mm: float) -> Patch:
    """Raise a surface until its exact distance from the tumour is at least the margin.

    Raising only moves it away from the points that already have the margin, so they are not measured again.
    """
    gain, previous = 1.0, None
    for _ in range(_LIFTS):
        distances = patch.distances(outline)
        if not len(outline := outline[distances < margin_mm]):
            break
        least = float(distances.min())
        if previous is not None:
            gain = float(np.clip((least - previous[0]) / previous[1], 0.1, 1))
        previous = least, round((margin_mm - least) / gain + 0.01, 2)
        patch = patch.lifted(previous[1])
    return patch
