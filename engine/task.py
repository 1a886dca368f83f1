"""What surrounds one running case: its memory and time limits, its scratch folder and its GPU."""

import faulthandler
import os
import shutil
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..kernels.backend.compiling import on_compiling
from ..kernels.backend.device import GpuError, get_device, is_gpu_error
from .gpu.install import count_gpus
from .gpu.memory import Reservation, free_pool
from .hardware import CASE_RESOURCES, CaseResources, Item, Result, one_blas_thread

_COMPILING = "Compiling kernels for this machine. Later runs load them from disk."
_GRACE_SECONDS = 1


@dataclass(frozen=True)
class TaskSettings:
    """The threads, scratch folder, time limit and memory limit of every task of a run."""

    kernel_threads: int = 1
    scratch: Path | None = None
    seconds: float | None = None
    memory: int | None = None
    workers_per_gpu: int = 0
    """Zero if the run is on the CPU."""


class Gate:
    """Shares one process's memory among its tasks. They pass in the order of asking, so a large one is not starved."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._held: dict[object, int] = {}

    def take(self, holder: object, amount: int, limit: int | None) -> None:
        def fits() -> bool:
            return not self._held or not limit or amount + sum(self._held.values()) <= limit

        self.give(holder)
        with self._changed:
            self._waiting.append(holder)
            self._changed.wait_for(lambda: self._waiting[0] is holder and fits())
            self._held[self._waiting.popleft()] = amount
            self._changed.notify_all()

    def give(self, holder: object) -> None:
        with self._changed:
            self._held.pop(holder, None)
            self._changed.notify_all()


class Watchdog:
    """Ends this process when a task overruns. No thread can be stopped from outside, and this needs no GIL."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._timers: dict[object, tuple[float, threading.Timer]] = {}
        self._nowhere = 0

    def watch(self, holder: object, seconds: float, warn: Callable[[], object]) -> None:
        timer = threading.Timer(seconds, warn)
        timer.daemon = True
        timer.start()
        with self._lock:
            self._timers[holder] = time.monotonic() + seconds, timer
            self._arm()

    def forget(self, holder: object) -> float:
        """Return the seconds that were left."""
        with self._lock:
            deadline, timer = self._timers.pop(holder)
            timer.cancel()
            self._arm()
        return max(deadline - time.monotonic(), 0)

    def _arm(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        if self._timers:
            self._nowhere = self._nowhere or os.open(os.devnull, os.O_WRONLY)
            left = max(min(deadline for deadline, _ in self._timers.values()) - time.monotonic(), 0)
            faulthandler.dump_traceback_later(left + _GRACE_SECONDS, file=self._nowhere, exit=True)


class InProcess(CaseResources, ExitStack):
    """A task in the user's own process."""

    def __init__(self, settings: TaskSettings, tell: Callable[[str], object]) -> None:
        super().__init__()
        self.settings, self.memory, self._tell = settings, settings.memory, tell
        self._on_gpu: Reservation | None = None
        self.had_context = False
        """Whether CUDA started in this process. If it did not, it would not in a new process either."""

    def reserve(self, host_bytes: int, device_bytes: int) -> None:
        if self._on_gpu:
            self._on_gpu.take(0 if self.avoids_gpu else device_bytes)

    def scratch(self) -> Path | None:
        if self.settings.scratch is None:
            return None
        folder = self.settings.scratch / uuid.uuid4().hex
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def run(self, work: Callable[[Item], Result], item: Item) -> Result:
        """A CUDA error or a full card says nothing about the case, so it is tried once more, on the CPU."""
        with self, on_compiling(partial(self._tell, _COMPILING)):
            self.callback(CASE_RESOURCES.reset, CASE_RESOURCES.set(self))
            if not self.settings.workers_per_gpu:
                return work(item)
            try:
                count_gpus()
                self._on_gpu = Reservation(self.settings.workers_per_gpu)
                self.device_memory = self._on_gpu.budget
                self.callback(self._on_gpu.give_back)
                with _stream():
                    self.had_context = True
                    return work(item)
            except Exception as error:
                if not is_gpu_error(error):
                    raise
                cause = "its memory was full" if isinstance(error, MemoryError) else str(error)
            self._tell(f"A case is being done again on the CPU, after an error on the GPU: {cause}")
            self.avoids_gpu = True
            free_pool()
            try:
                return work(item)
            except Exception as error:  # a slab has its device already, so its whole case must start again
                raise GpuError(cause) if is_gpu_error(error) else error from None


_own = threading.local()


def _stream() -> AbstractContextManager[Any]:
    """A CUDA stream for each thread, so that the cases of a worker with several threads do not wait for each other."""
    if not hasattr(_own, "stream"):
        _own.stream = get_device("cuda").xp.cuda.Stream(non_blocking=True)
    return _own.stream


def in_process(
    settings: TaskSettings, work: Callable[[Item], Result], item: Item, tell: Callable[[str], object]
) -> Result:
    """Run a task here. `tell` is given messages for the user."""
    with one_blas_thread():
        return InProcess(settings, tell).run(work, item)
