"""`plan`: propose surfaces for every measured case, check the edited ones, and sequence the confirmed ones."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ...engine.flow import CORRECT_ONLY, Flow
from ...engine.policy.rules import POLICIES
from ...engine.resection.inputs import peak_bytes
from ...engine.resection.kind import Planner
from ...engine.resection.options import Options
from ...engine.resection.ordering import Ranker
from ...storage.cases import Case
from ...storage.decisions import Decisions
from ...storage.discovery.prepared import find_prepared
from ...storage.errors import CaseError, UsageError
from ...storage.files import replacing
from ...storage.formats.tables import write_table
from ..driver import Batch, Request, open_batch
from ..executors.resources import Resources
from ..results.cohort import Cohort

_TABLES = ("plans.csv", "surfaces.csv")
_SURFACE_COLUMNS = [
    *("margin_mm", "remnant_ml", "surface", "admissible", "confirmed", "margin_p5_mm", "remnant_percent"),
    *("resected_ml", "tumor_left_ml", "area_cm2", "mean_curvature_per_mm", "max_curvature_per_mm"),
    *("vessel_exposure_cm2", "vessel_distance_mm", "review"),
]
_SEQUENCE_COLUMNS = [
    *("sequence", "ranker", "cells", "vessel_cells", "minutes", "blood_ml"),
    *("serpentine_minutes", "serpentine_blood_ml", "budget_ml"),
]


def plan(
    input: str | Path,
    out: str | Path,
    *,
    margin: float = 5.0,
    min_remnant: float = 30.0,
    ranker: str | Ranker = "search",
    device: str = "auto",
    workers: int | None = None,
    memory_limit: int | str | None = None,
    time_limit: float | str | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Cohort:
    """Plan resection surfaces for the results of `liver` at `input`, into the folder `out`, or bring it up to date.

    The arguments are the options of `ctprep plan`. A bad case is quarantined in the result; only a request
    that cannot be carried out at all raises, with `UsageError`.

    >>> cohort = plan("measured", "planned", margin=10)
    >>> cohort["liver_31"].records["execution"]["surfaces"]
    """
    options = Options.parse(margin, min_remnant, ranker)
    resources = Resources.parse(device, workers, memory_limit, scheduler, time_limit)
    asked = {"margin": options.rules.margin_mm, "min_remnant": options.rules.min_remnant_percent}
    with open_batch(
        Request("plan", {"input": input}, asked | {"ranker": options.ranker}), out, resources, progress
    ) as batch:
        root, cases = batch.workspace.root, _discover(Path(os.path.abspath(input)))
        flow = Flow(Planner(options, root, resources.hardware), POLICIES["auto"], CORRECT_ONLY)
        _borrow_decisions(batch)
        for name in _TABLES:  # an interrupted run must not leave an earlier one's rows
            (root / name).unlink(missing_ok=True)
        batch.enrol(cases)
        batch.run("Planning", flow, cases, {case.name: _peak(case) for case in cases})
        cohort = batch.finish()
        write_tables(cohort)
        return cohort


def write_tables(cohort: Cohort) -> None:
    """A row for each complete case in plans.csv, and for each of its surfaces in surfaces.csv."""
    plans = ({"case": outcome.case, **outcome.columns} for outcome in cohort.outcomes if outcome.is_complete)
    surfaces = ({"case": case.name, **row} for case in cohort for row in case.records["execution"]["surfaces"])
    write_table(cohort.path / _TABLES[0], ["case", *_SURFACE_COLUMNS, *_SEQUENCE_COLUMNS], plans)
    write_table(cohort.path / _TABLES[1], ["case", *_SURFACE_COLUMNS], surfaces)


def _discover(source: Path) -> list[Case]:
    """Cases that `liver` did not complete are listed too, so that none goes missing unseen."""
    try:
        measured = Cohort(source)
    except UsageError as error:
        raise UsageError(f"{error} plan starts from the output of 'ctprep liver'.") from None
    if measured.job != "liver":
        raise UsageError(f"{source} holds the output of '{measured.job}'. Run 'ctprep liver' first, and give its OUT.")
    found, cases = {case.name: case for case in find_prepared(source).cases}, []
    for outcome in measured.outcomes:
        cause = f"it was not measured ({outcome.reason or outcome.state})"
        problem = CaseError(outcome.case, cause, "Put that right, and run ctprep liver and then this command again.")
        cases.append(found.get(outcome.case) or Case(outcome.case, (), problem=problem))
    return cases


def _borrow_decisions(batch: Batch) -> None:
    """A replay gets copies of the original's edits and confirmations, unless it has its own."""
    for case in batch.original or ():
        assert batch.original is not None
        for file in Decisions(batch.original.path, case.name).files:
            if not (copy := batch.workspace.root / file.relative_to(batch.original.path)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with replacing(copy) as temporary:
                    shutil.copyfile(file, temporary)


def _peak(case: Case) -> int:
    with suppress(CaseError, OSError):
        return max((peak_bytes(scan.header()[0]) for scan in case.scans), default=0)
    return 0
