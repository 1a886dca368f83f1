"""Sharing one GPU's memory among the processes that use it.

The budget is a range of bytes in a file, one for each megabyte, and a case locks as many as it needs. That holds
across workers, Slurm tasks and separate commands, and the system frees a dead worker's share.
"""

import fcntl
import os
import struct
import tempfile
import time
from contextlib import suppress
from functools import cache

from ...kernels.backend.device import get_device

CONTEXT_BYTES = 500 * 10**6
"""What a process takes on the card before it holds any array."""
BYTES_PER_PROCESS = 3 * CONTEXT_BYTES
"""A card gets no more workers than it has this much memory for."""

_USABLE_SHARE = 0.85
_KEPT_SHARE, _MOST_KEPT_BYTES = 0.2, 1500 * 10**6
_UNIT = 10**6
_QUEUE = 2**40
_LOOK_SECONDS = 0.005
_LOCK = struct.Struct("hhqqi4x")


@cache
def card_bytes() -> int:
    """The memory of this process's GPU."""
    cuda = get_device("cuda").xp.cuda
    return cuda.runtime.getDeviceProperties(cuda.get_device_id())["totalGlobalMem"]


class Reservation:
    """One task's share of the GPU, which `processes` workers use."""

    def __init__(self, processes: int) -> None:
        self._kept = min(int(_KEPT_SHARE * card_bytes() / processes), _MOST_KEPT_BYTES)
        """Between cases each worker's pool keeps this much, since freeing memory makes the whole card wait."""
        self.budget = max(int(_USABLE_SHARE * card_bytes()) - processes * (CONTEXT_BYTES + self._kept), _UNIT)
        """The bytes for all running cases together."""
        self._file: int | None = None

    def take(self, amount: int) -> None:
        """Hold `amount` bytes in place of any held before. The first to wait is served first, however large.

        If the temporary folder has no locks, as on some cluster file systems, nothing waits. A full card costs a retry.
        """
        self.give_back()
        if amount:
            with suppress(OSError):
                self._wait_for(amount)

    def _wait_for(self, amount: int) -> None:
        card, units = get_device("cuda").xp.cuda.Device().pci_bus_id, self.budget // _UNIT
        path = os.path.join(tempfile.gettempdir(), f"ctprep-gpu-{os.getuid()}-{card}")
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        size, start = min(-(-amount // _UNIT), units), 0
        self._lock(fcntl.F_OFD_SETLKW, fcntl.F_WRLCK, _QUEUE, 1)
        while (held := self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, size))[0] != fcntl.F_UNLCK:
            start = held[2] + held[3]
            if start + size > units:
                start = 0
                time.sleep(_LOOK_SECONDS)
        self._lock(fcntl.F_OFD_SETLKW, fcntl.F_WRLCK, start, size)
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, _QUEUE, 1)

    def give_back(self) -> None:
        if self._file is not None:
            free_pool(self._kept)
            with suppress(OSError):  # closing alone would leave it locked for as long as any forked child lives
                self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
            os.close(self._file)
            self._file = None

    def _lock(self, command: int, kind: int, start: int, size: int) -> tuple[int, ...]:
        assert self._file is not None
        return _LOCK.unpack(fcntl.fcntl(self._file, command, _LOCK.pack(kind, os.SEEK_SET, start, size, 0)))


def free_pool(above: int = 0) -> None:
    """Free what CuPy's pools hold unused, on the card and on the host, if the card's is larger than `above` bytes."""
    xp = get_device("cuda").xp
    with suppress(RuntimeError):  # after a CUDA error
        if (pool := xp.get_default_memory_pool()).total_bytes() > above:
            xp.cuda.Device().synchronize()  # in a broken context this raises; freeing would print each block's error
            pool.free_all_blocks()
            xp.get_default_pinned_memory_pool().free_all_blocks()


def is_usable() -> bool:
    """False once a CUDA error has broken this process's context. Only a new process can use the GPU again."""
    try:
        get_device("cuda").xp.cuda.Device().synchronize()
    except RuntimeError:
        return False
    return True
