"""Check the trees, their territories and the functional remnant with SciPy, in place of the kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from ....kernels.backend.vocabulary import Array
from ...volumes.reference import label_pieces, require
from ..anatomy import Anatomy, nearest_mm
from .layers import FUNCTIONAL, NO_INFLOW, NO_OUTFLOW, SUPPLY_LAYER, territory_layer
from .roots import HEPATIC, PORTAL, SPECK_ML
from .trees import Tree

_SAMPLES = 3000
_SKEW = 0.004
"""The share by which a distance may be off, on a grid whose axes count as perpendicular but are not quite."""


class SupplyCheck:
    """Checks each tree when it is made, and then one surface at a time. `stored` reads a label layer back."""

    def __init__(self, anatomy: Anatomy, trees: Sequence[Tree], stored: Callable[[str], Array]) -> None:
        self._anatomy, self._trees, self._stored = anatomy, trees, stored
        inside = np.flatnonzero(anatomy.organ) if trees else np.zeros(1, int)
        sample = np.unravel_index(np.random.default_rng(0).choice(inside, _SAMPLES), anatomy.grid.shape)
        for tree in trees:
            _check_paths(tree, [other for other in trees if other.mask is tree.mask], anatomy)
            _check_territories(tree, stored(territory_layer(tree)), sample, anatomy)

    def check(self, row: Mapping[str, Any], piece: Array, remnant: Array, is_selected: bool) -> None:
        """A surface's row has the volumes that its piece leaves connected, and if admissible, it cuts no trunk."""
        name, flows = row["surface"], {}
        for tree in self._trees:
            is_removed = piece[tuple(tree.voxels.T)]
            taken, walls = (own[tuple(tree.walls.ends.T)].sum(axis=0) for own in (piece, self._anatomy.organ))
            is_removed[tree.walls.numbers] = taken > walls - taken
            require(row["admissible"] != "yes" or not (is_removed & tree.trunk).any(), f"{name} cuts a trunk")
            is_served = _connected(tree.parents, is_removed)[tree.owners[remnant]]
            flows |= {
                flow: is_served for flow, other in (("perfused", HEPATIC), ("drained", PORTAL)) if tree.kind != other
            }
        perfused, drained = (flows.get(flow, np.True_) for flow in ("perfused", "drained"))
        flows |= {"functional": perfused & drained} if flows else {}
        for flow in ("perfused", "drained", "functional"):
            claimed = row[f"{flow}_remnant_ml"]
            true = np.count_nonzero(flows[flow]) * self._anatomy.grid.voxel_ml if flow in flows else None
            is_right = claimed is true if None in (claimed, true) else abs(claimed - true) < 1e-3
            require(is_right, f"{name} leaves another {flow} remnant")
        if is_selected and flows:
            classes, steps = self._stored(SUPPLY_LAYER), np.array([NO_INFLOW, NO_OUTFLOW], np.uint8) - FUNCTIONAL
            expected = FUNCTIONAL + steps[0] * ~perfused + steps[1] * ~drained
            is_same = np.array_equal(classes > 0, remnant) and np.array_equal(classes[remnant], expected)
            require(is_same, "the map has another supply")


def _check_paths(tree: Tree, sharing: list[Tree], anatomy: Anatomy) -> None:
    """The trees of a mask hold all of it but its specks, and a path jumps only from one piece to another."""
    labels, _ = label_pieces(tree.mask, 3)
    is_kept = np.bincount(labels[tree.mask]) * anatomy.grid.voxel_ml >= SPECK_ML
    wanted = np.flatnonzero(tree.mask)[is_kept[labels[tree.mask]]]
    held = np.ravel_multi_index(np.vstack([own.voxels for own in sharing]).T, anatomy.grid.shape)
    require(np.array_equal(np.sort(held), wanted), f"the {tree.kind} tree is not its mask")
    require((tree.parents < np.arange(len(tree.parents))).all(), f"the {tree.kind} tree has a loop")
    children, parents = tree.voxels[tree.parents >= 0], tree.voxels[tree.parents[tree.parents >= 0]]
    jumps = np.abs(children - parents).max(axis=1) > 1
    require((labels[tuple(children[jumps].T)] != labels[tuple(parents[jumps].T)]).all(), "a path leaves its vessel")


def _check_territories(tree: Tree, stored: Array, sample: tuple[Array, ...], anatomy: Anatomy) -> None:
    """No voxel of the tree is nearer to a sampled voxel than its owner."""
    points, sites = anatomy.grid.world(np.column_stack(sample)), anatomy.grid.world(tree.voxels)
    least = nearest_mm(KDTree(sites, leafsize=32, balanced_tree=False, compact_nodes=False), points)
    claimed = np.linalg.norm(sites[tree.owners[sample]] - points, axis=1)
    require((claimed <= least * (1 + _SKEW) + 1e-6).all(), f"a {tree.kind} territory is not that of the nearest branch")
    is_same = np.array_equal(stored > 0, anatomy.organ) and (stored[sample] == tree.branches[tree.owners[sample]]).all()
    require(is_same, f"the map has other {tree.kind} territories")


def _connected(parents: Array, is_removed: Array) -> Array:
    """Which voxels of a tree are still joined to a root. The roots all join one more node, the last."""
    count = len(parents)
    children = np.flatnonzero(~is_removed & ~np.append(is_removed, False)[parents])
    links = csr_array((np.ones(len(children)), (children, parents[children] % (count + 1))), (count + 1, count + 1))
    labels = connected_components(links, directed=False)[1]
    return labels[:-1] == labels[-1]
