"""Measure a stored case again with the masks that a user has corrected."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...kernels.masks.bits import Bits
from ...storage.errors import Doubt
from ...storage.grid import corner, whole, widened
from ...storage.zarr.shards import read_array
from ...storage.zarr.store import Store
from ..corrections.applying import Corrected, Corrector, Structure
from ..corrections.saved import Corrections
from ..hardware import Hardware
from ..records import CaseRecords
from ..volumes.geometry import union
from .execute import execute, is_remark_on_masks
from .inputs import ALL_HU, MARGIN_VOXELS, Inputs
from .options import Options
from .plan import peak_bytes, resolve
from .review.meshes import COLOURS
from .structures import VALUES
from .verify import verify

_OTHER_RULES = "another release made it, and this one measured its corrections: its links may differ for that alone"


@dataclass(frozen=True)
class LiverCorrector(Corrector):
    options: Options
    hardware: Hardware

    def structures(self, store: Store) -> list[Structure]:
        """Those that the case has, and those that it could be given."""
        layers = store.layers
        offered = {"liver", "tumor", *layers, *(() if "vessel" in layers else ("portal", "hepatic"))}
        return [Structure(name, COLOURS[name], 1, (name,)) for name in VALUES if name in offered]

    def recompute(self, old: Store, records: CaseRecords, corrections: Corrections, new: Store) -> Corrected:
        inputs, hardware = self._inputs(old, records, corrections), self.hardware
        plan = resolve(self.options, inputs)
        hardware.admit(peak_bytes(plan.source, plan.box, plan.faces), inputs.subject)
        apart = defaultdict(list)
        for link in (link for link in corrections.links if not link.accept):
            apart[link.vessel].append(np.subtract([link.start, link.stop], corner(plan.box)))
        done = execute(plan, inputs, new, hardware.device, hardware.threads, apart)
        checked = verify(plan, inputs, done, new)
        counts = {key: checked[key] for key in ("masks", "links", "lesions")}
        notes = [*(note for note in records.run.notes if not is_remark_on_masks(note)), *done.notes]
        if not records.decision.is_of_this_release and _OTHER_RULES not in notes:
            notes.append(Doubt(_OTHER_RULES))
        return Corrected(done.record, done.columns, notes, done.signature, done.digests, done.focus, counts)

    def _inputs(self, store: Store, records: CaseRecords, corrections: Corrections) -> Inputs:
        grid, paths = store.grid(), {name: store.array_path(name) for name in store.layers} | corrections.layers
        self.hardware.admit(peak_bytes(grid), store.path.name)
        bits = {name: Bits.of(read_array(paths[name], {})) for name in VALUES if name in paths}
        added = corrections.layers.keys() - corrections.originals.keys()
        bits = {name: mask for name, mask in bits.items() if name not in added or mask.any()}
        boxes = [box for mask in bits.values() if (box := mask.box())]
        box = widened(union(boxes or [whole((1, 1, 1))]), MARGIN_VOXELS, grid.shape)
        masks = {name: np.ascontiguousarray(mask.crop(box).unpack()) for name, mask in bits.items()}
        image, details = store.read().array if store.has_image else None, records.execution.details
        trusted = details.get("trusted_hu") or ALL_HU
        if image is not None and "trusted_hu" not in details:  # format 1 does not say if the scan was clipped
            trusted = float(image.min()), float(image.max())
        return Inputs(store.path.name, grid, image, box, masks, [], trusted_hu=(trusted[0], trusted[1]))
