"""The `evaluate` job: pair the label maps, score each case, and summarise each class."""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...engine.evaluate.classes import match_classes
from ...engine.evaluate.intervals import STATISTICS, SUMMARY_COLUMNS, summarise
from ...engine.evaluate.kind import Evaluate, maps_of
from ...engine.evaluate.options import Options
from ...engine.evaluate.scores import COLUMNS
from ...engine.evaluate.sides import Side, folder_side, paired, stored_side
from ...engine.flow import CORRECT_ONLY, Flow
from ...engine.options import narrowed
from ...engine.outcome import Outcome
from ...engine.policy.rules import POLICIES
from ...engine.records import unlink
from ...engine.reruns import RUN_FILE
from ...engine.stored.case import StoredCase
from ...storage.cases import Case, Dataset
from ...storage.errors import CaseError, UsageError
from ...storage.formats.tables import write_table
from ..arguments import EvaluateArguments
from ..batch import Batch
from ..job import Job, Plot
from ..results.cohort import Cohort

SUMMARY_FILE = "summary.csv"
_LISTED_CLASSES = 12


class EvaluateJob(Job[EvaluateArguments]):
    Arguments = EvaluateArguments
    title = "Scoring"
    tables = {"scores.csv": COLUMNS}  # noqa: RUF012
    plots = (Plot("Agreement", "mean_dice", "mean_surface_dice", 0.05, 0.05),)
    listed = ("scores",)
    worst = {"mean_dice": "lowest"}  # noqa: RUF012

    def discover(self, batch: Batch) -> Dataset:
        options, paths = narrowed(self.arguments, Options), [Path(path) for path in self.inputs.values()]
        truth, predictions = _side(paths[0], "truth"), _side(paths[1], "prediction")
        dataset = paired(truth, predictions, options.missing, all(map(Path.is_file, paths)))
        self.classes, notes = match_classes(truth, predictions, options)
        return Dataset(dataset.cases, notes=(*dataset.notes, *notes))

    def freeze(self, batch: Batch) -> Flow:
        self.kind = Evaluate(narrowed(self.arguments, Options), self.classes, batch.resources.hardware)
        return Flow(self.kind, POLICIES["auto"], CORRECT_ONLY)

    def peak(self, case: Case) -> tuple[int, bool]:
        try:
            return 0 if case.problem else self.kind.peak(maps_of(case))[0], False
        except (CaseError, OSError):
            return 0, False

    def before_cases(self, batch: Batch) -> None:
        (self.out / SUMMARY_FILE).unlink(missing_ok=True)

    def after_cases(self, batch: Batch) -> None:
        if not batch.pending:
            done = [outcome for outcome in batch.rerun.listed(batch.outcomes) if outcome.is_complete]
            records = ((o.patient or o.case, unlink(batch.folder.store(o.case).records)) for o in done)
            rows = ((patient, row) for patient, own in records for row in own["execution"]["scores"])
            write_table(self.out / SUMMARY_FILE, SUMMARY_COLUMNS, summarise(rows))

    @staticmethod
    def rows(case: StoredCase, outcome: Outcome) -> Mapping[str, list[dict[str, Any]]]:
        rows = case.records["execution"]["scores"]
        return {"scores.csv": [row | {"hd95_mm": "inf"} if row["hd95_mm"] is None else row for row in rows]}

    @staticmethod
    def summary(cohort: Cohort) -> Iterator[str]:
        rows = sorted(_summary_rows(cohort), key=lambda row: float(row["dice"]))
        if rows and (unscored := len(cohort.outcomes) - len(cohort)):
            yield f"These figures leave out the cases that have no score: {unscored:,} of {len(cohort.outcomes):,}."
        for row in rows[:_LISTED_CLASSES]:
            yield (
                f"Class {row['class']}: Dice {_figure(row, 'dice')}, median HD95 {float(row['hd95_mm']):.1f} mm, "
                f"surface Dice {float(row['surface_dice']):.3f}, in {row['cases']} case{'s' * (row['cases'] != '1')}."
            )
        if len(rows) > _LISTED_CLASSES:
            yield f"Those are the lowest of {len(rows)} classes: see {SUMMARY_FILE}."

    @staticmethod
    def sections(cohort: Cohort) -> Mapping[str, list[dict[str, Any]]]:
        rows = [
            {key: row[key] for key in ("class", "cases", "patients")} | {key: _figure(row, key) for key in STATISTICS}
            for row in _summary_rows(cohort)
        ]
        return {"Each class, with 95% intervals by patient (HD95 is the median)": rows} if rows else {}


def _summary_rows(cohort: Cohort) -> list[dict[str, str]]:
    if not (cohort.path / SUMMARY_FILE).exists():
        return []
    with (cohort.path / SUMMARY_FILE).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _figure(row: Mapping[str, str], key: str) -> str:
    """A statistic with its interval, as text."""
    digits, cells = 1 if key.endswith(("_mm", "_ml")) else 3, (row[key + end] for end in ("", "_low", "_high"))
    value, low, high = (cell and f"{float(cell):.{digits}f}" for cell in cells)
    return f"{value} ({low} to {high})" if low else value


def _side(path: Path, role: str) -> Side:
    if not (path / RUN_FILE).is_file():
        return folder_side(path, role)
    if (cohort := Cohort(path)).job == "evaluate":
        raise UsageError(f"{path} holds scores, not label maps. Give TRUTH PREDICTIONS OUT, in that order.")
    return stored_side(cohort, cohort.classes, role)
