"""Read a case's two label maps, and put the prediction on the truth's grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...kernels import measure_labels, sample_labels
from ...kernels.backend.device import Device, get_device
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.regions import Regions
from ...storage.errors import CaseError, Doubt
from ...storage.files import Digests
from ...storage.grid import Grid
from ...storage.volume import Volume
from ..hardware import PROCESS_BYTES
from ..volumes.masks import ROUNDING_VOXELS
from ..volumes.resampling import resampled
from .sides import LabelMap

_BYTES_A_VOXEL = 14
"""Two 16-bit maps, a turned copy of one, and a class's masks with its float32 distance transform."""
_BYTES_A_RUN = 500
_OUTSIDE_SAMPLES = 100_000
_REMEDY = "Run 'ctprep restore' on predictions of a prepared cohort, or give --resample if the headers are right."


@dataclass(frozen=True)
class Labels:
    """A label map on the truth's grid."""

    host: Array
    on_device: Array
    regions: Regions

    @staticmethod
    def of(array: Array, device: Device) -> "Labels":
        on_device = device.xp.asarray(array := np.ascontiguousarray(array))
        return Labels(array, on_device, measure_labels(on_device))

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


def peak_bytes(maps: Sequence[LabelMap]) -> int:
    return PROCESS_BYTES + _BYTES_A_VOXEL * max(own.header()[0].voxels for own in maps)


def speckle_bytes(inputs: Inputs) -> int:
    """What noisy maps need beyond `peak_bytes`. Lesions and the verifier take memory for each run of voxels."""
    rows = (side.host.reshape(-1, side.host.shape[2])[::7] for side in (inputs.truth, inputs.prediction))
    runs = 7 * max(int(np.count_nonzero((own[:, 1:] != own[:, :-1]) & (own[:, 1:] != 0))) for own in rows)
    return max(_BYTES_A_RUN * runs - _BYTES_A_VOXEL // 2 * inputs.grid.voxels, 0)


def load(maps: Sequence[LabelMap], ignored: Sequence[int], resample: bool, device: Device, digests: Digests) -> Inputs:
    """Voxels whose true number is among `ignored` are cleared in the prediction."""
    truth, notes = maps[0].read(digests), [f"{own.subject}: {remark}" for own in maps for remark in own.header()[1]]
    if len(maps) == 1:
        predicted = np.zeros(truth.grid.shape, np.uint8)
        notes.append(Doubt("it has no prediction, and was scored as an empty one"))
    else:
        predicted = _on_grid(maps[1].read(digests), truth.grid, maps, resample, notes)
    for number in ignored:
        predicted = predicted * (truth.array != number)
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
        return prediction.reorient(grid.steps).array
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
    return resampled(prediction, grid, sample_labels, get_device("cpu"))


def _share_inside(prediction: Volume, grid: Grid) -> float:
    """The share of the labelled voxels that lie on a grid, or within a voxel of it."""
    if not len(labelled := np.flatnonzero(prediction.array != 0)):
        return 1.0
    sample = np.unravel_index(labelled[:: len(labelled) // _OUTSIDE_SAMPLES + 1], prediction.grid.shape)
    index = grid.index(prediction.grid.world(np.column_stack(sample)))
    return float(((index >= -1) & (index <= grid.shape)).all(axis=1).mean())
