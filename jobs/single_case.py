"""Bring one case of a finished cohort up to date, in this process, without looking at the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..engine.corrections.saved import Applied, Corrections
from ..engine.flow import CORRECT_ONLY, Flow
from ..engine.hardware import Hardware
from ..engine.options import recorded, settings
from ..engine.outcome import Outcome
from ..engine.policy.rules import POLICIES
from ..engine.records import CaseRecords, link
from ..engine.reruns import RUN_FILE, kept_after
from ..engine.resection.kind import Planner
from ..engine.resection.options import Options as PlanOptions
from ..engine.results_folder import ResultsFolder
from ..engine.roster import Roster, write_sources
from ..engine.stored.case import StoredCase
from ..engine.task import TaskSettings, in_process
from ..storage.discovery.prepared import prepared_case
from ..storage.errors import UsageError
from ..storage.formats.tables import replace_rows
from ..storage.output_folder import claim, made_by
from .config import write_config
from .executors.resources import usable_cores, usable_memory
from .results.cohort import REPORT_FILE, Cohort, read_columns, read_run, write_cases_table, write_run
from .results.slurm_state import Chain
from .spec import find_job


def apply_corrections(root: Path, name: str) -> None:
    """Give a case the corrections that have been saved for it, and update its rows. CaseError says why it cannot."""
    with _changing(root, made_by(root)) as listing:
        folder, corrections = listing.folder, Corrections.read(root, name)
        corrector, earlier = listing.job.corrector(listing.cohort, Hardware()), listing.outcomes[name]
        assert corrector is not None
        records, seal = CaseRecords.read(old := folder.store(name))

        def correct() -> Outcome:
            with folder.staging(name) as new:
                corrected = corrector.apply(old, records, corrections, new)
                return Outcome.of(corrected.run, corrected.write(new))

        is_done = Applied.of(records) == corrections.stamp  # a crash may have come before it was listed
        outcome = Outcome.of(records.run, seal) if is_done else listing.redo(name, correct)
        listing.put(kept_after(outcome, replace(earlier, state=earlier.attempt)) if earlier.attempt else outcome)


def plan_case(measured: StoredCase, root: Path) -> Outcome:
    """Plan one measured case into the folder `root`, with the options that it has or else the defaults."""
    with _changing(root, "plan", lambda: _start_plans(measured.path.parents[1], root)) as listing:
        planner = Planner(recorded(PlanOptions, listing.cohort.options), root, Hardware())
        flow, name = Flow(planner, POLICIES["auto"], CORRECT_ONLY), measured.name
        patient = "" if measured.patient == name else measured.patient
        case = prepared_case(measured.path, measured.split, patient)  # type: ignore
        outcome = listing.redo(name, lambda: flow.run(listing.folder, case))
        kept = None if outcome.is_complete else flow.kept(listing.folder, name)
        listing.put(kept_after(kept, outcome) if kept else outcome)
        return outcome


def _start_plans(source: Path, root: Path) -> None:
    options = settings(PlanOptions())
    write_sources(root, {"input": str(source)}, [])
    write_config(root, "plan", options, has_recipe=False)
    run = {"job": "plan", "options": options, "notes": [], "records": link({}), "replay_of": None, "seconds": 0.0}
    write_run(root, run | {"dealt": {}, "arrivals": []}, [])


class _Listing:
    """The files of an output folder that list its cases."""

    def __init__(self, root: Path) -> None:
        self.folder, self.run = ResultsFolder(root), read_run(root)
        self.cohort, self.job = Cohort(root, self.run), find_job(self.run["job"])
        self.outcomes = {outcome.case: outcome for outcome in self.cohort.outcomes}
        del self.run["cases"]

    def redo(self, name: str, work: Callable[[], Outcome]) -> Outcome:
        """Call `work`, which may replace the case's store. Meanwhile run.json vouches for no particular seal."""
        root, outcomes = self.folder.root, self.outcomes.values()
        write_run(root, self.run, (replace(o, seal="") if o.case == name else o for o in outcomes))
        task = TaskSettings(usable_cores(), self.folder.scratch, memory=usable_memory())
        try:
            return in_process(task, lambda _: work(), None, lambda _: None)
        except BaseException:
            if name in self.cohort and CaseRecords.read(self.folder.store(name))[1] == self.cohort[name].seal:
                write_run(root, self.run, outcomes)
            raise

    def put(self, outcome: Outcome) -> None:
        """List a case's new outcome. run.json comes last, so whoever sees it there finds the tables up to date."""
        root, name = self.folder.root, outcome.case
        outcomes = Roster.read(self.folder, self.cohort.outcomes).place((self.outcomes | {name: outcome}).values())
        (root / REPORT_FILE).unlink(missing_ok=True)
        cohort, rows = Cohort(root, self.run, [outcome]), dict[str, Any]()
        if outcome.is_complete:
            rows |= self.job.rows(cohort[name], outcome)
            self.job.reported(cohort, outcome)
        for table, columns in self.job.tables.items():
            replace_rows(root / table, ["case", *columns], name, [{"case": name, **row} for row in rows.get(table, ())])
        write_cases_table(root, outcomes, read_columns(root))
        write_run(root, self.run, outcomes)


@contextmanager
def _changing(root: Path, job: str, start: Callable[[], None] = lambda: None) -> Iterator[_Listing]:
    """Be the folder's only writer. `start` is called if it has no cohort yet."""
    Chain(root).refuse_if_alive()
    with claim(root, job):
        (folder := ResultsFolder(root)).sweep()
        if not (root / RUN_FILE).exists():
            if folder.stored_cases():
                raise UsageError(f"{root} has lost its {RUN_FILE}. Run the command that made it again.")
            start()
        try:
            yield _Listing(root)
        finally:
            folder.sweep()
