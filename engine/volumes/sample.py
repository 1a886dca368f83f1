"""The few ways in which checks reach a source's voxels. Each is one step, and gives a small array on the host."""

from typing import Any

import numpy as np

from ...kernels.backend.device import is_on_gpu, to_host
from ...kernels.backend.vocabulary import Array
from ...storage.volume import Volume
from ...storage.zarr.spill import Spill, slabs
from .geometry import spacing_zyx

_TISSUE_HU = -500


def gather(array: Array, index: Array) -> Array:
    """The voxels at whole indices, which run along the last axis of `index`."""
    lines = index[..., 0], index[..., 1], index[..., 2]
    if is_on_gpu(array):  # one index for each voxel crosses the bus, and not three
        return to_host(array.reshape(-1)[np.ravel_multi_index(lines, array.shape)])
    return array[lines]


def lattice(array: Array, steps: tuple[slice, ...]) -> Array:
    """The voxels that a strided slice of each axis selects."""
    if isinstance(array, Spill):
        return array[np.ix_(*(np.arange(n)[step] for n, step in zip(array.shape, steps, strict=True)))]
    return np.ascontiguousarray(to_host(array[steps]))


def extremes(array: Array) -> tuple[float, float]:
    """The lowest and the highest voxel."""
    ends = np.array([(float(array[slab].min()), float(array[slab].max())) for slab in slabs(array)])
    return ends.min(), ends.max()


def describe_source(source: Volume, seed: int) -> dict[str, Any]:
    """For the report: the source's spacing, and the 5th, 50th and 95th percentile of a sample of its tissue."""
    hu = gather(source.array, np.random.default_rng(seed).integers(source.grid.shape, size=(2048, 3)))
    tissue = np.sort(hu[hu > _TISSUE_HU])
    spread = [round(float(tissue[len(tissue) * n // 20])) for n in (1, 10, 19)] if len(tissue) else None
    return {"source_spacing_zyx": spacing_zyx(source.grid).round(3).tolist(), "tissue_hu": spread}
