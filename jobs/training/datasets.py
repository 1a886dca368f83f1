"""PyTorch datasets over a cohort. They need the `torch` extra."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ...engine.prepare import anchors
from ...engine.roster import SPLITS
from ...kernels import measure_labels
from ...storage.cases import Split
from ...storage.errors import UsageError
from ...storage.grid import LPS_TO_RAS, Array, Box, corner, shape_of, whole
from ...storage.volume import AIR_HU
from ...storage.zarr.shards import Layout, Shards
from ...storage.zarr.store import MAIN_LAYER, derived_layer
from ..results.cohort import Cohort, StoredCase

try:
    torch: Any = import_module("torch")
    MetaTensor: Any = import_module("monai.data").MetaTensor
except ImportError as error:
    raise ImportError(f'ctprep\'s datasets need its torch extra: pip install ".[torch]" ({error})') from None

Cases = Cohort | str | Path | Sequence[StoredCase]
Sample = dict[str, Any]


@dataclass(frozen=True)
class _Open:
    """What is read once from a case's metadata. It holds no file open, so workers may be forked at any time."""

    name: str
    affine: Array
    arrays: dict[str, list[Shards | None]]
    """The channels of each key of a sample. None stands for the map of a class that the case lacks."""
    air: float
    label_type: type
    anchors: list[Array]

    @staticmethod
    def of(case: StoredCase, derived: bool, label_type: type) -> "_Open":
        store, records = case.store, case.store.records
        arrays: dict[str, list[Shards | None]] = {"image": [image := Shards(store.array_path())]}
        if MAIN_LAYER in store.layers:
            arrays["label"] = [Shards(store.array_path(MAIN_LAYER))]
        recipe = records["decision"]["payload"]["plan"].get("recipe", {}) if derived else {}
        for kind, values in (("distance", recipe.get("distances")), ("instances", recipe.get("instances"))):
            if values:
                paths = [store.array_path(derived_layer(kind, value)) for value in values]
                arrays[kind] = [Shards(path) if path.exists() else None for path in paths]
        if entries := records["execution"]["payload"].get("labels", {}).get(MAIN_LAYER):
            found = [anchors.parse(entry["anchors"], image.shape) for entry in entries]
        elif "label" in arrays:
            labels = store.read(MAIN_LAYER).array
            found = list(anchors.sample_classes(labels, measure_labels(labels)).values())
        else:
            found = []
        knots = store.attributes["knots"]
        air = float(np.interp(AIR_HU, *np.transpose(knots))) if knots else AIR_HU
        return _Open(case.name, LPS_TO_RAS @ store.grid().matrix, arrays, air, label_type, found)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays["image"][0].shape  # type: ignore

    def read(self, box: Box) -> Sample:
        """The box may reach past the case, where there is air and no label."""
        inner = tuple(slice(max(side.start, 0), min(side.stop, n)) for side, n in zip(box, self.shape, strict=True))
        margins = [(i.start - side.start, side.stop - i.stop) for side, i in zip(box, inner, strict=True)]
        affine = self.affine.copy()
        affine[:3, 3] += affine[:3, :3] @ corner(box)
        sample: Sample = {"case": self.name, "affine": torch.from_numpy(affine)}
        for key, channels in self.arrays.items():
            parts = [np.zeros(shape_of(inner), np.uint8) if shards is None else shards[inner] for shards in channels]
            values = parts[0][None] if len(parts) == 1 else np.stack(parts)
            values = values.astype({"label": self.label_type, "instances": np.int32}.get(key, np.float32), copy=False)
            if inner != box:
                fill = {"mode": "edge"} if key == "distance" else {"constant_values": self.air * (key == "image")}
                values = np.pad(values, [(0, 0), *margins], **fill)  # type: ignore
            meta = {"affine": sample["affine"].clone(), "space": "RAS", "original_channel_dim": 0}
            sample[key] = MetaTensor(torch.from_numpy(values), meta=meta)
        return sample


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
        self._opened: dict[int, _Open] = {}

    def _open(self, number: int) -> _Open:
        if number not in self._opened:
            self._opened[number] = _Open.of(self.cases[number], self._derived, self._label_type)
        return self._opened[number]

    def _finish(self, sample: Sample) -> Any:
        return self.transform(sample) if self.transform else sample


class CaseDataset(_Cases):
    """Whole cases, as dictionaries: "case", "affine", "image" and, if the case has one, "label".

    Images and labels are MONAI MetaTensors of shape (1, z, y, x), whose affine takes those indices to RAS.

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
        case = self._open(range(len(self))[index])
        return self._finish(case.read(whole(case.shape)))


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
        case = self._open(range(len(self))[index] % len(self.cases))
        rng, spare = np.random.default_rng(int(torch.randint(2**62, ()))), np.subtract(case.shape, self.size)
        low, high = np.minimum(spare, 0), np.maximum(spare, 0)
        if case.anchors and rng.random() < self.foreground:
            voxel = rng.choice(case.anchors[rng.integers(len(case.anchors))])
            start = np.clip(voxel - rng.integers(self.size // 4, self.size - self.size // 4), low, high)
        else:
            start = rng.integers(low, high + 1)
        return self._finish(case.read(tuple(map(slice, start.tolist(), (start + self.size).tolist()))))
