"""Time and peak memory, of a call or of a whole command, and the table that shows them."""

import os
import platform
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_bytes: int


def _memory(process, field):
    with suppress(OSError):
        for line in Path(f"/proc/{process}/status").read_text().splitlines():
            if line.startswith(field):
                return int(line.split()[1]) * 1024
    return 0


def call(function, budget=1.5):
    """The best of the calls that fit in `budget` seconds after a first one, and the memory that a call adds."""
    function()
    Path("/proc/self/clear_refs").write_text("5")
    before, times = _memory("self", "VmRSS"), []
    while sum(times) < budget or len(times) < 2:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return Result(min(times), _memory("self", "VmHWM") - before)


def _family(process):
    yield process
    with suppress(OSError):
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from _family(child)


def _watch(process):
    peak = 0
    while process.returncode is None:
        peak = max(peak, *(_memory(member, "VmHWM") for member in _family(process.pid)))
        time.sleep(0.05)
    return peak


def command(arguments, repeats=3, after=None):
    """The best wall time of a command, and the peak of its largest process.

    `arguments` takes a new folder, and `after` may look at what the command left in it.
    """
    results = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
            os.sync()
            start = time.perf_counter()
            process = subprocess.Popen(list(map(str, arguments(Path(scratch) / "out"))), stdout=log, stderr=log)
            with ThreadPoolExecutor(1) as pool:
                peak = pool.submit(_watch, process)
                process.wait()
                seconds = time.perf_counter() - start
            results.append(Result(seconds, peak.result()))
            if process.returncode:
                log.seek(0)
                raise RuntimeError(f"{process.args} failed:\n{log.read()}")
            if after:
                after(Path(scratch) / "out")
    return Result(min(result.seconds for result in results), max(result.peak_bytes for result in results))


def heading(packages, device=""):
    from ctprep.engine.hardware import processor_name

    cpu = processor_name()
    found = []
    for package in packages:
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    print(f"{device}{cpu}, {CORES} cores; Python {platform.python_version()}; {', '.join(found)}\n")
    print("| Work | ctprep | Peak | Fastest peer | Its time | Its peak | Ratio | Target | Other peers |")
    print("|---|--:|--:|---|--:|--:|--:|--:|---|")


def _time(result):
    return f"{result.seconds * 1000:.3g} ms" if result.seconds < 0.9995 else f"{result.seconds:.2f} s"


def _peak(result):
    return f"{result.peak_bytes / 1e6:.0f} MB" if result.peak_bytes > 5e5 else ""


def figure(work, text):
    """A row that has no peer."""
    print(f"| {work} | {text} |{' |' * 7}", flush=True)


def row(work, ours, peers, target=None):
    """Print one comparison, against the fastest of `peers`."""
    (name, best), *others = sorted(peers.items(), key=lambda peer: peer[1].seconds)
    ratio = best.seconds / ours.seconds
    cells = [work, _time(ours), _peak(ours), name, _time(best), _peak(best)]
    cells += [f"{ratio:.1f}×", f"{target}×{'' if ratio >= target else ' missed'}" if target else ""]
    print("|", " | ".join([*cells, "; ".join(f"{other} {_time(result)}" for other, result in others)]), "|", flush=True)
