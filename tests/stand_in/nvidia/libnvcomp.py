"""The host twin of the nvCOMP calls that ctprep makes. Like the library, it is given nothing but addresses."""

import ctypes
import zlib

import cupy
import google_crc32c
import imagecodecs
import numpy as np


def _table(address, count, kind=ctypes.c_uint64):
    return np.ctypeslib.as_array((kind * count.value).from_address(address.value))


def _messages(addresses, sizes, count):
    return map(ctypes.string_at, _table(addresses, count).tolist(), _table(sizes, count).tolist())


class _Library:
    def nvcompBatchedCRC32GetHeuristicConf(self, sizes, count, schedule, largest, stream):
        assert sizes.value is None and largest.value and ctypes.sizeof(schedule) == 32

    def nvcompBatchedCRC32Async(self, addresses, sizes, count, out, options, segment, statuses, stream):
        assert ctypes.sizeof(options) == 128 and bytes(options)[4:16] == b"\xff" * 4 + b"\1\1\0\0" + b"\xff" * 4
        crc = {0x04C11DB7: zlib.crc32, 0x1EDC6F41: google_crc32c.value}[options.polynomial]
        _table(out, count, ctypes.c_uint32)[:] = list(map(crc, _messages(addresses, sizes, count)))
        cupy.counts["launches"] += 1

    def nvcompBatchedLZ4CompressGetMaxOutputChunkSize(self, largest, options, room):
        room._obj.value = largest.value + largest.value // 255 + 16

    def nvcompBatchedLZ4CompressGetTempSize(self, count, largest, options, spare, total, stream):
        spare._obj.value = 64 * count.value

    def nvcompBatchedLZ4CompressAsync(
        self, addresses, sizes, largest, count, scratch, spare, outs, used, options, statuses, stream
    ):
        assert bytes(options) == bytes(64) and spare.value >= 64 * count.value
        assert not (_table(addresses, count) % 4).any() and not (_table(outs, count) % 4).any()
        assert _table(sizes, count).max() <= largest.value
        for n, message in enumerate(_messages(addresses, sizes, count)):
            packed = imagecodecs.lz4_encode(message, header=False)
            ctypes.memmove(int(_table(outs, count)[n]), packed, len(packed))
            _table(used, count)[n] = len(packed)
        cupy.counts["launches"] += 1


load_library = _Library
