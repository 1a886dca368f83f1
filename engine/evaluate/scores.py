"""Score one class: overlap, surface distances and lesions. docs/evaluate.md has the definitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...kernels.masks.components import Components
from ...kernels.masks.surface_distance import Surface, reach
from ...storage.grid import Box, Grid
from ..volumes.geometry import union
from .classes import ScoredClass
from .inputs import Inputs, Labels

COLUMNS = (
    *("class", "dice", "hd95_mm", "surface_dice"),
    *("truth_ml", "predicted_ml", "volume_error_ml", "volume_error_percent"),
    *("lesions", "lesions_found", "predicted_lesions", "false_lesions"),
)
PERCENTILE = 95
AT_THE_TOLERANCE = 1 + 1e-6
"""A voxel exactly at the tolerance agrees, however its distance was rounded."""


@dataclass(frozen=True)
class Masks:
    """One class on both sides, in the box around both."""

    box: Box
    truth: Bits
    predicted: Bits

    @staticmethod
    def of(scored: ScoredClass, inputs: Inputs) -> "Masks":
        sides = (inputs.truth, scored.truth), (inputs.prediction, scored.predicted)
        box = union([labels.regions.box(np.array(numbers)) for labels, numbers in sides if numbers])
        return Masks(box, *(_mask(labels, numbers, box) for labels, numbers in sides))

    @property
    def shared(self) -> Bits:
        return Bits(self.truth.words & self.predicted.words, self.truth.width)


@dataclass(frozen=True)
class Score:
    row: dict[str, Any]
    """By the names in `COLUMNS`. None stands for an infinite `hd95_mm`, and for a percentage of nothing."""
    distances: tuple[Array, ...]
    """For the verifier: from each surface voxel of the truth, then of the prediction, in C order. Empty if one is."""
    reach_mm: float
    """A distance beyond this changes no score, and may be given as infinite."""


def _mask(labels: Labels, numbers: Sequence[int], box: Box) -> Bits:
    part = labels.on_device[box]
    return Bits.union([Bits.of(part == number) for number in numbers] or [Bits.of(part != part)])


def score(scored: ScoredClass, inputs: Inputs, tolerance: float, lesion_overlap: float) -> Score:
    masks, grid = Masks.of(scored, inputs), inputs.grid
    pieces = [Components.of(bits).listed() for bits in (masks.truth, masks.predicted, masks.shared)]
    true, predicted, shared = (int(lengths.sum()) for _, lengths, _ in pieces)
    distances, reach_mm = _surface_distances(masks, grid, tolerance) if true and predicted else ((), np.inf)
    close = sum(int(np.count_nonzero(own <= tolerance * AT_THE_TOLERANCE)) for own in distances)
    (lesions, found), (offered, right) = (_covered(p, pieces[2], masks.truth.shape, lesion_overlap) for p in pieces[:2])
    cells = (
        *(scored.name, 2 * shared / (true + predicted), max(map(_percentile, distances), default=None)),
        close / sum(map(len, distances)) if distances else 0.0,
        *(voxels * grid.voxel_ml for voxels in (true, predicted, predicted - true)),
        100 * (predicted - true) / true if true else None,
        *(lesions, found, offered, offered - right),
    )
    rounded = (round(cell, 6) if isinstance(cell, float) else cell for cell in cells)
    return Score(dict(zip(COLUMNS, rounded, strict=True)), distances, reach_mm)


def _surface_distances(masks: Masks, grid: Grid, tolerance: float) -> tuple[tuple[Array, ...], float]:
    surfaces, spacing = [Surface.of(masks.truth), Surface.of(masks.predicted)], grid.spacing
    if not grid.is_regular:  # a tilted gantry: the kernels assume perpendicular axes
        from scipy.spatial import KDTree

        points = [surface.bits.voxels() @ grid.steps.T for surface in surfaces]
        return tuple(np.asarray(KDTree(b).query(a)[0]) for a, b in (points, points[::-1])), np.inf

    def directed(own: Surface, other: Surface) -> Array:
        if tolerance < 0.99 * reach(spacing) and np.isfinite(_percentile(near := own.near_distances(other, spacing))):
            return near
        return own.distances(other, spacing)

    return (directed(*surfaces), directed(*surfaces[::-1])), reach(spacing)


def _percentile(distances: Array) -> float:
    """Linear between the two nearest ranks. It is not finite if either is infinite."""
    rank, part = divmod((len(distances) - 1) * PERCENTILE, 100)
    ordered = np.partition(distances, rank)
    low = float(ordered[rank])
    return low + (float(ordered[rank + 1 :].min()) - low) * part / 100 if part else low


def _covered(
    own: tuple[Array, ...], shared: tuple[Array, ...], shape: tuple[int, ...], share: float
) -> tuple[int, int]:
    """From the runs of a mask and of the overlap: the number of its pieces, and of those that are covered enough."""
    starts, shared_starts = (np.ravel_multi_index(tuple(runs[0].T), shape) for runs in (own, shared))
    sizes = np.bincount(own[2], own[1])
    covered = np.bincount(own[2][np.searchsorted(starts, shared_starts, "right") - 1], shared[1], len(sizes))
    return int(np.count_nonzero(sizes)), int(np.count_nonzero((covered > 0) & (covered >= share * sizes)))
