"""Imported once by the process that workers are forked from, so that each starts ready to work."""

import gc
import os
import signal
from importlib import import_module

from .heap import keep_freed_memory
from .quick_imports import import_lean

os.environ["OPENBLAS_NUM_THREADS"] = "1"
signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the run itself stops its workers
keep_freed_memory()
gc.disable()
import_lean("nibabel")
import_lean("numba.np.arraymath")
for module in ("distributed.nanny", "...kernels.backend.cpu", "..kinds.prepare"):
    import_module(module, __package__)
import_module("numba.core.registry").cpu_target.target_context.refresh()
gc.freeze()
gc.enable()
