"""Run one function over many cases on Dask. Only paths and records travel, never voxels."""

import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from heapq import nlargest
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from ...engine.hardware import PROCESS_BYTES, Item, Result
from ...engine.task import TaskSettings, in_process
from ...storage.errors import UsageError
from ..progress import Display
from .local_cluster import check_alive, local_cluster
from .resources import DEFAULT_SECONDS, Resources, WorkerCounts, usable_cores, usable_memory
from .worker import MESSAGE, OVERDUE, WorkerDied, in_turn

_QUEUED_PER_THREAD = 2
_LOOK_SECONDS = 0.5
_GROUP_SECONDS, _LARGEST_GROUP = 0.25, 8
"""Dask's own work on a task is a third of a tiny case's, so quick items go in groups that take up to this long."""
_CONNECT_SECONDS = 10


class Runner(ExitStack):
    """Runs tasks on a Dask cluster, which it starts or connects to on first use."""

    def __init__(self, resources: Resources, display: Display, scratch: Path | None = None) -> None:
        super().__init__()
        self.is_lone = False
        """Set for a run of one case. A crash can hurt no other case then, so it runs in this process."""
        self.memory = None if resources.scheduler else usable_memory()
        """In bytes, for all workers together, if they are on this machine."""
        self.display, self._scratch = display, scratch
        self._events: SimpleQueue[tuple[str, bool]] = SimpleQueue()
        """The key of each task that has ended, and whether it ran out of time."""
        self._running = self.enter_context(ExitStack())
        self._configure(resources)

    def use(self, resources: Resources) -> None:
        """Run later tasks with these resources. The running cluster is kept only if they are unchanged."""
        if resources != self._resources:
            self._running.close()
            self._configure(resources)

    def _configure(self, resources: Resources) -> None:
        seconds, memory = resources.time_limit or DEFAULT_SECONDS, resources.memory_limit or self.memory
        self._resources = resources
        self._settings = TaskSettings(1, self._scratch, seconds, memory, int(resources.device == "cuda"))
        self._client: Any = None
        self._team: WorkerCounts | None = None

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], peaks: Sequence[int] = (), splits: bool = False
    ) -> Iterator[tuple[Item, Result | Exception]]:
        """Start the items in order, and yield each with its result or with what stopped it.

        `peaks` predicts each one's memory. With `splits`, some will be split into slabs for other workers.
        """
        resources = self._resources
        if self.is_lone and not (self._client or resources.scheduler or resources.memory_limit or resources.time_limit):
            yield from ((item, in_process(self._settings, work, item, self.display.once)) for item in items)
        elif items:
            self._ensure(resources.team(max(len(items), splits * (resources.workers or usable_cores()))))
            may_group = bool(self._team) and resources.device == "cpu" and not splits
            yield from self._without_blame(work, list(zip(items, peaks or [0] * len(items), strict=True)), may_group)

    def _without_blame(
        self, work: Callable[[Item], Result], tasks: list[tuple[Item, int]], may_group: bool
    ) -> Iterator[tuple[Item, Result | Exception]]:
        """A dying worker takes innocent tasks with it. They run again, and only one that dies alone is blamed."""
        for alone in (False, False, True, True):
            suspects = []
            for task, result in self._stream(work, deque(tasks), alone, may_group):
                suspects.append(task) if isinstance(result, WorkerDied) else (yield task[0], result)
            tasks, may_group = suspects, False
        yield from ((item, WorkerDied()) for item, _ in tasks)

    def _stream(
        self, work: Callable[[Item], Result], waiting: deque[tuple[Item, int]], alone: bool, may_group: bool
    ) -> Iterator[tuple[tuple[Item, int], Result | Exception]]:
        """If anything stops a group, all its members count as having lost their worker, and so run again singly."""
        running: dict[str, tuple[Any, list[tuple[Item, int]]]] = {}
        slots, lately = self._slots() if waiting else 0, deque([_GROUP_SECONDS], _LARGEST_GROUP)
        while waiting or running:
            self.display.stop_if_cancelled()
            while waiting and len(running) < (1 if alone else _QUEUED_PER_THREAD * slots):
                most = min(_LARGEST_GROUP, len(waiting) // (_QUEUED_PER_THREAD * slots)) if may_group else 1
                group = list(islice(waiting, max(1, min(most, int(_GROUP_SECONDS / max(lately))))))
                groups = [group, *(own for _, own in running.values())]
                if running and not self._fit([max(peak for _, peak in own) for own in groups], slots):
                    break
                call = partial(in_turn, self._settings, work, [waiting.popleft()[0] for _ in group])
                key = f"ctprep-{uuid.uuid4().hex}"
                running[key] = self._client.submit(call, key=key), group
                running[key][0].add_done_callback(lambda future: self._events.put((future.key, False)))
            try:
                key, is_overdue = self._events.get(timeout=_LOOK_SECONDS)
            except Empty:
                key, is_overdue = "", False
            if not key or len(waiting) % 32 == 1:  # a cluster can grow, or die
                slots = self._slots()
            if key in running:
                future, group = running.pop(key)
                if isinstance(result := self._result(future, is_overdue), Exception):
                    yield from ((task, WorkerDied() if len(group) > 1 else result) for task in group)
                else:
                    lately.append(result[1])
                    yield from zip(group, result[0], strict=True)

    def _slots(self) -> int:
        if self._team:
            check_alive(self._client.cluster)
            return self._team.processes
        if self._client.status != "running":
            raise ConnectionError(f"the Dask scheduler at {self._resources.scheduler} has gone")
        if not (threads := sum(self._client.nthreads().values())):
            self.display.once("Waiting for workers to join the Dask cluster.")
        return max(threads, 1)

    def _fit(self, peaks: list[int], slots: int) -> bool:
        """Whether this machine holds the largest of these tasks at once. Each worker also guards its own limit."""
        if self.memory is None or self._team is None:
            return True
        voxels = sum(max(peak - PROCESS_BYTES, 0) for peak in nlargest(slots, peaks))
        return voxels + self._team.processes * PROCESS_BYTES <= self.memory

    def _result(self, future: Any, is_overdue: bool) -> Any:
        from distributed import KilledWorker

        try:
            if is_overdue:
                future.cancel()
                return TimeoutError(f"it was stopped after the time limit of {self._settings.seconds:g} s")
            return future.result()
        except KilledWorker:
            return WorkerDied()
        except Exception as error:
            self._slots()
            return error
        finally:
            future.release()

    def _ensure(self, team: WorkerCounts) -> None:
        """Keep the cluster that is running, unless this step needs a local one of another size."""
        if self._client and (self._resources.scheduler or team == self._team):
            return
        self._running.close()
        if not (target := self._resources.scheduler):
            target = self._running.enter_context(local_cluster(self._resources, team))
            self._team = team
            self._settings = replace(
                self._settings, kernel_threads=team.kernel_threads, workers_per_gpu=team.workers_per_gpu
            )
        from distributed import Client  # after the fork server has started, so that both load Dask at once

        try:
            client = Client(target, set_as_default=False, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise UsageError(f"No Dask scheduler answers at {target} ({error}). Check --scheduler.") from None
        self._running.callback(client.close)
        client.subscribe_topic(MESSAGE, lambda event: self.display.once(event[1]))
        client.subscribe_topic(OVERDUE, lambda event: self._events.put((event[1], True)))
        self._client = client
