"""The `register` job: find the pairs, run each, and write the transforms of those that are complete."""

from collections import Counter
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
from ...engine.register.pictures import ROUGHLY
from ...engine.stored.case import StoredCase
from ...storage.cases import Case, Dataset, number_structures
from ...storage.discovery.pairs import PairCase, pair_up, read_pairs
from ...storage.errors import UsageError
from ...storage.formats.transforms import TransformFile, transform_files
from ...storage.zarr.store import Store
from ..arguments import RegisterArguments
from ..batch import Batch
from ..job import Job, Plot, Row
from ..results.cohort import Cohort
from ..spec import JobSpec


class RegisterJob(Job[RegisterArguments]):
    Arguments = RegisterArguments
    title = "Registering"
    plots = (
        Plot("Correlation", "ncc_before", "ncc_after", y_tolerance=0.05),
        Plot("Movement", "shift_mm", "rotation_degrees", y_tolerance=4),
    )
    worst = {"ncc_after": "lowest"}  # noqa: RUF012

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        self.options, self.has_template = narrowed(self.arguments, Options), False
        self.withdrawn: dict[str, Path] = {}
        """Where in retired/ this run has put each case's earlier transform."""

    def discover(self, batch: Batch) -> Dataset:
        paths, options = {name: Path(path) for name, path in self.inputs.items()}, self.options
        if "pairs" in paths:
            dataset = read_pairs(paths["pairs"], batch.index)
        else:
            dataset, self.has_template = pair_up(paths["fixed"], paths["moving"], paths.get("labels"), batch.index)
            pairs = (case for case in dataset.cases if isinstance(case, PairCase))
            dataset = replace(dataset, cases=[part for case in pairs for part in every_phase(case, options)])
        stores, scans = self.out.resolve() / "cases", (scan for case in dataset.cases for scan in case.scans)
        if any(file.resolve().is_relative_to(stores) for scan in scans for file in scan.files[:1]):
            raise UsageError(
                f"{self.out} holds some of the input, which the results would replace. Choose another OUT."
            )
        return dataset

    def freeze(self, batch: Batch) -> Flow:
        dataset, known = batch.dataset, {}
        if self.original or (batch.rerun.earlier and not self.arguments.overwrite):
            known = (self.original or Cohort(self.out)).classes  # new structures must not renumber these
        structures = number_structures(dataset.structure_values(), {**known, **dataset.classes}, dataset.map_values)
        self.kind = Register(self.options, structures, batch.resources.hardware, self.has_template)
        return Flow(self.kind, POLICIES["auto"], CORRECT_ONLY)

    def peak(self, case: Case) -> tuple[int, bool]:
        scans = isinstance(case, PairCase) and first_choice(case, self.options)
        return self.kind.peak(scans) if scans else (0, False)

    def before_cases(self, batch: Batch) -> None:
        """A transform is retired before its case can change, and so is one that the user has changed."""
        for name in {*batch.folder.stored_cases(), *batch.outcomes}:
            is_done = name in batch.outcomes and batch.outcomes[name].is_complete
            for file in filter(Path.exists, transform_files(self.out, name)):
                if not (is_done and _transform(self.out, name, batch.folder.store(name)).is_in(file)):
                    self.withdrawn[name] = file.rename(batch.folder.retired_path(file.name))

    def after_cases(self, batch: Batch) -> None:
        for name in (outcome.case for outcome in batch.rerun.listed(batch.outcomes) if outcome.is_complete):
            transform = _transform(self.out, name, batch.folder.store(name))
            if name in self.withdrawn and transform.is_in(self.withdrawn[name]):
                self.withdrawn[name].rename(transform.path)
            transform.write()

    @staticmethod
    def sections(cohort: Cohort) -> dict[str, list[Row]]:
        verdicts = Counter(outcome.columns.get("verdict", "").partition(":")[0] for outcome in cohort.outcomes)
        return {"Alignment": [{"verdict": verdict, "pairs": n} for verdict, n in verdicts.most_common() if verdict]}

    @staticmethod
    def summary(cohort: Cohort) -> Iterator[str]:
        if loose := sum(outcome.columns.get("verdict", "").startswith(ROUGHLY) for outcome in cohort.outcomes):
            yield f"{ROUGHLY}: {loose}. Look at their pictures in the report."
        if rough := sum(outcome.columns.get("match") == "outline" for outcome in cohort.outcomes):
            yield f"Matched by outline only, as different patients: {rough}. --patients same refuses those."

    @staticmethod
    def check(case: StoredCase) -> str | None:
        transform = _transform(case.path.parents[1], case.name, case.store)
        if transform.is_in(transform.path):
            return None
        return "its file in transforms/ is missing, or is not the transform that was verified"


def _transform(out: Path, name: str, store: Store) -> TransformFile:
    if displacement := store.read_displacement():
        return TransformFile.of_field(out, name, *displacement)
    return TransformFile.of_matrix(out, name, np.array(unlink(store.records)["decision"]["plan"]["pose"]))
