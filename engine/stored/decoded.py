"""Keep stored arrays decoded between patches: in memory that a loader's workers share, or on a GPU."""

import math
import mmap
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ...kernels.backend.device import get_device
from ...storage.grid import Array
from ...storage.zarr.shards import Shards, read_array

_Key = tuple[Path, int]


def _key(shards: Shards) -> _Key:
    return shards.path, shards.layout.channel


def _bytes(shards: Shards) -> int:
    return math.prod(shards.shape) * shards.dtype.itemsize


class Decoded:
    """The arrays that fit in `limit` bytes, in the order given. Each is decoded when it is first asked for."""

    xp: Any = np
    """The library whose arrays these are."""

    def __init__(self, arrays: Iterable[Shards], limit: int) -> None:
        self._starts: dict[_Key, int] = {}
        self._size = 0
        for shards in arrays if limit else ():
            if _key(shards) not in self._starts and self._size + _bytes(shards) <= limit:
                self._starts[_key(shards)] = self._size
                self._size += (_bytes(shards) // 64 + 1) * 64  # with a spare byte
        self._held: dict[_Key, Array] = {}

    def whole(self, shards: Shards) -> Array | None:
        """An array's voxels, which must not be changed; or None if there is no room for them."""
        if (key := _key(shards)) not in self._held and key in self._starts:
            try:
                self._held[key] = self._load(shards)
            except MemoryError:
                del self._starts[key]
        return self._held.get(key)

    def _load(self, shards: Shards) -> Array:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}}


class OnGpu(Decoded):
    """For one process, since CUDA does not survive a fork."""

    @property
    def xp(self) -> Any:
        return get_device("cuda").xp

    def _load(self, shards: Shards) -> Array:
        return self.xp.asarray(read_array(shards.path, {}, shards.layout.channel))


class InSharedMemory(Decoded):
    """A file with no name, which ends with its last process, and takes no room in /dev/shm.

    Any process may decode an array into it, and then sets the byte after it. Two that do so at once write the same
    bytes, so there is no lock for a killed worker to leave held.
    """

    def __init__(self, arrays: Iterable[Shards], limit: int, spare: int = 0) -> None:
        """Nothing is added that would leave the machine less than `spare` bytes."""
        super().__init__(arrays, limit)
        self._spare = spare
        self._attach(None)

    def _attach(self, file: int | None) -> None:
        """Map the file, or a new one. Its pages take memory only once they are written."""
        self._file, self._map = -1, b""
        try:
            self._file = os.memfd_create("ctprep-patches") if file is None else file
            weakref.finalize(self, os.close, self._file)
            os.ftruncate(self._file, self._size)
            self._map = mmap.mmap(self._file, self._size, access=mmap.ACCESS_READ)
        except (OSError, AttributeError, ValueError):  # a limit on the process, a system with no such files, or size 0
            self._starts = {}

    def _load(self, shards: Shards) -> Array:
        start, size = self._starts[_key(shards)], _bytes(shards)
        if not self._map[start + size]:
            if psutil.virtual_memory().available - size < self._spare:
                raise MemoryError
            for slab in shards.layout.slabs:
                self._write(shards.read(slab, {}), start + slab[0].start * (size // shards.shape[0]))
            self._write(np.ones(1, np.uint8), start + size)
        return np.ndarray(shards.shape, shards.dtype, self._map, start)

    def _write(self, values: Array, at: int) -> None:
        """Where memory runs out, this raises an error, and writing through the mapping would kill the process."""
        with suppress(OSError):
            if os.pwrite(self._file, values.data, at) == values.nbytes:
                return
        raise MemoryError

    def __getstate__(self) -> dict[str, Any]:
        """A process that is being started shares the file. Any other copy begins empty."""
        is_shared = self._starts and get_spawning_popen() is not None
        return super().__getstate__() | {"_map": b"", "_file": reduction.DupFd(self._file) if is_shared else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(state["_file"] and state["_file"].detach())
