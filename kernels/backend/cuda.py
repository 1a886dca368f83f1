"""Kernels on CUDA: a team is a block. This is the only module that imports `numba.cuda`."""

import importlib
import threading
from typing import Any

import numpy as np

from . import vocabulary
from .compiling import Compiler
from .vocabulary import Array, Body, Crew

np.__dict__.setdefault(
    "row_stack", np.vstack
)  # NumPy 2.5 dropped this alias, and numba-cuda 0.30 cannot load without it
cuda: Any = importlib.import_module("numba.cuda")
cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False

LANES = 64
MAX_TEAMS = 4096
_launching = threading.Lock()
"""Numba fails if two threads load a kernel at once. A launch only queues its work, so streams still overlap."""


def _team(crew: Crew) -> Any:
    return np.int64(cuda.blockIdx.x)


def _share(crew: Crew, count: int) -> range:
    return range(np.int64(cuda.blockIdx.x), count, cuda.gridDim.x)


def _lanes(count: int) -> range:
    return range(np.int64(cuda.threadIdx.x), count, cuda.blockDim.x)


def _items(crew: Crew, count: int) -> range:
    return range(cuda.grid(1), count, cuda.gridsize(1))


def _sync() -> None:
    cuda.syncthreads()


def _tally(counts: Array, index: int) -> None:
    cuda.atomic.add(counts, index, 1)


def _atomic_add(array: Array, index: int, value: Any) -> Any:
    return cuda.atomic.add(array, index, value)


def _atomic_min(array: Array, index: int, value: Any) -> Any:
    return cuda.atomic.min(array, index, value)


def _atomic_or(array: Array, index: int, value: Any) -> Any:
    return cuda.atomic.or_(array, index, value)


def _count_bits(word: Any) -> Any:
    return np.int64(cuda.popc(word))


def _lowest_bit(word: Any) -> Any:
    return np.int64(cuda.popc(~word & (word - np.uint64(1))))


def _leading_zeros(word: Any) -> Any:
    """By halves, since the simulator counts in 32 bits."""
    high, low = np.uint32(word >> np.uint64(32)), np.uint32(word & np.uint64(0xFFFFFFFF))
    return np.int64(cuda.clz(high)) if high else np.int64(cuda.clz(low)) + 32


_device_function = cuda.jit(device=True)

compiler = Compiler(
    "cuda",
    {
        vocabulary.team: _device_function(_team),
        vocabulary.share: _device_function(_share),
        vocabulary.lanes: _device_function(_lanes),
        vocabulary.items: _device_function(_items),
        vocabulary.sync: _device_function(_sync),
        vocabulary.tally: _device_function(_tally),
        vocabulary.atomic_add: _device_function(_atomic_add),
        vocabulary.atomic_min: _device_function(_atomic_min),
        vocabulary.atomic_or: _device_function(_atomic_or),
        vocabulary.count_bits: _device_function(_count_bits),
        vocabulary.lowest_bit: _device_function(_lowest_bit),
        vocabulary.leading_zeros: _device_function(_leading_zeros),
    },
    _device_function,
    lambda body, cached: cuda.jit(cache=cached)(body),
)


class Cuda:
    is_gpu = True

    def __init__(self) -> None:
        self.xp: Any = importlib.import_module("cupy")

    def teams(self, tasks: int) -> int:
        return max(1, min(tasks, MAX_TEAMS))

    def launch(self, body: Body, teams: int, *args: Any) -> None:
        pointer = self.xp.cuda.get_current_stream().ptr
        stream = cuda.external_stream(pointer) if pointer else 0
        with _launching:
            compiler.get(body, args)[teams, LANES, stream]((0, teams), *map(_unsynchronised, args))


def _unsynchronised(arg: Any) -> Any:
    """Numba would wait for an array's stream before each launch. The launch is on that stream, so it need not."""
    return cuda.as_cuda_array(arg, sync=False) if hasattr(arg, "__cuda_array_interface__") else arg
