"""Progress events, their display on standard error, and cancelling."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from ..engine.outcome import Outcome

_LOG_SECONDS = 10

Phase = Literal["index", "survey", "freeze", "run", "finalise"]


@dataclass(frozen=True)
class PhaseStarted:
    """A job has begun its next phase."""

    phase: Phase
    """One of "index", "survey", "freeze", "run" or "finalise", which come in that order."""


@dataclass(frozen=True)
class Advanced:
    """A piece of work has got further."""

    title: str
    """What the work is called, such as "Preparing"."""
    done: int
    """How many units are finished."""
    total: int
    """How many there are in all."""
    unit: str
    """What is counted, such as "cases" or "files"."""


@dataclass(frozen=True)
class CaseFinished:
    """A case has been surveyed or run. Cases kept from an earlier run send none."""

    phase: Phase
    """Whether it was the "survey" or the "run"."""
    outcome: "Outcome"
    """How it ended."""
    seconds: float
    """How long it took a worker."""


@dataclass(frozen=True)
class Message:
    """A line for the user to read."""

    text: str
    """The line."""


Event = PhaseStarted | Advanced | CaseFinished | Message
Listener = Callable[[Event], object]


class Cancelled(Exception):
    """A job was stopped through its `cancel` argument. Finished cases are kept, and running it again resumes."""


class Display:
    """Where a job reports its progress: the terminal, a listener, or with False nowhere."""

    def __init__(self, progress: bool | Listener, cancel: threading.Event | None = None) -> None:
        self._listener = progress if callable(progress) else None
        self.enabled = bool(progress) and not callable(progress) and sys.stderr is not None
        """Whether progress goes to standard error."""
        self._cancel, self._said = cancel, set[str]()

    def emit(self, event: Event) -> None:
        if self._listener:
            self._listener(event)

    def stop_if_cancelled(self) -> None:
        if self._cancel is not None and self._cancel.is_set():
            raise Cancelled("The job was cancelled. Run it again to resume.")

    def begin(self, phase: Phase) -> None:
        self.stop_if_cancelled()
        self.emit(PhaseStarted(phase))

    def once(self, text: str) -> None:
        """Tell the user something, unless it has been said already."""
        if text not in self._said:
            self._said.add(text)
            self._print(text)
            self.emit(Message(text))

    def _print(self, line: str) -> None:
        if self.enabled:
            print(line, file=sys.stderr, flush=True)  # while there is a bar, rich puts this above it

    @contextmanager
    def progress(self, title: str, total: int, unit: str = "cases") -> Iterator[Callable[..., None]]:
        """Give a function to call as each unit finishes. A terminal gets a bar; a log, a line now and then."""
        live = self.enabled and total > 0 and sys.stderr.isatty()
        start = logged = time.monotonic()
        done = 0
        with _bar(title, total) if live else nullcontext() as move_bar:

            def advance(count: int = 1) -> None:
                nonlocal done, logged
                done, now = done + count, time.monotonic()
                self.emit(Advanced(title, done, total, unit))
                rate = done / max(now - start, 1e-6)
                left = timedelta(seconds=round((total - done) / rate))
                text = f"{done}/{total}, {rate:.{2 if rate < 10 else 0}f} {unit}/s, {left} left"
                if move_bar:
                    move_bar(completed=done, description=text)
                elif done == total or now - logged > _LOG_SECONDS:
                    logged = now
                    self._print(f"{title} {text}")

            self.emit(Advanced(title, 0, total, unit))
            yield advance


@contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[..., None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn(title), BarColumn(), TextColumn("{task.description}")
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with Progress(*columns, console=console, refresh_per_second=4) as bar:
        yield partial(bar.update, bar.add_task(f"0/{total}", total=total))
