"""A Dask or Dask-CUDA cluster on this machine, listening on loopback only."""

import importlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from typing import Any

import dask.config

from .fork_server import process_scratch, start_fork_server
from .resources import Resources, Team

_SETTINGS = {
    "distributed.admin.low-level-log-length": 100,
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
def local_cluster(resources: Resources, team: Team) -> Iterator[Any]:
    on_gpu = resources.device == "cuda"
    if not on_gpu:
        start_fork_server()
    distributed = importlib.import_module("distributed")
    settings = {**_SETTINGS, "distributed.worker.multiprocessing-method": "spawn" if on_gpu else "forkserver"}
    start = importlib.import_module("dask_cuda").LocalCUDACluster if on_gpu else distributed.LocalCluster
    with (
        importlib.import_module("distributed.utils").silence_logging_cmgr(logging.CRITICAL),
        _main_left_alone(),
        tempfile.TemporaryDirectory(dir=process_scratch(), ignore_cleanup_errors=True) as scratch,
        dask.config.set({**settings, "temporary-directory": scratch}),
    ):
        try:
            cluster = start(
                n_workers=team.processes,
                threads_per_worker=team.cases_each,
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
