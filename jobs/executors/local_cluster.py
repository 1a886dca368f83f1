"""A Dask or Dask-CUDA cluster on this machine, listening on loopback only."""

import copy
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from typing import Any

from ...engine.gpu.install import count_gpus
from .fork_server import process_scratch, start_fork_server
from .resources import Resources, WorkerCounts

_SETTINGS = {
    "distributed.admin.low-level-log-length": 100,
    "distributed.admin.tick.interval": "1s",  # it only measures the event loop's lag, for a dashboard
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.allowed-failures": 0,
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.nanny.pre-spawn-environ": {},
}


@contextmanager
def local_cluster(resources: Resources, team: WorkerCounts) -> Iterator[Any]:
    start_fork_server(resources.device)
    import dask.config
    from distributed import LocalCluster, utils

    utils._forkserver_preload_set = True  # or Dask would import pandas, for a fork server that is running already
    settings = {**_SETTINGS, "distributed.worker.multiprocessing-method": "forkserver"}
    start: Any = gpu_cluster_type() if resources.device == "cuda" else LocalCluster
    with (
        utils.silence_logging_cmgr(logging.CRITICAL),
        _main_left_alone(),
        tempfile.TemporaryDirectory(dir=process_scratch(), ignore_cleanup_errors=True) as scratch,
        dask.config.set({**settings, "temporary-directory": scratch}),
    ):
        try:
            cluster = start(
                n_workers=team.processes,
                threads_per_worker=1,
                memory_limit=resources.memory_limit or 0,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                local_directory=scratch,
                silence_logs=logging.CRITICAL,
            )
        except RuntimeError as error:
            raise ChildProcessError(f"the workers could not be started ({error.__cause__ or error})") from None
        with cluster:
            try:
                yield cluster
            finally:
                _kill_workers(cluster)


def gpu_cluster_type() -> Any:
    """Dask-CUDA's cluster, with any number of workers. It starts only one for each GPU, and one core cannot feed it."""
    from dask_cuda import LocalCUDACluster  # pyright: ignore[reportMissingImports]

    gpus = count_gpus()

    class SharedGpuCluster(LocalCUDACluster):
        def new_worker_spec(self) -> dict[str, Any]:
            if len(specs := list(self.worker_spec.values())) >= gpus:
                return {f"shared-{len(specs)}": copy.deepcopy(specs[len(specs) % gpus])}
            new = super().new_worker_spec()
            for spec in new.values():  # it would bind the workers to the GPU's socket, and leave other cores idle
                spec["options"]["plugins"] = {
                    p for p in spec["options"]["plugins"] if type(p).__name__ != "CPUAffinity"
                }
            return new

    return SharedGpuCluster


def check_alive(cluster: Any) -> None:
    if all(nanny.status.name in ("closed", "failed") for nanny in list(cluster.workers.values())):
        raise ChildProcessError("every worker has died, and none could be started again")


def _kill_workers(cluster: Any) -> None:
    """They hold nothing worth waiting for: a case is either committed or not there."""
    for nanny in list(cluster.workers.values()):
        nanny.close_gracefully()  # or it would start another
        with suppress(ProcessLookupError, TypeError):
            os.kill(nanny.pid, signal.SIGKILL)


@contextmanager
def _main_left_alone() -> Iterator[None]:
    """Keep workers from running the user's script again, so that it needs no `__main__` guard."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
