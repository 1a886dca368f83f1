"""Whether this machine has a GPU, and the libraries that ctprep needs for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import numpy as np

from ...kernels import map_intensity
from ...kernels.backend.device import get_device
from ...kernels.codecs import nvcomp
from ...storage.errors import UsageError

_INSTALL = (
    'In a new environment, install ctprep with the extra that matches the CUDA version in nvidia-smi: ".[cu13]" or '
    '".[cu12]". Or use --device cpu.'
)


def has_gpu_libraries() -> bool:
    """Whether CuPy is installed. This loads nothing, and does not show that it works."""
    return find_spec("cupy") is not None


@cache
def count_gpus() -> int:
    """The number of GPUs, or a `UsageError` that says why there is none."""
    with _explaining("CuPy cannot be imported"):
        xp = get_device("cuda").xp
    with _explaining("CUDA finds no GPU or no driver"):
        return xp.cuda.runtime.getDeviceCount()


@cache
def require_gpu() -> None:
    """Try each library once, so that a broken install gives one `UsageError` and no failed cases."""
    count_gpus()
    with _explaining("CuPy cannot run on the GPU"):
        sample = get_device("cuda").xp.asarray(np.ones((1, 1, 1), np.int16)) + 1
    with _explaining("ctprep's kernels cannot run on the GPU"):
        map_intensity(sample, [(0, 0), (1, 1)]).item()
    with _explaining("nvCOMP cannot be loaded"):
        nvcomp.library()
    with _explaining("Dask-CUDA cannot be imported"):
        import dask_cuda  # noqa: F401  # pyright: ignore[reportMissingImports]


@contextmanager
def _explaining(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
        cause = lines[0] if lines else type(error).__name__
        raise UsageError(f"--device cuda cannot be used: {problem} ({cause}). {_INSTALL}") from None
