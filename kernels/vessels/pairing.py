"""Decide whether a stump and the piece ahead of it look like one broken vessel. Lengths are millimetres."""

from dataclasses import dataclass

import numpy as np

from ..backend.vocabulary import Array
from .stumps import Meetings, Table, Views, dot, norm, thickness, unit

MAX_GAP_MM = 4.0
NEVER_ACROSS_MM = 8.0
"""Voxels whose centres are this far apart are never linked, however thick the slices are."""
MAX_ANGLE = 30.0
MAX_ANGLE_TOLERANCE = 15.0
MAX_BEND = 50.0
MIN_BRANCHING_ANGLE = 20.0
MIN_RADIUS_RATIO = 0.5
THICK_SLICE_MM = 2.55
_THICK_SLICE_ANGLE = 12.0
_LONGER_THAN_AN_OVAL = 3.0
"""The length, in widths, above which a piece is taken for a vessel, and not for a slice through a slanting one."""
_WIDEST_OVAL = 1.2
"""In slices. A wider vessel's ovals would touch each other."""
_OVERHANG_MM = 1.5
"""A parent vessel must continue this far past both sides of a branch. Otherwise the two only form a corner."""
_ROUNDING_MM = 1e-6
_LEAST_LEVER_MM = 1.5

UNCLEAR = "the slices are too thick to tell"
FAULTS = (
    "the gap is too wide",
    "an end points elsewhere",
    "the ends meet at too sharp a bend",
    "the end passes beside the other piece",
    "the vessels run side by side",
    "the radii differ too much",
    UNCLEAR,
)


@dataclass(frozen=True)
class Pairings(Table):
    """Possible links. Where a row has two entries, the first is the stump's."""

    pieces: Array
    voxels: Array
    """The voxel of each piece that the link aims at."""
    points: Array
    """The two ends of the link's axis."""
    axes: Array
    radii: Array
    angles: Array
    tolerances: Array
    to_end: Array
    """Whether the stump meets another end, and not a side."""
    gap: Array
    faults: Array
    """Whether each of `FAULTS` applies."""
    cost: Array

    @staticmethod
    def of(met: Meetings, spacing: Array) -> "Pairings":
        a, b, to_end = met.stump, met.other, met.other.is_end
        start = a.on_axis(met.tip * spacing)
        stop = np.where(to_end[:, None], b.on_axis(b.voxel * spacing), b.voxel * spacing)
        # Across a gap of two voxels a chord has hardly any direction, so it starts a radius inside each end.
        lever = np.maximum(a.radius, _LEAST_LEVER_MM)[:, None]
        chord = unit(stop - b.axis * lever * to_end[:, None] - (start - a.axis * lever))
        angles = np.column_stack([_angle(a.axis, chord), _angle(b.axis, -chord) * to_end])
        tolerances = np.column_stack([_tolerance(a, spacing), _tolerance(b, spacing) * to_end])
        gap, is_too_wide = measure_gaps(met.far - met.near, spacing)
        bend, sideways, slack = _angle(a.axis, -b.axis), norm(stop - a.on_axis(stop)), spacing.min() / 2
        overhang = b.length / 2 - np.abs(dot(a.on_axis(stop) - b.middle, b.axis))
        # A piece too short to go past both sides is no parent, but the stump's own tip.
        is_corner = b.is_tube & (overhang < a.radius + _OVERHANG_MM) & (b.length / 2 > a.radius + _OVERHANG_MM)
        faults = np.column_stack(
            [
                is_too_wide,
                (angles > MAX_ANGLE + tolerances).any(axis=1),
                np.where(to_end, bend > MAX_BEND, is_corner),
                sideways > a.radius + np.where(to_end, b.radius, _across(a, spacing) / 4),
                b.is_tube & ~to_end & (np.minimum(bend, 180 - bend) < MIN_BRANCHING_ANGLE + tolerances[:, 0] / 2),
                (b.radius + slack < MIN_RADIUS_RATIO * a.radius)
                | (to_end & (a.radius + slack < MIN_RADIUS_RATIO * b.radius)),
                _is_unclear(a, b, angles, spacing),
            ]
        )
        # An end has two directions to vouch for it, so it goes before a side.
        cost = gap / MAX_GAP_MM + angles.max(axis=1) / MAX_ANGLE + ~to_end
        both = (a.owner, b.owner), (met.tip, b.voxel), (start, stop), (a.axis, b.axis), (a.radius, b.radius)
        pieces, voxels, points, axes, radii = (np.stack(pair, axis=1) for pair in both)
        return Pairings(pieces, voxels, points, axes, radii, angles, tolerances, to_end, gap, faults, cost)


def measure_gaps(steps: Array, spacing: Array) -> tuple[Array, Array]:
    """For voxels that are `steps` indices apart: the gap between their surfaces, and whether it is too wide.

    A thin break can remove two thick slices, so a gap of two voxels is allowed even if it exceeds `MAX_GAP_MM`.
    """
    gap, centres = norm(np.maximum(np.abs(steps) - 1, 0) * spacing), steps * spacing
    limit = np.maximum(MAX_GAP_MM, 2 * thickness(unit(centres), spacing))
    return gap, (gap > limit + _ROUNDING_MM) | (norm(centres) > NEVER_ACROSS_MM - _ROUNDING_MM)


def _is_unclear(a: Views, b: Views, angles: Array, spacing: Array) -> Array:
    """Whether two separate vessels could look like this on these slices.

    A slice cuts a slanting vessel in an oval, whose tip looks like an end although the vessel goes on in the next
    slice. Thick slices also hide a real end, so that a corner looks like a side: there only long ends in line count.
    """
    if spacing.max() > THICK_SLICE_MM:
        lengths = [view.length / np.maximum(view.width, _across(view, spacing)) for view in (a, b)]
        return ~b.is_end | (np.minimum(*lengths) < _LONGER_THAN_AN_OVAL) | (angles.max(axis=1) > _THICK_SLICE_ANGLE)
    lengths = [view.length / np.minimum(view.width, _WIDEST_OVAL * spacing.max()) for view in (a, b)]
    return b.is_end & a.is_flat(spacing) & b.is_flat(spacing) & (np.minimum(*lengths) < _LONGER_THAN_AN_OVAL)


def _angle(a: Array, b: Array) -> Array:
    return np.degrees(np.arccos(np.clip(dot(a, b), -1, 1)))


def _across(views: Views, spacing: Array) -> Array:
    """A voxel's diagonal across the axis."""
    return np.sqrt(np.maximum((spacing**2).sum() - thickness(views.axis, spacing) ** 2, 0))


def _tolerance(views: Views, spacing: Array) -> Array:
    """How many degrees the axis turns if one of its ends moves by a voxel."""
    return np.minimum(np.degrees(np.arctan(_across(views, spacing) / views.length)), MAX_ANGLE_TOLERANCE)
