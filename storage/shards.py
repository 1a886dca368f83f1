"""Sharded Zarr v3 arrays, written and read a whole shard at a time.

zarr-python opens these arrays like any other. Going to Blosc directly saves its copies and its event loop.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import google_crc32c
import imagecodecs
import numpy as np
import xxhash

from .files import Digests, digest, read_json, write_json
from .grid import Array, Box

CHUNK = (32, 64, 64)
"""The largest chunk. It stays in cache while it is compressed, and a training patch reads few spare voxels."""
SHARD_VOXELS = 2**24
_ABSENT = 2**64 - 1
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CHECKSUM = {"name": "crc32c"}
_blosc: Any = imagecodecs


class DamagedStore(OSError):
    """Stored bytes are not the ones that were written."""


@dataclass(frozen=True)
class Layout:
    """Shards are slabs of whole planes, so a writer that owns a slab owns a file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]
    shard: tuple[int, ...]

    @staticmethod
    def fitting(shape: tuple[int, ...], dtype: np.dtype[Any]) -> "Layout":
        """Chunks divide each axis as evenly as they can, to leave little padding."""
        counts = [-(-n // largest) for n, largest in zip(shape, CHUNK, strict=True)]
        chunk = tuple(-(-n // count) for n, count in zip(shape, counts, strict=True))
        layers = min(counts[0], max(1, SHARD_VOXELS // (math.prod(chunk) * counts[1] * counts[2])))
        return Layout(shape, dtype, chunk, (chunk[0] * layers, chunk[1] * counts[1], chunk[2] * counts[2]))

    @staticmethod
    def read(path: Path) -> "Layout":
        meta = read_json(path / "zarr.json")
        chunk = meta["codecs"][0]["configuration"]["chunk_shape"]
        shard = meta["chunk_grid"]["configuration"]["chunk_shape"]
        layout = Layout(tuple(meta["shape"]), np.dtype(meta["data_type"]), tuple(chunk), tuple(shard))
        if any(meta[key] != layout.metadata()[key] for key in ("codecs", "fill_value", "chunk_key_encoding")):
            raise DamagedStore(f"{path} is not encoded as ctprep wrote it")
        return layout

    @property
    def is_sparse(self) -> bool:
        """Label arrays leave out their empty chunks."""
        return self.dtype.kind == "u"

    def metadata(self) -> dict[str, Any]:
        blosc = {
            "cname": "lz4",
            "clevel": 1,
            "shuffle": "shuffle",
            "typesize": self.dtype.itemsize,
            "blocksize": 0,
        }
        sharding = {
            "chunk_shape": list(self.chunk),
            "codecs": [_LITTLE_ENDIAN, {"name": "blosc", "configuration": blosc}, _CHECKSUM],
            "index_codecs": [_LITTLE_ENDIAN, _CHECKSUM],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.shard)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": {"f": "NaN", "i": -32768, "u": 0}[self.dtype.kind],
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": ["z", "y", "x"],
        }

    def shards(self, path: Path) -> Iterator[tuple[Path, list[Box]]]:
        """Each shard's file, and the boxes of its chunks in index order. Boxes past the array are empty."""
        for number, top in enumerate(range(0, self.shape[0], self.shard[0])):
            axes = [
                [slice(min(at, n), min(at + step, n)) for at in range(first, first + extent, step)]
                for first, extent, step, n in zip((top, 0, 0), self.shard, self.chunk, self.shape, strict=True)
            ]
            yield path / "c" / str(number) / "0" / "0", list(product(*axes))


def _checksum(data: bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(4, "little")


def write_array(path: Path, array: Array, digests: Digests, threads: int = 1) -> None:
    layout = Layout.fitting(array.shape, array.dtype)
    write_json(path / "zarr.json", layout.metadata())

    def encode(box: Box) -> bytes:
        part = array[box]
        if part.size == 0:
            return b""
        chunk = (np.empty if part.shape == layout.chunk else np.zeros)(layout.chunk, array.dtype)
        chunk[: part.shape[0], : part.shape[1], : part.shape[2]] = part
        if layout.is_sparse and not chunk.max():
            return b""
        return _blosc.blosc_encode(chunk, 1, compressor="lz4", shuffle=1, typesize=array.itemsize, numthreads=1)

    with ThreadPoolExecutor(threads) as pool:
        for file, boxes in layout.shards(path):
            file.parent.mkdir(parents=True)
            index, hashed = np.full((len(boxes), 2), _ABSENT, "<u8"), xxhash.xxh3_128()
            with file.open("wb") as out:
                for n, data in enumerate((pool.map if threads > 1 else map)(encode, boxes)):
                    if data:
                        index[n] = out.tell(), len(data) + 4
                        for piece in (data, _checksum(data)):
                            out.write(piece)
                            hashed.update(piece)
                ending = index.tobytes() + _checksum(index.tobytes())
                out.write(ending)
                hashed.update(ending)
            digests[file] = hashed.hexdigest()


def read_chunks(path: Path, digests: Digests) -> Iterator[tuple[Box, Array]]:
    """Check and decode every stored chunk. Each array is valid only until the next one is made."""
    layout = Layout.read(path)
    chunk = np.empty(layout.chunk, layout.dtype)
    for file, boxes in layout.shards(path):
        shard = np.fromfile(file, np.uint8).data
        digests[file] = digest(shard)
        index = np.frombuffer(_checked(shard[-16 * len(boxes) - 4 :], file), "<u8").reshape(-1, 2)
        for box, (start, size) in zip(boxes, index.tolist(), strict=True):
            part = chunk[tuple(slice(side.stop - side.start) for side in box)]
            if start != _ABSENT:
                data = _checked(shard[start : start + size], file)
                _blosc.blosc_decode(data, numthreads=1, out=chunk.reshape(-1).view(np.uint8))
                yield box, part
            elif part.size and not layout.is_sparse:
                raise DamagedStore(f"a chunk is missing from {file}")


def _checked(piece: memoryview, file: Path) -> bytes:
    data = bytes(piece[:-4])
    if not data or _checksum(data) != piece[-4:]:
        raise DamagedStore(f"a checksum fails in {file}")
    return data


def read_array(path: Path, digests: Digests) -> Array:
    layout = Layout.read(path)
    array = np.zeros(layout.shape, layout.dtype)
    for box, chunk in read_chunks(path, digests):
        array[box] = chunk
    return array
