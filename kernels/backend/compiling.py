"""What compiling for the CPU and for CUDA share: the key of a compiled kernel, and telling the user about the wait."""

import hashlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType

import numpy as np

from .vocabulary import Body

_listeners: list[Callable[[], object]] = []


def cache_key(body: Body, target: str, argument_types: Hashable) -> str:
    """Changes with the hardware, the argument types, or the source of anything that the kernel uses."""
    backend = [_digest(str(file)) for file in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(f"{target}{argument_types}{backend}{_ingredients(body)}".encode()).hexdigest()[:16]


@cache
def _ingredients(function: Body) -> str:
    """A digest of a function's file, the constants that it names, and the same of each function that it calls."""
    parts = [function.__name__, _digest(function.__code__.co_filename)]
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, FunctionType):
            parts.append(_ingredients(value))
        elif isinstance(value, np.ndarray | np.generic | int | float | tuple):
            parts.append(repr(value.tolist() if isinstance(value, np.ndarray) else value))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


@contextmanager
def on_compiling(listener: Callable[[], object]) -> Iterator[None]:
    """Within this block, call `listener` whenever a kernel is not in the cache and has to be compiled."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announce_compiling() -> None:
    for listener in list(_listeners):
        listener()


def warn_of_no_cache() -> None:
    warnings.warn(
        "ctprep found no writable folder for compiled kernels and will compile them on every run. "
        "Set NUMBA_CACHE_DIR to a writable folder.",
        stacklevel=1,
    )
