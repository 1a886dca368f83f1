"""Geometry: a stack of slices to its grid."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ...grid import Array, Grid
from ..parts import Part

MIN_SLICES = 3
SAME_POSITION_MM = 0.01
ROUNDING_MM = 0.11
"""Positions rounded to one decimal are at most this far from their regular grid."""
LOST_RATIO, _HOLE_RATIO = 1.6, 2.5
_LOST_SHARE = 0.03
_WINDOW = 5
_WIDEST_STEP = 12
"""In units of the usual step: wider is a hole, however many such steps follow each other."""


class NotAVolume(Exception):
    """The cause and the remedy."""


def normal(part: Part) -> Array:
    vector = np.cross(part.orientation[:3], part.orientation[3:])
    return vector / (np.linalg.norm(vector) or 1)


def grid_of(stack: Array, parts: Sequence[Part]) -> tuple[Grid, list[str]]:
    """The grid of a sorted stack, from its positions alone, and remarks on it."""
    part, positions, notes = parts[stack["part"][0]], stack["position"], []
    assert part.encoding is not None
    axes, upward = np.reshape(part.orientation, (2, 3))[::-1], normal(part)
    again = "Export the whole series again."
    if np.abs(axes @ axes.T - np.eye(2)).max() > 0.02:
        raise NotAVolume("its ImageOrientationPatient is not two perpendicular unit vectors", again)
    if min(part.spacing) <= 0:
        raise NotAVolume("its PixelSpacing is zero or negative", again)
    depth = (positions - positions[0]) @ upward
    gaps = np.diff(depth)
    direction = (positions[-1] - positions[0]) / depth[-1]
    astray = np.linalg.norm(positions - positions[0] - np.outer(depth, direction), axis=1).max()
    if astray > max(1.5 * ROUNDING_MM, min(part.spacing) / 4):
        raise NotAVolume(f"its slices do not lie along one line (one is {astray:.1f} mm off)", again)
    if np.linalg.norm(direction - upward) * depth[-1] <= 1.5 * ROUNDING_MM:
        direction = upward
    elif (tilt := np.degrees(np.arccos(1 / np.linalg.norm(direction)))) >= 0.1:
        notes.append(f"a gantry tilt of {tilt:.1f}° was corrected")
    step, slices = depth[-1] / len(gaps), None
    if np.abs(depth - step * np.arange(len(depth))).max() > min(ROUNDING_MM, step / 4):
        step = float(np.quantile(gaps, 0.25, method="higher" if len(gaps) > 3 else "lower"))
        notes.append(_uneven(depth, step, [parts[n].thickness for n in stack["part"]]))
        slices = depth / step
    in_plane = axes / np.linalg.norm(axes, axis=1, keepdims=True) * np.array(part.spacing)[:, None]
    shape = (len(stack), part.encoding.rows, part.encoding.columns)
    return Grid.of(shape, np.column_stack([direction * step, *in_plane]), positions[0], slices), notes


def _uneven(depth: Array, step: float, thicknesses: list[float]) -> str:
    """Tell a change of step from a lost slice, and that from a hole, by the steps on either side."""
    gaps, lost = np.diff(depth), []
    for n, (gap, pair) in enumerate(zip(gaps, pairwise(thicknesses), strict=True)):
        sides = gaps[max(n - _WINDOW, 0) : n], gaps[n + 1 : n + 1 + _WINDOW]
        usual = max(np.sort(side)[(len(side) - 1) // 2] for side in sides if len(side))
        usual = max(usual, max(pair) if max(pair) > min(thicknesses) else 0)
        if gap > _HOLE_RATIO * usual or gap > _WIDEST_STEP * step:
            cause = f"slices are missing: there is a hole of {gap:.1f} mm after slice {n + 1} of {len(depth)}"
            raise NotAVolume(cause, "Export the whole series again.")
        lost += [n + 1] if gap > LOST_RATIO * usual else []
    if len(lost) > max(2, _LOST_SHARE * len(depth)):
        raise NotAVolume(f"slices are missing in {len(lost)} places", "Export the whole series again.")
    if lost:
        return f"a missing slice was interpolated after slice {' and '.join(map(str, lost))} of {len(depth)}"
    return f"uneven steps of {gaps.min():.3g} to {gaps.max():.3g} mm were interpolated from the true positions"
