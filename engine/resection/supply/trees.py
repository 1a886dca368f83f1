"""The vessel trees of one liver. Every liver voxel belongs to the nearest voxel of each tree."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....kernels.backend.vocabulary import Array
from ....kernels.masks.bits import Bits
from ....kernels.territories import inherited, nearest_sites, subtree_sums, without_owners
from ..anatomy import Anatomy, has_bits, nearest_mm, tree_of
from .paths import trace
from .roots import HEPATIC, PORTAL, Vessels, find_roots
from .walls import Walls

MIXED = "vessel"
"""The name of a tree in which portal and hepatic veins could not be told apart."""

_LEAST_ML, _MOST_SHARE = 0.25, 0.3
"""A mask with less than this in the liver, or that fills more than this share of it, is no vessel tree."""
_MOST_FARTHER, _PROBES = 2.2, 1000
_WHOLE, _FORK, _TRUNK_END = 0.85, 0.15, 0.6
"""Shares of the liver. A trunk serves the first, or goes on to a branch of the second that comes above the third."""
_CAVA_RADIUS_MM, _SURE_CAVA_MM, _CAVA_LENGTH_MM, _CAVA_CORE = 5.0, 8.0, 30.0, 0.7
_BRANCH = 0.07
"""A branch has a territory of its own if it serves this share of the liver."""


@dataclass(frozen=True)
class Tree:
    """The voxels of one kind of vein, with parents before children."""

    kind: str
    anatomy: Anatomy
    mask: Array
    """The mask that it was found in."""
    voxels: Array
    radii: Array
    parents: Array
    """The next voxel on the way to a root, or -1 at a root."""
    root: int
    """The number of the main root."""

    @cached_property
    def points(self) -> Array:
        return self.anatomy.grid.world(self.voxels)

    @cached_property
    def owners(self) -> Array:
        """A map: for each voxel of the organ, the number of the nearest voxel of this tree."""
        organ, grid = self.anatomy.organ, self.anatomy.grid
        if grid.is_regular:
            return nearest_sites(self.voxels, organ, grid.spacing)
        owners, tree = np.zeros(organ.shape, np.int32), tree_of(self.points)
        for z, plane in enumerate(organ):
            owners[z][plane] = tree.query(grid.world(np.insert(np.argwhere(plane), 0, z, axis=1)))[1]
        return owners

    @cached_property
    def shares(self) -> Array:
        """The share of the organ that depends on each voxel."""
        counts = np.bincount(self.owners[self.anatomy.organ], minlength=len(self.parents))
        return subtree_sums(self.parents, counts / counts.sum())

    @cached_property
    def trunk(self) -> Array:
        """Which voxels must not be cut: the vessel from the root to its first large fork, and the vena cava."""
        core = self._cava.copy()
        line = np.flatnonzero(self.shares > _TRUNK_END)  # over half the liver passes along only one line
        if len(line) and self.shares[line[0]] >= _WHOLE:
            forks = np.flatnonzero(-np.diff(self.shares[line]) >= _FORK)
            core[line[: forks[0] + 1] if len(forks) else self.shares >= _WHOLE] = True
        if not core.any():
            return core
        apart, nearest = tree_of(self.points[core]).query(self.points, distance_upper_bound=2 * self.radii.max())
        return apart <= np.append(self.radii[core] + self.anatomy.grid.spacing.min(), 0)[nearest]

    @property
    def trunk_name(self) -> str:
        names = {PORTAL: "main portal trunk", HEPATIC: "common trunk of the hepatic veins", MIXED: "main vessel trunk"}
        return "vena cava" if self._cava.any() else names[self.kind]

    @cached_property
    def _cava(self) -> Array:
        """The middle of the thickest vessel, if it is too thick for a hepatic vein, or long and upright."""
        thickest = self.radii.max()
        core = self.radii >= _CAVA_CORE * min(thickest, _SURE_CAVA_MM)
        extent = np.ptp(self.points[core], axis=0)
        is_upright = extent[2] >= max(_CAVA_LENGTH_MM, 1.5 * extent[:2].max())
        is_cava = thickest >= _SURE_CAVA_MM or (thickest >= _CAVA_RADIUS_MM and is_upright)
        return core & (is_cava and self.kind != PORTAL)

    @cached_property
    def branches(self) -> Array:
        """For each voxel, the number of its main branch, from 1. A new one starts at each root and each large fork."""
        large = np.flatnonzero(self.shares >= _BRANCH)
        above = self.parents[large] + 1
        starts, numbers = large[(np.bincount(above)[above] > 1) | (above == 0)], np.zeros(len(self.parents), int)
        numbers[starts] = np.arange(len(starts)) + 1
        found = inherited(self.parents, numbers)
        return np.where(found, found, len(starts) + 1).astype(np.uint8)

    @cached_property
    def walls(self) -> Walls:
        return Walls.of(self.voxels, self.mask, self.anatomy)

    def removed(self, piece: Bits) -> Array:
        """Which voxels go with a piece."""
        found, walls = has_bits(piece, self.voxels), self.walls
        taken = has_bits(piece, walls.ends.reshape(-1, 3)).reshape(-1, 6)
        found[walls.numbers] = 2 * taken.sum(axis=1) > walls.is_wall.sum(axis=1)
        return found

    def severed(self, piece: Bits) -> Array:
        """Which voxels go with the piece, or have a path to their root that passes through it."""
        return inherited(self.parents, self.removed(piece)) > 0

    def served(self, remnant: Bits, severed: Array) -> Bits:
        """The part of a remnant that this tree still reaches."""
        return without_owners(remnant, self.owners, severed) if severed.any() else remnant


@dataclass(frozen=True)
class Supply:
    """The trees that a plan is checked against: none, one or two."""

    trees: tuple[Tree, ...] = ()
    is_split: bool = False
    """Whether the two trees come from one mask."""

    @staticmethod
    def of(anatomy: Anatomy) -> "Supply":
        masks = {name: mask for name, mask in anatomy.vessels.items() if _is_usable(mask, anatomy)}
        if MIXED in masks and len(masks) < 3:
            trees = _trees(np.any(list(masks.values()), axis=0), anatomy, (PORTAL, HEPATIC))
            return Supply(trees, len(trees) == 2)
        named = (_trees(masks[kind], anatomy, (kind,)) for kind in (PORTAL, HEPATIC) if kind in masks)
        return Supply(sum(named, ()))

    @property
    def is_checked(self) -> bool:
        return len(self.trees) == 2 and not self.is_split

    @property
    def status(self) -> str:
        """The `supply` cell of plans.csv: what was checked."""
        kinds = tuple(tree.kind for tree in self.trees)
        if len(kinds) == 2:
            return "estimated: portal and hepatic veins were told apart in one mask" if self.is_split else "checked"
        return {
            (): "unchecked: there is no usable vessel mask",
            (PORTAL,): "outflow unchecked: there is no usable mask of the hepatic veins",
            (HEPATIC,): "inflow unchecked: there is no usable mask of the portal vein",
            (MIXED,): "estimated: one tree stands for both inflow and outflow",
        }[kinds]


def _is_usable(mask: Array, anatomy: Anatomy) -> bool:
    """Whether a mask can be a vessel tree of this liver. A liver mask may leave out its vessels."""
    bits, organ = Bits.of(mask), anatomy.organ_bits
    return bits.any() and Bits(bits.words & organ.words, bits.width).count() <= _MOST_SHARE * organ.count()


def _trees(mask: Array, anatomy: Anatomy, kinds: tuple[str, ...]) -> tuple[Tree, ...]:
    """The trees in one mask. With two `kinds`, it is split between their roots if it holds enough of both."""
    vessels = Vessels.of(mask, anatomy)
    inside = np.count_nonzero(anatomy.organ[tuple(vessels.voxels.T)]) + len(vessels.walled)
    if inside * anatomy.grid.voxel_ml < _LEAST_ML:
        return ()
    roots = find_roots(vessels, anatomy, kinds)
    order, parents = trace(vessels, [root for own in roots.values() for root in own], anatomy.grid)
    ranks = {kind: int(np.flatnonzero(order == own[0])[0]) for kind, own in roots.items()}
    voxels, radii = vessels.voxels[order], vessels.radii[order]
    if len(roots) == 2:
        is_portal = inherited(parents, order == roots[PORTAL][0]) > 0
        if _both_reach_everywhere(anatomy, vessels.points[order], is_portal):
            halves = []
            for kind, own in ((PORTAL, is_portal), (HEPATIC, ~is_portal)):
                numbers = np.append(np.cumsum(own) - 1, -1).astype(np.int32)
                half = voxels[own], radii[own], numbers[parents[own]], int(numbers[ranks[kind]])
                halves.append(Tree(kind, anatomy, mask, *half))
            return tuple(halves)
    kind = kinds[0] if len(kinds) == 1 else MIXED
    return (Tree(kind, anatomy, mask, voxels, radii, parents, next(iter(ranks.values()))),)


def _both_reach_everywhere(anatomy: Anatomy, points: Array, is_portal: Array) -> bool:
    """Whether each half of a mask is a whole tree: the liver is not much farther from it than from both together."""
    cells, grid = anatomy.coarse
    inside = Bits.of(cells).voxels()
    inside = grid.world(inside[:: len(inside) // _PROBES + 1])
    apart = np.array([nearest_mm(tree_of(points[own][::3]), inside, tolerance=0.1) for own in (is_portal, ~is_portal)])
    return bool(apart.mean(axis=1).max() <= _MOST_FARTHER * apart.min(axis=0).mean())
