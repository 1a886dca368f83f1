"""Take many cases through a flow, and keep the output folder's tables current."""

import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from ..engine.flow import Flow, Outcome, failed, quarantined
from ..engine.policy.custom import forget_failures
from ..engine.results_folder import ResultsFolder
from ..storage.cache import DiskCache
from ..storage.cases import Case, Dataset
from ..storage.dicom.index import Index
from ..storage.dicom.privacy import file_tag
from ..storage.discovery.find import discover
from ..storage.errors import CaseError, UsageError
from ..storage.files import digest_json
from ..storage.formats.tables import write_table
from ..storage.output_folder import claim
from .executors.indexing import header_readers
from .executors.resources import Resources
from .executors.runner import Runner
from .progress import Display
from .results.cohort import RUN_FILE, SOURCES_FILE, Cohort, read_run, write_run
from .results.report.page import write_report
from .results.slurm_state import Chain
from .results.verify import check_records

_SAVE_SECONDS = 2
_SAVE_SHARE = 0.02

Work = Callable[[ResultsFolder, Case], Outcome]

ORIGINAL: ContextVar[Cohort | None] = ContextVar("original", default=None)
"""Set while a job is being replayed from these results."""


@dataclass(frozen=True)
class Request:
    """How a job's function was called, so that it can be called again."""

    job: str
    inputs: Mapping[str, str | Path | None] = field(default_factory=dict)
    """The arguments that are paths. They may name patients, so only sources.csv holds them."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The others that affect the result, as JSON."""
    surveys: bool = False
    """Whether the job may go through the cases once before it runs them."""


class Batch:
    """One run of one command. Nothing here depends on the kind of job."""

    def __init__(self, request: Request, root: Path, resources: Resources, display: Display) -> None:
        self.workspace, self.display, self.request = ResultsFolder(root), display, request
        self.runner = Runner(resources, display, self.workspace.scratch)
        self.original = ORIGINAL.get()
        self.outcomes: dict[str, Outcome] = {}
        self.notes: list[str] = []
        self.records: Mapping[str, Any] = {}
        self.earlier_records: Mapping[str, Any] = {}
        """Those of the run that the folder already holds, if it had the same options."""
        self.started = time.time()
        self.has_earlier_results = self.is_writing = False
        self._unlisted: Sequence[Case] | None = None
        self._next_save = 0.0
        self._patients: dict[str, str] = {}

    @property
    def index(self) -> Index:
        return Index(DiskCache(self.workspace.cache / "headers"), header_readers(self.runner, self.display))

    @property
    def spare_bytes(self) -> int:
        """How much scratch can be left for a later step, and still be in this machine's page cache then."""
        return min((self.runner.memory or 0) // 4, shutil.disk_usage(self.workspace.root).free // 10)

    def follow(self, run: Mapping[str, Any]) -> None:
        """Take note of the run that the folder already holds."""
        self.has_earlier_results = any(case["state"].startswith("complete") for case in run["cases"])
        self.earlier_records = run["records"] if run["options"] == self.request.options else {}
        if self.original is not None and self.has_earlier_results and run.get("replay_of") != self._replay_of:
            raise UsageError(
                f"{self.workspace.root} holds other results, which a replay would replace. Choose another."
            )

    @cached_property
    def _replay_of(self) -> str | None:
        return None if self.original is None else digest_json([case.seal for case in self.original])

    def discover(self, source: Path) -> Dataset:
        """Find the cases at `source`, and take over the notes on them."""
        dataset = self._find(source)
        self.notes += dataset.notes
        return dataset

    def _find(self, source: Path) -> Dataset:
        return discover(source, self.index)

    def enrol(self, cases: Sequence[Case]) -> None:
        """Make these the cohort's cases, all pending. A replay has the original's complete cases instead."""
        self.outcomes = {case.name: Outcome(case.name, "pending", split=case.split) for case in cases}
        if self.original is not None:
            gone = CaseError("replay", "its input is gone", "Put the input back, or name its place with --input.")
            self.outcomes = {
                case.name: self.outcomes.get(case.name) or quarantined(Case(case.name, (), case.split), gone)  # type: ignore
                for case in self.original
            }
        self._patients = _patients(cases)
        self.runner.is_lone = len(self.outcomes) == 1
        self._unlisted = cases
        if not self.has_earlier_results:
            self._take_over()

    def _take_over(self) -> dict[str, Any]:
        """From here on the tables are this run's. A run that stops sooner leaves the earlier one's as they were."""
        if self._unlisted is not None:
            given = (
                {"file": os.path.abspath(path), "scan": name} for name, path in self.request.inputs.items() if path
            )
            rows, self._unlisted = chain(given, _sources(self._unlisted)), None
            write_table(self.workspace.root / SOURCES_FILE, ["case", "file", "scan", "tag"], rows)
        self.is_writing = True
        return self.save()

    def each(
        self,
        title: str,
        work: Callable[[Case], Outcome],
        cases: Sequence[Case],
        peaks: Mapping[str, int],
        splits: bool = False,
    ) -> Iterator[tuple[Case, Outcome]]:
        """Run `work` on every case, the largest first. `peaks` predicts their memory."""
        return run_cases(self.runner, self.display, title, work, cases, peaks, splits)

    def run(
        self, title: str, flow: Flow, cases: Sequence[Case], peaks: Mapping[str, int], splits: bool = False
    ) -> None:
        """Bring every pending case to a final state. With `splits`, some are shared out in slabs."""
        todo = []
        for case in cases:
            if case.name in self.outcomes and self.outcomes[case.name].state == "pending":
                if outcome := self._refusal(case) or flow.resume(self.workspace, case):
                    self.outcomes[case.name] = _compact(outcome)
                else:
                    todo.append(case)
        self._take_over()
        work = flow.run if self.original is None else partial(flow.replay, ResultsFolder(self.original.path))
        for _, outcome in self._produce(title, work, todo, peaks, splits):
            self.report(outcome)

    def _produce(
        self, title: str, work: Work, cases: Sequence[Case], peaks: Mapping[str, int], splits: bool
    ) -> Iterator[tuple[Case, Outcome]]:
        return self.each(title, partial(work, self.workspace), cases, peaks, splits)

    def _refusal(self, case: Case) -> Outcome | None:
        if self.original is None or not (finding := check_records(self.original[case.name])):
            return None
        error = CaseError("replay", finding, "Restore the original folder from a copy.", "changed_plan")
        return quarantined(case, error)

    def report(self, outcome: Outcome) -> None:
        self.outcomes[outcome.case] = _compact(outcome)
        if self.is_writing and time.monotonic() >= self._next_save:
            self.save()

    def finish(self) -> Cohort:
        """Set aside earlier stores that this run does not stand behind."""
        kept = {name for name, outcome in self.outcomes.items() if outcome.is_complete or outcome.state == "pending"}
        retired = sum(self.workspace.retire(name) for name in self.workspace.stored_cases() if name not in kept)
        if retired:
            self.notes.append(f"Moved to retired/: {retired} earlier results whose input is gone or now fails.")
        run = self._take_over()
        cohort = Cohort(self.workspace.root, run, list(self.outcomes.values()))
        write_report(cohort)
        return cohort

    def save(self) -> dict[str, Any]:
        for name, patient in self._patients.items():
            if name in self.outcomes and not self.outcomes[name].patient:
                self.outcomes[name] = replace(self.outcomes[name], patient=patient)
        start, root, outcomes = time.monotonic(), self.workspace.root, self.outcomes.values()
        run = {"job": self.request.job, "options": self.request.options, "notes": self.notes, "records": self.records}
        run |= {"replay_of": self._replay_of, "seconds": round(time.time() - self.started, 2)}
        write_run(root, run, outcomes)
        extra = dict.fromkeys(column for outcome in outcomes for column in outcome.columns)
        extra |= {"patient": None} if self._patients else {}
        rows = ({**vars(o), **o.columns, "notes": "; ".join(o.notes)} for o in outcomes)
        write_table(root / "cases.csv", ["case", "state", "reason", "remedy", "split", *extra, "notes"], rows)
        self._next_save = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - start) / _SAVE_SHARE)
        return run


