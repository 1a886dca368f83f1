"""The liver, tumour and vessel masks that surfaces are planned on, with cached look-ups of distance."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from ...kernels.backend.device import Device, to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...kernels.masks.distance import distances
from ...storage.files import digest, digest_json
from ...storage.grid import Box, Grid, corner, widened

VESSEL_REACH_MM = 5.0
"""A cut this close to a vessel counts as exposing it."""


@dataclass(frozen=True)
class Anatomy:
    """Boolean masks on the host, all on one grid."""

    grid: Grid
    organ: Array
    """The liver with its tumours."""
    tumour: Array
    """Every voxel of the mask, fragments included."""
    vessels: dict[str, Array]
    device: Device

    @cached_property
    def digest(self) -> str:
        """Identifies the masks and their grid. Stored confirmations hold it, so its value must never change."""
        masks = (self.organ, self.tumour, *self.vessels.values())
        return digest_json([self.grid.shape, self.grid.affine, *(digest(Bits.of(m).words.data) for m in masks)])

    @cached_property
    def tumour_box(self) -> Box:
        box = Bits.of(self.tumour).box()
        assert box is not None
        return box

    @cached_property
    def outline(self) -> Array:
        """In LPS, the corners of the tumour's voxels that lie on its surface."""
        return self.grid.world(outline_of(self.tumour[self.tumour_box]) + corner(self.tumour_box))

    @cached_property
    def outline_tree(self) -> KDTree:
        return tree_of(self.outline)

    @cached_property
    def vessel_tree(self) -> KDTree | None:
        voxels = Bits.union([Bits.of(mask) for mask in self.vessels.values()]).voxels() if self.vessels else ()
        return tree_of(self.grid.world(voxels)) if len(voxels) else None

    def near_vessel(self, points: Array, reach_mm: float = VESSEL_REACH_MM) -> Array:
        """Whether each point in LPS is within reach of a vessel voxel."""
        if self.vessel_tree is None:
            return np.zeros(points.shape[:-1], bool)
        return np.isfinite(nearest_mm(self.vessel_tree, points, reach_mm))

    def near_tumour(self, millimetres: float) -> tuple[Box, Array]:
        """A box, and within it the organ's voxels that are this close to a tumour voxel.

        On a sheared grid, a few voxels that are farther away are included.
        """
        reach = millimetres / np.linalg.svd(self.grid.steps / self.grid.spacing)[1].min()
        box = widened(self.tumour_box, int(reach / self.grid.spacing.min()) + 1, self.grid.shape)
        field = distances(~Bits.of(self.device.xp.asarray(self.tumour[box])), self.grid.spacing)
        return box, to_host(field < reach) & self.organ[box]

    def look_up(self, mask: Array, points: Array) -> Array:
        """A mask's values at points in LPS. Points beyond the grid give False."""
        index = np.rint(self.grid.index(points.reshape(-1, 3))).astype(int)
        is_inside = np.asarray(((index >= 0) & (index < mask.shape)).all(axis=1))
        return (mask[tuple((index * is_inside[:, None]).T)] & is_inside).reshape(points.shape[:-1])


def tree_of(points: Array) -> KDTree:
    return KDTree(points, leafsize=32, balanced_tree=False)


def nearest_mm(tree: KDTree, points: Array, reach_mm: float = np.inf, tolerance: float = 0) -> Array:
    """Each point's distance to the nearest of the tree's, or infinity beyond `reach_mm`. `tolerance` is a share."""
    return np.asarray(tree.query(points, eps=tolerance, distance_upper_bound=reach_mm)[0])


def outline_of(mask: Array) -> Array:
    """The voxel corners on the surface of a mask, as indices that end in .5."""
    some = every = np.pad(mask, 1)
    for axis in range(3):
        lower, upper = ((slice(None),) * axis + (side,) for side in (slice(-1), slice(1, None)))
        some, every = some[lower] | some[upper], every[lower] & every[upper]
    return Bits.of(some ^ every).voxels() - 0.5
