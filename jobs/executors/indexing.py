"""Spread the work of indexing over the cores: unpacking archives, and reading DICOM headers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from ...storage.archives.scratch import unpacking
from ...storage.dicom.index import Batch, Spread
from ..progress import Display
from .resources import usable_cores
from .runner import Runner

_FILES_WORTH_A_CLUSTER = 1500


def unpacking_archives(out: Path | None, display: Display) -> AbstractContextManager[None]:
    """`unpacking`, with a thread for each core and a progress bar."""

    def shown(done: Iterable[object], count: int) -> Iterator[object]:
        with display.progress("Unpacking", count, "archives") if count > 1 else nullcontext(lambda: None) as advance:
            for item in done:
                yield item
                advance()
                display.stop_if_cancelled()

    return unpacking(out, usable_cores(), shown)


def header_readers(runner: Runner) -> Spread:
    def spread(work: Callable[[Batch], Any], batches: Sequence[Batch]) -> Iterator[tuple[Batch, Any]]:
        if (files := sum(map(len, batches))) < _FILES_WORTH_A_CLUSTER:
            yield from ((batch, work(batch)) for batch in batches)
            return
        with runner.display.progress("Reading headers", files, "files") as advance:
            for batch, found in runner.map(work, batches):
                advance(len(batch))
                yield batch, work(batch) if isinstance(found, Exception) else found

    return spread
