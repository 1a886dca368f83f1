"""The steps of `register` for one pair, which `Flow` runs."""

from dataclasses import dataclass, replace
from pathlib import Path

from ...storage.cases import Case, Scan
from ...storage.discovery.pairs import PairCase
from ...storage.files import Digests
from ...storage.zarr.spill import spilling
from ...storage.zarr.store import Store
from ..flow import Execution, Inspection
from ..hardware import CASE_RESOURCES, Hardware
from ..options import settings
from ..policy.guard import Choice
from .execute import execute
from .inputs import Inputs
from .options import Options
from .pairing import chosen_scans, inspect_pair
from .plan import Plan, peak_bytes, resolve
from .verify import verify


@dataclass(frozen=True)
class Register:
    """Implements `Kind` for `register`. Its cases are `PairCase`s."""

    options: Options
    structures: dict[str, int]
    hardware: Hardware
    has_template: bool = False
    """Whether one fixed scan serves several moving ones, so that `--patients auto` takes them for different people."""

    @property
    def identity(self) -> dict[str, object]:
        return settings(self.options)

    def inspect(self, case: Case) -> Inspection:
        assert isinstance(case, PairCase)
        classes = {**case.classes, **{value: name for name, value in self.structures.items()}}
        return replace(inspect_pair(case, self.options), classes=classes)

    def files(self, case: Case, choice: Choice) -> list[Path]:
        assert isinstance(case, PairCase)
        return Case(case.name, chosen_scans(case, choice)).files

    def peak(self, scans: tuple[Scan, Scan]) -> tuple[int, bool]:
        """The memory that a pair needs, and whether it is spilled."""
        return self.hardware.fit(*peak_bytes(scans, self.options))

    def load(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        assert isinstance(case, PairCase)
        scans, hardware = chosen_scans(case, choice), self.hardware
        peak, is_spilled = self.peak(scans)
        hardware.admit(peak, scans[1].subject)
        device, threads = hardware.device, hardware.threads
        with spilling(CASE_RESOURCES.get().scratch() if is_spilled else None):
            return Inputs.load(scans, case.classes, self.structures, device, digests, 1 if is_spilled else threads)

    def resolve(self, inputs: Inputs) -> Plan:
        is_different = self.options.patients == "auto" and self.has_template
        return resolve(
            inputs, replace(self.options, patients="different") if is_different else self.options, self.structures
        )

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution:
        return execute(plan, inputs, store, self.hardware.threads)

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, object]:
        return verify(plan, inputs, execution, store)
