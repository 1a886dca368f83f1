"""Gather a cohort's facts into the page. They go in as JSON, and the page shows every value as text."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from ....engine.flow import Outcome
from ....storage.files import replacing
from ....storage.formats.pages import embedded
from ....storage.zarr.store import MAIN_LAYER, colour
from ..cohort import REPORT_FILE, Cohort
from ..summary import kind_of, settings

Changes = dict[tuple[int, str], list[tuple[float, str]]]


def report(out: str | Path) -> Path:
    """Write `out/report.html` from the records, whether or not the run has finished, and return its path.

    Args:
        out: The output folder of any job.

    >>> address = report("prepared").as_uri()
    """
    return write_report(Cohort(out))


def write_report(cohort: Cohort) -> Path:
    """Cases are written as they are read, so memory does not grow with their pictures."""
    assets, changes = files(__package__ or ""), Changes()
    plots, listed = (job.plots, job.listed) if (job := kind_of(cohort)) else ((), ())
    head, tail = assets.joinpath("page.html").read_text("utf-8").split("<!-- data -->")
    with replacing(cohort.path / REPORT_FILE) as temporary, temporary.open("w", encoding="utf-8") as page:
        page.write(f'{head}<script type="application/json" id="cases">[')
        for n, outcome in enumerate(cohort.outcomes):
            page.write("," * bool(n) + embedded(_case(cohort, outcome, listed, changes)))
        run = {"job": cohort.job, "name": cohort.path.name, "seconds": cohort.seconds, "notes": cohort.notes}
        run |= {"settings": list(settings(cohort)), "classes": _classes(changes), "plots": list(map(vars, plots))}
        page.write(f']</script>\n<script type="application/json" id="run">{embedded(run)}</script>\n')
        page.write(f"<script>{assets.joinpath('page.js').read_text('utf-8')}</script>{tail}")
    return cohort.path / REPORT_FILE


def _case(cohort: Cohort, outcome: Outcome, listed: Sequence[str], changes: Changes) -> dict[str, Any]:
    row = {key: getattr(outcome, key) for key in ("case", "state", "reason", "remedy", "split", "columns")}
    row |= {"review": outcome.findings, "notes": outcome.routine_notes, "seconds": outcome.run.get("seconds", {})}
    if not outcome.is_complete:
        return row
    with suppress(OSError, ValueError, LookupError, TypeError):  # `verify` is the one to report damage
        records = (store := cohort[outcome.case].store).records
        execution, found = records["execution"]["payload"], records["verification"]["payload"]
        row |= {"picture": found["picture"], "spacing": found.get("source_spacing_zyx"), "hu": found.get("tissue_hu")}
        row["tables"] = {name: execution[name] for name in listed if execution.get(name)}
        row["files"] = store.attachments
        row["change"] = _note_changes(outcome.case, execution.get("labels", {}), changes)
    return row


def _note_changes(case: str, layers: Mapping[str, Any], changes: Changes) -> float | None:
    """Add the case's change in each class's volume, in per cent, and return the largest."""
    own = []
    for entry in layers.get(MAIN_LAYER, ()):
        own.append(round(100 * (entry["ml_after"] / entry["ml_before"] - 1), 2))
        changes.setdefault((entry["value"], entry["name"]), []).append((own[-1], case))
    return max(own, key=abs, default=None)


def _classes(changes: Changes) -> list[dict[str, Any]]:
    rows = []
    for (value, name), found in sorted(changes.items()):
        worst, case = max(found, key=lambda change: abs(change[0]))
        median = round(float(np.median([change for change, _ in found])), 2)
        rows.append({"name": name, "rgb": colour(value)[:3], "cases": len(found), "median": median})
        rows[-1] |= {"worst": worst, "case": case}
    return rows
