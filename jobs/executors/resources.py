"""How many workers, on which device, with how much memory and time."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import psutil
from dask.system import CPU_COUNT
from dask.utils import parse_bytes, parse_timedelta

from ...engine.hardware import PROCESS_BYTES, Hardware, count_gpus
from ...storage.errors import UsageError
from ..arguments import RunOptions

DEFAULT_SECONDS = 3600.0
_MEMORY_SHARE = 0.9
_THREADS_PER_GPU = 16
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _slurm(*names: str) -> int:
    return next((int(value) for name in names if (value := os.environ.get(f"SLURM_{name}", "")).isdigit()), 0)


def usable_cores() -> int:
    return min(CPU_COUNT, _slurm("CPUS_PER_TASK", "CPUS_ON_NODE") or CPU_COUNT)


def usable_memory() -> int:
    """For all workers together: a share of what is free, within what Slurm or the container allows."""
    granted = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE", "CPUS_PER_TASK")
    granted = granted or _slurm("MEM_PER_GPU") * _slurm("GPUS_ON_NODE")
    limits = [psutil.virtual_memory().available, granted * 2**20]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(_MEMORY_SHARE * min(filter(None, limits)))


@dataclass(frozen=True)
class Team:
    """The workers of a local cluster."""

    processes: int
    cases_each: int
    """How many cases a process works on at once, if their memory allows."""
    kernel_threads: int


@dataclass(frozen=True)
class Resources:
    device: str = "cpu"
    workers: int | None = None
    memory_limit: int | None = None
    scheduler: str | None = None
    time_limit: float | None = None

    @staticmethod
    def parse(
        device: str,
        workers: int | None,
        memory_limit: int | str | None,
        scheduler: str | None,
        time_limit: float | str | None = None,
    ) -> "Resources":
        try:
            limit = None if memory_limit is None else parse_bytes(memory_limit)
        except ValueError:
            raise UsageError(f"{memory_limit!r} is not an amount of memory. Write it like 4GB or 700MB.") from None
        if limit is not None and limit < PROCESS_BYTES:
            raise UsageError(
                f"A worker needs at least {PROCESS_BYTES // 10**6}MB. Raise --memory-limit, with its unit."
            )
        return Resources(device, workers, limit, scheduler, None if time_limit is None else _seconds(time_limit))

    @staticmethod
    def of(given: RunOptions) -> "Resources":
        return Resources.parse(given.device, given.workers, given.memory_limit, given.scheduler, given.time_limit)

    def here(self) -> "Resources":
        """With the device settled by what this machine has. The workers of a user's scheduler settle their own."""
        if self.scheduler or self.device == "cpu":
            return self
        usable = count_gpus() > 0 and find_spec("dask_cuda") is not None
        if self.device == "cuda" and not usable:
            raise UsageError(
                "--device cuda needs an NVIDIA GPU with its driver, and ctprep's cu12 or cu13 extra; "
                "one of them is missing here. Install it, or use --device cpu."
            )
        return replace(self, device="cuda" if usable else "cpu")

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.device, self.memory_limit)

    def team(self, tasks: int) -> Team:
        """A task on every core, as far as memory allows. Cores that are left over go to the kernels."""
        cores = usable_cores()
        at_once = max(1, min(cores, tasks, usable_memory() // (2 * PROCESS_BYTES)))
        if self.device == "cuda":
            processes = max(1, min(self.workers or count_gpus(), count_gpus(), tasks))
            each = max(1, min(at_once // processes, _THREADS_PER_GPU))
            return Team(processes, each, max(1, cores // (processes * each)))
        processes = max(1, min(self.workers or at_once, tasks))
        return Team(processes, 1, max(1, cores // processes))


def _seconds(given: float | str) -> float:
    with suppress(ValueError, LookupError):
        if 0 < (seconds := parse_timedelta(re.sub(r"mins?$", "m", str(given)))) <= 1e7:
            return float(seconds)
    raise UsageError(f"{given!r} is not a --time-limit. Write it like 90s, 20m or 2h.")
