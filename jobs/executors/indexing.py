"""Spread the work of indexing over the cores: unpacking archives, reading DICOM headers and telling phases."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...engine.policy.phase import read_enhancement, to_be_told
from ...storage.archives.scratch import unpacking
from ...storage.cache import DiskCache
from ...storage.cases import Dataset, Scan
from ...storage.dicom.index import Batch, Spread, cache_key
from ...storage.dicom.series import Series
from ..progress import Display
from .resources import usable_cores
from .runner import Runner

_FILES_WORTH_A_CLUSTER = 1500
_SERIES_WORTH_A_CLUSTER = 8


def unpacking_archives(out: Path | None, display: Display) -> AbstractContextManager[None]:
    """`unpacking`, with a thread for each core and a progress bar."""

    def shown(done: Iterable[object], count: int) -> Iterator[object]:
        with display.progress("Unpacking", count, "archives") if count > 1 else nullcontext(lambda: None) as advance:
            for item in done:
                yield item
                advance()
                display.stop_if_cancelled()

    return unpacking(out, usable_cores, shown)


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


def with_enhancement(dataset: Dataset, phases: Sequence[str | None], runner: Runner, cache: DiskCache) -> Dataset:
    """Measure the series whose voxels must tell these phases, once and on the workers.

    A series that is left out here is measured when its case is inspected, which then reports any fault.
    """
    silent = {s: None for case in dataset.cases for phase in phases for s in to_be_told(case.scans, phase)}
    keys = {series: cache_key(f"enhancement {series.traits.content}") for series in silent}
    if len(new := [series for series in silent if not cache.get(keys[series])]) >= _SERIES_WORTH_A_CLUSTER:
        with runner.display.progress("Telling phases", len(new), "series") as advance:
            for series, found in runner.map(read_enhancement, new):
                if not isinstance(found, Exception):
                    cache.put(keys[series], found)
                advance()

    def measured(scan: Scan) -> Scan:
        if isinstance(scan, Series) and scan in keys and (found := cache.get(keys[scan])):
            return replace(scan, traits=replace(scan.traits, enhancement=tuple(found)))
        return scan

    return replace(dataset, cases=[replace(case, scans=tuple(map(measured, case.scans))) for case in dataset.cases])
