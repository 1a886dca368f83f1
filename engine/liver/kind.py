"""The steps of `liver` for one case, which `Flow` runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ...storage.cases import Case, Scan
from ...storage.discovery.prepared import StoredScan
from ...storage.errors import CaseError
from ...storage.files import Digests
from ...storage.grid import Box
from ...storage.zarr.spill import spilling
from ...storage.zarr.store import Store
from ..flow import Execution, Inspection
from ..hardware import CASE_RESOURCES, Hardware
from ..options import settings
from ..policy.guard import Choice
from ..policy.series import SeriesPreference, chosen, inspect_series
from ..segmenting.segmenter import Model
from .execute import execute
from .inputs import Inputs, load
from .options import Options
from .plan import Plan, peak_bytes, predicted, resolve, spilled_bytes
from .reading import used_masks
from .verify import verify


def lacks_masks(case: Case) -> bool:
    return not case.problem and not any(scan.masks for scan in case.scans)


@dataclass(frozen=True)
class Liver:
    """Implements `Kind` for `liver`."""

    options: Options
    classes: Mapping[int, str]
    """The data set's own names for the values of its label maps."""
    hardware: Hardware
    model: Model | None = None
    """Segments the cases that have no masks."""

    @property
    def identity(self) -> dict[str, object]:
        return settings(self.options)

    def inspect(self, case: Case) -> Inspection:
        """The model is in the profile of only the cases that it segments, so changing it recomputes only those."""
        if not (self.model and lacks_masks(case)):
            found = inspect_series(case)
            return replace(found, profile=found.profile | {"meanings": self._meanings(case)})
        found = inspect_series(case, SeriesPreference("abdomen"))
        return replace(found, profile=found.profile | {"model": [self.model.segmenter.name, self.model.identity]})

    def _meanings(self, case: Case) -> list[tuple[int, str]]:
        """The structure that the data set makes of each value in a case's label map. A stored case names its own."""
        masks = (mask for scan in case.scans if not isinstance(scan, StoredScan) for mask in scan.masks)
        if self.options.numbers or all(mask.structures for mask in masks):
            return []
        return [(n, s) for n, name in sorted(self.classes.items()) if (s := self.options.structure_of(name))]

    def files(self, case: Case, choice: Choice) -> list[Path]:
        scan = chosen(case, choice)
        return [file for part in (scan, *used_masks(scan, self.options)) for file in part.files]

    def peak(self, scan: Scan) -> tuple[int, bool]:
        """The bytes of memory needed to read a scan, and whether it must be kept on disk to fit.

        A scan that the model will segment is always held in memory.
        """
        grid = scan.header()[0]
        held, spilled = peak_bytes(grid), spilled_bytes() + scan.traits.held_bytes * grid.voxels
        return self.hardware.fit(held, spilled) if scan.masks else (held, False)

    def load(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        scan = chosen(case, choice)
        peak, is_spilled = self.peak(scan)

        def admit(box: Box) -> None:
            if is_spilled:
                self.hardware.admit(max(peak, spilled_bytes(box)), scan.subject)

        self.hardware.admit(peak, scan.subject)
        with spilling(CASE_RESOURCES.get().scratch() if is_spilled else None):
            inputs = load(scan, self.options, self.classes, self.model, digests, self.hardware, admit)
        return replace(inputs, is_spilled=is_spilled)

    def resolve(self, inputs: Inputs) -> Plan:
        return resolve(self.options, inputs)

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution:
        if plan.predicted != predicted(inputs):
            cause = f"{inputs.segmenter} gave other masks than in the original run"
            raise CaseError("replay", cause, "Replay on the original's device, with its model.", "changed_result")
        peak = peak_bytes(plan.source, plan.box, plan.faces)
        if inputs.is_spilled:
            peak = spilled_bytes(plan.box, plan.faces)
            if plan.review and inputs.image is not None:  # key slices are chosen among whole planes
                peak += inputs.image.dtype.itemsize * plan.target.crop(plan.planes).voxels
        self.hardware.admit(peak, inputs.subject)
        return execute(plan, inputs, store, self.hardware.device, self.hardware.threads)

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, object]:
        return verify(plan, inputs, execution, store)
