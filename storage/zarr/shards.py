"""Sharded Zarr v3 arrays, written a whole shard at a time.

zarr-python opens these arrays like any other. Going to Blosc directly saves its copies and its event loop.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from io import FileIO
from itertools import groupby, product
from pathlib import Path
from typing import Any

import google_crc32c
import imagecodecs
import numpy as np
import xxhash

from ..files import Digests, read_json, write_json
from ..grid import Array, Box, shape_of, whole

CHUNK = (32, 64, 64)
"""The largest chunk. It stays in cache while it is compressed, and a training patch reads few spare voxels."""
SHARD_VOXELS = 2**24
_ABSENT = 2**64 - 1
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CHECKSUM = {"name": "crc32c"}
_blosc: Any = imagecodecs

ChunkEncoder = Callable[[Array, tuple[int, ...], bool, bool], tuple[Array, Array]]
"""Encodes elsewhere than on the host. It takes voxels, the chunk shape, whether to shuffle and whether to leave out
empty chunks. It returns the chunks with their checksums, end to end in C order, and the size of each."""


class DamagedStore(OSError):
    """Stored bytes are not the ones that were written."""


@dataclass(frozen=True)
class Layout:
    """Shards are slabs of whole planes, so a writer that owns a slab owns a file.

    An array with a channel axis is laid out as one such volume for each channel. A layout describes one of them.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]
    shard: tuple[int, ...]
    channels: int | None = None
    """The length of the array's channel axis, or None if it has only z, y and x."""
    channel: int = 0

    @staticmethod
    def fitting(shape: tuple[int, ...], dtype: np.dtype[Any]) -> "Layout":
        """Chunks divide each axis as evenly as they can, to leave little padding."""
        limits = (min(CHUNK[0], max(1, SHARD_VOXELS // (shape[1] * shape[2]))), *CHUNK[1:])
        counts = [-(-n // largest) for n, largest in zip(shape, limits, strict=True)]
        chunk = tuple(-(-n // count) for n, count in zip(shape, counts, strict=True))
        layers = min(counts[0], max(1, SHARD_VOXELS // (math.prod(chunk) * counts[1] * counts[2])))
        return Layout(shape, dtype, chunk, (chunk[0] * layers, chunk[1] * counts[1], chunk[2] * counts[2]))

    @staticmethod
    def read(path: Path, channel: int = 0) -> "Layout":
        meta = read_json(path / "zarr.json")
        chunk = meta["codecs"][0]["configuration"]["chunk_shape"]
        shard = meta["chunk_grid"]["configuration"]["chunk_shape"]
        shape, channels = meta["shape"], meta["shape"][0] if len(meta["shape"]) == 4 else None
        if not 0 <= channel < (channels or 1):
            raise IndexError(f"{path} has no channel {channel}")
        dtype = np.dtype(meta["data_type"])
        layout = Layout(tuple(shape[-3:]), dtype, tuple(chunk[-3:]), tuple(shard[-3:]), channels, channel)
        if any(meta[key] != layout.metadata()[key] for key in ("codecs", "fill_value", "chunk_key_encoding")):
            raise DamagedStore(f"{path} is not encoded as ctprep wrote it")
        return layout

    @property
    def is_sparse(self) -> bool:
        """Label arrays leave out their empty chunks."""
        return self.dtype.kind == "u"

    @property
    def is_shuffled(self) -> bool:
        """Shuffling saves a third of an int16 scan. Of float32 it saves a tenth, and halves the speed both ways."""
        return self.dtype.kind != "f"

    def metadata(self) -> dict[str, Any]:
        blosc = {
            "cname": "lz4",
            "clevel": 1,
            "shuffle": "shuffle" if self.is_shuffled else "noshuffle",
            "typesize": self.dtype.itemsize,
            "blocksize": 0,
        }
        count, one, axes = ([], [], "zyx") if self.channels is None else ([self.channels], [1], "czyx")
        sharding = {
            "chunk_shape": [*one, *self.chunk],
            "codecs": [_LITTLE_ENDIAN, {"name": "blosc", "configuration": blosc}, _CHECKSUM],
            "index_codecs": [_LITTLE_ENDIAN, _CHECKSUM],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [*count, *self.shape],
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [*one, *self.shard]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": {"f": "NaN", "i": -32768, "u": 0}[self.dtype.kind],
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": list(axes),
        }

    @property
    def slabs(self) -> list[Box]:
        """The voxels of each shard."""
        (depth, *plane), step = self.shape, self.shard[0]
        return [(slice(top, min(top + step, depth)), *whole(tuple(plane))) for top in range(0, depth, step)]

    @property
    def folder(self) -> str:
        """Where this channel's shards are, within the array's folder."""
        return "c" if self.channels is None else f"c/{self.channel}"

    def file(self, path: Path, slab: Box) -> Path:
        return path / self.folder / str(slab[0].start // self.shard[0]) / "0" / "0"

    def boxes(self, slab: Box) -> list[Box]:
        """A shard's chunks in index order, from the slab's corner. Boxes past the array are empty."""
        axes = [
            [slice(min(at, n), min(at + step, n)) for at in range(0, extent, step)]
            for extent, step, n in zip(self.shard, self.chunk, shape_of(slab), strict=True)
        ]
        return list(product(*axes))


def _checksum(data: Any) -> bytes:
    return google_crc32c.value(data).to_bytes(4, "little")


def declare_array(path: Path, shape: tuple[int, ...], dtype: Any, channels: int | None = None) -> Layout:
    """Write an array's metadata, and return the layout of its first channel. `shape` is z, y, x."""
    layout = replace(Layout.fitting(shape, np.dtype(dtype)), channels=channels)
    write_json(path / "zarr.json", layout.metadata())
    return layout


def write_shards(path: Path, layout: Layout, array: Array, threads: int = 1) -> Digests:
    written = [write_shard(path, layout, slab, array[slab], threads) for slab in layout.slabs]
    return {file: digest for digests in written for file, digest in digests.items()}


def write_shard(
    path: Path, layout: Layout, slab: Box, array: Array, threads: int = 1, encoder: ChunkEncoder | None = None
) -> Digests:
    """Write or replace the shard that holds `slab`. Anything but exactly one shard's voxels is refused."""
    if slab not in layout.slabs or (array.shape, array.dtype) != (shape_of(slab), layout.dtype):
        raise ValueError(f"{array.dtype} voxels of shape {array.shape} at {slab} are not a shard of {path}")

    def encode(box: Box) -> tuple[bytes, ...]:
        part = array[box]
        if part.size == 0:
            return ()
        chunk = (np.empty if part.shape == layout.chunk else np.zeros)(layout.chunk, array.dtype)
        _copy(part, chunk[whole(part.shape)])
        if layout.is_sparse and not chunk.max():
            return ()
        data = _blosc.blosc_encode(chunk, 1, compressor="lz4", shuffle=int(layout.is_shuffled), numthreads=1)
        return data, _checksum(data)

    file, boxes = layout.file(path, slab), layout.boxes(slab)
    if encoder:
        data, sizes = encoder(array, layout.chunk, layout.is_shuffled, layout.is_sparse)
        chunks = (
            (data[end - size : end].data,) if size else () for size, end in zip(sizes, sizes.cumsum(), strict=True)
        )
        return _write_chunks(file, chunks, len(boxes))
    with ThreadPoolExecutor(threads) as pool:
        return _write_chunks(file, (pool.map if threads > 1 else map)(encode, boxes), len(boxes))


def _copy(source: Array, target: Array) -> None:
    """Short rows are copied in two thirds of the time if NumPy takes each for one item."""
    if source.strides[2] == target.strides[2] == source.itemsize and source.dtype == target.dtype:
        source, target = (array.view((np.void, source.itemsize * source.shape[2])) for array in (source, target))
    target[...] = source


def _write_chunks(file: Path, chunks: Iterable[tuple[bytes | memoryview, ...]], count: int) -> Digests:
    """Write each chunk's pieces, and then the index of all `count` chunks. One with no pieces is absent."""
    file.parent.mkdir(parents=True, exist_ok=True)
    index, hashed = np.full((count, 2), _ABSENT, "<u8"), xxhash.xxh3_128()
    with file.open("wb") as out:
        for n, pieces in enumerate(chunks):
            if pieces:
                index[n] = out.tell(), sum(map(len, pieces))
            for piece in pieces:
                out.write(piece)
                hashed.update(piece)
        ending = index.tobytes() + _checksum(index.tobytes())
        out.write(ending)
        hashed.update(ending)
    return {file: hashed.hexdigest()}


class Shards:
    """One channel of a stored array. Indexed by a box, it reads and checks only the chunks that the box touches."""

    def __init__(self, path: Path, channel: int = 0) -> None:
        self.path, self.layout = path, Layout.read(path, channel)
        self.shape, self.dtype = self.layout.shape, self.layout.dtype

    def chunks(self, slab: Box, digests: Digests) -> Iterator[tuple[Box, Array]]:
        """Check and decode every stored chunk of a shard, and hash its file.

        Boxes are from the slab's corner. Each array is valid only until the next one is made.
        """
        path, boxes = self.layout.file(self.path, slab), self.layout.boxes(slab)
        hashed, chunk = xxhash.xxh3_128(), np.empty(self.layout.chunk, self.dtype)
        with path.open("rb", buffering=0) as file:
            index, done = self._index(file), 0
            for box, (start, size) in zip(boxes, index.reshape(-1, 2).tolist(), strict=True):
                if start != _ABSENT:
                    data = self._decode(file, start, size, chunk)
                    if start == done:
                        hashed.update(data)
                        done += size
                    yield box, chunk[whole(shape_of(box))]
                elif min(shape_of(box)) and not self.layout.is_sparse:
                    raise DamagedStore(f"a chunk is missing from {path}")
            file.seek(done)
            hashed.update(file.read())
        digests[path] = hashed.hexdigest()

    def read(self, slab: Box, digests: Digests, out: Array | None = None) -> Array:
        """One shard's voxels. `out` must hold zeros."""
        out = np.zeros(shape_of(slab), self.dtype) if out is None else out
        for box, chunk in self.chunks(slab, digests):
            _copy(chunk, out[box])
        return out

    def __getitem__(self, box: Box) -> Array:
        layout = self.layout
        out = (np.zeros if layout.is_sparse else np.empty)(shape_of(box), self.dtype)
        chunk = np.empty(layout.chunk, self.dtype)
        layers, planes, rows, columns = layout.shard[0] // layout.chunk[0], *map(_overlaps, box, layout.chunk)
        for shard, group in groupby(planes, lambda overlap: overlap[0] // layers):
            with open(f"{self.path}/{layout.folder}/{shard}/0/0", "rb", buffering=0) as file:
                index = self._index(file).item
                for (k, z, zs), (j, y, ys), (i, x, xs) in product(group, rows, columns):
                    start, size = index(k % layers, j, i, 0), index(k % layers, j, i, 1)
                    if start != _ABSENT:
                        self._decode(file, start, size, chunk)
                        out[z, y, x] = chunk[zs, ys, xs]
                    elif not layout.is_sparse:
                        raise DamagedStore(f"a chunk is missing from {file.name}")
        return out

    def _index(self, file: FileIO) -> Array:
        counts = [n // step for n, step in zip(self.layout.shard, self.layout.chunk, strict=True)]
        size = 16 * math.prod(counts) + 4
        return _checked(_read(file, file.seek(0, os.SEEK_END) - size, size), file).view("<u8").reshape(*counts, 2)

    def _decode(self, file: FileIO, start: int, size: int, chunk: Array) -> bytes:
        """Fill `chunk`, and return the bytes that it came from."""
        data = _read(file, start, size)
        _blosc.blosc_decode(_checked(data, file), numthreads=1, out=chunk.data.cast("B"))
        return data


def _overlaps(side: slice, step: int) -> list[tuple[int, slice, slice]]:
    """The chunks along one axis that a range touches: each one's number, and the overlap in the range and in it."""
    found = []
    for n in range(side.start // step, -(-side.stop // step)):
        start, stop = max(side.start, n * step), min(side.stop, (n + 1) * step)
        found.append((n, slice(start - side.start, stop - side.start), slice(start - n * step, stop - n * step)))
    return found


def _read(file: FileIO, start: int, size: int) -> bytes:
    return os.pread(file.fileno(), size, start) if start >= 0 else b""


def _checked(data: bytes, file: FileIO) -> Array:
    """A view of the bytes before their checksum."""
    body = np.frombuffer(data, np.uint8, max(len(data) - 4, 0))
    if not body.size or _checksum(body) != data[-4:]:
        raise DamagedStore(f"a checksum fails in {file.name}")
    return body


def read_array(path: Path, digests: Digests, channel: int = 0) -> Array:
    shards = Shards(path, channel)
    array = np.zeros(shards.shape, shards.dtype)
    for slab in shards.layout.slabs:
        shards.read(slab, digests, array[slab])
    return array
