"""Imported once by the process that workers are forked from, so that each starts ready to work."""

import gc
import os
import signal
from importlib import import_module

os.environ["OPENBLAS_NUM_THREADS"] = "1"
signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the run itself stops its workers
gc.disable()
for module in ("distributed.nanny", ".worker", "..engine.prepare.kind", "..kernels.cpu"):
    import_module(module, __package__)
import_module("numba.core.registry").cpu_target.target_context.refresh()
gc.freeze()
gc.enable()
