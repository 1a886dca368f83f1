"""Compile a kernel for CUDA: to PTX with Numba, and from there to a card's machine code. No GPU is needed."""

import re
from importlib import import_module
from typing import Any

import numba
import numpy as np

from . import vocabulary
from .vocabulary import ArgumentType, Array, Body, Crew, translate

np.__dict__.setdefault("row_stack", np.vstack)  # NumPy 2.5 dropped it, and numba-cuda 0.30 cannot load without it
cuda: Any = import_module("numba.cuda")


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
    """By halves, since Numba's simulator counts in 32 bits."""
    high, low = np.uint32(word >> np.uint64(32)), np.uint32(word & np.uint64(0xFFFFFFFF))
    return np.int64(cuda.clz(high)) if high else np.int64(cuda.clz(low)) + 32


_device_function = cuda.jit(device=True)
_helpers: dict[Body, Any] = {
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
}


def entry_point(body: Body, argument_types: ArgumentType, carray: Any) -> tuple[Body, list[Any]]:
    """The function that CUDA calls, and its parameters' types. It undoes `cuda.flatten`, and calls the kernel.

    `carray` makes an array from an address and a shape.
    """
    signature: list[Any] = []

    def parameter(numba_type: Any) -> str:
        signature.append(numba_type)
        return f"p{len(signature) - 1}"

    def expression(kind: ArgumentType) -> str:
        if isinstance(kind, tuple):
            return f"({''.join(f'{expression(member)}, ' for member in kind)})"
        if kind == "?":
            return f"{parameter(numba.int64)} != 0"
        element = numba.from_dtype(np.dtype(kind[0]))
        if len(kind) == 1:
            return parameter(element)
        address = parameter(numba.types.CPointer(element))
        return f"carray({address}, {expression(('l',) * kind.count(':'))})"

    arguments = ", ".join(map(expression, argument_types))
    parameters = ", ".join(f"p{n}" for n in range(len(signature)))
    crew = "(np.int64(cuda.blockIdx.x), np.int64(cuda.gridDim.x))"
    scope = {"__name__": body.__module__, "np": np, "cuda": cuda, "carray": carray}
    scope["body"] = _device_function(translate(body, _helpers, _device_function))
    exec(f"def {body.__name__}({parameters}):\n    body({crew}, {arguments})", scope)
    return scope[body.__name__], signature


def compile_kernel(body: Body, argument_types: ArgumentType, capability: str) -> str:
    """A kernel as PTX, for a compute capability such as "90"."""
    from numba.cuda.np.numpy_support import carray  # pyright: ignore

    function, signature = entry_point(body, argument_types, carray)
    return cuda.compile_ptx(function, numba.void(*signature), cc=divmod(int(capability), 10), abi="numba")[0]


def assemble(ptx: str, capability: str) -> tuple[str, bytes]:
    """The entry's name and the machine code. Left to the driver, this would fail if it is older than the compiler."""
    from cuda.bindings import nvjitlink  # pyright: ignore

    source, handle = ptx.encode() + b"\0", nvjitlink.create(1, [f"-arch=sm_{capability}"])
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(handle)
        code = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, code)
    finally:
        nvjitlink.destroy(handle)
    (name,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return name, bytes(code)
