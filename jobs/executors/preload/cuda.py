"""Load CuPy and Dask-CUDA for workers on a GPU. Nothing here may start CUDA, which does not survive a fork."""

from contextlib import suppress
from importlib import import_module

from . import preloading

with preloading(), suppress(Exception):  # the run itself explains a broken install
    import dask_cuda  # noqa: F401  # pyright: ignore[reportMissingImports]

    from ....kernels.backend import cuda  # noqa: F401

    import_module("cupyx.scipy.special")  # CuPy loads it for its first arithmetic: a fifth of a second in each worker
