"""Compile each kernel once for each set of argument types, and keep the result on disk."""

import hashlib
import logging
import threading
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from numba.core import event

from .vocabulary import Body, translate

log = logging.getLogger("ctprep.kernels")


class Compiler:
    """One device's compiled kernels.

    Every specialisation gets a cache file of its own, named after the argument types, the target and all
    kernel sources. Numba's shared index is not safe against processes that compile at once, and does not
    notice a change in a helper's file.
    """

    def __init__(
        self,
        target: str,
        primitives: dict[Body, Any],
        compile_helper: Callable[[Body], Any],
        compile_kernel: Callable[[Body, bool], Any],
    ) -> None:
        self._target = target
        self._helpers = dict(primitives)
        self._compile_helper = compile_helper
        self._compile_kernel = compile_kernel
        self._lock = threading.Lock()
        self.kernels: dict[tuple[Body, Hashable], Any] = {}

    def translate(self, body: Body) -> FunctionType:
        return translate(body, self._helpers, self._compile_helper)

    def get(self, body: Body, args: tuple[Any, ...]) -> Any:
        key = (body, _types(args))
        with self._lock:
            if key not in self.kernels:
                function = self.translate(body)
                identity = f"{self._target}{key[1]}{_sources()}"
                function.__qualname__ += "_" + hashlib.sha256(identity.encode()).hexdigest()[:16]
                try:
                    self.kernels[key] = self._compile_kernel(function, True)
                except RuntimeError:
                    warnings.warn(
                        "ctprep found no writable folder for compiled kernels and will compile them on "
                        "every run. Set NUMBA_CACHE_DIR to a writable folder.",
                        stacklevel=1,
                    )
                    self.kernels[key] = self._compile_kernel(function, False)
            return self.kernels[key]


def _types(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_types, value))
    if hasattr(value, "dtype"):
        return value.dtype.str, value.ndim, getattr(value.flags, "writeable", True)
    return type(value).__name__


@cache
def _sources() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _Announcer(event.Listener):
    def on_start(self, event: Any) -> None:
        function = event.data["dispatcher"].py_func
        if function.__module__.startswith("ctprep.kernels"):
            log.info("compiling %s", function.__name__)

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
