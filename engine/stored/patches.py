"""Cut training samples from one stored case, as NumPy or CuPy arrays."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ...kernels import Sampling, measure_labels, sample_image, sample_labels
from ...storage.grid import LPS_TO_RAS, Array, Box, corner, intersection, relative, shape_of, whole
from ...storage.volume import AIR_HU
from ...storage.zarr.shards import Shards
from ...storage.zarr.store import MAIN_LAYER, Store, derived_layer
from ..prepare import anchors
from .case import StoredCase
from .decoded import Decoded

_STEPS = 2**24
"""A patch's matrix is in whole steps of this many to a voxel, so that it is as exact from any corner of the case."""


@dataclass(frozen=True)
class Patch:
    """Where a sample lies in its case. It may reach past the case, where there is air and no label."""

    box: Box
    motion: Array | None = None
    """If it is turned or scaled: the 4×4 matrix that takes each index in the box to the one that is read."""

    @property
    def matrix(self) -> Array:
        """From an index of the patch to one of the case."""
        matrix = np.eye(4)
        matrix[:3, 3] = corner(self.box)
        return matrix if self.motion is None else np.rint(self.motion @ matrix * _STEPS) / _STEPS

    @property
    def reach(self) -> Box:
        """The voxels that it is interpolated from."""
        ends = self.matrix[:3] @ np.transpose(list(product(*((0, n - 1) for n in shape_of(self.box)), [1])))
        low, high = np.floor([ends.min(axis=1), ends.max(axis=1)]).astype(int)
        return tuple(map(slice, low.tolist(), (high + 2).tolist()))

    def sampling(self, source: Box) -> Sampling:
        """Its grid, in the indices of one box of the case."""
        matrix, (depth, height, width) = self.matrix[:3], shape_of(self.box)
        matrix[:, 3] -= corner(source)
        return Sampling((depth, height, width), matrix)


@dataclass(frozen=True)
class Augmentation:
    """Random rotation and scaling, in millimetres."""

    degrees: Array
    """The most that a patch turns either way about the case's z, y and x axes."""
    scale: Array
    """The least and the most by which the anatomy is magnified."""
    share: float

    def draw(self, steps: Array, pivot: Array, rng: np.random.Generator) -> Array | None:
        """A `Patch.motion` that leaves the index `pivot` in place. `steps` takes indices to millimetres."""
        if rng.random() >= self.share:
            return None
        linear = to_mm = np.linalg.cholesky(steps.T @ steps).T
        for axis, angle in enumerate(np.radians(rng.uniform(-self.degrees, self.degrees))):
            turn, plane = np.eye(3), [axis - 2, axis - 1]
            turn[np.ix_(plane, plane)] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
            linear = turn @ linear
        motion = np.eye(4)
        motion[:3, :3] = np.linalg.solve(to_mm, linear) / rng.uniform(*self.scale)
        motion[:3, 3] = pivot - motion[:3, :3] @ pivot
        return motion


def stored_arrays(store: Store, derived: bool) -> dict[str, list[Shards | None]]:
    """The channels of each key of a sample. None stands for the map of a class that the case lacks."""
    arrays: dict[str, list[Shards | None]] = {
        "image": [Shards(store.array_path(), n) for n in range(len(store.channels))]
    }
    if MAIN_LAYER in store.layers:
        arrays["label"] = [Shards(store.array_path(MAIN_LAYER))]
    recipe = store.records["decision"]["payload"]["plan"].get("recipe", {}) if derived else {}
    for kind, values in (("distance", recipe.get("distances")), ("instances", recipe.get("instances"))):
        if values:
            paths = [store.array_path(derived_layer(kind, value)) for value in values]
            arrays[kind] = [Shards(path) if path.exists() else None for path in paths]
    return arrays


