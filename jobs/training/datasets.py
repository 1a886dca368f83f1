"""PyTorch datasets over a cohort. They need the `torch` extra."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from dask.utils import parse_bytes

from ...engine.gpu.install import count_gpus
from ...engine.gpu.memory import card_bytes
from ...engine.roster import SPLITS
from ...engine.stored.case import StoredCase
from ...engine.stored.decoded import Decoded, InSharedMemory, OnGpu
from ...engine.stored.patches import Augmentation, Patch, PatchReader, stored_arrays
from ...kernels import set_threads
from ...kernels.backend.device import get_device
from ...kernels.tensors import as_tensor
from ...storage.cases import Split
from ...storage.errors import UsageError
from ...storage.grid import whole
from ...storage.zarr.shards import Layout
from ...storage.zarr.store import MAIN_LAYER
from ..executors.resources import usable_memory
from ..results.cohort import Cohort

try:
    torch: Any = import_module("torch")
    MetaTensor: Any = import_module("monai.data").MetaTensor
except ImportError as error:
    raise ImportError(f'ctprep\'s datasets need its torch extra: pip install ".[torch]" ({error})') from None

Cases = Cohort | str | Path | Sequence[StoredCase]
Sample = dict[str, Any]

_HOST_SHARE, _CARD_SHARE = 0.5, 0.25


class _Cases(torch.utils.data.Dataset):
    def __init__(self, cases: Cases, split: str, transform: Callable[[Sample], Any] | None, derived: bool) -> None:
        if isinstance(cases, str | Path | Cohort):
            if split not in SPLITS:
                raise UsageError(f"{split!r} is not a split. Choose train, val or test.")
            cases = (cases if isinstance(cases, Cohort) else Cohort(cases)).split()[split]
        if not cases:
            raise UsageError("There is no case in this split. Cohort.split(val=0.2) sets validation cases aside.")
        if bare := next((case.name for case in cases if not case.store.has_image), None):
            raise UsageError(f"{bare} has only masks, and no scan to train on. Give a list of cases without it.")
        self.cases, self.transform = list(cases), transform
        self._derived = derived
        # A loader's workers cast a batch to the type of its first sample, so all must have the same.
        maps = (case.store.array_path(MAIN_LAYER) for case in self.cases)
        self._label_type = np.uint8 if all(Layout.read(m).dtype == np.uint8 for m in maps if m.exists()) else np.int32
        self._decoded: Decoded | None = None
        self._opened: dict[int, PatchReader] = {}

    def _open(self, number: int) -> PatchReader:
        if number not in self._opened:
            self._opened[number] = PatchReader.of(self.cases[number], self._derived, self._label_type, self._decoded)
        return self._opened[number]

    def _sample(self, number: int, patch: Patch) -> Any:
        affine, arrays = (case := self._open(number)).read(patch)
        sample: Sample = {"case": case.name, "affine": torch.from_numpy(affine)}
        sample |= {"manifest": dict(cells)} if (cells := self.cases[number].manifest) else {}
        for key, values in arrays.items():
            meta = {"affine": sample["affine"].clone(), "space": "RAS", "original_channel_dim": 0}
            meta |= {"filename_or_obj": f"{case.name}.nii.gz"}  # MONAI's SaveImage names its files by this
            sample[key] = MetaTensor(as_tensor(values), meta=meta)
        return self.transform(sample) if self.transform else sample


class CaseDataset(_Cases):
    """Whole cases, as dictionaries: "case", "affine", "image" and, if the case has one, "label".

    Images and labels are MONAI MetaTensors of shape (c, z, y, x), whose affine takes those indices to RAS. If the input
    was a manifest with other columns, "manifest" has the case's cells as text, by heading.

    Args:
        cases: An output folder or a `Cohort`, or a list of cases from `Cohort.split`.
        split: Which cases of a folder or cohort to take. A list is taken whole.
        transform: A function to apply to each sample, such as a MONAI `Compose`.
        derived: Whether samples also have "distance", in mm, and "instances". Each has a channel for each class that
            `prepare` made it for.

    >>> sample = CaseDataset("prepared", "test")[0]
    >>> sorted(sample)
    ['affine', 'case', 'image', 'label']
    """

    def __init__(
        self,
        cases: Cases,
        split: Split = "train",
        *,
        transform: Callable[[Sample], Any] | None = None,
        derived: bool = False,
    ) -> None:
        super().__init__(cases, split, transform, derived)

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> Any:
        case = self._open(number := range(len(self))[index])
        return self._sample(number, Patch(whole(case.shape)))


class PatchDataset(_Cases):
    """Random patches, as `CaseDataset` gives cases. Cases stay decoded in memory as far as they fit.

    If some cases have labels, those that have none are left out. Draws follow `torch.manual_seed`.

    Args:
        cases: An output folder or a `Cohort`, or a list of cases from `Cohort.split`.
        split: Which cases of a folder or cohort to take. A list is taken whole.
        size: A patch's size in voxels: one number, or one each for z, y and x. By default the cohort's `patch_size`.
        foreground: The share of patches, from 0 to 1, that lie around a labelled voxel. Each class is as likely.
        per_case: The number of patches from each case in an epoch.
        transform: A function to apply to each sample, such as a MONAI `Compose`.
        derived: Whether samples also have "distance" and "instances", as in `CaseDataset`.
        rotate: The most that a patch is turned either way, in degrees: one number, or one each about z, y and x.
        scale: The least and the most by which the anatomy is magnified, such as (0.7, 1.4).
        augmented: The share of patches, from 0 to 1, that `rotate` and `scale` apply to.
        memory_limit: The most memory for decoded cases, in bytes or like "8GB". By default half of what is free, or a
            quarter of a GPU's. Other cases, and with 0 all, are read from the chunks that each patch touches.
        device: "cpu", or a GPU such as "cuda" or "cuda:1". There the cases are kept and the patches made, so the
            loader must have no workers.

    >>> tuple(PatchDataset("prepared", size=96, rotate=30, scale=(0.7, 1.4))[0]["image"].shape)
    (1, 96, 96, 96)
    """

    def __init__(
        self,
        cases: Cases,
        split: Split = "train",
        *,
        size: int | Sequence[int] | None = None,
        foreground: float = 1 / 3,
        per_case: int = 16,
        transform: Callable[[Sample], Any] | None = None,
        derived: bool = False,
        rotate: float | Sequence[float] = 0,
        scale: Sequence[float] = (1, 1),
        augmented: float = 1,
        memory_limit: int | str | None = None,
        device: str = "cpu",
    ) -> None:
        super().__init__(cases, split, transform, derived)
        self.cases = [case for case in self.cases if case.store.layers] or self.cases
        size = Cohort(self.cases[0].path.parents[1]).patch_size if size is None else size
        if size is None or np.shape(size) not in ((), (3,)) or np.min(size) < 1:
            raise UsageError(f"size must be a positive number of voxels, or one each for z, y and x; got {size}.")
        if not 0 <= foreground <= 1 or per_case < 1:
            raise UsageError("foreground is a share from 0 to 1, and per_case a count of at least 1.")
        self.size, self.foreground, self.per_case = np.broadcast_to(size, 3).astype(int), foreground, per_case
        self._augmentation, self._card = _augmentation(rotate, scale, augmented), _card(device)
        keys = (stored_arrays(case.store, derived).values() for case in self.cases)
        arrays = (shards for key in keys for channels in key for shards in channels if shards)
        limit = None if memory_limit is None else _bytes(memory_limit)
        with self._on_card():
            if self._card is not None:
                self._decoded = OnGpu(arrays, int(_CARD_SHARE * card_bytes()) if limit is None else limit)
            else:
                self._decoded = InSharedMemory(arrays, *(_host_budget() if limit is None else (limit, 0)))
            if self._augmentation:  # load the kernels once, and not in each epoch's workers
                case, always = self._open(0), replace(self._augmentation, share=1)
                case.read(case.draw(self.size, 0, np.random.default_rng(0), always))

    def _on_card(self) -> Any:
        return nullcontext() if self._card is None else get_device("cuda").xp.cuda.Device(self._card)

    def __len__(self) -> int:
        return len(self.cases) * self.per_case

    def __getitem__(self, index: int) -> Any:
        case = self._open(number := range(len(self))[index] % len(self.cases))
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        if torch.utils.data.get_worker_info():
            if self._card is not None:
                raise UsageError("Patches on a GPU are made in the training process. Give the loader num_workers=0.")
            set_threads(torch.get_num_threads())
        with self._on_card():
            return self._sample(number, case.draw(self.size, self.foreground, rng, self._augmentation))


def _augmentation(rotate: Any, scale: Any, share: float) -> Augmentation | None:
    if np.shape(rotate) not in ((), (3,)) or not 0 <= np.min(rotate) <= np.max(rotate) <= 180:
        raise UsageError(f"rotate must be 0 to 180 degrees, or such a number each for z, y and x; got {rotate}.")
    if np.shape(scale) != (2,) or not 0.1 <= scale[0] <= scale[1] <= 10:
        raise UsageError(f"scale must be the least and the most factor, from 0.1 to 10, like (0.7, 1.4); got {scale}.")
    if not 0 <= share <= 1:
        raise UsageError(f"augmented is a share from 0 to 1; got {share}.")
    degrees, factors = np.ones(3) * rotate, np.array(scale, float)
    return Augmentation(degrees, factors, share) if share and (degrees.any() or (factors != 1).any()) else None


def _card(device: Any) -> int | None:
    """The number of a GPU, or None for the CPU."""
    if str(device) == "cpu":
        return None
    if not (named := re.fullmatch(r"cuda(?::(\d+))?", str(device))):
        raise UsageError(f"{device!r} is not a device. Choose cpu, cuda, or a card such as cuda:1.")
    if int(named[1] or 0) >= (count := count_gpus()):
        raise UsageError(f"There is no {device}: CUDA finds {count} GPUs, numbered from 0.")
    return int(named[1] or torch.cuda.current_device())


def _bytes(amount: int | str) -> int:
    with suppress(ValueError, AttributeError, OverflowError):
        if (parsed := parse_bytes(amount)) >= 0:
            return parsed
    raise UsageError(f"{amount!r} is not an amount of memory. Write it like 8GB, or 0 to keep nothing.")


@cache
def _host_budget() -> tuple[int, int]:
    """The bytes that a dataset may keep, and those that must stay free.

    The second is fixed by the first dataset, so that folds, and the processes of one training, share one budget.
    """
    limit = int(_HOST_SHARE * usable_memory())
    return limit, psutil.virtual_memory().available - limit
