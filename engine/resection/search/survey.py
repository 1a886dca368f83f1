"""A sample of the liver and its vessel trees, on which the cost of a surface is quick to estimate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import ConvexHull

from ....kernels.backend.vocabulary import Array
from ....kernels.masks.bits import Bits
from ....kernels.masks.components import Components
from ....kernels.surface_costs import Sample, surface_costs
from ....kernels.territories import inherited
from ....storage.grid import Box, corner, shape_of, whole
from ...volumes.geometry import union
from ..anatomy import VESSEL_REACH_MM, Anatomy, Lesion, outline_of
from ..bezier import Frame, Patch
from ..supply.trees import Supply

_AREA_ML, _VESSEL_ML = 1.0, 3.0
"""A square centimetre of cut costs as much as losing this many mL of liver, and this many more by a vessel."""
_STAYING = 0.8
"""Liver that loses its supply but stays costs this share of what removing it would."""
_COARSE_CELLS, _FINE_CELLS, _AROUND_MM = 12_000, 7_000, 20
_SKIN_POINTS, _TRUNK_POINTS = 12_000, 600
_NODE_SHARE = 0.002
"""Vessel voxels on which less of the liver depends are left out."""
_REACH_MM = 2.0


def directions(count: int) -> Array:
    """Unit vectors spread evenly over the sphere."""
    z, turn = (2 * np.arange(count) + 1) / count - 1, np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.column_stack([np.sqrt(1 - z * z) * np.cos(turn), np.sqrt(1 - z * z) * np.sin(turn), z])


def _some(points: Array, count: int) -> Array:
    return points if len(points) <= count else points[np.random.default_rng(0).choice(len(points), count, False)]


def principal_axes(points: Array) -> Array:
    """One a row, the longest last."""
    offsets = points - points.mean(axis=0)
    return np.linalg.eigh(offsets.T @ offsets)[1].T


class Survey:
    """What the search needs to know of the whole liver. Points are in LPS."""

    def __init__(self, anatomy: Anatomy, supply: Supply, most_ml: float) -> None:
        self.most_ml = most_ml
        """The most of the organ that an admissible surface may lose."""
        self.anatomy, self.trees = anatomy, supply.trees
        cells, grid = anatomy.coarse
        self.skin = grid.world(_some(outline_of(cells), _SKIN_POINTS))
        """Points on the organ's surface, or just outside it."""
        self.border_mm = 2 + grid.spacing.max() / 2
        """How far a patch reaches past the piece under it."""
        points, parents, loads, trunks, self._nodes = [np.zeros((0, 3))], [], [], [np.zeros((0, 3))], []
        for tree in self.trees:
            can_be_cut = anatomy.organ[tuple(tree.voxels.T)]
            can_be_cut[tree.walls.numbers] = True
            kept = np.flatnonzero((tree.shares >= _NODE_SHARE) & can_be_cut)
            numbers = np.zeros(len(can_be_cut), np.int32)
            numbers[kept] = np.arange(len(kept)) + 1 + len(parents)
            self._nodes.append(nodes := np.append(inherited(tree.parents, numbers), 0) - 1)
            points.append(tree.points[kept])
            parents += nodes[tree.parents[kept]].tolist()
            loads += tree.shares[kept].tolist()
            trunks.append(_some(tree.points[tree.trunk & can_be_cut], _TRUNK_POINTS))
        self.total_ml = anatomy.organ_bits.count() * anatomy.grid.voxel_ml
        self.nodes, self.parents, self.trunks = np.vstack(points), np.array(parents, np.int32), np.vstack(trunks)
        self.node_ml = np.multiply(loads, self.total_ml)
        """The volume that depends on each node of the vessels' centrelines."""
        self.axes = np.vstack([np.eye(3), *(principal_axes(p) for p in (self.skin, self.nodes) if len(p) > 2)])
        """Those of the patient, the liver and its vessels."""
        self.lattice = self.scattered(whole(anatomy.grid.shape), _COARSE_CELLS)
        self.overall = self.sample(*self.lattice)

    def merit(self, found: "Estimate") -> tuple[bool, float, float]:
        """Lower is better. A surface first spares the trunks, then leaves enough, and then costs little."""
        excess = found.lost_ml + 0.1 * found.removed_ml if found.lost_ml > self.most_ml else 0
        return found.cuts_trunk, excess, found.cost

    def scattered(self, box: Box, count: int) -> tuple[Array, Array]:
        """A random position in each of about `count` cells of a box, as an index, and the mL that each stands for.

        Only those in the organ are returned.
        """
        extent = self.anatomy.grid.spacing * shape_of(box)
        counts = np.maximum(np.rint(extent / np.cbrt(extent.prod() / count)), 1).astype(int)
        cells, size = np.indices(counts).reshape(3, -1).T, shape_of(box) / counts
        index = (cells + 0.999 * np.random.default_rng(0).random(cells.shape)) * size + corner(box)
        index = index[self.anatomy.organ[tuple(index.astype(int).T)]]
        return index, np.full(len(index), size.prod() * self.anatomy.grid.voxel_ml)

    def sample(self, index: Array, ml: Array) -> Sample:
        points, voxels = self.anatomy.grid.world(index - 0.5), tuple(index.astype(int).T)
        owners, is_exposed = np.full((2, len(points)), -1, np.int32), np.zeros(len(points), bool)
        for row, tree, nodes in zip(owners, self.trees, self._nodes, strict=False):
            row[:] = nodes[nearest := tree.owners[voxels]]
            is_exposed |= np.square(tree.points[nearest] - points).sum(axis=1) < VESSEL_REACH_MM**2
        points = np.ascontiguousarray(np.vstack([self.nodes, points, self.trunks]).T, np.float32)
        area_costs = _AREA_ML + _VESSEL_ML * is_exposed
        return Sample(points, self.parents, owners, ml.astype(np.float32), area_costs.astype(np.float32))


