"""The workspace's one writer. It does its tasks in order on a thread of its own, and says how far it has got."""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...storage.errors import CaseError, UsageError
from ..api import run
from ..progress import Advanced, Cancelled, Event, Message
from ..results.cohort import Cohort
from ..results.report.page import MOST_CASES_IN_ONE_FILE, write_report
from ..spec import JobSpec

_IDLE_SECONDS = 3


@dataclass
class _Task:
    title: str
    case: str
    """Empty if it works on a whole cohort."""
    work: Callable[[], Any]


class Activity:
    def __init__(self) -> None:
        self._changed, self._cancel = threading.Condition(), threading.Event()
        self._tasks: deque[_Task] = deque()
        """The first is running."""
        self._progress: Advanced | None = None
        self._message, self._is_closing = "", False
        self._problems: dict[str, str] = {}
        """Why the last task on a case failed, by its name; under "" for a cohort."""
        self._unreported, self._postponed = set[Path](), set[Path]()
        self._thread = threading.Thread(target=self._work, name="ctprep-workspace", daemon=True)
        self._thread.start()

    @property
    def status(self) -> dict[str, Any]:
        with self._changed:
            return {
                "tasks": [{"title": task.title, "case": task.case} for task in self._tasks],
                "progress": self._progress and asdict(self._progress),
                "message": self._message,
                "problems": dict(self._problems),
            }

    def add(self, title: str, case: str, work: Callable[[], Any], changes: Path | None = None) -> None:
        """Queue some work. If it `changes` an output folder, that folder's report is written again afterwards."""
        with self._changed:
            self._tasks.append(_Task(title, case, work))
            self._problems.pop(case, None)
            self._unreported |= {changes} if changes else set()
            self._changed.notify()

    def add_job(self, title: str, spec: Callable[[], JobSpec]) -> None:
        """Queue a job on a whole cohort, as the command line would run it."""
        self.add(title, "", lambda: run(spec(), progress=self._hear, cancel=self._cancel))

    def wait_for(self, title: str, case: str, work: Callable[[], Any]) -> Any:
        """Do some brief work in its turn, and return its result or raise its error."""
        if jobs := [task["title"] for task in self.status["tasks"] if not task["case"]]:
            raise UsageError(f"A job is running ({jobs[0]}). Wait for it or cancel it, and try again.")
        result = Future[Any]()

        def answer() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        self.add(title, case, answer)
        return result.result()

    def cancel(self) -> None:
        """Stop the job that is running, and drop those that wait. Saved corrections are still applied."""
        with self._changed:
            running, *waiting = self._tasks or [None]
            if running:
                self._tasks = deque([running, *(task for task in waiting if task and task.case)])
                self._cancel.set()

    def close(self) -> None:
        """Cancel any job, finish the rest, and leave the reports up to date."""
        self.cancel()
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()

    def _hear(self, event: Event) -> None:
        if isinstance(event, Advanced):
            self._progress = event
        elif isinstance(event, Message):
            self._message = event.text

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tasks or self._is_closing, _IDLE_SECONDS)
                task, is_closing = next(iter(self._tasks), None), self._is_closing
            if task:
                self._do(task)
                continue
            self._write_reports(is_closing)
            if is_closing:
                return

    def _do(self, task: _Task) -> None:
        problem = ""
        try:
            task.work()
        except (UsageError, CaseError, Cancelled) as error:
            problem = str(error)
        except OSError as error:
            problem = f"{task.title} failed: {error.strerror or error}. Put that right, and try again."
        except Exception as error:
            traceback.print_exc()
            problem = f"{task.title} failed: {type(error).__name__}. The terminal has the details, for a report."
        with self._changed:
            self._tasks.popleft()
            self._problems |= {task.case: problem} if problem else {}
            self._progress, self._message = None, ""
            self._cancel.clear()

    def _write_reports(self, is_closing: bool) -> None:
        """A large cohort's report would hold up the next save, so it waits until the end."""
        with self._changed:
            folders, self._unreported = self._unreported | (self._postponed if is_closing else set()), set()
        for folder in folders:
            with suppress(UsageError, OSError):
                if len((cohort := Cohort(folder)).outcomes) <= MOST_CASES_IN_ONE_FILE or is_closing:
                    write_report(cohort)
                else:
                    self._postponed.add(folder)
