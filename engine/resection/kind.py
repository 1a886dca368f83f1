"""The steps of `plan` for one case, which `Flow` runs."""

from dataclasses import dataclass
from pathlib import Path

from ...storage.cases import Case
from ...storage.discovery.prepared import StoredScan
from ...storage.files import Digests
from ...storage.zarr.store import Store
from ..flow import Execution, Inspection
from ..hardware import Hardware
from ..options import settings
from ..policy.guard import Choice
from ..policy.series import chosen, inspect_series
from .edits import SurfaceEdits
from .execute import execute
from .inputs import Inputs, load, source_files
from .options import Options, ranker_digest
from .plan import Plan, resolve
from .verify import verify


@dataclass(frozen=True)
class Planner:
    """Implements `Kind` for `plan`."""

    options: Options
    root: Path
    """The output folder, where the user's edits and confirmations are."""
    hardware: Hardware

    @property
    def identity(self) -> dict[str, object]:
        return {**settings(self.options), "ranker_source": ranker_digest(str(self.options.ranker))}

    def inspect(self, case: Case) -> Inspection:
        return inspect_series(case)

    def files(self, case: Case, choice: Choice) -> list[Path]:
        return source_files(_store(case, choice), SurfaceEdits(self.root, case.name))

    def load(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        return load(_store(case, choice), SurfaceEdits(self.root, case.name), digests, self.hardware)

    def resolve(self, inputs: Inputs) -> Plan:
        return resolve(self.options, inputs)

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution:
        return execute(plan, inputs, store, self.hardware.threads)

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, object]:
        return verify(plan, inputs, execution, store)


def _store(case: Case, choice: Choice) -> Store:
    scan = chosen(case, choice)
    assert isinstance(scan, StoredScan)
    return scan.store
