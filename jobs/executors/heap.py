"""Let a process of our own reuse its memory from case to case.

glibc hands every large array back to the system, and faulting the pages in again costs a fifth of a case's time.
"""

import ctypes
from contextlib import suppress

KEPT_BYTES = 2**29
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    with suppress(AttributeError):  # another C library
        for setting, value in ((_MMAP_MAX, 0), (_ARENA_MAX, 1), (_TRIM_THRESHOLD, KEPT_BYTES)):
            ctypes.CDLL(None).mallopt(setting, value)


def release_freed_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
