"""`prepare`, as the flow sees it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ...storage.cases import Case, Scan
from ...storage.errors import Doubt
from ...storage.files import Digests
from ...storage.zarr.spill import spilling
from ...storage.zarr.store import Store
from ..flow import Execution, Inspection
from ..hardware import SITE, Hardware
from ..policy.guard import Choice
from ..policy.series import SeriesPreference, chosen, chosen_files, inspect_series
from ..quality.reading import read_scan
from .execute import execute
from .inputs import Inputs
from .labels import with_checked_labels
from .plan import Plan, peak_bytes, resolve, uncropped
from .recipe import Recipe
from .stash import Stash, put, take
from .twins import voxel_digest
from .verify import verify


@dataclass(frozen=True)
class Prepare:
    structures: Mapping[str, int]
    hardware: Hardware
    preference: SeriesPreference = SeriesPreference()  # noqa: RUF009
    recipe: Recipe | None = None
    """None while the cohort is being surveyed."""
    stash: Stash | None = None
    named: Mapping[int, str] = field(default_factory=dict)
    """This input's names for the values of its label maps."""

    @property
    def identity(self) -> Any:
        """Classes are left out, so that one which only new cases have does not redo the others."""
        return self.recipe and self.recipe.model_dump(mode="json", exclude={"classes", "structures"})

    def inspect(self, case: Case) -> Inspection:
        inspection = inspect_series(case, self.preference)
        names = sorted({name for scan in case.scans for mask in scan.masks for name in mask.structures})
        inspection.profile["structures"] = {name: self.structures.get(name) for name in names}
        return replace(inspection, classes=self.recipe.classes if self.recipe else {})

    def files(self, case: Case, choice: Choice) -> list[Path]:
        return chosen_files(case, choice)

    def peak(self, scan: Scan, spacing: float | Literal["native"] | None) -> tuple[int, bool]:
        """The memory to prepare a scan at `spacing`, or with None to survey it; and whether it is spilled."""
        derives = bool(self.recipe and (self.recipe.distances or self.recipe.instances))
        return self.hardware.fit(*peak_bytes(scan, uncropped(scan.header()[0], spacing) if spacing else None, derives))

    def load(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        inputs = self._read(case, choice, digests)
        return with_checked_labels(inputs, chosen(case, choice), self.named, self.structures, self.recipe)

    def _read(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        scan, hardware = chosen(case, choice), self.hardware
        peak, is_spilled = self.peak(scan, self.recipe.spacing if self.recipe else None)
        hardware.admit(peak, scan.subject)
        decoder = None if is_spilled else hardware.decoder(peak)
        slot = (
            self.stash
            and not (is_spilled or decoder)
            and self.stash.slot(case.name, choice["series"], self.files(case, choice))
        )
        if slot and self.recipe and (inputs := take(slot, scan, hardware.device, digests)):
            return inputs
        start = time.perf_counter()
        with spilling(SITE.get().scratch() if is_spilled else None):
            task = self.preference.task
            inputs = Inputs.load(scan, self.structures, hardware.device, digests, hardware.threads, decoder, task)
        if slot and not self.recipe:
            put(slot, inputs, digests, time.perf_counter() - start)
        return inputs

    def glance(self, case: Case, choice: Choice) -> dict[str, Any]:
        """For `inspect`: check the chosen scan's voxels as `load` would, unless it is too large to hold."""
        if self.peak(scan := chosen(case, choice), None)[1]:
            return {}
        checked = read_scan(scan, {}, self.hardware.threads, self.preference.task)
        doubts = [str(note) for note in (*scan.header()[1], *checked.notes) if isinstance(note, Doubt)]
        return {"region": checked.region, "review": doubts}

    def resolve(self, inputs: Inputs) -> Plan:
        assert self.recipe is not None
        return resolve(self.recipe, inputs)

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution:
        done = execute(plan, inputs, store, self.hardware.threads)
        return replace(done, columns={"region": inputs.region, **done.columns}, voxels=voxel_digest(inputs.image.array))

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, Any]:
        return verify(plan, inputs.subject, inputs.image, inputs.layers, execution, store)
