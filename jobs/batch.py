"""The state of one run: its cases, their outcomes so far, and the tables that show them in the output folder."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engine.committing import committed
from ..engine.flow import Flow
from ..engine.outcome import Outcome, quarantined
from ..engine.reruns import RUN_FILE, Rerun
from ..engine.results_folder import ResultsFolder
from ..storage.cache import DiskCache
from ..storage.cases import Case, Dataset
from ..storage.dicom.index import Index
from ..storage.discovery.find import Search, discover
from ..storage.discovery.prepared import is_prepared
from ..storage.errors import CaseError, UsageError
from ..storage.files import digest_json, write_json
from ..storage.phases import phase_called
from .executors.indexing import header_readers, with_enhancement
from .executors.runner import Runner
from .progress import CaseFinished, Display, Phase
from .results.cohort import COLUMNS_FILE, read_run, write_cases_table, write_run

if TYPE_CHECKING:
    from .job import Job

_SAVE_SECONDS = 2
_SAVE_SHARE = 0.02

Work = Callable[[ResultsFolder, Case], Outcome]


@dataclass(frozen=True)
class Tasks:
    """One function to call on many cases. It can be pickled, and shared among machines."""

    title: str
    work: Work
    cases: Sequence[Case]
    peaks: Mapping[str, tuple[int, bool]] = field(default_factory=dict)
    """By case: the bytes of memory that it will need, and whether it will be split into slabs."""

    def _peak(self, case: Case) -> tuple[int, bool]:
        return self.peaks.get(case.name, (0, False))

    @cached_property
    def _largest_first(self) -> list[Case]:
        return sorted(self.cases, key=lambda case: -self._peak(case)[0])

    def share(self, number: int, count: int) -> "Tasks":
        """One of `count` parts of about equal size."""
        cases = self._largest_first[number::count]
        return replace(self, cases=cases, peaks={case.name: self._peak(case) for case in cases})

    def run(self, phase: Phase, runner: Runner, folder: ResultsFolder) -> Iterator[Outcome]:
        """Start the largest cases first, and yield the outcomes as they come."""
        cases, display = self._largest_first, runner.display
        peaks, splits = [self._peak(case)[0] for case in cases], any(self._peak(case)[1] for case in cases)
        folder = replace(folder, defers=phase == "run" and runner.memory is not None)  # only on this machine
        results = committed(folder, runner.map(partial(_timed, self.work, folder), cases, peaks, splits))
        display.begin(phase)
        with display.progress(self.title, len(cases)) as advance:
            for outcome, seconds in runner.enter_context(closing(results)):
                yield outcome
                display.emit(CaseFinished(phase, outcome, seconds))
                advance()
                display.stop_if_cancelled()


def _timed(work: Work, folder: ResultsFolder, case: Case) -> tuple[Outcome, float]:
    start = time.perf_counter()
    return work(folder, case), time.perf_counter() - start


class Batch:
    """One run of one job. Nothing here depends on the kind of job. On Slurm it is pickled between steps."""

    runner: Runner
    """Belongs to the process that holds the folder now, and is not pickled."""

    def __init__(self, job: "Job[Any]", is_remote: bool = False) -> None:
        self.job, self.folder, self.original = job, ResultsFolder(job.out), job.original
        self.is_remote = is_remote
        """Whether the cases will run on other machines, in later steps."""
        self.resources = job.resources
        """What the cases get. It is final once they have been discovered."""
        self.dataset = Dataset([], {}, ())
        self.flow: Flow | None = None
        self.outcomes: dict[str, Outcome] = {}
        self.notes: list[str] = []
        self.records: Mapping[str, Any] = {}
        """The linked records of the whole cohort, for run.json."""
        self.started = time.time()
        self.is_writing = False
        self._next_save = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "runner"} | {"_next_save": 0.0}

    @property
    def display(self) -> Display:
        return self.runner.display

    @property
    def index(self) -> Index:
        """Reads DICOM headers, on the workers if there are many, and remembers them for the next run."""
        may_be_refused = self.rerun.has_other_input and not self.rerun.overwrite
        return Index(DiskCache(None if may_be_refused else self.folder.cache / "headers"), header_readers(self.runner))

    @property
    def pending(self) -> list[Case]:
        """The cases that have no outcome yet."""
        return [c for c in self.dataset.cases if (known := self.outcomes.get(c.name)) and known.state == "pending"]

    def find_cases(self, source: Path, search: Search | None = None) -> Dataset:
        place, out = source.resolve(), self.job.out.resolve()
        if is_prepared(source) and (place == out or place.is_relative_to(out / "cases")):
            raise UsageError(f"{self.job.out} holds the input, which the results would replace. Choose another OUT.")
        dataset = discover(source, index := self.index, search)
        wanted = [getattr(self.job.arguments, "phase", None), *map(phase_called, dataset.channels)]
        return with_enhancement(dataset, wanted, self.runner, index.cache) if any(wanted) else dataset

    @cached_property
    def rerun(self) -> Rerun:
        """The rules for what the folder already holds. Its first use refuses a job that would replace that."""
        job, run = self.job, read_run(self.job.out) if (self.job.out / RUN_FILE).exists() else {}
        is_guarded = not job.arguments.overwrite and self.folder.stored_cases()
        if self.original is not None and is_guarded and run.get("replay_of") != self._replay_of:
            raise UsageError(f"{job.out} holds other results, which a replay would replace. Choose another.")
        rerun = Rerun(self.folder, run, job.settings, job.Arguments, job.inputs, job.arguments.overwrite)
        if self.original is not None:
            original = self.original
            rerun.borrow(ResultsFolder(original.path), original.outcomes, original.dealt, original.arrivals)
        return rerun

    @cached_property
    def _replay_of(self) -> str | None:
        return None if self.original is None else digest_json([case.seal for case in self.original])

    def enrol(self, dataset: Dataset) -> None:
        """Make these the cohort's cases, all pending. A replay has the original's complete cases instead."""
        self.dataset = dataset = self.rerun.admit(dataset)
        self.notes += dataset.notes
        self.outcomes = {case.name: Outcome(case.name, "pending", split=case.split) for case in dataset.cases}
        if self.original is not None:
            gone = CaseError("replay", "its input is gone", "Put the input back, or name its place with --input.")
            self.outcomes = {
                case.name: self.outcomes.get(case.name) or quarantined(Case(case.name, (), case.split), gone)  # type: ignore
                for case in self.original
            }
        if not self.rerun.earlier:
            self.take_over()

    def take_over(self) -> dict[str, Any]:
        """From here on the tables are this run's. A run that stops sooner leaves the earlier one's as they were."""
        if not self.is_writing:
            self.rerun.begin(self.dataset.cases, bool(self.pending))
            headings = dict.fromkeys(heading for case in self.dataset.cases for heading in case.columns)
            cells = {case.name: {h: case.columns.get(h, "") for h in headings} for case in self.dataset.cases}
            path = self.folder.root / COLUMNS_FILE
            write_json(path, cells, durable=True) if headings else path.unlink(missing_ok=True)
        self.is_writing = True
        return self.save()

    def record(self, outcome: Outcome) -> None:
        """Take in a case's outcome, and bring the tables up to date now and then."""
        self.outcomes[outcome.case] = outcome
        if self.is_writing and time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> dict[str, Any]:
        """Write run.json and cases.csv. Returns what run.json says of the run as a whole."""
        start, root, outcomes = time.monotonic(), self.folder.root, self.rerun.listed(self.outcomes)
        run = {"job": self.job.spec.job, "options": self.job.settings, "notes": self.notes, "records": self.records}
        run |= {"replay_of": self._replay_of, "seconds": round(time.time() - self.started, 2), **self.rerun.entries}
        write_run(root, run, outcomes)
        write_cases_table(root, outcomes, {case.name: case.columns for case in self.dataset.cases})
        self._next_save = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - start) / _SAVE_SHARE)
        return run
