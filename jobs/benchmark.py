"""`bench`: this machine's throughput for `prepare`, on the user's scans or on generated ones."""

import math
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..engine.hardware import processor_name
from ..engine.options import checked, parameters, takes
from ..engine.volumes.phantoms import write_full_size
from ..storage.cases import Dataset
from ..storage.errors import UsageError
from . import driver
from .arguments import BenchArguments, PrepareArguments
from .batch import Batch
from .config import configured
from .executors.resources import usable_cores
from .kinds.prepare import PrepareJob
from .progress import CaseFinished, Display, Event
from .results.summary import counted
from .spec import JobSpec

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
    """What `bench` measured."""

    machine: str
    """The processor's name and the number of usable cores."""
    device: str
    """Where the cases ran: "cpu" or "cuda"."""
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
    """What limits the speed."""
    advice: str
    """What would make it faster."""


class _Sample(PrepareJob):
    """Prepares some of the cases, evenly spread, training cases first."""

    def __init__(self, spec: JobSpec, count: int) -> None:
        super().__init__(spec)
        self.count = count

    def discover(self, batch: Batch) -> Dataset:
        dataset = super().discover(batch)
        cases = sorted(dataset.cases, key=lambda case: case.split != "train")
        return replace(dataset, cases=cases[:: max(1, len(cases) // self.count)][: self.count])


class _Stopwatch(Display):
    """Keeps the seconds of each stage, and the span of each phase in which workers were busy."""

    def __init__(self, given: BenchArguments) -> None:
        super().__init__(given.progress, given.cancel)
        self.stages, self.spans = Counter[str](), dict[str, tuple[float, float]]()

    def emit(self, event: Event) -> None:
        super().emit(event)
        if isinstance(event, CaseFinished):
            now = time.monotonic()
            self.spans[event.phase] = min(self.spans.get(event.phase, [now])[0], now - event.seconds), now
            self.stages.update(
                event.outcome.run.get("seconds", {}) if event.phase == "run" else {"survey": event.seconds}
            )


@takes(BenchArguments)
def bench(*paths: str | Path, **options: Any) -> Throughput:
    """Prepare a sample of `input`, or generated 512×512×120 scans, into a temporary folder, and time it.

    A first pass over the same cases compiles the kernels, and is not timed.

    >>> speed = bench("scans", cases=2, task="abdomen").cases_per_hour
    """
    named = configured("prepare", BenchArguments, paths, options)
    given = checked(BenchArguments, named)
    count = given.cases or _CASES_PER_WORKER * (given.workers or usable_cores())
    if given.scratch is not None and not Path(given.scratch).is_dir():
        raise UsageError(f"--scratch must be a folder that exists, and {given.scratch} is none.")
    with tempfile.TemporaryDirectory(prefix="ctprep-bench-", dir=given.scratch) as name:
        source, out = given.input or write_full_size(Path(name, "scans"), count), Path(name, "out")
        shared = {key: value for key, value in named.items() if key in parameters(PrepareArguments)}
        spec, watch = JobSpec("prepare", shared | {"input": source, "out": out}), _Stopwatch(given)
        driver.run(_Sample(spec, count), _Stopwatch(given))
        shutil.rmtree(out)
        cohort = driver.run(_Sample(spec, count), watch)
        if not len(cohort):
            raise UsageError(f"No case could be prepared. The first: {cohort.outcomes[0].reason}.")
        voxels = sum(math.prod(case.records["decision"]["plan"]["source"]["shape"]) for case in cohort)
        device = cohort[0].records["execution"]["device"]
    busy = sum(end - start for start, end in watch.spans.values())
    stages = {name: total / len(cohort) for name, total in watch.stages.items()}
    worst = max(_ADVICE, key=lambda name: stages.get(name, 0))
    machine = f"{processor_name()}, {usable_cores()} cores"
    rates = 3600 * len(cohort) / busy, voxels / busy
    return Throughput(machine, device, len(cohort), cohort.seconds, *rates, stages, worst, _ADVICE[worst])


def tabulate(speed: Throughput) -> Iterator[str]:
    yield f"{speed.machine}, on {speed.device}: {counted(speed.cases, 'case')} in {speed.seconds:.1f} s, with start-up."
    yield f"  {speed.cases_per_hour:,.0f} cases an hour"
    yield f"  {speed.voxels_per_second / 1e6:,.0f} million source voxels a second"
    yield f"  {'stage':<10}{'ms a case':>10}{'share':>8}"
    for stage, seconds in speed.stage_seconds.items():
        yield f"  {stage:<10}{1000 * seconds:>10,.0f}{seconds / sum(speed.stage_seconds.values()):>8.0%}"
    yield f"Bottleneck: {speed.bottleneck}, which is {speed.advice}."
