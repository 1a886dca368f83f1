"""How many workers, on which device, with how much memory and time."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ...engine.gpu.choice import choose_device
from ...engine.gpu.install import count_gpus
from ...engine.gpu.memory import BYTES_PER_PROCESS, card_bytes
from ...engine.hardware import PROCESS_BYTES, Hardware
from ...storage.cases import Case
from ...storage.errors import UsageError
from ..arguments import MachineOptions

DEFAULT_SECONDS = 3600.0
_MEMORY_SHARE = 0.9
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _slurm(*names: str) -> int:
    return next((int(value) for name in names if (value := os.environ.get(f"SLURM_{name}", "")).isdigit()), 0)


def usable_cores() -> int:
    from dask.system import CPU_COUNT  # a run of one case needs no Dask, which takes a tenth of a second to load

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
class WorkerCounts:
    """How many workers a local cluster has, and how they share the cores and GPUs."""

    processes: int
    kernel_threads: int
    workers_per_gpu: int


@dataclass(frozen=True)
class Resources:
    device: str = "cpu"
    workers: int | None = None
    memory_limit: int | None = None
    scheduler: str | None = None
    time_limit: float | None = None
    one_worker_per_device: bool = False
    """Unless `workers` is set: one worker for each GPU, or one for all the cores."""

    @staticmethod
    def parse(
        device: str,
        workers: int | None,
        memory_limit: int | str | None,
        scheduler: str | None,
        time_limit: float | str | None = None,
    ) -> "Resources":
        limit = None if memory_limit is None else _bytes(memory_limit)
        if limit is not None and limit < PROCESS_BYTES:
            raise UsageError(
                f"A worker needs at least {PROCESS_BYTES // 10**6}MB. Raise --memory-limit, with its unit."
            )
        return Resources(device, workers, limit, scheduler, None if time_limit is None else _seconds(time_limit))

    @staticmethod
    def of(given: MachineOptions) -> "Resources":
        return Resources.parse(given.device, given.workers, given.memory_limit, given.scheduler, given.time_limit)

    def for_job(self, job: str, cases: Sequence[Case], is_remote: bool = False) -> "tuple[Resources, str]":
        """With `--device auto` settled, and the reason if it was. With `is_remote`, the cases run on other nodes."""
        if self.device != "auto":
            return self, ""
        device, reason = choose_device(job, cases, None if is_remote or self.scheduler else usable_cores)
        return replace(self, device=device), reason

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.device, self.memory_limit)

    def team(self, tasks: int) -> WorkerCounts:
        """A worker for every core, as far as host and GPU memory allow. Cores that are left over go to the kernels."""
        cores, gpus = usable_cores(), count_gpus() if self.device == "cuda" and not self.scheduler else 0
        fitting = min(cores, usable_memory() // (2 * PROCESS_BYTES))
        most = min(tasks, gpus * max(card_bytes() // BYTES_PER_PROCESS, 1)) if gpus else tasks
        processes = max(1, min(self.workers or (gpus if self.one_worker_per_device else fitting), most))
        return WorkerCounts(processes, max(1, cores // processes), -(-processes // gpus) if gpus else 0)


def _bytes(given: int | str) -> int:
    from dask.utils import parse_bytes

    with suppress(ValueError):
        return parse_bytes(given)
    raise UsageError(f"{given!r} is not an amount of memory. Write it like 4GB or 700MB.")


def _seconds(given: float | str) -> float:
    from dask.utils import parse_timedelta

    with suppress(ValueError, LookupError):
        if 0 < (seconds := parse_timedelta(re.sub(r"mins?$", "m", str(given)))) <= 1e7:
            return float(seconds)
    raise UsageError(f"{given!r} is not a --time-limit. Write it like 90s, 20m or 2h.")
