"""The `plan` job: propose surfaces for every measured case, check edited ones, and sequence confirmed ones."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ...engine.flow import CORRECT_ONLY, Flow
from ...engine.options import narrowed
from ...engine.outcome import Outcome
from ...engine.policy.rules import POLICIES
from ...engine.resection.execute import FRAGMENT_COLUMNS, SEQUENCE_COLUMNS, SURFACE_COLUMNS, CutRow
from ...engine.resection.inputs import peak_bytes
from ...engine.resection.kind import Planner
from ...engine.resection.options import Options
from ...engine.resection.review.page import PAGES
from ...engine.resection.review.standing import UNCHECKED_RELEASE
from ...engine.stored.case import StoredCase
from ...engine.stored.surfaces import write_page
from ...storage.cases import Case, Dataset
from ...storage.discovery.prepared import find_prepared
from ...storage.errors import CaseError, UsageError
from ..arguments import PlanArguments
from ..batch import Batch
from ..job import Job, Plot, Row
from ..results.cohort import Cohort
from ..results.summary import counted


class PlanJob(Job[PlanArguments]):
    Arguments = PlanArguments
    title = "Planning"
    tables = {  # noqa: RUF012
        "plans.csv": [*SURFACE_COLUMNS, *SEQUENCE_COLUMNS],
        "surfaces.csv": SURFACE_COLUMNS,
        "cuts.csv": list(CutRow.__annotations__),
        "fragments.csv": FRAGMENT_COLUMNS,
    }
    plots = (
        Plot("Margin and remnant", "margin_mm", "remnant_ml"),
        Plot("Remnant and its functional part", "remnant_ml", "functional_remnant_ml"),
    )

    def discover(self, batch: Batch) -> Dataset:
        """Cases that `liver` did not complete are listed too, so that none goes missing unseen."""
        source = Path(self.arguments.input)
        try:
            measured = Cohort(source)
        except UsageError as error:
            raise UsageError(f"{error} plan starts from the output of 'ctprep liver'.") from None
        if measured.job != "liver":
            raise UsageError(
                f"{source} holds the output of '{measured.job}'. Run 'ctprep liver' first, and give its OUT."
            )
        found, cases = {case.name: case for case in find_prepared(source).cases}, []
        for outcome in measured.outcomes:
            cause = f"it was not measured ({outcome.reason or outcome.state})"
            problem = CaseError(
                outcome.case, cause, "Put that right, and run ctprep liver and then this command again."
            )
            cases.append(found.get(outcome.case) or Case(outcome.case, (), problem=problem))
        return Dataset(cases)

    def freeze(self, batch: Batch) -> Flow:
        kind = Planner(narrowed(self.arguments, Options), self.out, batch.resources.hardware)
        return Flow(kind, POLICIES["auto"], CORRECT_ONLY)

    def peak(self, case: Case) -> tuple[int, bool]:
        with suppress(CaseError, OSError):
            return max((peak_bytes(scan.header()[0]) for scan in case.scans), default=0), False
        return 0, False

    def after_cases(self, batch: Batch) -> None:
        """The report writes the pages again, for the cases that still have a plan."""
        shutil.rmtree(self.out / PAGES, ignore_errors=True)

    @staticmethod
    def rows(case: StoredCase, outcome: Outcome) -> Mapping[str, Iterable[Row]]:
        if outcome.attempt == "quarantined":  # its edit or its masks have changed since, and cannot be used
            return {}
        record, unchecked = case.records["execution"], {"supply": UNCHECKED_RELEASE}
        surfaces = [unchecked | row for row in record["surfaces"]]
        others = {f"{name}.csv": record.get(name, ()) for name in ("cuts", "fragments")}
        return {"plans.csv": [unchecked | outcome.columns], "surfaces.csv": surfaces, **others}

    @staticmethod
    def reported(cohort: Cohort, outcome: Outcome) -> tuple[Outcome, str | None]:
        with suppress(ValueError, LookupError, OSError):  # `verify` is the one to report damage
            return write_page(cohort[outcome.case], outcome, cohort.path, cohort.options)
        return outcome, None

    @staticmethod
    def summary(cohort: Cohort) -> Iterator[str]:
        outcomes = [outcome for outcome in cohort.outcomes if outcome.is_complete]
        admissible = sum(o.columns["admissible"] == "yes" for o in outcomes)
        sequenced = sum(o.columns["sequence"] == "done" for o in outcomes)
        yield f"  surfaces     admissible in {admissible:,} of {counted(len(outcomes), 'case')}: see plans.csv"
        if unchecked := sum("unchecked" in o.columns.get("supply", UNCHECKED_RELEASE) for o in outcomes):
            yield f"  supply       inflow or outflow is unchecked in {counted(unchecked, 'case')}"
        yield f"  sequences    {sequenced:,}; a surface needs 'ctprep confirm' first"
