"""Cut training samples from one stored case, as NumPy arrays."""

from dataclasses import dataclass

import numpy as np

from ...kernels import measure_labels
from ...storage.grid import LPS_TO_RAS, Array, Box, corner, relative, shape_of
from ...storage.volume import AIR_HU
from ...storage.zarr.shards import Shards
from ...storage.zarr.store import MAIN_LAYER, derived_layer
from ..prepare import anchors
from .case import StoredCase


@dataclass(frozen=True)
class PatchReader:
    """Reads boxes of one stored case. It holds no file open, so a loader's workers may be forked at any time."""

    name: str
    affine: Array
    arrays: dict[str, list[Shards | None]]
    """The channels of each key of a sample. None stands for the map of a class that the case lacks."""
    air: list[float]
    """The stored value of air, in each channel of the image."""
    label_type: type
    anchors: list[Array]

    @staticmethod
    def of(case: StoredCase, derived: bool, label_type: type) -> "PatchReader":
        store, records = case.store, case.store.records
        channels, image = store.channels, Shards(store.array_path())
        arrays: dict[str, list[Shards | None]] = {"image": [Shards(image.path, n) for n in range(len(channels))]}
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
        air = [float(np.interp(AIR_HU, *np.transpose(own.knots))) if own.knots else AIR_HU for own in channels]
        return PatchReader(case.name, LPS_TO_RAS @ store.grid().matrix, arrays, air, label_type, found)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays["image"][0].shape  # type: ignore

    def read(self, box: Box) -> tuple[Array, dict[str, Array]]:
        """A box's affine to RAS, and its arrays with a channel axis.

        The box may reach past the case, where there is air and no label.
        """
        inner = tuple(slice(max(side.start, 0), min(side.stop, n)) for side, n in zip(box, self.shape, strict=True))
        margins = [(i.start - side.start, side.stop - i.stop) for side, i in zip(box, inner, strict=True)]
        affine = self.affine.copy()
        affine[:3, 3] += affine[:3, :3] @ corner(box)
        arrays = {}
        for key, channels in self.arrays.items():
            parts = [np.zeros(shape_of(inner), np.uint8) if shards is None else shards[inner] for shards in channels]
            values = parts[0][None] if len(parts) == 1 else np.stack(parts)
            values = values.astype({"label": self.label_type, "instances": np.int32}.get(key, np.float32), copy=False)
            if inner != box:
                values = np.pad(values, [(0, 0), *margins], "edge" if key == "distance" else "constant")
                for plane, air, part in zip(values, self.air, parts, strict=True) if key == "image" else ():
                    plane[...] = air
                    plane[relative(box, inner)] = part
            arrays[key] = values
        return affine, arrays

    def draw(self, size: Array, foreground: float, rng: np.random.Generator) -> Box:
        """A random box of `size` voxels. With the probability `foreground`, it lies around a labelled voxel."""
        spare = np.subtract(self.shape, size)
        low, high = np.minimum(spare, 0), np.maximum(spare, 0)
        if self.anchors and rng.random() < foreground:
            voxel = rng.choice(self.anchors[rng.integers(len(self.anchors))])
            start = np.clip(voxel - rng.integers(size // 4, size - size // 4), low, high)
        else:
            start = rng.integers(low, high + 1)
        return tuple(map(slice, start.tolist(), (start + size).tolist()))
