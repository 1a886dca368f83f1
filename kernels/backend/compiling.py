"""What compiling for the CPU and for CUDA share: the disk cache, and telling the user about the wait."""

import hashlib
import json
import os
import uuid
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from .vocabulary import Body

_listeners: list[Callable[[], object]] = []


def cache_key(body: Body, target: str, argument_types: Hashable) -> str:
    """Changes with the hardware, the argument types, or the source of anything that the kernel uses."""
    return hashlib.sha256(f"{target}{argument_types}{_backend()}{_ingredients(body)}".encode()).hexdigest()[:16]


@cache
def _backend() -> list[str]:
    return [_digest(str(file)) for file in sorted(Path(__file__).parent.glob("*.py"))]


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


def cached_code(device: str, name: str, compile_it: Callable[[], tuple[Any, bytes]]) -> tuple[Any, bytes]:
    """A kernel's description, as JSON, and its machine code: from the disk if they are there and whole."""
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(home, "ctprep", device, name)
    with suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == _checksum(content):
            description, _, code = content.partition(b"\n")
            return json.loads(description), code
    for listener in list(_listeners):
        listener()
    description, code = compile_it()
    content, temporary = json.dumps(description).encode() + b"\n" + code, path.with_name(uuid.uuid4().hex)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(_checksum(content) + b"\n" + content)
        temporary.replace(path)
    except OSError:
        warnings.warn(
            "ctprep found no writable folder for compiled kernels and will compile them on every run. "
            "Set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
    return description, code


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
