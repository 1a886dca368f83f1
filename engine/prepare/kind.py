"""`prepare`, as the flow sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...storage.cases import Case
from ...storage.files import Digests
from ...storage.store import Store
from ..flow import Execution, Inspection
from ..guard import Choice
from ..hardware import Hardware
from ..series import Wish, chosen, chosen_files, inspect_series
from .execute import execute
from .inputs import Inputs
from .plan import Plan, peak_bytes, resolve
from .recipe import Recipe
from .verify import verify


@dataclass(frozen=True)
class Prepare:
    structures: Mapping[str, int]
    hardware: Hardware
    wish: Wish = Wish()  # noqa: RUF009
    recipe: Recipe | None = None
    """None while the cohort is being surveyed."""

    @property
    def identity(self) -> Any:
        return self.recipe and self.recipe.model_dump(mode="json")

    def inspect(self, case: Case) -> Inspection:
        return inspect_series(case, self.wish)

    def files(self, case: Case, choice: Choice) -> list[Path]:
        return chosen_files(case, choice)

    def load(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        scan = chosen(case, choice)
        self.hardware.admit(peak_bytes(scan.header()[0], None), scan.subject)
        return Inputs.load(scan, self.structures, self.hardware.device, digests, self.hardware.threads)

    def resolve(self, inputs: Inputs) -> Plan:
        assert self.recipe is not None
        plan = resolve(self.recipe, inputs)
        self.hardware.admit(peak_bytes(plan.source, plan.target), inputs.subject)
        return plan

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution:
        return execute(plan, inputs, store, self.hardware.threads)

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, Any]:
        return verify(plan, inputs.subject, inputs.image, inputs.layers, execution, store)
