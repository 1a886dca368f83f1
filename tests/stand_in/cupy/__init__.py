"""A stand-in for CuPy over host memory, so that the whole GPU path runs on a machine without a GPU.

It is as strict as CuPy about mixing host and device arrays, and offers only what CuPy has. It also counts what a GPU
would be slowed by: `counts` holds launches, waits for the device, and the bytes copied each way.
"""

from . import cuda
from .arrays import FUNCTIONS, asarray, counts, ndarray
from .cuda import get_default_memory_pool, get_default_pinned_memory_pool

__all__ = ["asarray", "counts", "cuda", "get_default_memory_pool", "get_default_pinned_memory_pool", "ndarray"]

globals().update(FUNCTIONS)
