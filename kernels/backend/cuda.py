"""Kernels on CUDA: compiled code from the disk cache, launched through CuPy. A team is a block of threads.

A launch takes no lock and only queues work. Numba is imported only to compile what is not yet in the cache.
"""

from functools import cache
from importlib.metadata import version
from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from .compiling import cache_key, cached_code
from .vocabulary import ArgumentType, Array, Body

LANES = 64
MAX_TEAMS = 4096
"""With `LANES`, about as many threads as the largest cards hold at once."""


class Cuda:
    """The `Device` for CuPy arrays."""

    is_gpu = True
    xp: Any = cupy

    def teams(self, tasks: int) -> int:
        return max(1, min(tasks, MAX_TEAMS))

    def launch(self, body: Body, teams: int, *args: Any) -> None:
        parameters: list[Any] = []
        argument_types = flatten(args, parameters)
        _function(body, argument_types, cupy.cuda.get_device_id())((teams,), (LANES,), parameters)


def flatten(value: Any, parameters: list[Any]) -> ArgumentType:
    """Append an argument to a CUDA kernel's parameters, and return its type.

    An array becomes its address and the length of each axis, and a tuple becomes its members.
    """
    if type(value) is tuple:
        return tuple([flatten(member, parameters) for member in value])
    if isinstance(value, cupy.ndarray):
        if not value.flags.c_contiguous:  # its strides are not passed, so the kernel would read the wrong voxels
            raise ValueError("a CUDA kernel takes only C-contiguous arrays")
        parameters.append(value)
        parameters += map(np.int64, value.shape)
        return value.dtype.char + ":" * value.ndim
    if isinstance(value, bool | np.bool_):
        parameters.append(np.int64(value))
        return "?"
    if isinstance(value, int):
        value = np.int64(value)
    elif not isinstance(value, np.generic):
        raise TypeError(f"a CUDA kernel cannot take a {type(value).__module__}.{type(value).__name__}")
    parameters.append(value)
    return value.dtype.char


@cache
def _function(body: Body, argument_types: ArgumentType, device_id: int) -> Any:
    name, code = machine_code(body, argument_types, cupy.cuda.Device(device_id).compute_capability)
    module = cupy.cuda.function.Module()
    module.load(code)
    return module.get_function(name)


def machine_code(body: Body, argument_types: ArgumentType, capability: str) -> tuple[str, bytes]:
    """A kernel's entry name and its code for a compute capability such as "90", from the disk cache if it is there."""

    def compile_it() -> tuple[str, bytes]:
        from . import ptx

        return ptx.assemble(ptx.compile_kernel(body, argument_types, capability), capability)

    key = cache_key(body, f"{capability} {_toolchain()}", argument_types)
    return cached_code("cuda", f"{body.__name__}-{key}", compile_it)


@cache
def _toolchain() -> str:
    return f"{version('numba-cuda')} {version('cuda-bindings')}"


def pinned(size: int) -> Array:
    """Uninitialised bytes on the host, from CuPy's pool of page-locked memory, which crosses the bus at full speed."""
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)
