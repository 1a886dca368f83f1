"""Volumes too large for memory, kept on disk as uncompressed Zarr and read a part at a time."""

import math
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..files import write_json
from ..grid import Array, Box, whole

SLAB_VOXELS = 2**24
_MAPPED_BYTES = 2**25

_folder: ContextVar[Path | None] = ContextVar("folder", default=None)


@dataclass(frozen=True)
class Spill:
    """Indexed like a 3-D array, by a box or by three arrays of indices. One process writes it; then any may read."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def zeros(folder: Path, shape: tuple[int, ...], dtype: Any) -> "Spill":
        spill = Spill(folder / f"{uuid.uuid4().hex}.zarr", tuple(shape), np.dtype(dtype))
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": spill.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": 0,
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        }
        write_json(spill.path / "zarr.json", metadata)
        with spill._file.open("wb") as file:
            file.truncate(math.prod(shape) * spill.dtype.itemsize)
        return spill

    @property
    def _file(self) -> Path:
        return self.path / "c.0.0.0"

    def _planes(self, start: int, stop: int) -> Array:
        """A private mapping. It counts against the process's memory only while the array lives."""
        offset = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return np.asarray(np.memmap(self._file, self.dtype, "c", offset, (stop - start, *self.shape[1:])))

    def __getitem__(self, key: Any) -> Array:
        step = max(1, _MAPPED_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize))
        if isinstance(key, tuple) and isinstance(key[0], np.ndarray):
            z, y, x = np.broadcast_arrays(*key)
            out = np.empty(z.shape, self.dtype)
            for top in (np.unique(z // step) * step).tolist():
                here = (z >= top) & (z < top + step)
                out[here] = self._planes(top, min(top + step, self.shape[0]))[z[here] - top, y[here], x[here]]
            return out
        z, y, x = self._box(key)
        if (y, x) == whole(self.shape[1:]):
            return self._planes(z.start, z.stop)
        out = np.empty([side.stop - side.start for side in (z, y, x)], self.dtype)
        for top in range(z.start, z.stop, step):
            out[top - z.start :][:step] = self._planes(top, min(top + step, z.stop))[:, y, x]
        return out

    def __setitem__(self, key: Any, values: Array) -> None:
        (z, y, x), (_, height, width) = self._box(key), self.shape
        if x != slice(0, width):
            rows = np.array(self[z, y])
            rows[:, :, x], values = values, rows
        with self._file.open("r+b") as file:
            for k, plane in enumerate(values, z.start):
                file.seek((k * height + y.start) * width * self.dtype.itemsize)
                file.write(np.ascontiguousarray(plane, self.dtype).data)

    def _box(self, key: Any) -> Box:
        sides = (*(key if isinstance(key, tuple) else (key,)), slice(None), slice(None))
        return tuple(slice(*side.indices(n)[:2]) for side, n in zip(sides, self.shape, strict=False))

    def fill(self, start: int, values: Array) -> None:
        """Write a run of voxels, in C order, where there were only zeros. Empty runs take no disk."""
        if values.dtype.kind != "u" or values.max():
            with self._file.open("r+b") as file:
                file.seek(start * self.dtype.itemsize)
                file.write(values.data)


@contextmanager
def spilling(folder: Path | None) -> Iterator[None]:
    """Within this block, readers and `allocate` put volumes in `folder`. With None, they stay in memory."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def is_spilling() -> bool:
    return _folder.get() is not None


def folder_of(array: Any) -> Path | None:
    return array.path.parent if isinstance(array, Spill) else None


def allocate(shape: tuple[int, ...], dtype: Any, zeroed: bool = True) -> Any:
    """A new volume: an array, or a `Spill` while `spilling`."""
    folder = _folder.get()
    return (np.zeros if zeroed else np.empty)(shape, dtype) if folder is None else Spill.zeros(folder, shape, dtype)


def keep(array: Array) -> Any:
    """The array itself or, while `spilling`, a copy on disk."""
    if (folder := _folder.get()) is None:
        return array
    spill = Spill.zeros(folder, array.shape, array.dtype)
    spill[:] = array
    return spill


def discard(array: Any) -> None:
    if isinstance(array, Spill):
        shutil.rmtree(array.path)


def split(box: Box) -> list[Box]:
    """A box as slabs of whole planes that are small enough to hold."""
    z, y, x = box
    step = max(1, SLAB_VOXELS // ((y.stop - y.start) * (x.stop - x.start)))
    return [(slice(top, min(top + step, z.stop)), y, x) for top in range(z.start, z.stop, step)]


def slabs(array: Any, box: Box | None = None) -> list[Box]:
    """The parts in which to go through a volume, or a box of it. One that is in memory is a single part."""
    box = box or whole(array.shape)
    return split(box) if isinstance(array, Spill) else [box]
