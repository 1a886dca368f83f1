"""Load the masks that `liver` stored, cropped to the liver, with the user's edit and confirmation."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ...kernels.masks.bits import Bits
from ...storage.errors import CaseError
from ...storage.files import Digests
from ...storage.grid import Box, Grid, shape_of, widened
from ...storage.zarr.shards import Shards, read_array
from ...storage.zarr.store import Store
from ..hardware import PROCESS_BYTES, Hardware
from ..liver.lesions import NEIGHBOURS
from ..liver.structures import LESION_LAYER, VESSELS, mended
from .anatomy import VESSEL_REACH_MM, Anatomy
from .assessment import Assessor
from .bezier import Patches
from .edits import Confirmation, SurfaceEdits
from .rules import METHOD, Rules
from .supply.trees import Supply

_BOX_SHARE = 0.4
"""Before the liver is read, its bounding box is assumed to be at most this share of the scan."""
_POINTS_BYTES = 100 * 10**6


@dataclass(frozen=True)
class Inputs:
    """One case in memory."""

    subject: str
    grid: Grid
    box: Box
    """Where on the grid the anatomy lies."""
    anatomy: Anatomy
    edit: Patches | None
    confirmation: Confirmation | None
    scan: Shards | None
    """The measured case's image, for pictures."""
    _assessors: dict[tuple[Rules, int], Assessor] = field(default_factory=dict)

    def assessor(self, rules: Rules, method: int = METHOD) -> Assessor:
        """One assessor for planning and execution, so that no surface is measured twice."""
        if (rules, method) not in self._assessors:
            anatomy = self.anatomy if method > 1 else replace(self.anatomy, least_voxels=None)
            if not anatomy.lesions:
                cause = f"no piece of tumour of {anatomy.least_voxels} voxels or more touches its liver"
                remedy = "To plan for smaller ones, run ctprep liver with a lower --min-lesion-voxels."
                raise CaseError(self.subject, f"{cause}, so there is nothing to plan", remedy)
            self._assessors[rules, method] = Assessor(anatomy, rules, Supply.of(anatomy) if method > 1 else Supply())
        return self._assessors[rules, method]


def peak_bytes(grid: Grid, box: Box | None = None) -> int:
    """A worker's peak memory: two whole layers, plus the masks, pieces and maps of territories in `box`."""
    spanned = math.prod(shape_of(box)) if box else _BOX_SHARE * grid.voxels
    return PROCESS_BYTES + _POINTS_BYTES + 2 * grid.voxels + int(32 * spanned)


def used_layers(store: Store) -> dict[str, str]:
    """For each structure that the case has, the layer to read. For a vessel it is the mended one, if there is one."""
    layers = store.layers
    return {
        name: mended(name) if mended(name) in layers else name
        for name in ("liver", "tumor", *VESSELS)
        if name in layers
    }


def source_layers(store: Store) -> list[str]:
    """The layers on which a plan depends. The lesions follow from the tumour mask, unless their least size was set."""
    layers = list(used_layers(store).values())
    return layers + [LESION_LAYER] * (LESION_LAYER in store.layers and _least_voxels(store) != Anatomy.least_voxels)


def source_files(store: Store, edits: SurfaceEdits) -> list[Path]:
    """Every file on which a plan depends."""
    arrays = [store.array_path(layer).parent for layer in source_layers(store)]
    return [*(file for array in arrays for file in sorted(array.rglob("*")) if file.is_file()), *edits.files]


def _least_voxels(store: Store) -> int | None:
    """The --min-lesion-voxels with which the case was measured."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return int(store.records["decision"]["payload"]["plan"]["min_lesion_voxels"])
    return Anatomy.least_voxels


def load(store: Store, edits: SurfaceEdits, digests: Digests, hardware: Hardware) -> Inputs:
    subject, edit, confirmation = store.path.name, edits.read_edit(), next(reversed(edits.read_confirmations()), None)
    try:
        grid, layers = store.grid(), used_layers(store)
        hardware.admit(peak_bytes(grid), subject)
        liver, tumour = (_required(store, name, digests) for name in ("liver", "tumor"))
        if not (liver.dilate(NEIGHBOURS).words & tumour.words).any():
            raise CaseError(subject, "no tumour touches its liver", "Check that the two masks belong together.")
        organ = Bits.union([liver, tumour])
        box = widened(organ.box() or (), math.ceil(VESSEL_REACH_MM / grid.spacing.min()) + 1, grid.shape)
        hardware.admit(peak_bytes(grid, box), subject)
        vessels = {name: Shards(store.array_path(layers[name]))[box] != 0 for name in VESSELS if name in layers}
        scan = Shards(store.array_path()) if store.has_image else None
    except (OSError, ValueError, LookupError) as error:
        cause = f"it cannot be read ({getattr(error, 'strerror', None) or error})"
        raise CaseError(subject, cause, "Run ctprep liver again.", "conversion_failure") from None
    masks = (np.ascontiguousarray(bits.crop(box).unpack()) for bits in (organ, tumour))
    anatomy = Anatomy(grid.crop(box), next(masks), next(masks), vessels, hardware.device, _least_voxels(store))
    return Inputs(subject, grid, box, anatomy, edit, confirmation, scan)


def _required(store: Store, name: str, digests: Digests) -> Bits:
    if name in store.layers and (bits := Bits.of(read_array(store.array_path(name), digests))).any():
        return bits
    cause = f"its {name} mask is empty" if name in store.layers else f"it has no {name} mask"
    raise CaseError(
        store.path.name, f"{cause}, so there is nothing to plan", "Give ctprep liver both a liver and a tumor mask."
    )
