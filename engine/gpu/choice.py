"""What `--device auto` picks. It takes a GPU only for work on which one has been timed and has won."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ...storage.cases import Case, Scan
from ...storage.dicom.series import Series
from ...storage.errors import UsageError
from .install import has_gpu_libraries, require_gpu

Encoding = Literal[".nii.gz", "JPEG 2000", "other"]


@dataclass(frozen=True)
class Win:
    """A GPU finished sooner than the CPU, start-up included, from this many cases up and with up to this many cores."""

    job: str
    encoding: Encoding
    cases: int
    cores: int
    card: str


MEASURED_WINS: tuple[Win, ...] = ()
"""`make gpu-check` prints an entry for each cohort that a GPU wins. Add only those."""


def choose_device(
    job: str, cases: Sequence[Case], count_cores: Callable[[], int] | None
) -> tuple[Literal["cpu", "cuda"], str]:
    """The device for a job, and the reason in a sentence. Workers that are elsewhere have no `count_cores`."""
    if count_cores is None:
        return "cpu", "Using the CPU: the workers' hardware is not known here. --device cuda uses their GPUs."
    if not has_gpu_libraries():
        return "cpu", "Using the CPU: the GPU libraries are not installed."
    cores, counts = count_cores(), Counter(encoding_of(case.scans[0]) for case in cases if case.scans)
    encoding, count = counts.most_common(1)[0] if counts else ("other", 0)
    work = f"{job} on {count:,} {'' if encoding == 'other' else encoding + ' '}case{'s' * (count != 1)}"
    work += f" beside {cores} core{'s' * (cores != 1)}"
    for win in MEASURED_WINS:
        if (win.job, win.encoding) == (job, encoding) and count >= win.cases and cores <= win.cores:
            try:
                require_gpu()
            except UsageError as error:
                return "cpu", f"Using the CPU, since {error}"
            return "cuda", f"Using the GPU: {win.card} was measured to be faster for {work}."
    return "cpu", f"Using the CPU: no GPU has been measured to be faster for {work}. --device cuda uses one anyway."


def encoding_of(scan: Scan) -> Encoding:
    if isinstance(scan, Series):
        return "JPEG 2000" if scan.is_lossless_jpeg2000 else "other"
    return ".nii.gz" if any(file.name.casefold().endswith(".nii.gz") for file in scan.files[:1]) else "other"
