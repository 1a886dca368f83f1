"""A few voxels of each class, kept in the record so that training finds foreground without reading a label map."""

from collections.abc import Sequence

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...kernels.masks.regions import Regions
from ...storage.grid import corner

ANCHORS = 96


def sample_classes(labels: Array, regions: Regions, count: int = ANCHORS) -> dict[int, Array]:
    """For each class, up to `count` voxel indices spread over it. Only a lattice within its box is read."""
    found, rng = {}, np.random.default_rng(0)
    for value in regions.present.tolist():
        box = regions.box(value)
        for step in (max(1, int(np.cbrt(regions.sizes[value] / (2 * count)))), 1):
            voxels = np.argwhere(labels[box][::step, ::step, ::step] == value) * step + corner(box)
            if len(voxels) >= min(count, regions.sizes[value]) // 2 + 1:
                break
        found[value] = voxels[rng.permutation(len(voxels))[:count]]  # type: ignore
    return found


def merge(parts: Sequence[tuple[int, Array]], shape: tuple[int, ...]) -> str:
    """Combine each slab's voxel count and sample of a class into one sample, as text: flat indices into `shape`."""
    total = sum(size for size, _ in parts)
    voxels = np.concatenate([sample[: -(-ANCHORS * size // total)] for size, sample in parts])
    return " ".join(map(str, (voxels @ (shape[1] * shape[2], shape[2], 1)).tolist()))


def parse(text: str, shape: tuple[int, ...]) -> Array:
    """The voxel indices in the text that `merge` made, one a row."""
    return np.column_stack(np.unravel_index(list(map(int, text.split())), shape))
