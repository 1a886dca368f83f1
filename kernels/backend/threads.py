"""The threads that CPU kernels run on."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_threads = _CORES


def get_threads() -> int:
    return _threads


def set_threads(count: int) -> None:
    """Limit the CPU kernels of this process to a number of threads. By default they use every available core.

    Args:
        count: The number of threads, 1 or more.

    >>> set_threads(2)
    """
    global _threads
    if count < 1:
        raise ValueError(f"the number of threads must be at least 1, got {count}")
    _threads = count


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_CORES, thread_name_prefix="ctprep")


def spread(work: Callable[[int], object], count: int) -> None:
    """Call `work(0)` to `work(count - 1)` on the kernel threads, the caller's among them."""
    queue = iter(range(count))

    def drain() -> None:
        for index in queue:
            work(index)

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(min(_threads, count) - 1)]
    try:
        drain()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
