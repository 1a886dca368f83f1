"""Take many cases through a flow, and keep the output folder's tables current."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ..engine.flow import Flow, Outcome, failed
from ..engine.workspace import Workspace
from ..storage.cases import Case, Dataset
from ..storage.dicom.index import Index
from ..storage.dicom.privacy import file_tag
from ..storage.discovery import discover
from ..storage.errors import UsageError
from ..storage.files import write_json
from ..storage.ledger import Ledger
from ..storage.owned import claim
from ..storage.store import FORMAT_VERSION
from ..storage.tables import write_table
from .cluster import Runner
from .cohort import RUN_FILE, Cohort, read_run
from .display import Display
from .indexing import header_readers
from .resources import Resources

_SAVE_SECONDS = 2
_SAVE_SHARE = 0.02


class Batch:
    """One run of one command. Nothing here depends on the kind of job."""

    def __init__(self, job: str, root: Path, runner: Runner, display: Display) -> None:
        self.workspace, self.runner, self.display = Workspace(root), runner, display
        self.outcomes: dict[str, Outcome] = {}
        self.notes: list[str] = []
        self.records: Mapping[str, Any] = {}
        self._job, self._started = job, time.monotonic()
        self._next_save = 0.0

    def discover(self, source: Path) -> Dataset:
        """Find the cases at `source`, and take over the notes on them."""
        index = Index(Ledger(self.workspace.root / ".cache" / "headers"), header_readers(self.runner, self.display))
        dataset = discover(source, index)
        self.notes += dataset.notes
        return dataset

    def enrol(self, cases: Sequence[Case]) -> None:
        """Make these the cohort's cases, all pending."""
        self.outcomes = {case.name: Outcome(case.name, "pending", split=case.split) for case in cases}
        write_table(self.workspace.root / "sources.csv", ["case", "file", "scan", "tag"], _sources(cases))
        self.save()

    def each(
        self, title: str, work: Callable[[Case], Outcome], cases: Sequence[Case], peaks: Mapping[str, int]
    ) -> Iterator[tuple[Case, Outcome]]:
        """Run `work` on every case, the largest first. `peaks` predicts their memory."""
        cases = sorted(cases, key=lambda case: -peaks.get(case.name, 0))
        with self.display.progress(title, len(cases)) as advance:
            for case, result in self.runner.map(work, cases, peaks.get(cases[0].name, 0) if cases else 0):
                advance()
                yield case, failed(case, result) if isinstance(result, Exception) else result

    def run(self, title: str, flow: Flow, cases: Sequence[Case], peaks: Mapping[str, int]) -> None:
        """Bring every pending case to a final state."""
        todo = []
        for case in cases:
            if self.outcomes[case.name].state == "pending":
                if outcome := flow.resume(self.workspace, case):
                    self.outcomes[case.name] = outcome
                else:
                    todo.append(case)
        self.save()
        for _, outcome in self.each(title, partial(flow.run, self.workspace), todo, peaks):
            self.report(outcome)

    def report(self, outcome: Outcome) -> None:
        self.outcomes[outcome.case] = outcome
        if time.monotonic() >= self._next_save:
            self.save()

    def finish(self) -> Cohort:
        """Set aside earlier stores that this run does not stand behind."""
        kept = {name for name, outcome in self.outcomes.items() if outcome.is_complete}
        retired = sum(self.workspace.retire(name) for name in self.workspace.stored_cases() if name not in kept)
        if retired:
            self.notes.append(f"Moved to retired/: {retired} earlier results whose input is gone or now fails.")
        self.save()
        return Cohort(self.workspace.root)

    def save(self) -> None:
        start, root, outcomes = time.monotonic(), self.workspace.root, self.outcomes.values()
        run = {"format_version": FORMAT_VERSION, "job": self._job, "seconds": round(start - self._started, 2)}
        run |= {
            "notes": self.notes,
            "records": self.records,
            "cases": [asdict(outcome) for outcome in outcomes],
        }
        write_json(root / RUN_FILE, run)
        extra = dict.fromkeys(column for outcome in outcomes for column in outcome.columns)
        rows = ({**vars(o), **o.columns, "notes": "; ".join(o.notes)} for o in outcomes)
        write_table(root / "cases.csv", ["case", "state", "reason", "remedy", "split", *extra, "notes"], rows)
        self._next_save = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - start) / _SAVE_SHARE)


def _sources(cases: Sequence[Case]) -> Iterator[dict[str, object]]:
    for case in cases:
        for scan in case.scans:
            for file in (file for part in (scan, *scan.masks) for file in part.files):
                yield {"case": case.name, "file": file, "scan": scan.subject, "tag": file_tag(file)}


@contextmanager
def open_batch(job: str, out: str | Path, resources: Resources, progress: bool) -> Iterator[Batch]:
    root, display = Path(os.path.abspath(out)), Display(progress)
    is_new = not os.path.lexists(root)
    with claim(root, job):
        if (root / RUN_FILE).exists():
            read_run(root)  # refuses a newer format
        batch = Batch(job, root, Runner(resources, display), display)
        batch.workspace.sweep()
        try:
            with batch.runner:
                yield batch
        except BaseException as error:
            if batch.outcomes:
                batch.save()
            elif is_new and isinstance(error, UsageError):
                shutil.rmtree(root)
            raise
        finally:
            batch.workspace.sweep()
