"""A cohort's voxel size: the rules that choose it, the patch size that suits it, and how it is shown."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PlainSerializer

FIXED_SPACING_MM = 1.5
PATCH_MM = 144
PATCH_MULTIPLE = 16
_SPACING_LIMITS_MM = {"abdomen": (0.8, 2.0), None: (0.7, 2.0)}
_OTHER_TASKS_MM = (0.7, 1.5)
_MICRO_CT_MM = 0.2001
_MICRO_CT_PATCH = 128
_ANISOTROPY = 3


class VoxelSize(NamedTuple):
    """Millimetres in the order of the array axes z, y, x. JSON holds them by name, so no order can be mistaken."""

    head_foot: float
    front_back: float
    left_right: float


Spacing = float | Literal["native"] | Annotated[VoxelSize, PlainSerializer(VoxelSize._asdict)]


def as_json(spacing: Spacing) -> float | str | dict[str, float]:
    return spacing._asdict() if isinstance(spacing, VoxelSize) else spacing


def describe_spacing(stored: float | str | Mapping[str, Any]) -> str:
    """A recipe's spacing, as JSON holds it, in words."""
    if isinstance(stored, Mapping):
        return "{left_right:.4g} mm left-right, {front_back:.4g} front-back, {head_foot:.4g} head-foot".format(**stored)
    return stored if isinstance(stored, str) else f"{stored:g} mm"


def planner_spacing(spacings: ArrayLike, task: str | None) -> float:
    """The geometric mean of the median spacings, to 0.1 mm, within the task's limits.

    An axis over three times coarser than the others counts with its 10th percentile. Micro-CT keeps its own
    spacing, to two digits.
    """
    spacings = np.asarray(spacings)
    typical = np.median(spacings, axis=0)
    coarsest = typical.argmax()
    if typical[coarsest] > _ANISOTROPY * np.delete(typical, coarsest).max():
        typical[coarsest] = np.percentile(spacings[:, coarsest], 10)
    mean, (low, high) = float(np.cbrt(typical.prod())), _SPACING_LIMITS_MM.get(task, _OTHER_TASKS_MM)
    return float(f"{mean:.2g}") if typical.max() <= _MICRO_CT_MM else min(max(round(mean, 1), low), high)


def median_spacing(spacings: ArrayLike, shapes: ArrayLike) -> VoxelSize:
    """nnU-Net's rule, from each scan's spacing and shape along z, y and x: the median on each axis.

    An axis that is over three times coarser than the others, and has under a third of their voxels, takes its 10th
    percentile instead, but no less than the others.
    """
    spacings = np.asarray(spacings)
    typical, sizes = np.median(spacings, axis=0), np.median(np.asarray(shapes), axis=0)
    coarsest = typical.argmax()
    others = np.delete(typical, coarsest).max()
    if typical[coarsest] > _ANISOTROPY * others and _ANISOTROPY * sizes[coarsest] < np.delete(sizes, coarsest).min():
        typical[coarsest] = max(np.percentile(spacings[:, coarsest], 10), others)
    return VoxelSize(*typical.round(6).tolist())


def patch_size(spacing: ArrayLike) -> list[int]:
    """Voxels along z, y and x for a field of 144 mm, to a multiple of 16. Micro-CT has no such field."""
    if np.max(spacing) <= _MICRO_CT_MM:
        return [_MICRO_CT_PATCH] * 3
    multiples = np.floor(PATCH_MM / np.broadcast_to(spacing, 3) / PATCH_MULTIPLE + 0.5)
    return (np.maximum(multiples, 1).astype(int) * PATCH_MULTIPLE).tolist()
