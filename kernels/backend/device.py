"""Where an array lives, and how kernels are started there."""

from functools import cache
from typing import Any, Protocol

import numpy as np

from .vocabulary import Array, Body

_GPU_MODULES = ("cupy.", "cupy_backends.", "cuda.", "numba.cuda.cudadrv.")
"""Where CUDA's errors are defined. CuPy's own come from the first two, and those met while compiling from the rest."""


class GpuError(RuntimeError):
    """A call to one of NVIDIA's libraries failed, or the GPU is too small for a case."""


def is_gpu_error(error: BaseException) -> bool:
    """Whether an exception comes from the GPU: a CUDA error, or a full card. The input is then not to blame."""
    return isinstance(error, GpuError) or f"{type(error).__module__}.".startswith(_GPU_MODULES)


class Device(Protocol):
    """The CPU or a GPU: its array library, and how to launch a kernel on it."""

    is_gpu: bool
    xp: Any
    """NumPy or CuPy."""

    def teams(self, tasks: int) -> int:
        """How many teams should share this many tasks."""
        ...

    def launch(self, body: Body, teams: int, *args: Any) -> None:
        """Run a kernel. Array arguments are C-contiguous and on this device."""
        ...


@cache
def get_device(name: str) -> Device:
    """The device called "cpu" or "cuda". This is where LLVM, or CuPy, is first imported."""
    if name == "cuda":
        from .cuda import Cuda

        return Cuda()
    from .cpu import Cpu

    return Cpu()


def is_on_gpu(array: Any) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def device_of(array: Any) -> Device:
    return get_device("cuda" if is_on_gpu(array) else "cpu")


def to_host(array: Any) -> Array:
    """A NumPy copy of a CuPy array, after waiting for the GPU. Anything else is returned as it is."""
    return array.get() if is_on_gpu(array) else array


def as_volume(array: Any, dtypes: tuple[str, ...], otherwise: str) -> tuple[Device, Array]:
    """An argument's device, and the argument as a contiguous 3-D array of a type that kernels take."""
    device = device_of(array)
    array = device.xp.asarray(array)
    if array.ndim != 3 or array.size == 0:
        raise ValueError(f"expected a 3-D array with no empty axis, got shape {array.shape}")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected an array of real numbers, got {array.dtype}")
    if array.dtype == np.bool_:
        array = array.view(np.uint8)
    dtype = array.dtype.name if array.dtype.name in dtypes else otherwise
    return device, device.xp.ascontiguousarray(array, dtype=dtype)


def as_spacing(spacing: Any) -> Array:
    """One length or three, as float64 on the host for the axes z, y, x."""
    steps = np.asarray(to_host(spacing), float)
    if steps.shape not in ((), (3,)) or not (np.isfinite(steps) & (steps > 0)).all():
        raise ValueError(f"spacing must be one positive length, or one for each of three axes; got {spacing}")
    return steps * np.ones(3)


def scratch(device: Device, rows: int, size: int) -> Array:
    """Zeroed float32 rows that start on cache lines, an odd number of lines apart so as not to evict each other."""
    size = (-(-size // 16) | 1) * 16
    memory = device.xp.zeros(rows * size + 16, np.float32)
    skip = 0 if device.is_gpu else -memory.ctypes.data % 64 // 4
    return memory[skip : skip + rows * size].reshape(rows, size)


def row_parts(device: Device, width: int) -> int:
    """Into how many items a row is cut. On a GPU it is 64 voxels each, so that a warp reads one stretch of memory."""
    return -(-width // 64) if device.is_gpu else 1
