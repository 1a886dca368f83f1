"""Read an output folder."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ...engine import splits
from ...engine.corrections.verdicts import read_verdicts
from ...engine.outcome import Outcome
from ...engine.records import unlink
from ...engine.reruns import RUN_FILE
from ...engine.results_folder import ResultsFolder
from ...engine.roster import recorded_inputs
from ...engine.stored.case import StoredCase
from ...storage.errors import UsageError
from ...storage.files import read_json, replacing
from ...storage.formats.tables import write_table
from ...storage.zarr.store import FORMAT_VERSION, check_format
from .slurm_state import Chain

REPORT_FILE = "report.html"
COLUMNS_FILE = "manifest_columns.json"
"""Apart from run.json and the stores, so that no report or export takes the patient details that it may hold."""


def write_run(root: Path, run: Mapping[str, Any], outcomes: Iterable[Outcome]) -> None:
    """A case a line, so that the text is never held whole."""
    with replacing(root / RUN_FILE) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **run}, indent=1)[:-2] + ',\n "cases": [')
        file.writelines(f"{',' * bool(n)}\n  {json.dumps(vars(outcome))}" for n, outcome in enumerate(outcomes))
        file.write("\n ]\n}\n")


def write_cases_table(root: Path, outcomes: Sequence[Outcome], given: Mapping[str, Mapping[str, str]]) -> None:
    """Write cases.csv. `given` has each case's cells in the manifest's other columns."""
    extra = dict.fromkeys(column for outcome in outcomes for column in outcome.columns if column != "review")
    extra |= {name: None for name in ("patient", "same_scan") if any(getattr(o, name) for o in outcomes)}
    ours = ["case", "state", "reason", "remedy", "split", *extra, "review", "notes"]
    theirs = {h: f"manifest_{h}" if h.casefold() in ours else h for cells in given.values() for h in cells}
    rows = (
        {**vars(o), **o.columns, "review": "; ".join(o.findings), "notes": "; ".join(o.notes)}
        | {name: given.get(o.case, {}).get(heading, "") for heading, name in theirs.items()}
        for o in outcomes
    )
    write_table(root / "cases.csv", [*ours, *theirs.values()], rows)


def read_run(root: Path) -> dict[str, Any]:
    try:
        run = read_json(root / RUN_FILE)
        version = run["format_version"]
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"{root} holds no ctprep results. Name the OUT folder of an earlier command.") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{root / RUN_FILE} is damaged. Delete it and run the command that made it again.") from None
    check_format(version, root)
    return run


def read_columns(root: Path) -> dict[str, dict[str, str]]:
    try:
        return dict(read_json(root / COLUMNS_FILE))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise UsageError(f"{root / COLUMNS_FILE} is damaged. Delete it and run the command that made it.") from None


class Cohort:
    """An output folder. It iterates over its complete cases, and gives one by name or position."""

    def __init__(
        self, path: str | Path, run: dict[str, Any] | None = None, outcomes: list[Outcome] | None = None
    ) -> None:
        self.path = Path(path).absolute()
        """The output folder."""
        run = run or read_run(self.path)
        self.job: str = run["job"]
        """The kind of job that made it, such as "prepare"."""
        self.options: dict[str, Any] = run["options"]
        """The options that affect the results."""
        self.seconds: float = run["seconds"]
        """How long the latest run took."""
        self.notes: list[str] = run["notes"]
        """Remarks on the cohort as a whole."""
        try:
            self.records = unlink(run["records"])
            """The cohort's own records: the profile of its training cases, and the decision."""
        except ValueError as error:
            raise UsageError(f"In {self.path / RUN_FILE}, {error}. Restore it, or delete it and run again.") from None
        if outcomes is None:
            kept = {entry["case"] for entry in run["cases"] if entry.get("attempt")}  # they stay until replaced
            news = (e for e in Chain(self.path).outcomes("partitions") if e["seal"] or e["case"] not in kept)
            entries = chain(run["cases"], news)
            outcomes = list({entry["case"]: Outcome(**entry) for entry in entries}.values())
        self.outcomes = outcomes
        """Every case, whatever its state."""
        self.arrivals: splits.Arrivals = run.get("arrivals", [])
        """The patients that each run added. With these, nobody's fold changes as a small cohort grows."""
        self._dealt, store = run.get("dealt"), ResultsFolder(self.path).reader()
        self._cases = [
            StoredCase(o.case, o.split, store(o.case), o.seal, o.patient or o.case, o.same_scan or o.patient or o.case)
            for o in outcomes
            if o.is_complete
        ]
        if columns := read_columns(self.path):
            self._cases = [replace(case, manifest=columns.get(case.name, {})) for case in self._cases]
        self._by_name = {case.name: case for case in self._cases}

    def __len__(self) -> int:
        return len(self._cases)

    def __iter__(self) -> Iterator[StoredCase]:
        return iter(self._cases)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __getitem__(self, key: str | int) -> StoredCase:
        if not isinstance(key, str):
            return self._cases[key]
        if key not in self._by_name:
            state = next((f"{o.state}: {o.reason}" for o in self.outcomes if o.case == key), "not in this cohort")
            raise KeyError(f"{key} is {state}")
        return self._by_name[key]

    def __repr__(self) -> str:
        return f"Cohort({str(self.path)!r}, {dict(self.counts)})"

    def split(self, val: float = 0.0, seed: int = 0) -> dict[str, list[StoredCase]]:
        """The "train", "val" and "test" cases, with some training patients moved to validation.

        A patient's cases stay together: with test if any is a test case, or else with val if any is there.
        Cases that a reviewer has rejected are left out.

        Args:
            val: The share of the training patients to move, from 0 to under 1. A small cohort may get more or fewer.
            seed: Another seed moves other patients.
        """
        return _without(self.rejected, splits.split(self, val, seed, self.dealt, self.arrivals))

    def folds(self, count: int = 5, seed: int = 0) -> list[dict[str, list[StoredCase]]]:
        """Cross-validation by patient, over all but the test cases: "train" and "val" for each fold.

        Cases that a reviewer has rejected are left out, and no other changes its fold.

        Args:
            count: The number of folds, from 2 to the number of patients.
            seed: Another seed gives other folds.
        """
        rejected = self.rejected
        return [_without(rejected, fold) for fold in splits.folds(self, count, seed, self.dealt, self.arrivals)]

    @property
    def rejected(self) -> set[str]:
        """The names of the cases that a reviewer has rejected in the [workspace](workspace.md#reviewing).

        A plan is rejected with the case that it was made from.
        """
        folders = [self.path, *map(Path, recorded_inputs(self.path).values() if self.job == "plan" else ())]
        return {name for root in folders for name, own in read_verdicts(root).items() if own.verdict == "rejected"}

    def without_rejected(self) -> "Cohort":
        """The same cohort, but iterating over only the complete cases that no reviewer has rejected."""
        rest, rejected = copy(self), self.rejected
        rest._cases = [case for case in self if case.name not in rejected]
        rest._by_name = {case.name: case for case in rest._cases}
        return rest

    @property
    def dealt(self) -> splits.Dealt:
        """For a cohort begun in format 1: the patients who keep the folds that they had then."""
        return splits.patients_of(ResultsFolder(self.path), self.outcomes) if self._dealt is None else self._dealt

    @property
    def counts(self) -> Counter[str]:
        """The number of cases in each state."""
        return Counter(outcome.latest for outcome in self.outcomes)

    @property
    def quarantined(self) -> list[Outcome]:
        """The outcomes of the cases that were set aside, each with a reason and a remedy."""
        return [outcome for outcome in self.outcomes if outcome.latest == "quarantined"]

    @property
    def recipe(self) -> dict[str, Any] | None:
        """What was chosen for the whole cohort; None if the run did not get that far."""
        return self.records.get("decision", {}).get("recipe")

    @property
    def classes(self) -> dict[int, str]:
        """The name of each label value in use. Those of the cohort that lent its recipe come first, used or not."""
        own = {value: name for case in self for value, name in case.classes.items()}
        return dict(self.records.get("decision", {}).get("inherited_classes", ())) | dict(sorted(own.items()))

    @property
    def patch_size(self) -> list[int] | None:
        """The suggested size of a training patch, in voxels along z, y and x. None unless it was prepared."""
        return self.records.get("decision", {}).get("patch_size")

    @property
    def exit_code(self) -> int:
        """What the command exits with: 0 if all is complete, 1 after a system failure, 3 if cases were quarantined."""
        counts = self.counts
        return 1 if counts["failed_system"] or counts["pending"] else 3 if counts["quarantined"] else 0


def _without(names: set[str], sides: dict[str, list[StoredCase]]) -> dict[str, list[StoredCase]]:
    return {side: [case for case in cases if case.name not in names] for side, cases in sides.items()}


def open_cohort(out: str | Path) -> Cohort:
    """Open the results in a folder, finished or not.

    Args:
        out: The output folder of any job.

    >>> case = open_cohort("prepared")[0]
    >>> patch = case.image[:96, :96, :96]
    """
    return Cohort(out)
