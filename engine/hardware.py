"""The device, threads and memory that one case may use."""

import importlib
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from ..kernels.device import Device, get_device, get_threads
from ..storage.errors import CaseError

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

    def admit(self, peak_bytes: int, subject: str) -> None:
        if self.memory_limit is not None and peak_bytes > self.memory_limit:
            cause = f"it needs about {peak_bytes // 10**6:,} MB, and the limit is {self.memory_limit // 10**6:,} MB"
            raise CaseError(subject, cause, "Raise --memory-limit, or choose a coarser --spacing.", "resources")
