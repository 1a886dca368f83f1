"""Read a case's two label maps, and put the prediction on the truth's grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from ...kernels import measure_labels, sample_labels
from ...kernels.backend.device import Device, get_device
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.regions import Regions
from ...kernels.masks.stitching import pool
from ...storage.errors import CaseError, Doubt
from ...storage.files import Digests
from ...storage.grid import Box, Grid, corner, shape_of, whole
from ...storage.volume import Volume
from ...storage.zarr.spill import allocate, discard, folder_of, slabs, split
from ..volumes.masks import ROUNDING_VOXELS
from ..volumes.resampling import resampled
from .sides import LabelMap

_OUTSIDE_SAMPLES = 100_000
_REMEDY = "Run 'ctprep restore' on predictions of a prepared cohort, or give --resample if the headers are right."


@dataclass(frozen=True)
class Labels:
    """A label map on the truth's grid."""

    host: Array
    on_device: Array
    """A spilled map stays where it is, and goes to the device a slab at a time."""
    regions: Regions
    device: Device

    @staticmethod
    def of(array: Array, device: Device) -> "Labels":
        own = array if folder_of(array) else device.xp.asarray(array := np.ascontiguousarray(array))
        parts = []
        for slab in slabs(own):  # pooled as they come, since a 16-bit map's tables are large
            parts = [(0, pool([*parts, (slab[0].start, measure_labels(device.xp.asarray(own[slab])))]))]
        return Labels(array, own, parts[0][1], device)

    @property
    def numbers(self) -> list[int]:
        return self.regions.present.tolist()


@dataclass(frozen=True)
class Inputs:
    maps: Sequence[LabelMap]
    """The truth, and the prediction if there is one."""
    grid: Grid
    truth: Labels
    prediction: Labels
    notes: list[str]

    @property
    def folder(self) -> Path | None:
        """Where the maps are, if they are spilled."""
        return folder_of(self.truth.host)


def load(maps: Sequence[LabelMap], ignored: Sequence[int], resample: bool, device: Device, digests: Digests) -> Inputs:
    """Voxels whose true number is among `ignored` are cleared in the prediction."""
    truth, notes = maps[0].read(digests), [f"{own.subject}: {remark}" for own in maps for remark in own.header()[1]]
    if len(maps) == 1:
        predicted = allocate(truth.grid.shape, np.uint8)
        notes.append(Doubt("it has no prediction, and was scored as an empty one"))
    else:
        predicted = _on_grid(maps[1].read(digests), truth.grid, maps, resample, notes)
    for number, slab in product(ignored, split(whole(truth.grid.shape))):
        predicted[slab] = predicted[slab] * (truth.array[slab] != number)
    return Inputs(maps, truth.grid, Labels.of(truth.array, device), Labels.of(predicted, device), notes)


def _is_same(grid: Grid, other: Grid | None) -> bool:
    """Whether two grids have the same voxels, in any order."""
    if other is None:
        return False
    turned = grid.reorient(other.steps)
    return turned.shape == other.shape and other.window(turned, ROUNDING_VOXELS * other.spacing.min()) is not None


def _on_grid(prediction: Volume, grid: Grid, maps: Sequence[LabelMap], resample: bool, notes: list[str]) -> Array:
    own, subject = prediction.grid, maps[1].subject
    if _is_same(own, grid):
        if own.axes_along(grid.steps) == ([0, 1, 2], [False] * 3):
            return prediction.array
        return _assembled(prediction, grid, lambda slab: prediction.turned(slab, grid.steps))
    sources = maps[0].made_from, maps[1].made_from
    is_one_scan = _is_same(own, sources[0]) or _is_same(grid, sources[1]) or (sources[0] and sources[0] == sources[1])
    sizes = f"it is {own.describe()}, and the truth is {grid.describe()}"
    if not is_one_scan and sorted(own.shape) == sorted(grid.shape):
        cause = f"it has the truth's size, but its header puts it somewhere else ({sizes})"
        raise CaseError(subject, cause, "Save it with the affine of the image that it was predicted from.")
    if not (is_one_scan or resample):
        raise CaseError(subject, f"it is not on the truth's grid ({sizes})", _REMEDY)
    if (inside := _share_inside(prediction, grid)) == 0 and not is_one_scan:
        raise CaseError(subject, f"its labels lie wholly outside the truth's grid ({sizes})", "Check its header.")
    if inside < 1:
        notes.append(
            Doubt(f"{100 * (1 - inside):.2g}% of the prediction is outside the truth's grid, and is not scored")
        )
    notes.append(f"the prediction was resampled from {own.describe()} onto the truth's grid")
    cpu = get_device("cpu")
    return _assembled(prediction, grid, lambda slab: resampled(prediction, grid.crop(slab), sample_labels, cpu))


def _assembled(prediction: Volume, grid: Grid, make: Callable[[Box], Array]) -> Array:
    out = allocate(grid.shape, prediction.array.dtype)
    for slab in split(whole(grid.shape)):
        out[slab] = make(slab)
    discard(prediction.array)
    return out


def _share_inside(prediction: Volume, grid: Grid) -> float:
    """The share of the labelled voxels that lie on a grid, or within a voxel of it."""
    parts, inside = split(whole(prediction.grid.shape)), []
    if not (count := sum(np.count_nonzero(prediction.array[slab]) for slab in parts)):
        return 1.0
    for slab in parts:
        labelled = np.flatnonzero(prediction.array[slab] != 0)[:: count // _OUTSIDE_SAMPLES + 1]
        sample = np.column_stack(np.unravel_index(labelled, shape_of(slab))) + corner(slab)
        index = grid.index(prediction.grid.world(sample))
        inside.append(((index >= -1) & (index <= grid.shape)).all(axis=1))
    return float(np.concatenate(inside).mean())
