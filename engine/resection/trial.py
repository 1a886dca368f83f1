"""Measure a surface while a user drags it. Nothing is stored, and the figures are those that `plan` would give."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...kernels.masks.bits import Bits
from ...storage.errors import UsageError
from ...storage.formats.meshes import Surface
from ...storage.grid import Array, Box
from ...storage.zarr.store import Store
from ..hardware import Hardware
from .anatomy import has_bits, nearest_mm
from .assessment import Resection
from .bezier import Patch, Patches
from .edits import FARTHEST_MM, MOST_CUTS, SurfaceEdits
from .inputs import load
from .review.scene import MARGINS_SHOWN, regions
from .rules import Rules

_SAMPLES = np.linspace(-1, 1, 41)


def patches_of(cuts: Sequence[Patch]) -> Patches:
    """Check cuts that a user has sent, and round them as surface.csv would."""
    try:
        if not 1 <= len(cuts) <= MOST_CUTS:
            raise ValueError(f"it must have 1 to {MOST_CUTS} cuts")
        if any((np.shape(cut.corners), np.shape(cut.heights)) != ((3, 3), (4, 4)) for cut in cuts):
            raise ValueError("a cut must have 3 corners and 4×4 heights")
        if not all((np.abs(part) <= FARTHEST_MM).all() for cut in cuts for part in (cut.corners, cut.heights)):
            raise ValueError(f"its numbers must be within ±{FARTHEST_MM} mm")
        with np.errstate(all="ignore"):
            return tuple(Patch.of(cut.table) for cut in cuts)
    except ValueError as error:
        raise UsageError(f"This surface cannot be used: {error}. Start again from a planned one.") from None


class Trials:
    """Holds one measured case ready. Recent surfaces are remembered, so asking again about one costs nothing."""

    def __init__(self, measured: Store, edits: SurfaceEdits, rules: Rules) -> None:
        self._inputs = load(measured, edits, {}, Hardware())
        self._assessor, self._lock = self._inputs.assessor(rules), threading.Lock()

    def _resection(self, patches: Patches) -> Resection:
        with self._lock:
            return self._assessor(patches)

    def measure(self, patches: Patches) -> dict[str, Any]:
        """The figures and flaws, and at 41×41 points of each cut: its distance to tumour, and if it is in liver."""
        resection, anatomy = self._resection(patches), self._assessor.anatomy
        farthest, sheets = MARGINS_SHOWN * self._assessor.rules.margin_mm, []
        for patch in patches:
            points = patch.sample(_SAMPLES, _SAMPLES).points.reshape(-1, 3)
            voxels = np.rint(anatomy.grid.index(points)).astype(int)
            is_inside: Array = np.asarray(((voxels >= 0) & (voxels < anatomy.grid.shape)).all(axis=1))
            is_inside[is_inside] = has_bits(anatomy.organ_bits, voxels[is_inside])
            distances = np.minimum(nearest_mm(anatomy.outline_tree, points, farthest, 0.05), farthest)
            sheets.append({"distances": distances.round(1).tolist(), "in_liver": is_inside.view(np.uint8).tolist()})
        return {"figures": resection.figures, "flaws": resection.flaws, "sheets": sheets, "farthest_mm": farthest}

    def removed(self, patches: Patches) -> tuple[Box, Bits]:
        """The voxels that a surface removes, and where on the case's grid they lie."""
        return self._inputs.box, self._resection(patches).piece

    def regions(self, patches: Patches) -> list[Surface]:
        """Meshes of what is removed and of what loses its supply."""
        return list(regions(self._resection(patches), self._assessor.anatomy.grid))
