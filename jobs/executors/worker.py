"""What surrounds a task where it runs: its memory, its time, its scratch folder and its GPU stream."""

import faulthandler
import importlib
import logging
import os
import shutil
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...engine.hardware import PROCESS_BYTES, SITE, Item, Result, Site, count_gpus, one_blas_thread
from ...kernels import set_threads
from .heap import KEPT_BYTES, release_freed_memory

COMPILING, OVERDUE = "ctprep-compiling", "ctprep-overdue"
_GRACE_SECONDS = 1
_DEVICE_SHARE = 0.85
_PART_PRIORITY = 10


class WorkerDied(Exception):
    def __str__(self) -> str:
        return "it crashes its worker process, even when it runs alone"


@dataclass(frozen=True)
class TaskSettings:
    """What every task of a run is given."""

    kernel_threads: int = 1
    scratch: Path | None = None
    seconds: float | None = None
    memory: int | None = None
    may_use_gpu: bool = False


class Gate:
    """The memory of one process. Tasks pass in the order of asking, so that a large one is not starved."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._held: dict[object, tuple[int, ...]] = {}

    def take(self, holder: object, amounts: tuple[int, ...], limits: tuple[int | None, ...]) -> None:
        def fits() -> bool:
            totals = map(sum, zip(amounts, *self._held.values(), strict=True))
            return not self._held or all(total <= (limit or total) for total, limit in zip(totals, limits, strict=True))

        self.give(holder)
        with self._changed:
            self._waiting.append(holder)
            self._changed.wait_for(lambda: self._waiting[0] is holder and fits())
            self._held[self._waiting.popleft()] = amounts
            self._changed.notify_all()

    def give(self, holder: object) -> None:
        with self._changed:
            self._held.pop(holder, None)
            self._changed.notify_all()


class _Watchdog:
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


_gate, _watchdog = Gate(), _Watchdog()


class _Lone(Site, ExitStack):
    """A task in the user's own process."""

    def __init__(self, terms: TaskSettings) -> None:
        super().__init__()
        self.terms, self.memory = terms, terms.memory
        if terms.may_use_gpu and count_gpus():
            cuda = importlib.import_module("cupy").cuda
            self.device_memory = int(_DEVICE_SHARE * cuda.runtime.memGetInfo()[1])

    def scratch(self) -> Path | None:
        if self.terms.scratch is None:
            return None
        folder = self.terms.scratch / uuid.uuid4().hex
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def run(self, work: Callable[[Item], Result], item: Item, on_compiling: Callable[[], object]) -> Result:
        with self, _on_compiling(on_compiling), _stream() if self.device_memory else nullcontext():
            self.callback(SITE.reset, SITE.set(self))
            return work(item)


class _OnWorker(_Lone):
    def __init__(self, terms: TaskSettings, worker: Any) -> None:
        super().__init__(terms)
        self.memory = min(filter(None, [terms.memory, worker.memory_manager.memory_limit]), default=None)
        self._amounts, self._has_seceded = (0, 0), False
        self._warn = partial(worker.log_event, OVERDUE, worker.get_current_task())
        self.callback(self._give_back)
        if terms.seconds:
            _watchdog.watch(self, terms.seconds, self._warn)
            self.callback(_watchdog.forget, self)

    def reserve(self, host_bytes: int, device_bytes: int) -> None:
        self._amounts = host_bytes, device_bytes
        with self._off_the_clock():
            _gate.take(self, self._amounts, (self.memory and max(self.memory - PROCESS_BYTES, 1), self.device_memory))

    def spread(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """While it waits, this task holds neither a thread nor memory. Its parts go ahead of new cases."""
        if len(items) == 1:
            return [work(items[0])]
        distributed = importlib.import_module("distributed")
        if not self._has_seceded:
            distributed.secede()
            self._has_seceded = True
        self._give_back()
        client, part = distributed.get_client(), partial(_reserving, self._amounts, work)

        def submit(item: Item) -> Any:
            task = partial(on_worker, self.terms, part, item)
            return client.submit(task, key=f"slab-{uuid.uuid4().hex}", priority=_PART_PRIORITY)

        futures, results = list(map(submit, items)), []
        try:
            distributed.wait(futures)
            for future, item in zip(futures, items, strict=True):
                died = future.status == "error" and isinstance(future.exception(), distributed.KilledWorker)
                results.append((submit(item) if died else future).result())
        except distributed.KilledWorker:
            raise WorkerDied from None
        finally:
            client.cancel(futures)
        self.reserve(*self._amounts)
        return results

    def _give_back(self) -> None:
        if self._amounts[0] > KEPT_BYTES:
            release_freed_memory()
        _gate.give(self)

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        left = _watchdog.forget(self) if self.terms.seconds else 0
        try:
            yield
        finally:
            if self.terms.seconds:
                _watchdog.watch(self, left, self._warn)


def _reserving(amounts: tuple[int, int], work: Callable[[Item], Result], item: Item) -> Result:
    SITE.get().reserve(*amounts)
    return work(item)


_own = threading.local()


def _stream() -> AbstractContextManager[Any]:
    """A stream for each thread, so that one case's copies and kernels overlap with another's, and with decoding."""
    if not hasattr(_own, "stream"):
        _own.stream = importlib.import_module("cupy").cuda.Stream(non_blocking=True)
    return _own.stream


@contextmanager
def _on_compiling(notify: Callable[[], object]) -> Iterator[None]:
    def intercept(_: logging.LogRecord) -> bool:
        notify()
        return False

    log = logging.getLogger("ctprep.kernels")
    log.setLevel(logging.INFO)
    log.addFilter(intercept)
    try:
        yield
    finally:
        log.removeFilter(intercept)


def in_process(
    terms: TaskSettings, work: Callable[[Item], Result], item: Item, on_compiling: Callable[[], object]
) -> Result:
    with one_blas_thread():
        return _Lone(terms).run(work, item, on_compiling)


def on_worker(terms: TaskSettings, work: Callable[[Item], Result], item: Item) -> Result:
    set_threads(terms.kernel_threads)
    worker = importlib.import_module("distributed").get_worker()
    return _OnWorker(terms, worker).run(work, item, partial(worker.log_event, COMPILING, {}))
