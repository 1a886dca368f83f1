"""Score one class: overlap, surface distances and lesions. docs/evaluate.md has the definitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...kernels.backend.device import device_of, to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...kernels.masks.components import Components
from ...kernels.masks.distance import across_planes, within_planes
from ...kernels.masks.surface_distance import Surface, reach
from ...storage.grid import Box, whole
from ...storage.zarr.spill import Spill, discard, split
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
    xp, words = labels.device.xp, []
    for slab in split(box):
        part = xp.asarray(labels.on_device[slab])
        words.append(Bits.union([Bits.of(part == number) for number in numbers] or [Bits.of(part != part)]).words)
    return Bits(words[0] if len(words) == 1 else xp.concatenate(words), box[2].stop - box[2].start)


def score(scored: ScoredClass, inputs: Inputs, tolerance: float, lesion_overlap: float) -> Score:
    masks, grid = Masks.of(scored, inputs), inputs.grid
    (true, predicted, shared), (lesions, found), (offered, right) = _counts(masks, lesion_overlap)
    distances, reach_mm = _surface_distances(masks, inputs, tolerance) if true and predicted else ((), np.inf)
    close = sum(int(np.count_nonzero(own <= tolerance * AT_THE_TOLERANCE)) for own in distances)
    cells = (
        *(scored.name, 2 * shared / (true + predicted), max(map(_percentile, distances), default=None)),
        close / sum(map(len, distances)) if distances else 0.0,
        *(voxels * grid.voxel_ml for voxels in (true, predicted, predicted - true)),
        100 * (predicted - true) / true if true else None,
        *(lesions, found, offered, offered - right),
    )
    rounded = (round(cell, 6) if isinstance(cell, float) else cell for cell in cells)
    return Score(dict(zip(COLUMNS, rounded, strict=True)), distances, reach_mm)


def _counts(masks: Masks, overlap: float) -> tuple[tuple[int, ...], ...]:
    """The true, predicted and shared voxels, and `_covered` for each side."""
    pieces = [_listed(bits) for bits in (masks.truth, masks.predicted, masks.shared)]
    voxels = tuple(int(lengths.sum()) for _, lengths, _ in pieces)
    return voxels, *(_covered(own, pieces[2], overlap) for own in pieces[:2])


def _listed(bits: Bits) -> tuple[Array, Array, Array]:
    """For each run: the flat index of its first voxel, its length and its piece."""
    first, lengths, owners = Components.of(bits).listed()
    return (first[:, 0] * bits.shape[1] + first[:, 1]) * bits.width + first[:, 2], lengths, owners


def _surface_distances(masks: Masks, inputs: Inputs, tolerance: float) -> tuple[tuple[Array, ...], float]:
    surfaces, grid, spacing = [Surface.of(masks.truth), Surface.of(masks.predicted)], inputs.grid, inputs.grid.spacing
    if not grid.is_regular:  # a tilted gantry: the kernels assume perpendicular axes
        from scipy.spatial import KDTree

        points = [surface.bits.voxels() @ grid.steps.T for surface in surfaces]
        return tuple(np.asarray(KDTree(b).query(a)[0]) for a, b in (points, points[::-1])), np.inf

    def directed(own: Surface, other: Surface) -> Array:
        if tolerance < 0.99 * reach(spacing) and np.isfinite(_percentile(near := own.near_distances(other, spacing))):
            return near
        if inputs.folder and len(split(masks.box)) > 1 and not own.bits.wider_axes():
            return _spilled_distances(own, other, spacing, inputs.folder)
        return own.distances(other, spacing)

    return (directed(*surfaces), directed(*surfaces[::-1])), reach(spacing)


def _spilled_distances(own: Surface, other: Surface, spacing: Array, folder: Path) -> Array:
    """`Surface.distances`, within planes a slab at a time, and then across them a band of rows at a time."""
    (depth, height, width), xp = own.bits.shape, device_of(own.offsets).xp
    squares, out = Spill.zeros(folder, own.bits.shape, np.float32), np.empty(own.count, np.float32)
    for slab in split(whole(squares.shape)):
        squares[slab] = to_host(within_planes(~other.bits.crop(slab), spacing))
    offsets = to_host(own.offsets)
    for rows, planes, columns in split(whole((height, depth, width))):
        z, y, x = own.bits.crop(band := (planes, rows, columns)).voxels().T
        if len(row := z * height + y + rows.start):
            field = to_host(across_planes(xp.asarray(squares[band]), spacing[0]))
            out[offsets[row] + np.arange(len(row)) - np.searchsorted(row, row)] = field[z, y, x]
    discard(squares)
    return out


def _percentile(distances: Array) -> float:
    """Linear between the two nearest ranks. It is not finite if either is infinite."""
    rank, part = divmod((len(distances) - 1) * PERCENTILE, 100)
    ordered = np.partition(distances, rank)
    low = float(ordered[rank])
    return low + (float(ordered[rank + 1 :].min()) - low) * part / 100 if part else low


def _covered(own: tuple[Array, ...], shared: tuple[Array, ...], share: float) -> tuple[int, int]:
    """From the runs of a mask and of the overlap: the number of its pieces, and of those that are covered enough."""
    sizes = np.bincount(own[2], own[1])
    covered = np.bincount(own[2][np.searchsorted(own[0], shared[0], "right") - 1], shared[1], len(sizes))
    return int(np.count_nonzero(sizes)), int(np.count_nonzero((covered > 0) & (covered >= share * sizes)))
