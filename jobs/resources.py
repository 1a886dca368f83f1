"""How many workers, on which device, with how much memory."""

from dataclasses import dataclass
from importlib.util import find_spec

import psutil
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from ..engine.hardware import PROCESS_BYTES, Hardware, count_gpus
from ..storage.errors import UsageError

_MEMORY_SHARE = 0.8
_THREADS_PER_GPU = 16


@dataclass(frozen=True)
class Team:
    """The workers of a local cluster."""

    processes: int
    cases_each: int
    """How many cases a process works on at once."""
    kernel_threads: int


@dataclass(frozen=True)
class Resources:
    device: str = "cpu"
    workers: int | None = None
    memory_limit: int | None = None
    scheduler: str | None = None

    @staticmethod
    def parse(device: str, workers: int | None, memory_limit: int | str | None, scheduler: str | None) -> "Resources":
        device = device.casefold()
        if device not in ("auto", "cpu", "cuda"):
            raise UsageError(f"{device!r} is not a device. Choose auto, cpu or cuda.")
        if workers is not None and workers < 1:
            raise UsageError(f"--workers must be at least 1, not {workers}.")
        try:
            limit = None if memory_limit is None else parse_bytes(memory_limit)
        except ValueError:
            raise UsageError(f"{memory_limit!r} is not an amount of memory. Write it like 4GB or 700MB.") from None
        if limit is not None and limit < PROCESS_BYTES:
            raise UsageError(
                f"A worker needs at least {PROCESS_BYTES // 10**6}MB. Raise --memory-limit, with its unit."
            )
        if scheduler is None and device != "cpu":
            usable = count_gpus() > 0 and find_spec("dask_cuda") is not None
            if device == "cuda" and not usable:
                raise UsageError(
                    "--device cuda needs an NVIDIA GPU with its driver, and ctprep's cu12 or cu13 extra; "
                    "one of them is missing here. Install it, or use --device cpu."
                )
            device = "cuda" if usable else "cpu"
        return Resources(device, workers, limit, scheduler)

    @property
    def hardware(self) -> Hardware:
        machine = None if self.scheduler else psutil.virtual_memory().total
        return Hardware(self.device, self.memory_limit or machine)

    def team(self, cases: int, peak_bytes: int) -> Team:
        """A case on every core, as far as memory allows. Cores that are left over go to the kernels."""
        fitting = max(1, int(psutil.virtual_memory().available * _MEMORY_SHARE // max(peak_bytes, PROCESS_BYTES)))
        at_once = max(1, min(CPU_COUNT, cases, fitting))
        if self.device == "cuda":
            processes = max(1, min(self.workers or count_gpus(), count_gpus(), cases))
            allowed = self.memory_limit // max(peak_bytes, 1) if self.memory_limit else _THREADS_PER_GPU
            each = max(1, min(at_once // processes, _THREADS_PER_GPU, allowed))
            return Team(processes, each, max(1, CPU_COUNT // (processes * each)))
        processes = max(1, min(self.workers or at_once, cases))
        return Team(processes, 1, max(1, CPU_COUNT // processes))
