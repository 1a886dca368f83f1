"""The liver, tumour and vessel masks that surfaces are planned on, with cached look-ups of distance."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from ...kernels.backend.device import Device
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...kernels.masks.distance import distances
from ...storage.files import digest, digest_json
from ...storage.grid import Box, Grid, corner, placed, widened, within
from ..liver.lesions import Lesions

VESSEL_REACH_MM = 5.0
"""A cut this close to a vessel counts as exposing it."""
_CELL_MM = 3.0


@dataclass(frozen=True, eq=False)
class Lesion:
    """One connected piece of tumour."""

    number: int
    """As in lesions.csv."""
    grid: Grid
    box: Box
    mask: Array
    """Its voxels within the box."""

    @cached_property
    def outline(self) -> Array:
        """In LPS, the corners of its voxels that lie on its surface."""
        return self.grid.world(outline_of(self.mask) + corner(self.box))

    @cached_property
    def centre(self) -> Array:
        """The index of the one of its voxels that is nearest to its centroid."""
        voxels = Bits.of(self.mask).voxels()
        offsets = (voxels - voxels.mean(axis=0)) * self.grid.spacing
        return voxels[np.square(offsets).sum(axis=1).argmin()] + corner(self.box)

    def surroundings(self, millimetres: float) -> tuple[Box, Array]:
        """A box, and within it the voxels that are this close. On a sheared grid, a few farther ones are included."""
        reach = millimetres / np.linalg.svd(self.grid.steps / self.grid.spacing)[1].min()
        box = widened(self.box, int(reach / self.grid.spacing.min()) + 1, self.grid.shape)
        return box, distances(~Bits.of(placed(self.mask, self.box, box)), self.grid.spacing) < reach


@dataclass(frozen=True)
class Fragments:
    """Pieces of the tumour mask that do not drive the plan, numbered from 0, largest first."""

    voxels: Array
    owners: Array
    """The fragment of each voxel."""

    def left_by(self, piece: Bits) -> Array:
        """For each fragment, whether some of it is outside a removed piece."""
        return np.bincount(self.owners, ~has_bits(piece, self.voxels)) > 0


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
    least_voxels: int | None = 10
    """A smaller piece of tumour is a fragment. With None, the whole mask is one lesion."""

    @cached_property
    def digest(self) -> str:
        """Identifies the masks and their grid. Stored confirmations hold it, so its value must never change."""
        masks = (self.organ, self.tumour, *self.vessels.values())
        return digest_json([self.grid.shape, self.grid.affine, *(digest(Bits.of(m).words.data) for m in masks)])

    @cached_property
    def organ_bits(self) -> Bits:
        return Bits.of(self.organ)

    @cached_property
    def tumour_bits(self) -> Bits:
        return Bits.of(self.tumour)

    @cached_property
    def _pieces(self) -> tuple[Lesions, Array]:
        """Every piece of the tumour mask, largest first, and whether each is a lesion that the plan must remove."""
        pieces = Lesions.of(self.tumour_bits, self.grid, 1)
        touches = pieces.touch(without(self.organ_bits, self.tumour_bits))
        return pieces, (pieces.sizes >= (self.least_voxels or 0)) & touches

    @cached_property
    def lesions(self) -> list[Lesion]:
        """What the plan must remove, largest first."""
        pieces, is_lesion = self._pieces
        if self.least_voxels is None:
            return [Lesion(1, self.grid, pieces.box, self.tumour[pieces.box])]
        labels, regions = pieces.runs.labels(), pieces.runs.measure()
        boxes = {number: regions.box(number) for number in (np.flatnonzero(is_lesion) + 1).tolist()}
        return [Lesion(n, self.grid, within(pieces.box, box), labels[box] == n) for n, box in boxes.items()]

    @cached_property
    def fragments(self) -> Fragments:
        """The rest of the tumour mask: pieces that are too small, or that do not touch the liver."""
        pieces, is_lesion = self._pieces
        numbers = np.flatnonzero(~is_lesion & (self.least_voxels is not None)) + 1
        voxels = pieces.runs.select(numbers).voxels() + corner(pieces.box)
        _, lengths, owners = pieces.runs.renumbered(numbers).listed()
        return Fragments(voxels, owners[owners > 0].repeat(lengths[owners > 0]) - 1)

    @cached_property
    def outline_tree(self) -> KDTree:
        """Of the outlines of all lesions."""
        return tree_of(np.vstack([lesion.outline for lesion in self.lesions]))

    @cached_property
    def coarse(self) -> tuple[Array, Grid]:
        """The organ in cells of about 3 mm, and their grid. A cell is set if any of its voxels is."""
        strides, cells = np.maximum(np.rint(_CELL_MM / self.grid.spacing), 1).astype(int), self.organ
        for axis, stride in enumerate(strides):
            fine = cells.swapaxes(0, axis)
            pooled = fine[::stride].copy(order="K")
            for layer in (fine[offset::stride] for offset in range(1, stride)):
                pooled[: len(layer)] |= layer
            cells = pooled.swapaxes(0, axis)
        grid = Grid.of(cells.shape, self.grid.steps * strides, self.grid.world((strides - 1) / 2)[0])
        return np.ascontiguousarray(cells), grid

    @cached_property
    def vessel_tree(self) -> KDTree | None:
        voxels = Bits.union([Bits.of(mask) for mask in self.vessels.values()]).voxels() if self.vessels else ()
        return tree_of(self.grid.world(voxels)) if len(voxels) else None

    def near_vessel(self, points: Array, reach_mm: float = VESSEL_REACH_MM) -> Array:
        """Whether each point in LPS is within reach of a vessel voxel."""
        if self.vessel_tree is None:
            return np.zeros(points.shape[:-1], bool)
        return np.isfinite(nearest_mm(self.vessel_tree, points, reach_mm))

    def look_up(self, mask: Bits, points: Array) -> Array:
        """A mask's values at points in LPS. Points beyond the grid give False."""
        index = np.rint(self.grid.index(points.reshape(-1, 3))).astype(int)
        is_inside = np.asarray(((index >= 0) & (index < mask.shape)).all(axis=1))
        return (has_bits(mask, index * is_inside[:, None]) & is_inside).reshape(points.shape[:-1])


def has_bits(mask: Bits, voxels: Array) -> Array:
    """Whether a mask on the host has each voxel, given as a row of indices."""
    z, y, x = voxels.T
    return (mask.words[z, y, x >> 6] >> (x & 63).astype(np.uint64) & np.uint64(1)).astype(bool)


def without(mask: Bits, other: Bits) -> Bits:
    return Bits(mask.words & ~other.words, mask.width)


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