@dataclass(frozen=True)
class Estimate:
    """What one patch would do."""

    removed_ml: float
    lost_ml: float
    """Removed, or cut off from its vessels."""
    cost: float
    """In mL: the volume lost, plus the price of the area cut."""
    cuts_trunk: bool


def estimate(sample: Sample, frames: Sequence[Frame], powers: Array) -> tuple[list[Estimate], Array]:
    """An estimate for each patch, and how much of each of the sample's liver points the last one loses."""
    axes, centres = np.array([frame.axes for frame in frames]), np.array([frame.centre for frame in frames])
    matrices = np.concatenate([axes, -axes @ centres[..., None]], axis=2)
    rows, lost = surface_costs(sample, matrices, np.array([frame.half for frame in frames]), powers)
    found = [Estimate(a, b, a + _STAYING * (b - a) + area, trunk > 0) for a, b, area, trunk in rows.tolist()]
    return found, lost


@dataclass(frozen=True, eq=False)
class Group:
    """Lesions that one patch is to remove."""

    survey: Survey
    lesions: tuple[Lesion, ...]
    margin_mm: float

    @cached_property
    def outline(self) -> Array:
        return np.vstack([lesion.outline for lesion in self.lesions])

    @cached_property
    def shell(self) -> Array:
        """Points on the convex hull of the lesions plus their margin. A plane or cap that covers them covers it."""
        hull, ways = _some(self.outline, 3000), directions(300)
        hull = hull[ConvexHull(hull).vertices]
        return hull[(hull @ ways.T).argmax(axis=0)] + self.margin_mm * ways

    @cached_property
    def sample(self) -> Sample:
        """Of the whole liver, with points closer together around the lesions."""
        grid, (index, ml) = self.survey.anatomy.grid, self.survey.lattice
        box, reach = union([lesion.box for lesion in self.lesions]), np.ceil(_AROUND_MM / grid.spacing).astype(int)
        low, high = np.maximum(corner(box) - reach, 0), np.minimum(corner(box) + shape_of(box) + reach, grid.shape)
        fine, fine_ml = self.survey.scattered(tuple(map(slice, low, high)), _FINE_CELLS)
        is_far = ((index < low) | (index >= high)).any(axis=1)
        return self.survey.sample(np.vstack([fine, index[is_far]]), np.concatenate([fine_ml, ml[is_far]]))

    def estimate(self, patch: Patch) -> Estimate:
        return estimate(self.sample, [patch.frame], patch.powers[None])[0][0]

    def footprint(self, patch: Patch) -> Array:
        """In the patch's frame, points that outline the piece that it would remove, and the lesions' shell."""
        cells, grid = self.survey.anatomy.coarse
        parts = Components.of(Bits.of(patch.lifted(_REACH_MM).sides(cells, grid)))
        first, lengths, owners = parts.listed()
        seeds = np.vstack([_some(lesion.outline, 50) for lesion in self.lesions])
        seeds = np.rint(grid.index(seeds)).astype(int).clip(0, np.subtract(grid.shape, 1))
        is_held = np.isin(owners, parts.labels()[tuple(seeds.T)])
        first, last = first[is_held], first[is_held] + (lengths[is_held, None] - 1) * [0, 0, 1]
        return patch.frame.local(np.vstack([grid.world(first), grid.world(last), self.shell]))

    def fitted(self, patch: Patch, extra_mm: float = 0) -> Patch:
        """The same surface over the smallest rectangle that keeps its rim clear of the piece."""
        frame, under, border = patch.frame, self.footprint(patch)[:, :2], self.survey.border_mm + extra_mm
        low = np.maximum(under.min(axis=0) - border, -frame.half)
        high = np.minimum(under.max(axis=0) + border, frame.half)
        middle = np.array([*(low + high) / 2, 0])
        frame = Frame(frame.world(middle), frame.axes, (high - low) / 2)
        return Patch.through(frame, patch.height_over((frame.nodes + middle).reshape(-1, 3)).reshape(4, 4))
