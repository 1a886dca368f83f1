"""The stand-in's driver.

A kernel runs as a CPU loop over its blocks, last block first, which shows what depends on order. With
NUMBA_ENABLE_CUDASIM=1 it runs in Numba's simulator instead, with real threads and barriers, through its CUDA entry.

To plant a fault, call `plant("full")` or `plant("illegal")`: the next launch in this process or its
workers fails. After "illegal", that process's device stays broken, as a real one does. With
`is_taken` set, no context can be made, as on a card in exclusive mode that another process holds.
"""

import os
import sys
import tempfile
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .arrays import counts, current, ndarray

IS_SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
CARD_BYTES = 80 * 10**9
_FAULTS = os.environ.setdefault("CTPREP_STAND_IN_FAULTS", f"{tempfile.gettempdir()}/stand-in-{os.getpid()}")
launched = {}
"""Every kernel that was launched with its argument types, by the name of its entry."""
_is_broken = False
is_taken = False


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


def _check():
    if is_taken:
        raise CUDARuntimeError("cudaErrorDevicesUnavailable: CUDA-capable device(s) is/are busy or unavailable")
    if _is_broken:
        raise CUDARuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")


def plant(name):
    Path(f"{_FAULTS}-{name}").touch()


def _planted(name):
    with suppress(FileNotFoundError):
        os.unlink(f"{_FAULTS}-{name}")
        return True
    return False


def _machine_code(body, argument_types, capability):
    from ctprep.kernels.backend.vocabulary import KERNELS

    assert body in KERNELS, f"{body.__name__} is not marked as a CUDA kernel"
    launched[name := f"entry{len(launched)}"] = body, argument_types
    return name, b""


@cache
def get_device_id():
    """The first launch calls this. From then on, nothing is compiled for CUDA."""
    sys.modules["ctprep.kernels.backend.cuda"].machine_code = _machine_code
    return 0


def _rebuilt(kind, parameters):
    if isinstance(kind, tuple):
        return tuple(_rebuilt(member, parameters) for member in kind)
    value = next(parameters)
    if ":" in kind:
        return value.reshape([next(parameters) for _ in kind[1:]])
    return bool(value) if kind == "?" else int(value) if kind == "l" else value


@cache
def _simulated(body, argument_types):
    from ctprep.kernels.backend import ptx

    return ptx.cuda.jit(ptx.entry_point(body, argument_types, lambda flat, shape: flat.reshape(shape))[0])


class Module:
    def load(self, code):
        pass

    def get_function(self, name):
        return lambda grid, block, parameters: _launch(*launched[name], grid[0], parameters)


def _launch(body, argument_types, blocks, parameters):
    global _is_broken
    _is_broken = _is_broken or _planted("illegal")
    _check()
    if _planted("full"):
        raise OutOfMemoryError("Out of memory allocating 1,000,000 bytes")
    counts["launches"] += 1
    assert all(p.flags.c_contiguous if isinstance(p, ndarray) else isinstance(p, np.generic) for p in parameters)
    if any(isinstance(p, ndarray) and p.card != current[-1] for p in parameters):
        raise CUDARuntimeError("cudaErrorIllegalAddress: the array is on another card")
    flat = [p.memory.reshape(-1) if isinstance(p, ndarray) else p for p in parameters]
    if IS_SIMULATED:
        return _simulated(body, argument_types)[min(blocks, 2), 3](*flat)
    from ctprep.kernels.backend.cpu import Partial

    arguments, blocks = _rebuilt(argument_types, iter(flat)), min(blocks, 32)
    for block in reversed(range(blocks)):
        Partial(body)((block, blocks), *arguments)


def _count_devices():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return len(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(","))


class Device:
    compute_capability = "90"
    synchronize = staticmethod(_check)

    def __init__(self, number=0):
        self.id = number

    @property
    def pci_bus_id(self):
        return f"0000:0{os.environ.get('CUDA_VISIBLE_DEVICES', '0').split(',')[self.id]}:00.0"

    def __enter__(self):
        current.append(self.id)

    def __exit__(self, *_):
        current.pop()


def Stream(non_blocking):
    _check()
    return nullcontext()


def get_current_stream():
    return SimpleNamespace(ptr=0, synchronize=lambda: counts.update(waits=1))


def alloc_pinned_memory(size):
    return bytearray(size)


def get_default_memory_pool():
    return SimpleNamespace(total_bytes=lambda: 0, free_all_blocks=lambda: None)


get_default_pinned_memory_pool = get_default_memory_pool
function = SimpleNamespace(Module=Module)
runtime = SimpleNamespace(
    getDeviceCount=_count_devices,
    getDeviceProperties=lambda number: {"name": b"stand-in", "totalGlobalMem": CARD_BYTES},
    memGetInfo=lambda: (CARD_BYTES, CARD_BYTES),
)
