"""Run one function over many cases on Dask. Only paths and records travel, never voxels."""

import importlib
import logging
import multiprocessing
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from itertools import islice
from multiprocessing import forkserver
from typing import Any, TypeVar

import dask.config

from ..kernels import set_threads
from ..storage.errors import UsageError
from .display import Display
from .resources import Resources, Team

Item = TypeVar("Item")
Result = TypeVar("Result")

_COMPILING = "ctprep-compiling"
_QUEUED_PER_THREAD = 2
_LOCAL_SETTINGS = {
    "distributed.scheduler.allowed-failures": 1,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.nanny.pre-spawn-environ": {},
}


class WorkerDied(Exception):
    pass


class Runner(ExitStack):
    """A cluster that starts on first use. A lone case needs none, and runs in this process."""

    def __init__(self, resources: Resources, display: Display) -> None:
        super().__init__()
        self._resources, self._display = resources, display
        self._client: Any = None
        self._kernel_threads = 1
        self._team: Team | None = None
        self._running = self.enter_context(ExitStack())

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], peak_bytes: int = 0
    ) -> Iterator[tuple[Item, Result | Exception]]:
        """Yield each item with its result, or with what stopped it, as they finish."""
        resources = self._resources
        if not items:
            return
        if len(items) == 1 and not (self._client or resources.scheduler or resources.memory_limit):
            with _on_compiling(self._display.compiling):
                yield items[0], work(items[0])
            return
        self._ensure(resources.team(len(items), peak_bytes))
        distributed = importlib.import_module("distributed")
        waiting, running, finished = iter(items), {}, distributed.as_completed(loop=self._client.loop)

        def submit(count: int) -> None:
            for item in islice(waiting, count):
                task = partial(_on_worker, self._kernel_threads, work, item)
                future = self._client.submit(task, key=f"ctprep-{uuid.uuid4().hex}")
                running[future.key] = item
                finished.add(future)

        slots = 0
        while True:
            if len(running) <= slots:  # a user's cluster can grow
                slots = max(sum(self._client.nthreads().values()), 1)
                submit(_QUEUED_PER_THREAD * slots - len(running))
            if not running:
                return
            future = next(finished)
            item = running.pop(future.key)
            submit(1)
            try:
                result = future.result()
            except distributed.KilledWorker:
                result = WorkerDied("its worker process died twice, perhaps for lack of memory")
            except Exception as error:
                result = error
            future.release()
            yield item, result

    def _ensure(self, team: Team) -> None:
        """Keep the cluster that is running, unless this step needs a local one of another size."""
        if self._client and (self._resources.scheduler or team == self._team):
            return
        self._running.close()
        if self._resources.scheduler:
            target = self._resources.scheduler
        else:
            target = self._running.enter_context(_local_cluster(self._resources, team))
            self._team, self._kernel_threads = team, team.kernel_threads
        try:
            client = importlib.import_module("distributed").Client(target, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"No Dask scheduler answers at {target} ({error}). Check --scheduler.") from None
        self._running.callback(client.close)
        client.subscribe_topic(_COMPILING, lambda _: self._display.compiling())
        self._client = client


@contextmanager
def _local_cluster(resources: Resources, team: Team) -> Iterator[Any]:
    on_gpu = resources.device == "cuda"
    if not on_gpu:  # the fork server loads our libraries while this process loads Dask's
        multiprocessing.set_forkserver_preload([f"{__package__}.preload"])
        forkserver.ensure_running()
    distributed = importlib.import_module("distributed")
    settings = {
        **_LOCAL_SETTINGS,
        "distributed.worker.multiprocessing-method": "spawn" if on_gpu else "forkserver",
    }
    start = importlib.import_module("dask_cuda").LocalCUDACluster if on_gpu else distributed.LocalCluster
    with (
        dask.config.set(settings),
        _main_left_alone(),
        tempfile.TemporaryDirectory(prefix="ctprep-") as scratch,
        start(
            n_workers=team.processes,
            threads_per_worker=team.cases_each,
            memory_limit=resources.memory_limit or 0,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=scratch,
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


@contextmanager
def _main_left_alone() -> Iterator[None]:
    """Keep workers from running the user's script again, so that it needs no `__main__` guard."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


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


def _on_worker(kernel_threads: int, work: Callable[[Item], Result], item: Item) -> Result:
    set_threads(kernel_threads)
    worker = importlib.import_module("distributed").get_worker()
    with _on_compiling(lambda: worker.log_event(_COMPILING, {})):
        return work(item)
