"""Spread the reading of DICOM headers over the workers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...storage.dicom.index import Batch, Spread
from .runner import Runner

_FILES_WORTH_A_CLUSTER = 1500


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
