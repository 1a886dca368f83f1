"""What compiling for the CPU and for CUDA share: the key of a compiled kernel, and telling the user about the wait."""

import hashlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_listeners: list[Callable[[], object]] = []


def cache_key(target: str, argument_types: Hashable) -> str:
    """Changes with the hardware, the argument types or any kernel's source, since kernels share helpers."""
    return hashlib.sha256(f"{target}{argument_types}{_sources()}".encode()).hexdigest()[:16]


@cache
def _sources() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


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
