"""Slices, or parts of one, that an interrupted copy has left blank."""

from itertools import groupby

import numpy as np

from ...storage.errors import CaseError, Doubt
from ...storage.grid import Array
from .hounsfield import TISSUE_HU

_REMEDY = "Copy or export the scan again. If the blank part is only filling, crop it off or fill it with air."


def check_slices(sample: Array, zero: float, spare: int, subject: str) -> list[Doubt]:
    """`sample` has a few rows and columns of every slice. `zero` is the HU that a voxel of zero bytes has.

    Up to `spare` slices of 0 HU at an end are only a doubt, because resampling tools leave them in ordinary scans.
    """
    tissue, doubts = sample > TISSUE_HU, []
    level = sample[:, 0, 0]
    is_blank = (sample == level[:, None, None]).all(axis=(1, 2)) & ((level == 0) | (level <= TISSUE_HU))
    has_body = ~is_blank & (tissue.mean(axis=(1, 2)) > 0.02)

    def is_background(value: float) -> bool:
        """Whether all the air around the body has this value, as in a phantom or a masked scan."""
        outside = sample[has_body][~tissue[has_body]]
        return value != 0 and int(np.count_nonzero(outside == value)) >= 0.9 * outside.size > 0

    for start, stop in _runs(is_blank) if has_body.any() else ():
        beside = [has_body[k] for k in (start - 1, stop) if 0 <= k < len(sample)]
        is_end, is_zero = len(beside) == 1, (level[start:stop] == 0).any()
        what = f"slice {stop} of {len(sample)} is" if stop - start == 1 else f"slices {start + 1} to {stop} are"
        what += " all zero" if is_zero else f" blank (every voxel is {level[start]:g})"
        if is_zero:
            is_damage = not is_end or stop - start > spare
        elif not all(beside) or (is_end and is_background(level[start])):
            continue
        else:
            is_damage = not is_end or level[start] == zero
        if is_damage:
            raise CaseError(subject, what, _REMEDY)
        doubts.append(Doubt(what))

    for value in {0, zero}:
        if (k := _partly_lost(sample, tissue, is_blank, value)) is not None and not is_background(value):
            what = f"part of slice {k + 1} of {len(sample)} is all zero"
            if not (spare and value == 0 and k in (0, len(sample) - 1)):
                raise CaseError(subject, what, _REMEDY)
            doubts.append(Doubt(what))
    if _has_lost_a_side(sample, tissue):
        raise CaseError(subject, "one side of every slice is all zero, where the body goes on", _REMEDY)
    return doubts


def _has_lost_a_side(sample: Array, tissue: Array) -> bool:
    """Whether zeros cut through the body from one side, over a third of the way. Filling lies on both sides."""
    for axis, across in ((1, (0, 2)), (2, (0, 1))):
        is_zero = (sample == 0).all(axis=across)
        for start, stop in _runs(is_zero) if is_zero[0] != is_zero[-1] else ():
            if (start == 0 or stop == len(is_zero)) and 3 * (stop - start) > len(is_zero):
                edge = start - 1 if start else stop
                if (tissue.take(edge, axis) & (sample.take(edge, axis) != 0)).mean() >= 0.25:
                    return True
    return False


def _runs(flags: Array) -> list[tuple[int, int]]:
    runs = (list(run) for flag, run in groupby(range(len(flags)), flags.tolist().__getitem__) if flag)
    return [(run[0], run[-1] + 1) for run in runs]


def _partly_lost(sample: Array, tissue: Array, is_blank: Array, value: float) -> int | None:
    """A slice with a whole row of `value` where the slices beside it have the body."""
    is_lost = (sample == value).all(axis=2)
    if not is_lost.any() or sample.shape[2] < 8:
        return None
    crosses_body = (tissue & (sample != value)).mean(axis=2) >= 0.25
    beside = np.pad(crosses_body, ((1, 1), (0, 0)), "reflect")
    # The body may end abruptly at the first or last slice. There, everything after the row must be lost too.
    is_lost[[0, -1]] = np.logical_and.accumulate(is_lost[[0, -1], ::-1], axis=1)[:, ::-1]
    found = np.flatnonzero((is_lost & beside[:-2] & beside[2:]).any(axis=1) & ~is_blank)
    return int(found[0]) if len(found) else None
