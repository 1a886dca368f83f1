"""The phases of every job: index, survey, freeze, run and finalise.

`index`, `freeze` and `finalise` work on the cohort as a whole. The first two return `Tasks`, the work on single cases,
and the next takes in their outcomes. `run` does all five in one process; `slurm/steps.py` does one in each Slurm job.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ..engine.gpu.install import require_gpu
from ..engine.outcome import Outcome, quarantined
from ..engine.policy.custom import forget_failures
from ..engine.results_folder import ResultsFolder
from ..engine.stored.case import check_records
from ..storage.archives.scratch import remove_unpacked
from ..storage.cases import Case
from ..storage.errors import CaseError, UsageError
from ..storage.formats.tables import table_writer
from ..storage.formats.volume_files import assuming_orientation
from ..storage.output_folder import claim
from ..storage.zarr.versions import copy_edits
from .batch import Batch, Tasks
from .config import write_config
from .executors.indexing import unpacking_archives
from .executors.resources import Resources
from .executors.runner import Runner
from .job import Job
from .progress import Display
from .results.cohort import Cohort
from .results.report.page import write_report
from .results.slurm_state import Chain


def run(job: Job[Any], display: Display) -> Cohort:
    """Take a job through all its phases, on this machine or on the user's Dask cluster."""
    if job.resources.device == "cuda" and not job.resources.scheduler:
        require_gpu()  # refuses before anything is read or written
    Chain(job.out).refuse_if_alive()
    with holding(Batch(job), display) as batch:
        start_afresh(batch)
        survey = index(batch)
        tasks = freeze(batch, survey.run("survey", batch.runner, batch.folder) if survey else ())
        return finalise(batch, tasks.run("run", batch.runner, batch.folder) if tasks else ())


def start_afresh(batch: Batch) -> None:
    """When the user starts a job: refuse it if it would replace other results, or drop the last run's leftovers."""
    if batch.rerun.has_other_input and batch.is_remote:  # submit cannot read the input to see if it has only moved
        batch.rerun.refuse_other_input(" If it has only moved, correct the first row of sources.csv.")
    Chain(batch.folder.root).forget()
    forget_failures(batch.folder)


@contextmanager
def holding(batch: Batch, display: Display) -> Iterator[Batch]:
    """Be the only writer of a batch's folder, give the batch a runner, and leave all in order however it ends."""
    root = batch.folder.root
    is_new = not os.path.lexists(root)
    with claim(root, batch.job.spec.job):
        if (root / "cases").exists() and (root / "cases").stat().st_dev != root.stat().st_dev:
            raise UsageError(f"{root / 'cases'} is on another disk than {root}. Move or link the whole folder instead.")
        batch.folder.sweep()
        try:
            with Runner(replace(batch.resources, device="cpu"), display, batch.folder.scratch) as batch.runner:
                yield batch
        except BaseException as error:
            remove_unpacked(root)
            batch.folder.sweep()  # on a full disk, this makes room for the tables
            if batch.is_writing:
                batch.save()
                batch.job.after_cases(batch)
            elif is_new and isinstance(error, UsageError):
                shutil.rmtree(root)
            raise
        finally:
            batch.folder.sweep()


def resources_for(job: Job[Any], cases: Sequence[Case], display: Display, is_remote: bool) -> Resources:
    """Settle the device and the workers for these cases. If `--device auto` chose, tell the user what and why."""
    resources, reason = job.resources.for_job(job.spec.job, cases, is_remote)
    if reason:
        display.once(reason)
    return job.adjust(resources)


def index(batch: Batch) -> Tasks | None:
    """Find the cases, and return the survey that the job needs, if any."""
    job = batch.job
    batch.display.begin("index")
    with assuming_orientation(getattr(job.arguments, "orientation", None)), unpacking_archives(job.out, batch.display):
        dataset = job.discover(batch)
    batch.resources = resources_for(job, dataset.cases, batch.display, batch.is_remote)
    if not batch.is_remote:
        batch.runner.use(batch.resources)
    batch.enrol(dataset)
    batch.runner.is_lone = len(batch.outcomes) == 1
    return job.survey(batch) if job.surveys else None


def freeze(batch: Batch, surveyed: Iterable[Outcome]) -> Tasks | None:
    """Take in the survey, have the job decide for the whole cohort, and return the cases that must be run."""
    job = batch.job
    for outcome in surveyed:
        job.surveyed(batch, outcome) if outcome.is_complete else batch.record(replace(outcome, seal=""))
    batch.display.begin("freeze")
    if job.original is not None:
        copy_edits(job.original.path, job.out)
    if (flow := job.freeze(batch)) is None:
        return None
    batch.flow = flow = batch.rerun.guard(flow, batch.dataset.cases)
    resume(batch)
    _write_config(job, batch.take_over()["options"])
    for name in job.tables:  # an interrupted run must not leave an earlier one's rows
        (job.out / name).unlink(missing_ok=True)
    job.before_cases(batch)
    work = flow.run if job.original is None else partial(flow.replay, ResultsFolder(job.original.path))
    return Tasks(job.title, work, batch.pending, {case.name: job.peak(case) for case in batch.pending})


def resume(batch: Batch) -> None:
    """Give an outcome to each pending case that need not run: it is stored and up to date, or cannot be replayed."""
    for case in batch.pending:
        batch.display.stop_if_cancelled()
        if batch.original is not None and (finding := check_records(batch.original[case.name])):
            error = CaseError("replay", finding, "Restore the original folder from a copy.", "changed_plan")
            batch.outcomes[case.name] = quarantined(case, error)
        elif batch.flow and (outcome := batch.flow.resume(batch.folder, case)):
            batch.outcomes[case.name] = outcome


def finalise(batch: Batch, outcomes: Iterable[Outcome]) -> Cohort:
    """Take in the outcomes, retire the stores that leave the cohort, and write the tables and report."""
    for outcome in outcomes:
        batch.record(outcome)
    batch.display.begin("finalise")
    leaving, notes = batch.rerun.conclude(batch.outcomes)
    batch.notes += notes
    batch.job.after_cases(batch)
    cohort = Cohort(batch.folder.root, batch.take_over(), batch.rerun.listed(batch.outcomes))
    for name in leaving:
        batch.folder.retire(name)
    remove_unpacked(cohort.path)
    _write_config(batch.job, cohort.options)
    _write_tables(batch.job, cohort)
    write_report(cohort)
    return cohort


def _write_config(job: Job[Any], options: Mapping[str, Any]) -> None:
    write_config(job.out, job.spec.job, options, has_recipe="recipe" in job.spec.arguments)


def _write_tables(job: Job[Any], cohort: Cohort) -> None:
    """All in one pass, so that each case's records are read once."""
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(table_writer(cohort.path / name, ["case", *columns]))
            for name, columns in job.tables.items()
        }
        for outcome in (outcome for outcome in cohort.outcomes if writers and outcome.is_complete):
            for name, rows in job.rows(cohort[outcome.case], outcome).items():
                writers[name]({"case": outcome.case, **row} for row in rows)
