"""Cut an array into chunks and encode each as Zarr's Blosc and CRC-32C codecs would, on a GPU.

A Blosc frame is a 16-byte header, an int32 offset for each block, and then each block behind its int32 length. Blocks
are small here, since a GPU compresses thousands at once. Any Blosc decoder reads the result.
"""

import math
from typing import Any

import numpy as np

from ..backend.device import device_of, to_host
from ..backend.vocabulary import Array, Crew, items, kernel, lanes, share
from . import nvcomp

_BLOCK_BITS = 14
_BLOCK_BYTES = 1 << _BLOCK_BITS
_HEADER_BYTES = 16
_VERSIONS, _LZ4_UNSPLIT, _SHUFFLED = 2 | 1 << 8, 0x30, 1


def encode_chunks(array: Array, chunk: tuple[int, ...], shuffle: bool, skip_empty: bool) -> tuple[Array, Array]:
    """On the host: the encoded chunks end to end in C order, and the size of each with its checksum.

    Chunks are padded with zeros. With `skip_empty`, one that holds only zeros has size 0.
    """
    from ..backend.cuda import pinned

    device, width = device_of(array), array.dtype.itemsize
    xp, counts = device.xp, tuple(-(-n // step) for n, step in zip(array.shape, chunk, strict=True))
    chunks, size = math.prod(counts), math.prod(chunk) * width
    raw, used = xp.empty((chunks, -(-size // 16) * 16), np.uint8), xp.full(chunks, not skip_empty, np.uint8)
    source = xp.ascontiguousarray(array).view(f"u{width}")
    device.launch(_gather_chunks, device.teams(chunks * chunk[0]), source, counts, chunk, width, shuffle, raw, used)

    within = np.arange(0, size, _BLOCK_BYTES)
    starts = (np.arange(chunks)[:, None] * raw.shape[1] + within).ravel()
    packed, lengths = nvcomp.compress_lz4(raw, starts, np.tile(np.minimum(size - within, _BLOCK_BYTES), chunks))

    offsets, sizes = xp.empty((chunks, len(within)), np.int64), xp.empty(chunks, np.int64)
    device.launch(_size_frames, device.teams(chunks // 64 + 1), lengths, size, used, offsets, sizes)
    largest = _HEADER_BYTES + 8 * len(within) + size
    ends, out = xp.cumsum(sizes), xp.empty(chunks * (largest + 4) + 1, np.uint8)
    header = _VERSIONS | (_LZ4_UNSPLIT | _SHUFFLED * shuffle) << 16 | width << 24
    frames, blocks = xp.empty((2, chunks), np.int64), (raw, packed, lengths, offsets)
    device.launch(
        _write_frames, device.teams(len(packed)), *blocks, header, size, sizes, ends, out.data.ptr, out, frames
    )
    checksums = nvcomp.checksums(frames[0], frames[1], largest, nvcomp.CRC32C)
    device.launch(_append_checksums, device.teams(chunks // 64 + 1), checksums, sizes, ends, out)

    sizes = to_host(sizes)
    total = int(sizes.sum())
    return out[:total].get(out=pinned(total)), sizes


@kernel
def _gather_chunks(
    crew: Crew, source: Array, counts: Any, chunk: Any, width: int, shuffle: bool, raw: Array, used: Array
) -> None:
    """A task is one plane of a chunk. Shuffling puts the first bytes of a block's voxels first, then the second."""
    voxels, bits = chunk[0] * chunk[1] * chunk[2], _BLOCK_BITS - (0 if width == 1 else 1 if width == 2 else 2)
    for task in share(crew, raw.shape[0] * chunk[0]):
        number, k = task // chunk[0], task % chunk[0]
        z = number // (counts[1] * counts[2]) * chunk[0] + k
        top, left, out, seen = number // counts[2] % counts[1] * chunk[1], number % counts[2] * chunk[2], raw[number], 0
        for j in range(chunk[1]):
            for lane in lanes(chunk[2]):
                y, x, value = top + j, left + np.int64(lane), 0
                if z < source.shape[0] and y < source.shape[1] and x < source.shape[2]:
                    value = np.int64(source[np.uint64(z), np.uint64(y), np.uint64(x)])
                n = (k * chunk[1] + j) * chunk[2] + np.int64(lane)
                first = n >> bits << bits
                at, step = (first * width + n - first, min(voxels - first, 1 << bits)) if shuffle else (n * width, 1)
                for byte in range(width):
                    out[np.uint64(at + byte * step)] = value >> 8 * byte & 255
                seen |= value
        if seen:
            used[number] = 1


def _plain_bytes(size: int, block: int) -> int:
    return min(size - block * _BLOCK_BYTES, _BLOCK_BYTES)


@kernel
def _size_frames(crew: Crew, lengths: Array, size: int, used: Array, offsets: Array, sizes: Array) -> None:
    """A block that does not shrink is stored as it is."""
    blocks = offsets.shape[1]
    for number in items(crew, sizes.size):
        at = _HEADER_BYTES + 4 * blocks
        for block in range(blocks):
            offsets[number, block] = at
            at += 4 + min(lengths[number * blocks + block], _plain_bytes(size, block))
        sizes[number] = at + 4 if used[number] else 0


def _put_int32(out: Array, at: Any, value: Any) -> None:
    for byte in range(4):
        out[np.uint64(at + byte)] = value >> 8 * byte & 255


@kernel
def _write_frames(
    crew: Crew,
    raw: Array,
    packed: Array,
    lengths: Array,
    offsets: Array,
    header: int,
    size: int,
    sizes: Array,
    ends: Array,
    address: int,
    out: Array,
    frames: Array,
) -> None:
    """A task is one block. `frames` gets the address and the length of what each checksum covers."""
    blocks = offsets.shape[1]
    for task in share(crew, packed.shape[0]):
        number, block = task // blocks, task % blocks
        start, plain = ends[number] - sizes[number], _plain_bytes(size, block)
        at, length = start + offsets[number, block], min(lengths[task], plain)
        for _ in lanes(1):
            if block == 0:
                frames[0, number], frames[1, number] = address + start, max(sizes[number] - 4, 1)
            if sizes[number]:
                _put_int32(out, start + _HEADER_BYTES + 4 * block, offsets[number, block])
                _put_int32(out, at, length)
            if sizes[number] and block == 0:
                _put_int32(out, start, header)
                _put_int32(out, start + 4, size)
                _put_int32(out, start + 8, plain)
                _put_int32(out, start + 12, sizes[number] - 4)
        source, target = packed[task] if length < plain else raw[number][block * _BLOCK_BYTES :], out[at + 4 :]
        for n in lanes(length if sizes[number] else 0):
            target[n] = source[n]


@kernel
def _append_checksums(crew: Crew, checksums: Array, sizes: Array, ends: Array, out: Array) -> None:
    for number in items(crew, sizes.size):
        if sizes[number]:
            _put_int32(out, ends[number] - 4, np.int64(checksums[number]))
