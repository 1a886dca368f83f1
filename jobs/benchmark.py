"""`bench`: this machine's throughput for `prepare`, on the user's scans or on generated ones."""

import math
import platform
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..engine.flow import Outcome
from ..storage.cases import Case, Dataset
from ..storage.errors import UsageError
from .demo_scans import write_full_size
from .driver import OPENER, Batch, holding
from .executors.resources import usable_cores
from .kinds.prepare import prepare

_CASES_PER_WORKER = 6
_ADVICE = {
    "survey": "reading every training case a first time to calibrate; --no-calibration or --recipe spares that",
    "load": "reading and decoding; uncompressed input, a faster disk or more cores would help, and a GPU would not",
    "resolve": "finding the body; --no-crop spares that",
    "execute": "resampling, compressing and writing; a coarser --spacing or a faster disk would help",
    "verify": "reading back and checking; a coarser --spacing or a faster disk would help",
}


@dataclass(frozen=True)
class Throughput:
    machine: str
    device: str
    cases: int
    """Those that were completed."""
    seconds: float
    """With start-up, but without compiling."""
    cases_per_hour: float
    """Once the workers are up."""
    voxels_per_second: float
    """Of the source scans."""
    stage_seconds: dict[str, float]
    """One worker's mean for a case."""
    bottleneck: str
    advice: str


class _Timed(Batch):
    """Runs some of the cases, and keeps the time for which the workers were at it."""

    def __init__(self, count: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._count, self.busy, self.stages = count, 0.0, Counter[str]()

    def _find(self, source: Path) -> Dataset:
        dataset = super()._find(source)
        cases = sorted(dataset.cases, key=lambda case: case.split != "train")
        return replace(dataset, cases=cases[:: max(1, len(cases) // self._count)][: self._count])

    def each(self, title: str, work: Any, *rest: Any, **named: Any) -> Iterator[tuple[Case, Outcome]]:
        starts = []
        for case, outcome in super().each(title, partial(_clocked, work), *rest, **named):
            began, ended = outcome.run.pop("clock", (time.time(),) * 2)
            starts.append(began)
            self.stages.update(outcome.run.get("seconds", {}) if title == "Preparing" else {"survey": ended - began})
            yield case, outcome
        self.busy += time.time() - min(starts, default=time.time())


def _clocked(work: Any, case: Case) -> Outcome:
    began, outcome = time.time(), work(case)
    return replace(outcome, run=outcome.run | {"clock": (began, time.time())})


def bench(
    input: str | Path | None = None, *, cases: int | None = None, scratch: str | Path | None = None, **options: Any
) -> Throughput:
    """Prepare a sample of `input`, or generated 512×512×120 scans, into a temporary folder under `scratch`.

    The other keywords are those of `prepare`. A first pass over the same cases compiles the kernels and is not timed.

    >>> bench("scans", task="abdomen").cases_per_hour
    """
    count = _CASES_PER_WORKER * (options.get("workers") or usable_cores()) if cases is None else cases
    if count < 1 or (scratch is not None and not Path(scratch).is_dir()):
        raise UsageError("--cases must be at least 1, and --scratch a folder that exists.")
    batches: list[_Timed] = []

    @contextmanager
    def opener(*arguments: Any) -> Iterator[Batch]:
        batches.append(_Timed(count, *arguments))
        with holding(batches[-1]) as batch:
            yield batch

    token = OPENER.set(opener)
    try:
        with tempfile.TemporaryDirectory(prefix="ctprep-bench-", dir=scratch) as name:
            folder = Path(name)
            source = write_full_size(folder / "scans", count) if input is None else input
            prepare(source, folder / "out", **options)
            shutil.rmtree(folder / "out")
            cohort = prepare(source, folder / "out", **options)
            if not len(cohort):
                raise UsageError(f"No case could be prepared. The first: {cohort.outcomes[0].reason}.")
            voxels = sum(math.prod(case.records["decision"]["plan"]["source"]["shape"]) for case in cohort)
            device = cohort[0].records["execution"]["device"]
    finally:
        OPENER.reset(token)
    busy, stages = batches[-1].busy, {name: total / len(cohort) for name, total in batches[-1].stages.items()}
    worst = max(_ADVICE, key=lambda name: stages.get(name, 0))
    rates = 3600 * len(cohort) / busy, voxels / busy
    return Throughput(_machine(), device, len(cohort), cohort.seconds, *rates, stages, worst, _ADVICE[worst])


def _machine() -> str:
    name = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{name}, {usable_cores()} cores"
