"""The device, threads and memory that one case may use."""

import os
import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..kernels.backend.device import Device, GpuError, get_device
from ..kernels.backend.threads import get_threads
from ..storage.decoder import Decoder
from ..storage.errors import CaseError
from ..storage.zarr.spill import folder_of, spilling

Item = TypeVar("Item")
Result = TypeVar("Result")

PROCESS_BYTES = 300 * 10**6
"""A worker with its libraries and kernels loaded."""
_DECODING_FACTOR = 3
"""While a GPU inflates a file, it holds up to this many times what the rest of the case needs."""


def processor_name() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.machine()


def one_blas_thread() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread. Our matrices are small, and its idle threads would slow planning sixfold."""
    if os.environ.get("OPENBLAS_NUM_THREADS") == "1":  # as in our own processes, and on Dask's workers
        return nullcontext()
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")


class CaseResources:
    """Memory, scratch space and extra workers for the running case. This base class sets no limits and adds nothing."""

    memory: int | None = None
    device_memory: int | None = None
    """The bytes of GPU memory that one case may take."""
    avoids_gpu = False
    """Set while a case is tried again on the CPU, after an error on the GPU."""
    predicted: dict[str, int] | None = None
    """The memory peaks that the case was last admitted with, for its record."""

    def reserve(self, host_bytes: int, device_bytes: int) -> None:
        """Wait until the task may hold this much, in place of what it held before."""

    def scratch(self) -> Path | None:
        """A folder that every worker can reach, and that lasts as long as the task."""

    def spread(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Share out parts of the task. Each may hold as much as the task has reserved."""
        return list(map(work, items))


CASE_RESOURCES = ContextVar("case_resources", default=CaseResources())  # noqa: B039


def each(array: Any, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Work on parts of a case: here if `array` is in memory, or on any free worker if it is spilled."""
    if (folder := folder_of(array)) is None:
        return list(map(work, items))
    return CASE_RESOURCES.get().spread(partial(_spilling, folder, work), items)


def _spilling(folder: Path, work: Callable[[Item], Result], item: Item) -> Result:
    with spilling(folder):
        return work(item)


@dataclass(frozen=True)
class Hardware:
    """The device and the memory limit that the user asked for, as they apply to the running case."""

    device_name: str = "cpu"
    """Either "cpu" or "cuda"."""
    memory_limit: int | None = None

    @property
    def uses_gpu(self) -> bool:
        return self.device_name == "cuda" and not CASE_RESOURCES.get().avoids_gpu

    @property
    def device(self) -> Device:
        return get_device("cuda" if self.uses_gpu else "cpu")

    @property
    def threads(self) -> int:
        return get_threads()

    def decoder(self, peak_bytes: int) -> Decoder | None:
        """What decodes the input of a case that was admitted with this peak; None for the host."""
        if not self.uses_gpu:
            return None
        from .gpu.decoding import GpuDecoder

        return GpuDecoder(self.device, self._reserved_on_device(peak_bytes))

    def device_bytes(self, peak_bytes: int) -> int:
        """The GPU memory that a case cannot do without: a copy of every array that the CPU would hold."""
        return peak_bytes - PROCESS_BYTES if self.uses_gpu else 0

    def _reserved_on_device(self, peak_bytes: int) -> int:
        wanted = _DECODING_FACTOR * self.device_bytes(peak_bytes)
        return min(wanted, CASE_RESOURCES.get().device_memory or wanted)

    def fit(self, held: int, spilled: int) -> tuple[int, bool]:
        """Given a case's peak in memory and its peak if spilled to disk: the one it will have, and if it spills."""
        is_short = self._shortage(held) or self._overfills_gpu(held)
        return (spilled, True) if spilled < held and is_short else (held, False)

    def admit(self, peak_bytes: int, subject: str) -> None:
        """Wait for the memory that a case is predicted to need, or refuse it if there will never be enough.

        If only the GPU is too small, a `GpuError` sends the case to the CPU.
        """
        if shortage := self._shortage(peak_bytes):
            raise CaseError(subject, shortage, "Raise --memory-limit, or use a larger machine.", "resources")
        if self._overfills_gpu(peak_bytes):
            raise GpuError("its memory is too small for the case")
        resources, on_device = CASE_RESOURCES.get(), self._reserved_on_device(peak_bytes)
        resources.predicted = {"host": peak_bytes, "device": on_device}
        resources.reserve(peak_bytes - PROCESS_BYTES, on_device)

    def _overfills_gpu(self, peak_bytes: int) -> bool:
        return (limit := CASE_RESOURCES.get().device_memory) is not None and self.device_bytes(peak_bytes) > limit

    def _shortage(self, peak_bytes: int) -> str | None:
        for limit in (self.memory_limit, CASE_RESOURCES.get().memory):
            if limit and peak_bytes > limit:
                return f"it needs about {peak_bytes // 10**6:,} MB of memory, and the limit is {limit // 10**6:,} MB"
        return None
