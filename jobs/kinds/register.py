"""The `register` job: find the pairs, run each, and write the transforms of those that are complete."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...engine.flow import CORRECT_ONLY, Flow
from ...engine.options import narrowed
from ...engine.policy.rules import POLICIES
from ...engine.records import unlink
from ...engine.register.kind import Register
from ...engine.register.options import Options
from ...engine.register.pairing import every_phase, first_choice
from ...engine.register.plan import peak_bytes
from ...storage.cases import Case, Dataset
from ...storage.discovery.pairs import PairCase, pair_up, read_pairs
from ...storage.errors import UsageError
from ...storage.formats.transforms import holds_transform, transform_file, write_transform
from ..arguments import RegisterArguments
from ..batch import Batch
from ..job import Job, Plot
from ..results.cohort import Cohort, StoredCase
from ..spec import JobSpec


class RegisterJob(Job[RegisterArguments]):
    Arguments = RegisterArguments
    title = "Registering"
    plots = (
        Plot("Correlation", "ncc_before", "ncc_after", y_tolerance=0.05),
        Plot("Movement", "shift_mm", "rotation_degrees", y_tolerance=4),
    )

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        self.options = narrowed(self.arguments, Options)

    def discover(self, batch: Batch) -> Dataset:
        paths, options = {name: Path(path) for name, path in self.inputs.items()}, self.options
        if "pairs" in paths:
            dataset, has_template = read_pairs(paths["pairs"], batch.index), False
        else:
            dataset, has_template = pair_up(paths["fixed"], paths["moving"], paths.get("labels"), batch.index)
            pairs = (case for case in dataset.cases if isinstance(case, PairCase))
            dataset = replace(dataset, cases=[part for case in pairs for part in every_phase(case, options)])
        stores, scans = self.out.resolve() / "cases", (scan for case in dataset.cases for scan in case.scans)
        if any(file.resolve().is_relative_to(stores) for scan in scans for file in scan.files[:1]):
            raise UsageError(
                f"{self.out} holds some of the input, which the results would replace. Choose another OUT."
            )
        if options.patients == "auto":
            self.options = replace(options, patients="different" if has_template else "same")
        return dataset

    def freeze(self, batch: Batch) -> Flow:
        kind = Register(self.options, batch.dataset.structure_values(), batch.resources.hardware)
        return Flow(kind, POLICIES["auto"], CORRECT_ONLY)

    def peak(self, case: Case) -> tuple[int, bool]:
        scans = isinstance(case, PairCase) and first_choice(case, self.options)
        return peak_bytes(scans, self.options) if scans else 0, False

    def before_cases(self, batch: Batch) -> None:
        """A transform goes before its case can change, and comes back once the case is complete."""
        kept = {name for name, outcome in batch.outcomes.items() if outcome.is_complete}
        for name in {*batch.folder.stored_cases(), *batch.outcomes} - kept:
            transform_file(self.out, name).unlink(missing_ok=True)

    def after_cases(self, batch: Batch) -> None:
        for name in (name for name, outcome in batch.outcomes.items() if outcome.is_complete):
            pose = unlink(batch.folder.store(name).records)["decision"]["plan"]["pose"]
            write_transform(transform_file(self.out, name), np.array(pose))

    @staticmethod
    def summary(cohort: Cohort) -> Iterator[str]:
        if rough := sum(outcome.columns.get("match") == "outline" for outcome in cohort.outcomes):
            yield f"Matched by outline only, as different patients: {rough}. --patients same refuses those."

    @staticmethod
    def check(case: StoredCase) -> str | None:
        pose = np.array(case.records["decision"]["plan"]["pose"])
        if holds_transform(transform_file(case.path.parents[1], case.name), pose):
            return None
        return "its file in transforms/ is missing, or is not the transform that was verified"
