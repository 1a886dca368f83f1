"""Kernels on the CPU: machine code from the disk cache, called without the GIL, one team to a call.

Numba is imported only to compile what is not yet in the cache, since loading it takes longer than a case does. A pool
of our own, unlike `prange`, is safe to enter from several threads and after a fork, and compiles in a fraction of the
time.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Hashable
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
from llvmlite import binding

from .compiling import cache_key, cached_code
from .threads import get_threads, spread
from .vocabulary import Body

_TEAMS_PER_THREAD = 4
_NUMBA_SETTINGS = ("NUMBA_BOUNDSCHECK", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT")
_PYTHON_SCALARS = {bool: ctypes.c_bool, int: ctypes.c_int64, float: ctypes.c_double}
_RETURNED = (0, -2)
"""Numba's statuses for a function that returned a value, and None."""


class _Kernel:
    """A loaded kernel. By Numba's calling convention it takes places for its result and its error, then the rest."""

    def __init__(self, body: Body, args: tuple[Any, ...], argument_types: Hashable) -> None:
        parameters = [ctypes.c_void_p, ctypes.c_void_p, *_c_types(args)]

        def compile_it() -> tuple[list[Any], bytes]:
            from .native import compile_kernel

            return compile_kernel(body, args, len(parameters))

        key = cache_key(body, _target(), argument_types)
        (entry, result, needs_runtime), code = cached_code("cpu", f"{body.__name__}-{key}", compile_it)
        if needs_runtime:
            from .native import load_runtime

            load_runtime()
        # Each has an engine of its own, because Numba's names for helpers are unique only within one process.
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._function = ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(self._engine.get_function_address(entry))
        self._name, self._result = body.__name__, result and _scalar_type(np.dtype(result))

    def __call__(self, *parameters: Any) -> Any:
        slots = (ctypes.c_int64 * 2)()
        if self._function(at := ctypes.addressof(slots), at + 8, *parameters) not in _RETURNED:
            raise RuntimeError(f"the kernel {self._name} raised an exception")
        return self._result and self._result.from_buffer(slots).value


@cache
def _target() -> str:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    host = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    software = sys.version_info[:2], version("numba"), binding.llvm_version_info, np.__version__
    return f"{host} {software} {[os.environ.get(name) for name in _NUMBA_SETTINGS]}"


def _flatten(value: Any, parameters: list[Any]) -> Hashable:
    """Append an argument to a kernel's parameters as Numba lays it out, and return its type."""
    if (kind := type(value)) in _PYTHON_SCALARS:
        parameters.append(value)
        return kind
    if isinstance(value, np.ndarray):
        flags = value.flags
        parameters += 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        return value.dtype, value.ndim, flags.writeable, "C" if flags.c_contiguous else flags.f_contiguous
    if isinstance(value, tuple):
        return type(value).__name__, *[_flatten(member, parameters) for member in value]
    parameters.append(value.item() if isinstance(value, np.generic) else value)
    return type(value)


def _c_types(value: Any) -> list[Any]:
    """The types of the parameters that `_flatten` appends."""
    if isinstance(value, np.ndarray):
        return [ctypes.c_ssize_t] * (5 + 2 * value.ndim)
    if isinstance(value, tuple):
        return [kind for member in value for kind in _c_types(member)]
    if isinstance(value, np.generic):
        return [_scalar_type(value.dtype)]
    if type(value) not in _PYTHON_SCALARS:
        raise TypeError(f"a CPU kernel cannot take a {type(value).__module__}.{type(value).__name__}")
    return [_PYTHON_SCALARS[type(value)]]


_scalar_type: Callable[[np.dtype[Any]], Any] = np.ctypeslib.as_ctypes_type
_kernels: dict[tuple[Body, Hashable], _Kernel] = {}
_loading = threading.Lock()


def _bind(body: Body, args: tuple[Any, ...]) -> tuple[_Kernel, list[Any]]:
    """The kernel for these arguments' types, and its parameters. They are valid only while the arguments are alive."""
    parameters: list[Any] = []
    key = body, _flatten(args, parameters)
    if (kernel := _kernels.get(key)) is None:
        with _loading:
            kernel = _kernels[key] = _kernels.get(key) or _Kernel(body, args, key[1])
    return kernel, parameters


class Partial:
    """A compiled function with its first arguments laid out once. A call runs on this thread, and may give a number."""

    def __init__(self, body: Body, *first: Any) -> None:
        self._body, self._first, self._kernels = body, first, dict[Hashable, _Kernel]()
        _flatten(first, values := [])
        self._parameters = [kind(value) for kind, value in zip(_c_types(first), values, strict=True)]

    def __call__(self, *rest: Any) -> Any:
        parameters = self._parameters.copy()
        if (kernel := self._kernels.get(types := _flatten(rest, parameters))) is None:
            kernel = self._kernels[types] = _bind(self._body, (*self._first, *rest))[0]
        return kernel(*parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must find its own arrays' addresses."""
        return Partial, (self._body, *self._first)


class Cpu:
    """The `Device` for NumPy arrays."""

    is_gpu = False
    xp: Any = np

    def teams(self, tasks: int) -> int:
        threads = get_threads()
        return 1 if threads == 1 else max(1, min(tasks, threads * _TEAMS_PER_THREAD))

    def launch(self, body: Body, teams: int, *args: Any) -> None:
        kernel, (_, *parameters) = _bind(body, ((0, int(teams)), *args))
        spread(lambda team: kernel(team, *parameters), teams)
