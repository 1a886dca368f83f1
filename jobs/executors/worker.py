"""Run one task on a Dask worker, which it may share with others."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...engine.gpu.memory import is_usable
from ...engine.hardware import CASE_RESOURCES, PROCESS_BYTES, Item, Result
from ...engine.task import Gate, InProcess, TaskSettings, Watchdog
from ...kernels.backend.threads import set_threads
from .heap import KEPT_BYTES, release_freed_memory

MESSAGE, OVERDUE = "ctprep-message", "ctprep-overdue"
"""The topics of the events that workers send."""
_PART_PRIORITY = 10
_LOOK_SECONDS = 0.02


class WorkerDied(Exception):
    def __str__(self) -> str:
        return "it crashes its worker process, even when it runs alone"


_gate, _watchdog = Gate(), Watchdog()


class _OnWorker(InProcess):
    """A task on a Dask worker."""

    def __init__(self, settings: TaskSettings, worker: Any) -> None:
        super().__init__(settings, partial(worker.log_event, MESSAGE))
        self.memory = min(filter(None, [settings.memory, worker.memory_manager.memory_limit]), default=None)
        self._amounts, self._has_seceded = (0, 0), False
        self._warn = partial(worker.log_event, OVERDUE, worker.get_current_task())
        self.callback(self._give_back)
        if settings.seconds:
            _watchdog.watch(self, settings.seconds, self._warn)
            self.callback(_watchdog.forget, self)

    def reserve(self, host_bytes: int, device_bytes: int) -> None:
        self._amounts = host_bytes, device_bytes
        with self._off_the_clock():
            self._give_back(trim=False)
            _gate.take(self, host_bytes, self.memory and max(self.memory - PROCESS_BYTES, 1))
            super().reserve(host_bytes, device_bytes)

    def spread(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """While it waits, this task holds neither a thread nor memory. Its parts go ahead of new cases."""
        if len(items) == 1:
            return [work(items[0])]
        import distributed

        if not self._has_seceded:
            distributed.secede()
            self._has_seceded = True
        self._give_back()
        client, part = distributed.get_client(), partial(_reserving, self._amounts, work)

        def submit(item: Item) -> Any:
            task = partial(on_worker, self.settings, part, item, is_part=True)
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

    def _give_back(self, trim: bool = True) -> None:
        if trim and self._amounts[0] > KEPT_BYTES:
            release_freed_memory()
        if self._on_gpu:
            self._on_gpu.give_back()
        _gate.give(self)

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        left = _watchdog.forget(self) if self.settings.seconds else 0
        try:
            yield
        finally:
            if self.settings.seconds:
                _watchdog.watch(self, left, self._warn)


def _reserving(amounts: tuple[int, int], work: Callable[[Item], Result], item: Item) -> Result:
    CASE_RESOURCES.get().reserve(*amounts)
    return work(item)


def on_worker(settings: TaskSettings, work: Callable[[Item], Result], item: Item, is_part: bool = False) -> Result:
    """Run a task on a Dask worker. If its CUDA context broke, the worker's nanny then starts a new process.

    A part of a case leaves that to a whole case, since its own may be waiting on this worker.
    """
    from distributed import get_worker

    set_threads(settings.kernel_threads)
    task = _OnWorker(settings, worker := get_worker())
    try:
        return task.run(work, item)
    finally:
        if task.avoids_gpu and task.had_context and not is_part and worker.nanny and not is_usable():
            worker.loop.add_callback(_restart, worker, worker.get_current_task())


def in_turn(
    settings: TaskSettings, work: Callable[[Item], Result], items: Sequence[Item]
) -> tuple[list[Result], float]:
    """Run several tasks as one of Dask's. Returns their results, and the seconds that the slowest took."""
    results, slowest = [], 0.0
    for item in items:
        start = time.perf_counter()
        results.append(on_worker(settings, work, item))
        slowest = max(slowest, time.perf_counter() - start)
    return results, slowest


async def _restart(worker: Any, key: str) -> None:
    """Start no other task, and close once the result of `key` has been fetched.

    Were it lost, Dask would run its case on a GPU again, and a case that always breaks one would never end.
    """
    import asyncio

    from distributed import Status

    if worker.status == Status.running:
        worker.status = Status.paused
    while key in worker.state.tasks:
        await asyncio.sleep(_LOOK_SECONDS)
    await worker.close_gracefully(restart=True)
