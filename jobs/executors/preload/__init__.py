"""The process that workers are forked from imports `cpu` or `cuda`, so that each worker starts ready to work."""

import gc
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from ..heap import keep_freed_memory
from ..quick_imports import import_without_extras


@contextmanager
def preloading() -> Iterator[None]:
    """Set this process up and load what every worker needs. The block adds to that."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the run itself stops its workers
    keep_freed_memory()
    gc.disable()
    import_without_extras("nibabel")
    import_without_extras("dask")
    yield
    for module in ("distributed.nanny", "...kinds.prepare"):
        import_module(module, __package__)
    gc.freeze()
    gc.enable()
