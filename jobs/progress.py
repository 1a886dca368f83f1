"""Progress, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LOG_SECONDS = 10


class Display:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False, soft_wrap=True)
        self._said: set[str] = set()

    def once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._console.print(text)

    def compiling(self) -> None:
        self.once("Compiling kernels for this machine. Later runs load them from disk.")

    @contextmanager
    def progress(self, title: str, total: int, unit: str = "cases") -> Iterator[Callable[..., None]]:
        """Give a function to call as each unit finishes. A terminal gets a bar; a log, a line now and then."""
        columns = TextColumn(title), BarColumn(), TextColumn("{task.description}")
        live = self._console.is_terminal and total > 0
        start = logged = time.monotonic()
        done = 0
        with Progress(*columns, console=self._console, disable=not live, refresh_per_second=4) as bar:
            task = bar.add_task(f"0/{total}", total=total)

            def advance(count: int = 1) -> None:
                nonlocal done, logged
                done, now = done + count, time.monotonic()
                rate = done / max(now - start, 1e-6)
                left = timedelta(seconds=round((total - done) / rate))
                text = f"{done}/{total}, {rate:.{2 if rate < 10 else 0}f} {unit}/s, {left} left"
                bar.update(task, completed=done, description=text)
                if not live and (done == total or now - logged > _LOG_SECONDS):
                    logged = now
                    self._console.print(f"{title} {text}")

            yield advance
