"""Lower a patch's cost by moving its control points. It keeps its margin, and its rim stays outside the liver."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import legendre, polynomial
from scipy.optimize import minimize

from ....kernels.backend.vocabulary import Array
from ....kernels.surface_costs import SOFT_MM
from ..bezier import NODES, POWERS, Frame, Patch
from .survey import Group, directions

_ROUNDS, _ITERATIONS = 2, 15
_BINS = 16
"""The rectangle has this many bins along each side. Only the tightest point in each bin becomes a constraint."""
_SCALES = np.sqrt(2 * np.arange(4) + 1)
_MODES = np.column_stack([np.pad(legendre.leg2poly(row), (0, 3 - n)) for n, row in enumerate(np.diag(_SCALES))])
"""The optimiser's basis: Legendre polynomials of unit mean square, as columns of power coefficients.

They condition the problem far better than control heights do.
"""
_SLOPES = np.vstack([polynomial.polyder(_MODES), np.zeros(4)])
_SIDE = np.linalg.solve(POWERS, _MODES)
_NET = np.kron(_SIDE, _SIDE)
"""From the optimiser's basis to the 16 control heights."""
_KINKS = np.vstack([np.kron(np.diff(_SIDE, 2, axis=0), _SIDE), np.kron(_SIDE, np.diff(_SIDE, 2, axis=0))])
"""From the basis to the second differences along each row and column of the net. A dome has no positive one."""
_STIFFNESS, _SHIFT_PRICE = 0.02, 30.0
_DAMPING = 20.0
"""The objective is divided by this, so that the optimiser's first step is short."""
_OUTLINE_POINTS = 5000
_STRAY, _STRAY_PRICE = 0.25, 2.0
"""A control point may lie this share of the piece's size above or below the cut for free."""
_KINK, _KINK_PRICE = 0.05, 2.0
"""The net may bend upwards by this share of the piece's size for free."""
_VESSEL_MM, _TRUNK_POINT_ML = 15.0, 2.0
"""Removing this length of a vessel costs the volume that depends on it, and removing a point of a trunk this much."""
_BAND_MM = 15.0
"""Points farther than this from the surface are left out of a round."""
_UPWARDS = directions(96)[48:]
_RIM_GAP_MM = 1.0
_LIFTS = 12

Objective = Callable[[Array], tuple[float, Array]]
"""A value and its gradient, given a surface in the optimiser's basis."""


def refine(patch: Patch, group: Group, keeps_shape: bool = False) -> Patch:
    """Optimise a patch's heights by SLSQP, and shrink its rectangle to the piece.

    With `keeps_shape`, the cut stays about where it is, and only the control points are drawn in towards it.
    """
    for _ in range(1 if keeps_shape else _ROUNDS):
        patch = group.fitted(_round(patch, group, keeps_shape))
    return patch


def _round(patch: Patch, group: Group, keeps_shape: bool) -> Patch:
    frame, under = patch.frame, group.footprint(patch)
    start, size = np.linalg.solve(_NET, np.ravel(patch.heights)), float(np.ptp(under, axis=0).max())
    levels = patch.height_over(under)
    low, high = max(levels.min(), under[:, 2].min()) - _STRAY * size, levels.max() + _STRAY * size
    price = _shift(frame, start, under, size) if keeps_shape else _price(patch, group, start)

    def objective(change: Array) -> tuple[float, Array]:
        cost, gradient = price(modes := start + size * change)
        heights = _NET @ modes
        stray = (heights - heights.clip(low, high)) / size
        kinks = np.maximum(_KINKS @ modes / size - _KINK, 0)
        cost += _STIFFNESS * change @ change + _STRAY_PRICE * stray @ stray + _KINK_PRICE * kinks @ kinks
        pull = _STIFFNESS * change + _STRAY_PRICE * stray @ _NET + _KINK_PRICE * kinks @ _KINKS
        return float(cost) / _DAMPING, (gradient * size + 2 * pull) / _DAMPING

    rows, room = _constraints(frame, group, start)
    limits = {"type": "ineq", "fun": lambda x: rows @ x + room / size, "jac": lambda _: rows}
    settings = {"maxiter": _ITERATIONS, "ftol": 1e-3 / _DAMPING}
    change = size * minimize(objective, np.zeros(16), jac=True, method="SLSQP", constraints=limits, options=settings).x
    if not (np.isfinite(change).all() and (rows @ change + room).min() > -_RIM_GAP_MM):
        return patch
    return Patch.through(frame, polynomial.polygrid2d(NODES, NODES, _powers(start + change)))


