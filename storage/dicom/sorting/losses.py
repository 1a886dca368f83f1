"""Tell whether slices of a stack are missing, from its steps, slice numbers and thicknesses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ...grid import Array
from ..parts import Part

LOST_RATIO, HOLE_RATIO = 1.6, 2.5
_LOST_SHARE = 0.03
_WINDOW = 5
_WIDEST_STEP = 12
"""In units of the finest steps: wider is a hole, even in a run of such steps, unless the slices are as thick."""
_OVERLAP = 0.2
"""Slices are never reconstructed closer than this share of their thickness."""


class SlicesMissing(Exception):
    """The cause."""


def lost_after(depth: Array, thicknesses: Array, numbers: Array, elsewhere: Array) -> list[int]:
    """After which slices, counted from 1, a single one is missing. Raises if that is too often, or more are.

    `numbers` are the slices' own, and `elsewhere` those of the other images of their series.
    """
    gaps = np.diff(depth)
    usual, thicker = _usual_steps(gaps), np.maximum(thicknesses[:-1], thicknesses[1:])
    usual = np.maximum(usual, np.where(thicker > thicknesses.min(), thicker, 0))
    widest = np.maximum(_WIDEST_STEP * np.quantile(gaps, 0.25, method="higher"), HOLE_RATIO * thicker)
    skipped = _skipped_numbers(gaps, (thicknesses[:-1] + thicknesses[1:]) / 2, numbers, elsewhere)
    lost = np.flatnonzero((gaps > LOST_RATIO * usual) | (skipped > 0)) + 1
    if np.count_nonzero(skipped) > len(gaps) / 2 and len(gaps) > 1:
        raise SlicesMissing(f"slices are missing: their numbers and thickness show that {skipped.sum():.0f} were lost")
    for n in np.flatnonzero((gaps > HOLE_RATIO * usual) | (gaps > widest) | (skipped > 1))[:1].tolist():
        raise SlicesMissing(
            f"slices are missing: there is a hole of {gaps[n]:.1f} mm after slice {n + 1} of {len(depth)}"
        )
    if len(lost) > max(2, _LOST_SHARE * len(depth)):
        raise SlicesMissing(f"slices are missing in {len(lost)} places")
    return lost.tolist()


def _usual_steps(gaps: Array) -> Array:
    """For each gap, the median of the gaps before it or of those after it, whichever is wider."""
    if gaps.max() <= LOST_RATIO * gaps.min():
        return gaps
    sides = ((gaps[max(n - _WINDOW, 0) : n], gaps[n + 1 : n + 1 + _WINDOW]) for n in range(len(gaps)))
    return np.array([max(np.sort(side)[(len(side) - 1) // 2] for side in pair if len(side)) for pair in sides])


def _skipped_numbers(gaps: Array, covered: Array, numbers: Array, elsewhere: Array) -> Array:
    """For each gap, how many slices the numbers on either side of it show to be lost.

    Numbers may skip for other reasons. So the gap must have room for the lost slices: at the step that consecutive
    numbers have elsewhere in the stack, or by being wider than the slices on either side are thick.
    """
    counts = np.diff(numbers)
    if not ((counts > 0).all() or (counts < 0).all()):
        return np.zeros(len(gaps))
    counts = np.abs(counts)
    units, others = gaps / counts, np.unique(elsewhere[~np.isnan(elsewhere)])
    has_room = (gaps > 1.1 * covered + 0.11) & (units <= 1.1 * covered) & (units >= _OVERLAP * covered)
    if (counts == 1).any():
        has_room |= np.abs(units / np.median(gaps[counts == 1]) - 1) < 0.1
    if np.isin(others, numbers).any():  # each pass counts anew
        others = others[:0]
    return np.where(has_room, counts - 1 - np.abs(np.diff(np.searchsorted(others, numbers))), 0)


def check_concatenations(own: Iterable[Part], series: Sequence[Part]) -> None:
    """A multi-frame image may be cut into numbered files. `own` are a stack's parts, among those of its `series`."""
    files = {part.concatenation for part in series if part.concatenation}
    is_renamed = len({uid for uid, _, _ in files}) == len(files)  # an anonymiser gave each file a UID of its own
    present = defaultdict(set)
    for uid, number, total in files:
        present[total if is_renamed else uid].add(number)
    for uid, _, total in sorted({part.concatenation for part in own if part.concatenation}):
        numbers = present[total if is_renamed else uid]
        if len(numbers) < (count := max(total, *numbers)):
            raise SlicesMissing(
                f"slices are missing: its frames were saved in {count} files, and the input has {len(numbers)}"
            )
