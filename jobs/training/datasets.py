"""PyTorch datasets over a cohort. They need the `torch` extra."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ...engine.roster import SPLITS
from ...engine.stored.case import StoredCase
from ...engine.stored.patches import PatchReader
from ...storage.cases import Split
from ...storage.errors import UsageError
from ...storage.grid import Box, whole
from ...storage.zarr.shards import Layout
from ...storage.zarr.store import MAIN_LAYER
from ..results.cohort import Cohort

try:
    torch: Any = import_module("torch")
    MetaTensor: Any = import_module("monai.data").MetaTensor
except ImportError as error:
    raise ImportError(f'ctprep\'s datasets need its torch extra: pip install ".[torch]" ({error})') from None

Cases = Cohort | str | Path | Sequence[StoredCase]
Sample = dict[str, Any]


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
        self._opened: dict[int, PatchReader] = {}

    def _open(self, number: int) -> PatchReader:
        if number not in self._opened:
            self._opened[number] = PatchReader.of(self.cases[number], self._derived, self._label_type)
        return self._opened[number]

    def _sample(self, number: int, box: Box) -> Any:
        affine, arrays = (case := self._open(number)).read(box)
        sample: Sample = {"case": case.name, "affine": torch.from_numpy(affine)}
        sample |= {"manifest": dict(cells)} if (cells := self.cases[number].manifest) else {}
        for key, values in arrays.items():
            meta = {"affine": sample["affine"].clone(), "space": "RAS", "original_channel_dim": 0}
            meta |= {"filename_or_obj": f"{case.name}.nii.gz"}  # MONAI's SaveImage names its files by this
            sample[key] = MetaTensor(torch.from_numpy(values), meta=meta)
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
        return self._sample(number, whole(case.shape))


class PatchDataset(_Cases):
    """Random patches, as `CaseDataset` gives cases. Only the chunks that a patch touches are read.

    If some cases have labels, those that have none are left out. Draws follow `torch.manual_seed`.

    Args:
        cases: An output folder or a `Cohort`, or a list of cases from `Cohort.split`.
        split: Which cases of a folder or cohort to take. A list is taken whole.
        size: A patch's size in voxels: one number, or one each for z, y and x. By default the cohort's `patch_size`.
        foreground: The share of patches, from 0 to 1, that lie around a labelled voxel. Each class is as likely.
        per_case: The number of patches from each case in an epoch.
        transform: A function to apply to each sample, such as a MONAI `Compose`.
        derived: Whether samples also have "distance" and "instances", as in `CaseDataset`.

    >>> tuple(PatchDataset("prepared", size=96)[0]["image"].shape)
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
    ) -> None:
        super().__init__(cases, split, transform, derived)
        self.cases = [case for case in self.cases if case.store.layers] or self.cases
        size = Cohort(self.cases[0].path.parents[1]).patch_size if size is None else size
        if size is None or np.shape(size) not in ((), (3,)) or np.min(size) < 1:
            raise UsageError(f"size must be a positive number of voxels, or one each for z, y and x; got {size}.")
        if not 0 <= foreground <= 1 or per_case < 1:
            raise UsageError("foreground is a share from 0 to 1, and per_case a count of at least 1.")
        self.size, self.foreground, self.per_case = np.broadcast_to(size, 3).astype(int), foreground, per_case

    def __len__(self) -> int:
        return len(self.cases) * self.per_case

    def __getitem__(self, index: int) -> Any:
        case = self._open(number := range(len(self))[index] % len(self.cases))
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        return self._sample(number, case.draw(self.size, self.foreground, rng))
