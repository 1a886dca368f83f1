"""Carry the corrections of a prepared case back to labels that lie on its source's grid."""

from collections.abc import Callable

import numpy as np

from ...kernels.masks.bits import Bits
from ...storage.grid import Array, Box, Grid, corner, intersection, relative, shape_of
from ...storage.zarr.shards import read_array
from ...storage.zarr.store import MAIN_LAYER
from ..volumes.geometry import covering
from .saved import Corrections

_REACH_VOXELS = 2
"""Labels this near a changed voxel are taken over too, so that no rim is left of what was erased."""


def corrected_on(source: Grid, prepared: Grid, corrections: Corrections) -> Callable[[Box, Array], Array]:
    """A function that corrects a slab of labels on `source`. Away from the changes, they keep all their detail."""
    from scipy.ndimage import maximum_filter

    if MAIN_LAYER not in corrections.layers:
        return lambda _, labels: labels
    after, original = read_array(corrections.layers[MAIN_LAYER], {}), corrections.originals.get(MAIN_LAYER)
    before = read_array(original, {}) if original else np.zeros_like(after)
    if (box := Bits.of(after != before).box(_REACH_VOXELS)) is None:
        return lambda _, labels: labels
    is_near, region = maximum_filter(after[box] != before[box], 2 * _REACH_VOXELS + 1), covering(source, prepared, box)

    def correct(slab: Box, labels: Array) -> Array:
        labels = labels.astype(np.result_type(labels, after))
        if shared := intersection(slab, region):
            rows = np.indices((1, *shape_of(shared)[1:])).reshape(3, -1).T + corner(shared)
            for z, plane in enumerate(labels[relative(slab, shared)]):
                at = np.rint(prepared.index(source.world(rows + np.array([z, 0, 0])))).astype(int) - corner(box)
                is_taken: Array = np.asarray(((at >= 0) & (at < is_near.shape)).all(axis=1))
                is_taken[is_taken] = is_near[*at[is_taken].T]
                plane[is_taken.reshape(plane.shape)] = after[box][*at[is_taken].T]
        return labels

    return correct
