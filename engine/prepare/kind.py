"""`prepare`, as the flow sees it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ...storage.cases import Case, Scan
from ...storage.decoder import Decoder
from ...storage.errors import Doubt
from ...storage.files import Digests
from ...storage.grid import Grid
from ...storage.zarr.spill import spilling
from ...storage.zarr.store import Store
from ..flow import Execution, Inspection
from ..hardware import CASE_RESOURCES, Hardware
from ..policy.guard import Choice
from ..policy.series import SeriesPreference, chosen, chosen_files, inspect_series
from ..quality.reading import read_scan
from .execute import execute
from .inputs import Inputs, survey
from .labels import LabelReader
from .plan import Plan, peak_bytes, resolve, uncropped
from .recipe import Recipe
from .selection import Selection
from .spacing import Spacing
from .twins import voxel_digest
from .verify import verify


@dataclass(frozen=True)
class Prepare:
    structures: Mapping[str, int]
    hardware: Hardware
    preference: SeriesPreference = SeriesPreference()  # noqa: RUF009
    recipe: Recipe | None = None
    """None while the cohort is being surveyed."""
    named: Mapping[int, str] = field(default_factory=dict)
    """This input's names for the values of its label maps."""
    selection: Selection = Selection()  # noqa: RUF009

    @property
    def identity(self) -> Any:
        """Classes are left out, so that one which only new cases have does not redo the others."""
        return self.recipe and self.recipe.settings

    def inspect(self, case: Case) -> Inspection:
        inspection = inspect_series(case, self.preference)
        names = sorted({name for scan in case.scans for mask in scan.masks for name in mask.structures})
        inspection.profile["structures"] = {name: self.structures.get(name) for name in names}
        if self.selection.groups and any(not mask.structures for scan in case.scans for mask in scan.masks):
            apart = {*self.structures.values()} - {*self.named}
            inspection.profile["merged"] = sorted(
                pair for pair in self.selection.values.items() if pair[0] not in apart
            )
        return replace(inspection, classes=self.recipe.classes if self.recipe else {})

    def files(self, case: Case, choice: Choice) -> list[Path]:
        return chosen_files(case, choice)

    def peak(self, case: Case, scan: Scan, spacing: Spacing | None) -> tuple[int, bool]:
        """The memory to prepare a scan at `spacing`, or with None to survey it; and whether it is spilled."""
        return self.hardware.fit(*self._bytes(case, scan, uncropped(scan.header()[0], spacing) if spacing else None))

    def _bytes(self, case: Case, scan: Scan, target: Grid | None) -> tuple[int, int]:
        return peak_bytes(scan, target, bool(self.recipe and (self.recipe.distances or self.recipe.instances)))

    def load(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        scan, hardware = chosen(case, choice), self.hardware
        peak, is_spilled = self.peak(case, scan, self.recipe.spacing if self.recipe else None)
        hardware.admit(peak, scan.subject)
        with spilling(CASE_RESOURCES.get().scratch() if is_spilled else None):
            return self._read(case, scan, digests, None if is_spilled else hardware.decoder(peak))

    def _read(self, case: Case, scan: Scan, digests: Digests, decoder: Decoder | None) -> Inputs:
        labels = LabelReader(self.structures, self.named, self.selection, self.recipe and self.recipe.map_values)
        inputs = Inputs.load(scan, self.hardware.device, digests, self.hardware.threads, decoder, self.preference.task)
        return labels.add(inputs, scan, digests, decoder)

    @property
    def survey_settings(self) -> list[Any]:
        """As JSON, what a case's survey depends on besides its files."""
        own = self.selection
        named = dict(self.named) if own.groups or own.crop_to else {}
        return [asdict(self.preference), own.groups, own.crop_to, own.margin, named]

    def survey(self, inputs: Inputs) -> dict[str, Any]:
        """What the cohort's profile needs of one case."""
        return survey(inputs, self.selection.margin) | {"voxels": voxel_digest(inputs.image.array)}

    def glance(self, case: Case, choice: Choice) -> dict[str, Any]:
        """For `inspect`: check the chosen scan's voxels as `load` would, unless it is too large to hold."""
        if self.peak(case, scan := chosen(case, choice), None)[1]:
            return {}
        checked = read_scan(scan, {}, self.hardware.threads, self.preference.task)
        doubts = [str(note) for note in (*scan.header()[1], *checked.notes) if isinstance(note, Doubt)]
        return {"region": checked.region, "review": doubts}

    def resolve(self, inputs: Inputs) -> Plan:
        assert self.recipe is not None
        return resolve(self.recipe, inputs)

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution:
        return self._described(execute(plan, inputs, store, self.hardware.threads), inputs)

    def _described(self, done: Execution, inputs: Inputs) -> Execution:
        return replace(done, columns={"region": inputs.region, **done.columns}, voxels=voxel_digest(inputs.image.array))

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, Any]:
        source = inputs.subject, inputs.image, inputs.layers
        return verify(plan, *source, execution, store, inputs.crop_box, inputs.merged_sizes)
