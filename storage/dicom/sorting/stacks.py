"""Find the grid of a sorted stack of slices."""

from collections.abc import Sequence

import numpy as np

from ...errors import Doubt
from ...grid import Array, Grid
from ..parts import Part
from .losses import lost_after

MIN_SLICES = 3
SAME_POSITION_MM = 0.01
ROUNDING_MM = 0.11
"""Positions rounded to one decimal are at most this far from their regular grid."""


class NotAVolume(Exception):
    """The slices have no common grid. The argument is the cause."""


def normal(part: Part) -> Array:
    vector = np.cross(part.orientation[:3], part.orientation[3:])
    return vector / (np.linalg.norm(vector) or 1)


def grid_of(stack: Array, parts: Sequence[Part], elsewhere: Array) -> tuple[Grid, list[str]]:
    """The grid of a sorted stack, from its positions alone, and remarks on it.

    `elsewhere` are the slice numbers of the other images in its series.
    """
    part, positions, notes = parts[stack["part"][0]], stack["position"], []
    assert part.encoding is not None
    axes, upward = np.reshape(part.orientation, (2, 3))[::-1], normal(part)
    if np.abs(axes @ axes.T - np.eye(2)).max() > 0.02:
        raise NotAVolume("its ImageOrientationPatient is not two perpendicular unit vectors")
    if min(part.spacing) <= 0:
        raise NotAVolume("its PixelSpacing is zero or negative")
    depth = (positions - positions[0]) @ upward
    gaps = np.diff(depth)
    direction = (positions[-1] - positions[0]) / depth[-1]
    astray = np.linalg.norm(positions - positions[0] - np.outer(depth, direction), axis=1).max()
    if astray > _astray_mm(part):
        raise NotAVolume(f"its slices do not lie along one line (one is {astray:.1f} mm off)")
    if np.linalg.norm(direction - upward) * depth[-1] <= 1.5 * ROUNDING_MM:
        direction = upward
    elif (tilt := np.degrees(np.arccos(1 / np.linalg.norm(direction)))) >= 0.1:
        notes.append(f"a gantry tilt of {tilt:.1f}° was corrected")
    lost = lost_after(depth, np.array([parts[n].thickness for n in stack["part"].tolist()]), stack["place"], elsewhere)
    step, slices = depth[-1] / len(gaps), None
    if np.abs(depth - step * np.arange(len(depth))).max() > min(ROUNDING_MM, step / 4):
        step = float(np.quantile(gaps, 0.25, method="higher" if len(gaps) > 3 else "lower"))
        slices, steps = depth / step, f"{gaps.min():.3g} to {gaps.max():.3g} mm"
        if where := " and ".join(map(str, lost)):
            notes.append(Doubt(f"a missing slice was interpolated after slice {where} of {len(depth)}"))
        else:
            notes.append(f"uneven steps of {steps} were interpolated from the true positions")
    in_plane = axes / np.linalg.norm(axes, axis=1, keepdims=True) * np.array(part.spacing)[:, None]
    shape = (len(stack), part.encoding.rows, part.encoding.columns)
    return Grid.of(shape, np.column_stack([direction * step, *in_plane]), positions[0], slices), notes


def tolerance_mm(stack: Array, parts: Sequence[Part]) -> float:
    """How far a pixel may lie from its place on the stack's grid, by what `grid_of` lets pass as rounding."""
    own = [parts[number] for number in np.unique(stack["part"]).tolist()]
    assert own[0].encoding is not None
    size = np.array([own[0].encoding.columns, own[0].encoding.rows])
    sides = [np.reshape(part.orientation, (2, 3)) * (size * part.spacing[::-1])[:, None] for part in own]
    across = np.linalg.norm(np.ptp(sides, axis=0), axis=1).sum()
    return float(across + 2.5 * ROUNDING_MM + _astray_mm(own[0]))


def _astray_mm(part: Part) -> float:
    return max(1.5 * ROUNDING_MM, min(part.spacing) / 4)
