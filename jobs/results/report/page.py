"""Write report.html. The facts go in as JSON, and the page shows every value as text.

The page holds one short row for each case. Pictures and long tables are in *parts*, which it reads when needed.
"""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ....engine.outcome import Outcome
from ....storage.files import replacing
from ....storage.formats.pages import embedded
from ....storage.zarr.store import MAIN_LAYER
from ..cohort import REPORT_FILE, Cohort
from ..summary import kind_of, settings

MOST_CASES_IN_ONE_FILE = 500
"""A larger cohort has its parts in `PARTS_FOLDER`, so that the page opens quickly."""
PARTS_FOLDER = "report"
_CASES_IN_A_PART = 25
_SCRIPTS = ("tables.js", "plots.js", "folders.js", "case.js", "page.js")


def report(out: str | Path) -> Path:
    """Write `out/report.html` from the records, whether or not the run has finished, and return its path.

    Args:
        out: The output folder of any job.

    >>> address = report("prepared").as_uri()
    """
    return write_report(Cohort(out))


def write_report(cohort: Cohort) -> Path:
    """Each part is written as soon as it is read, so memory does not grow with the pictures."""
    assets, facts, folder = files(__package__ or ""), _Facts(cohort), cohort.path / PARTS_FOLDER
    head, tail = assets.joinpath("page.html").read_text("utf-8").split("<!-- data -->")
    shutil.rmtree(folder, ignore_errors=True)
    with replacing(cohort.path / REPORT_FILE) as temporary, temporary.open("w", encoding="utf-8") as page:
        page.write(head)
        for name, part in facts.parts():
            if len(cohort.outcomes) <= MOST_CASES_IN_ONE_FILE:
                page.write(f'<script type="application/json" id="{name}">{embedded(part)}</script>\n')
            else:
                folder.mkdir(exist_ok=True)
                (folder / f"{name}.js").write_text(f'receive("{name}", {embedded(part)});\n', "utf-8")
        page.write(f'<script type="application/json" id="run">{embedded(facts.run())}</script>\n')
        page.write(f"<script>{''.join(assets.joinpath(name).read_text('utf-8') for name in _SCRIPTS)}</script>{tail}")
    return cohort.path / REPORT_FILE


class _Table:
    """Rows without their keys, which are written once. Cells that hold lists are left out."""

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self.keys, self.rows = dict[str, None](), list[list[Any]]()
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        self.keys |= dict.fromkeys(key for key, value in row.items() if not isinstance(value, list | dict))
        self.rows.append([row.get(key) for key in self.keys])

    def packed(self) -> dict[str, Any]:
        return {"keys": list(self.keys), "rows": self.rows}


class _Facts:
    """What the page shows. `parts` reads the cases, and must be used up before `run` is called."""

    def __init__(self, cohort: Cohort) -> None:
        self.cohort, self.job = cohort, kind_of(cohort)
        """The job is None if it is a plug-in that is not installed here."""
        self.cases, self.columns = list[dict[str, Any]](), _Table()
        self.listed = {name: _Table() for name in (self.job.listed if self.job else ())}
        self.stages: dict[str, float] = {}
        self.key: dict[tuple[str, tuple[int, ...]], int] = {}
        """The value of each class, by its name and colour."""
        self.changes: dict[tuple[int, str], list[tuple[float, str]]] = {}

    def parts(self) -> Iterator[tuple[str, object]]:
        outcomes = iter(self.cohort.outcomes)
        while some := list(islice(outcomes, _CASES_IN_A_PART)):
            name = f"cases-{len(self.cases) // _CASES_IN_A_PART}"
            yield name, [[outcome.case, self._read(outcome)] for outcome in some]
        for n, table in enumerate(self.listed.values()):
            yield f"table-{n}", table.packed()

    def run(self) -> dict[str, Any]:
        cohort, job = self.cohort, self.job
        sections, worst, plots = (job.sections(cohort), job.worst, job.plots) if job else ({}, {}, ())
        return {
            "job": cohort.job,
            "name": cohort.path.name,
            "seconds": cohort.seconds,
            "lines": [*(line.strip() for line in settings(cohort)), *cohort.notes],
            "cases": self.cases,
            "columns": self.columns.packed(),
            "casesInAPart": _CASES_IN_A_PART,
            "partsFolder": PARTS_FOLDER,
            "listed": [[name, len(table.rows)] for name, table in self.listed.items()],
            "sections": [[title, _Table(rows).packed()] for title, rows in sections.items()],
            "worst": list(worst.items()),
            "plots": list(map(vars, plots)),
            "stages": [[stage, seconds / len(cohort)] for stage, seconds in self.stages.items()],
            "key": sorted(self.key, key=self.key.__getitem__),
            "classes": list(self._classes()),
        }

    def _read(self, outcome: Outcome) -> dict[str, Any]:
        """Note a case's row, and return what is shown when it is opened."""
        row, details = {}, {}
        if outcome.is_complete:
            for stage, seconds in outcome.run.get("seconds", {}).items():
                self.stages[stage] = self.stages.get(stage, 0) + seconds
            with suppress(OSError, ValueError, LookupError, TypeError):  # `verify` is the one to report damage
                outcome, row["page"] = self.job.reported(self.cohort, outcome) if self.job else (outcome, None)
                measured, details = self._stored(outcome.case)
                row |= measured
        row |= {key: getattr(outcome, key) for key in ("case", "state", "reason", "remedy", "split")}
        row |= {"review": outcome.findings, "notes": outcome.routine_notes, "attempt": outcome.attempt}
        row["seconds"] = round(sum(outcome.run.get("seconds", {}).values()), 2)
        self.cases.append({key: value for key, value in row.items() if value not in (None, "", [])})
        self.columns.add({key: value for key, value in outcome.columns.items() if key != "review"})
        return details

    def _stored(self, case: str) -> tuple[dict[str, Any], dict[str, Any]]:
        records = (store := self.cohort[case].store).records
        execution, found = records["execution"]["payload"], records["verification"]["payload"]
        row = {"spacing": found.get("source_spacing_zyx"), "hu": found.get("tissue_hu")}
        row["change"] = self._note_changes(case, execution.get("labels", {}))
        details = {"picture": found["picture"], "files": store.attachments, "tables": [], "key": []}
        if MAIN_LAYER in store.layers:
            colours = store.colours(MAIN_LAYER)
            key = {(name, colours[value]): value for value, name in store.classes(MAIN_LAYER).items()}
            self.key |= key
            details["key"] = list(key)
        for name, table in self.listed.items():
            if rows := execution.get(name):
                details["tables"].append([name, _Table(rows).packed()])
                for entry in rows:
                    table.add({"case": case, **entry})
        return row, details

    def _note_changes(self, case: str, layers: Mapping[str, Any]) -> float | None:
        """Add the case's change in each class's volume, in per cent, and return the largest."""
        own = []
        for entry in (entry for entry in layers.get(MAIN_LAYER, ()) if entry["ml_before"]):  # else a user drew it
            own.append(round(100 * (entry["ml_after"] / entry["ml_before"] - 1), 2))
            self.changes.setdefault((entry["value"], entry["name"]), []).append((own[-1], case))
        return max(own, key=abs, default=None)

    def _classes(self) -> Iterator[dict[str, Any]]:
        for (_, name), found in sorted(self.changes.items()):
            worst, case = max(found, key=lambda change: abs(change[0]))
            median = round(float(np.median([change for change, _ in found])), 2)
            yield {"name": name, "cases": len(found), "median": median, "worst": worst, "case": case}
