"""Imported once by the process that workers are forked from, so that each starts ready to work."""

import gc
import os
import signal
from importlib import import_module

from .heap import keep_freed_memory

os.environ["OPENBLAS_NUM_THREADS"] = "1"
signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the run itself stops its workers
keep_freed_memory()
gc.disable()
for module in (
    "distributed.nanny",
    ".worker",
    "..engine.prepare.kind",
    "..kernels.cpu",
    "..storage.dicom.headers",
    ".preparing",
):
    import_module(module, __package__)
import_module("numba.core.registry").cpu_target.target_context.refresh()
gc.freeze()
gc.enable()