def _price(patch: Patch, group: Group, start: Array) -> Objective:
    """The cost of a surface near this one, as a share of this one's. A vessel counts by what depends on it."""
    frame, survey, sample = patch.frame, group.survey, group.sample
    step = survey.anatomy.grid.spacing.mean()
    ml = np.concatenate([survey.node_ml * step / _VESSEL_MM, sample.ml, np.full(len(survey.trunks), _TRUNK_POINT_ML)])
    area_costs = 10 * np.pad(sample.area_costs, (len(survey.nodes), len(survey.trunks)))
    points = frame.local(sample.points.T)
    within = np.flatnonzero((np.abs(points[:, :2]) <= frame.half).all(axis=1))
    bases = _bases(frame, points[within])
    height, p, q = bases @ start
    is_near = np.abs(height - points[within, 2]) < _BAND_MM * np.sqrt(1 + p * p + q * q)
    near, bases = within[is_near], bases[:, is_near].reshape(-1, 16)
    levels, ml, area_costs = points[near, 2], ml[near], area_costs[near]
    found = group.estimate(patch)
    scale = max(found.lost_ml, 1.0) + 10

    def price(modes: Array) -> tuple[float, Array]:
        height, p, q = (bases @ modes).reshape(3, -1)
        stretch = np.sqrt(1 + p * p + q * q)
        depth = (height - levels) / stretch
        t = (depth / SOFT_MM).clip(-1, 1)
        density = (1 - t * t) * (0.75 / SOFT_MM)
        cost = (t * (0.75 - 0.25 * t * t) + density * area_costs) @ ml
        slope = ml * (density - (density > 0) * area_costs * t * (1.5 / SOFT_MM**2)) / stretch
        tilt = -slope * depth / stretch
        return float(cost) / scale, np.concatenate([slope, tilt * p, tilt * q]) @ bases / scale

    return price


def _shift(frame: Frame, start: Array, under: Array, size: float) -> Objective:
    """How far a surface has moved over the points `under` it, in the mean square."""
    basis = _basis(frame, under)
    weights = basis.T @ basis * (_SHIFT_PRICE / len(basis) / size**2)
    return lambda modes: (float((modes - start) @ weights @ (modes - start)), 2 * weights @ (modes - start))


def _constraints(frame: Frame, group: Group, start: Array) -> tuple[Array, Array]:
    """A change of the surface is allowed if rows @ change + room ≥ 0.

    It stays over the margin, and under the trunks and the liver beside its rim, or no further over them than it is.
    """
    outline, skin, trunks = map(frame.local, (group.outline, group.survey.skin, group.survey.trunks))
    tops = _pressing(frame, start, outline[:: len(outline) // _OUTLINE_POINTS + 1], 1, _BINS)
    shell = _pressing(frame, start, (tops[:, None] + group.margin_mm * _UPWARDS).reshape(-1, 3), 1, _BINS)
    rim = skin[np.abs((np.abs(skin[:, :2]) - frame.half).max(axis=1)) < 0.75 * group.survey.border_mm]
    spared = np.vstack([rim, trunks[(np.abs(trunks[:, :2]) <= frame.half).all(axis=1)]])
    lows = _pressing(frame, start, spared, -1, _BINS)
    over, under = _basis(frame, shell), _basis(frame, lows)
    room = np.maximum(lows[:, 2] - _RIM_GAP_MM - under @ start, 0)
    return np.vstack([over, -under]), np.concatenate([over @ start - shell[:, 2], room])


def _powers(modes: Array) -> Array:
    return _MODES @ modes.reshape(4, 4) @ _MODES.T


def _places(frame: Frame, points: Array) -> Array:
    return np.clip(points[:, :2].T / frame.half[:, None], -1, 1)


def _basis(frame: Frame, points: Array) -> Array:
    """The height of each basis polynomial over each point."""
    u, v = polynomial.polyvander(_places(frame, points), 3) @ _MODES
    return (u[:, :, None] * v[:, None]).reshape(-1, 16)


def _bases(frame: Frame, points: Array) -> Array:
    """As `_basis`, followed by the slopes along x and along y."""
    powers = polynomial.polyvander(_places(frame, points), 3)
    (u, v), (by_x, by_y) = powers @ _MODES, powers @ _SLOPES / frame.half[:, None, None]
    return (np.array([u, by_x, u])[..., None] * np.array([v, v, by_y])[:, :, None]).reshape(3, -1, 16)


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