@dataclass(frozen=True)
class PatchReader:
    """Reads patches of one stored case. It holds none of its files open, so a loader's workers may fork at any time."""

    name: str
    shape: tuple[int, ...]
    affine: Array
    arrays: dict[str, list[Shards | None]]
    air: list[float]
    """The stored value of air, in each channel of the image."""
    label_type: type
    anchors: list[Array]
    decoded: Decoded | None

    @staticmethod
    def of(case: StoredCase, derived: bool, label_type: type, decoded: Decoded | None = None) -> "PatchReader":
        store, grid = case.store, case.store.grid()
        arrays = stored_arrays(store, derived)
        if entries := store.records["execution"]["payload"].get("labels", {}).get(MAIN_LAYER):
            found = [anchors.parse(entry["anchors"], grid.shape) for entry in entries]
        elif "label" in arrays:
            labels = store.read(MAIN_LAYER).array
            found = list(anchors.sample_classes(labels, measure_labels(labels)).values())
        else:
            found = []
        air = [float(np.interp(AIR_HU, *np.transpose(own.knots))) if own.knots else AIR_HU for own in store.channels]
        return PatchReader(case.name, grid.shape, LPS_TO_RAS @ grid.matrix, arrays, air, label_type, found, decoded)

    def draw(
        self, size: Array, foreground: float, rng: np.random.Generator, augmentation: Augmentation | None = None
    ) -> Patch:
        """A random patch of `size` voxels.

        With the probability `foreground`, it lies around a labelled voxel. It turns about that voxel, and so keeps it.
        """
        spare = np.subtract(self.shape, size)
        low, high = np.minimum(spare, 0), np.maximum(spare, 0)
        if self.anchors and rng.random() < foreground:
            pivot = rng.choice(self.anchors[rng.integers(len(self.anchors))])
            start = np.clip(pivot - rng.integers(size // 4, size - size // 4), low, high)
        else:
            start = rng.integers(low, high + 1)
            pivot = np.maximum(start, 0) + (np.minimum(size, self.shape) - 1) / 2
        box = tuple(map(slice, start.tolist(), (start + size).tolist()))
        return Patch(box, augmentation.draw(self.affine[:3, :3], pivot, rng) if augmentation else None)

    def read(self, patch: Patch) -> tuple[Array, dict[str, Array]]:
        """A patch's affine to RAS, and its arrays with a channel axis. They are the caller's to change."""
        arrays = {}
        for key, channels in self.arrays.items():
            dtype = {"label": self.label_type, "instances": np.int32}.get(key, np.float32)
            beyond = self.air if key == "image" else [None if key == "distance" else 0] * len(channels)
            parts = [self._channel(shards, patch, dtype, own) for shards, own in zip(channels, beyond, strict=True)]
            arrays[key] = parts[0][None] if len(parts) == 1 else self._xp.stack(parts)
        return self.affine @ patch.matrix, arrays

    @property
    def _xp(self) -> Any:
        return self.decoded.xp if self.decoded else np

    def _channel(self, shards: Shards | None, patch: Patch, dtype: type, beyond: float | None) -> Array:
        """`beyond` is the value outside the case. With None, that of its edge holds."""
        if shards is None:
            return self._xp.zeros(shape_of(patch.box), dtype)
        kept = self.decoded.whole(shards) if self.decoded else None
        if patch.motion is None:
            return self._cut(shards, kept, patch.box, dtype, beyond)
        if beyond is None:
            source = self._cut(shards, kept, box := patch.reach, dtype, None)
        elif kept is not None and kept.dtype != np.uint32:  # the kernel would convert all of those
            source, box = kept, whole(self.shape)
        else:
            source = self._cut(shards, kept, box := self._inner(patch.reach), shards.dtype, beyond)
        if dtype is np.float32:
            return sample_image(source, patch.sampling(box), outside=beyond or 0)
        return sample_labels(source, patch.sampling(box)).astype(dtype, copy=False)

    def _inner(self, box: Box) -> Box:
        inner = intersection(box, whole(self.shape))
        assert inner
        return inner

    def _cut(self, shards: Shards, kept: Array | None, box: Box, dtype: Any, beyond: float | None) -> Array:
        xp, inner = self._xp, self._inner(box)
        part = xp.asarray(shards[inner]) if kept is None else kept[inner]
        if inner == box:
            return part.astype(dtype, order="C", copy=kept is not None)
        out = xp.empty(shape_of(box), dtype)
        out[own := relative(box, inner)] = part
        for axis, side in enumerate(own):
            for margin, edge in ((slice(side.start), side.start), (slice(side.stop, None), side.stop - 1)):
                before, after = (slice(None),) * axis, own[axis + 1 :]
                value = out[(*before, slice(edge, edge + 1), *after)] if beyond is None else beyond
                out[(*before, margin, *after)] = value
        return out
