"""The device, threads and memory that one case may use."""

import importlib
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from ..kernels.backend.device import Device, get_device, get_threads
from ..storage.errors import CaseError
from ..storage.zarr.spill import folder_of, spilling

Item = TypeVar("Item")
Result = TypeVar("Result")

PROCESS_BYTES = 300 * 10**6
"""A worker with its libraries and kernels loaded."""


@cache
def count_gpus() -> int:
    if not (find_spec("cupy") and find_spec("numba_cuda")):
        return 0
    try:
        return importlib.import_module("cupy").cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):
        return 0


def one_blas_thread() -> AbstractContextManager[Any]:
    """Our matrices are small. BLAS's idle threads would spin beside the kernels', and slow planning sixfold."""
    if os.environ.get("OPENBLAS_NUM_THREADS") == "1":  # as in our own processes, and on Dask's workers
        return nullcontext()
    return importlib.import_module("threadpoolctl").threadpool_limits(1, "blas")


class Site:
    """What the scheduler lends the running task. This one stands for no scheduler at all."""

    memory: int | None = None
    device_memory: int | None = None
    predicted: dict[str, int] | None = None
    """The peaks that the case was last admitted with, for its record."""

    def reserve(self, host_bytes: int, device_bytes: int) -> None:
        """Wait until the task may hold this much, in place of what it held before."""

    def scratch(self) -> Path | None:
        """A folder that every worker can reach, and that lasts as long as the task."""

    def spread(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Share out parts of the task. Each may hold as much as the task has reserved."""
        return list(map(work, items))


SITE = ContextVar("site", default=Site())  # noqa: B039


def each(array: Any, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Work on parts of a case: here if `array` is in memory, or on any free worker if it is spilled."""
    if (folder := folder_of(array)) is None:
        return list(map(work, items))
    return SITE.get().spread(partial(_spilling, folder, work), items)


def _spilling(folder: Path, work: Callable[[Item], Result], item: Item) -> Result:
    with spilling(folder):
        return work(item)


@dataclass(frozen=True)
class Hardware:
    device_name: str = "cpu"
    """With "auto", each worker uses a GPU if it has one."""
    memory_limit: int | None = None

    @property
    def device(self) -> Device:
        if self.device_name == "cuda" and not count_gpus():
            raise RuntimeError("--device cuda was asked for, and this worker has no usable GPU")
        return get_device("cuda" if self.device_name != "cpu" and count_gpus() else "cpu")

    @property
    def threads(self) -> int:
        return get_threads()

    def device_bytes(self, peak_bytes: int) -> int:
        """Every array of voxels on the host may have a copy on the GPU."""
        return peak_bytes - PROCESS_BYTES if self.device_name != "cpu" and count_gpus() else 0

    def fit(self, held: int, spilled: int) -> tuple[int, bool]:
        """Of a case's peaks in memory and spilled, the one that it will have; and whether that is spilled."""
        return (spilled, True) if spilled < held and self._shortage(held) else (held, False)

    def admit(self, peak_bytes: int, subject: str) -> None:
        """Wait for the memory that a case is predicted to need, or refuse it if there will never be enough."""
        if shortage := self._shortage(peak_bytes):
            raise CaseError(subject, shortage, "Raise --memory-limit, or use a larger machine.", "resources")
        site, on_device = SITE.get(), self.device_bytes(peak_bytes)
        site.predicted = {"host": peak_bytes, "device": on_device}
        site.reserve(peak_bytes - PROCESS_BYTES, on_device)

    def _shortage(self, peak_bytes: int) -> str | None:
        site = SITE.get()
        for need, limit, where in (
            (peak_bytes, self.memory_limit, "memory"),
            (peak_bytes, site.memory, "memory"),
            (self.device_bytes(peak_bytes), site.device_memory, "GPU memory"),
        ):
            if limit and need > limit:
                return f"it needs about {need // 10**6:,} MB of {where}, and the limit is {limit // 10**6:,} MB"
        return None
