"""LZ4 compression and checksums by nvCOMP 6, through its C interface. Calls only queue work on the current stream.

Its decompressors are not used: they are slow on a single stream, and undefined on damaged input.
"""

import ctypes
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

import numpy as np

from ..backend.device import GpuError, get_device
from ..backend.vocabulary import Array

CRC32, CRC32C = 0x04C11DB7, 0x1EDC6F41


class _Lz4Options(ctypes.Structure):
    """All zero: plain bytes, with no bit shuffle."""

    _fields_ = (("words", c_uint32 * 16),)


class _CrcOptions(ctypes.Structure):
    _fields_ = (
        ("polynomial", c_uint32),
        ("start", c_uint32),
        ("reflect_input", ctypes.c_bool),
        ("reflect_output", ctypes.c_bool),
        ("final_xor", c_uint32),
        ("reserved", c_uint32 * 4),
        ("schedule", c_uint32 * 8),
        ("reserved_too", c_uint32 * 16),
    )


@cache
def library() -> Any:
    from nvidia import libnvcomp  # pyright: ignore

    if (loaded := libnvcomp.load_library()) is None:
        raise ImportError("libnvcomp.so.6 cannot be loaded")
    return loaded


def _call(name: str, *args: Any, on_stream: bool = True) -> None:
    xp = get_device("cuda").xp
    passed = [c_void_p(arg.data.ptr) if isinstance(arg, xp.ndarray) else arg for arg in args]
    stream = [c_void_p(xp.cuda.get_current_stream().ptr)] if on_stream else []
    if status := getattr(library(), f"nvcompBatched{name}")(*passed, *stream):
        raise GpuError(f"nvCOMP's {name} failed with status {status}")


def checksums(addresses: Array, sizes: Array, largest: int, polynomial: int) -> Array:
    """The CRC of each of several stretches of device memory. Their addresses and sizes are 64-bit, on the device."""
    options, count = _CrcOptions(polynomial, 0xFFFFFFFF, True, True, 0xFFFFFFFF), c_size_t(len(sizes))
    _call("CRC32GetHeuristicConf", c_void_p(), count, options.schedule, c_size_t(largest))
    out = get_device("cuda").xp.empty(len(sizes), np.uint32)
    _call("CRC32Async", addresses, sizes, count, out, options, ctypes.c_int(0), c_void_p())
    return out


def compress_lz4(data: Array, starts: Array, sizes: Array) -> tuple[Array, Array]:
    """Compress stretches of `data` to plain LZ4 blocks: one row of bytes for each, and how much of it is used.

    `starts` and `sizes` are on the host, and each start is a multiple of four.
    """
    xp, options, room, spare = get_device("cuda").xp, _Lz4Options(), c_size_t(), c_size_t()
    count, largest = c_size_t(len(sizes)), c_size_t(int(sizes.max()))
    _call("LZ4CompressGetMaxOutputChunkSize", largest, options, byref(room), on_stream=False)
    _call("LZ4CompressGetTempSize", count, largest, options, byref(spare), c_size_t(int(sizes.sum())))
    out, scratch = xp.empty((len(sizes), -(-room.value // 16) * 16), np.uint8), xp.empty(spare.value + 8, np.uint8)
    rows = [data.data.ptr + starts, sizes, out.data.ptr + np.arange(len(sizes)) * out.shape[1]]  # pyright: ignore
    table, used = xp.asarray(np.array(rows, np.int64)), xp.empty(len(sizes), np.int64)
    scratch_bytes = c_size_t(scratch.size)
    _call(
        "LZ4CompressAsync",
        table[0],
        table[1],
        largest,
        count,
        scratch,
        scratch_bytes,
        table[2],
        used,
        options,
        c_void_p(),
    )
    return out, used