def run_cases(
    runner: Runner,
    display: Display,
    title: str,
    work: Callable[[Case], Outcome],
    cases: Sequence[Case],
    peaks: Mapping[str, int],
    splits: bool,
) -> Iterator[tuple[Case, Outcome]]:
    cases = sorted(cases, key=lambda case: -peaks.get(case.name, 0))
    with display.progress(title, len(cases)) as advance:
        for case, result in runner.map(work, cases, [peaks.get(case.name, 0) for case in cases], splits):
            advance()
            yield case, failed(case, result) if isinstance(result, Exception) else result


def _compact(outcome: Outcome) -> Outcome:
    """Each outcome arrives with its own copy of every word. Share one copy among them."""

    def shared(value: Any) -> Any:
        if isinstance(value, dict):
            return {sys.intern(key): shared(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(shared, value))
        return sys.intern(value) if type(value) is str else value

    return Outcome(**shared(vars(outcome)))


def _patients(cases: Sequence[Case]) -> dict[str, str]:
    groups = defaultdict(list)
    for case in cases:
        groups[case.patient].append(case.name)
    return {name: min(names) for patient, names in groups.items() if patient and len(names) > 1 for name in names}


def _sources(cases: Sequence[Case]) -> Iterator[dict[str, object]]:
    for case in cases:
        for scan in case.scans:
            for file in (file for part in (scan, *scan.masks) for file in part.files):
                yield {"case": case.name, "file": file, "scan": scan.subject, "tag": file_tag(file)}


@contextmanager
def holding(batch: Batch) -> Iterator[Batch]:
    """Be the only writer of a batch's folder, and leave it in order however the run ends."""
    root = batch.workspace.root
    is_new = not os.path.lexists(root)
    with claim(root, batch.request.job):
        if (root / "cases").exists() and (root / "cases").stat().st_dev != root.stat().st_dev:
            raise UsageError(f"{root / 'cases'} is on another disk than {root}. Move or link the whole folder instead.")
        if (root / RUN_FILE).exists():
            batch.follow(read_run(root))
        batch.workspace.sweep()
        try:
            with batch.runner:
                yield batch
        except BaseException as error:
            batch.workspace.sweep()  # on a full disk, this makes room for the tables
            if batch.is_writing:
                batch.save()
            elif is_new and isinstance(error, UsageError):
                shutil.rmtree(root)
            raise
        finally:
            batch.workspace.sweep()


@contextmanager
def _open_here(request: Request, root: Path, resources: Resources, display: Display) -> Iterator[Batch]:
    Chain(root).refuse_if_alive()
    with holding(Batch(request, root, resources, display)) as batch:
        Chain(root).forget()
        forget_failures(batch.workspace)
        yield batch


Opener = Callable[[Request, Path, Resources, Display], AbstractContextManager[Batch]]
OPENER: ContextVar[Opener] = ContextVar("opener", default=_open_here)
"""A step on Slurm calls a job's function as a user would, and has it given another kind of batch."""


def open_batch(
    request: Request, out: str | Path, resources: Resources, progress: bool
) -> AbstractContextManager[Batch]:
    return OPENER.get()(request, Path(os.path.abspath(out)), resources, Display(progress))
