"""Check stored surfaces by other means than planning used: from their control points in LPS, in float64."""

from collections.abc import Mapping
from itertools import product
from math import comb
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ...kernels.backend.vocabulary import Array
from ...storage.errors import CaseError
from ...storage.grid import Grid
from ...storage.zarr.shards import Shards
from ...storage.zarr.store import MAIN_LAYER, Store
from ..flow import Execution
from .execute import CLASSES
from .inputs import Inputs
from .plan import Plan
from .verify_sequence import check_sequence

_FINEST_MM = 0.12
"""The radius of the smallest pieces of a surface. At 5 mm, their centres overstate its distance by about 0.003 mm."""
_SLACK_MM = 0.02
_SAMPLES = 20_000
_HALVES = np.array([[comb(i, j) / 2**i for j in range(4)] for i in range(4)])
_HALVES = np.stack([_HALVES, _HALVES[::-1, ::-1]])
"""De Casteljau's subdivision: the control points of the two halves of a cubic."""


class Net:
    """Sixteen control points, over the rectangle of three bases."""

    def __init__(self, points: Any, corners: Any) -> None:
        self.points, corners = np.array(points), np.array(corners)
        normal = np.cross(*corners[1:] - corners[0])
        self._normal = normal / np.linalg.norm(normal)
        sides = self.points[[3, 0], [0, 3]] - self.points[0, 0]
        slopes = [np.abs(np.diff(self.points @ self._normal, axis=n)).max() for n in range(2)]
        self.slack = _SLACK_MM * (1 + float(np.sum(slopes / np.linalg.norm(corners[1:] - corners[0], axis=1))))
        """In height, which rounding changes more where the surface is steep."""
        self._to_unit = np.linalg.inv(np.vstack([sides, self._normal]))[:, :2]

    def depth(self, points: Array) -> tuple[Array, Array]:
        """How far points are under the surface along its normal, and whether they are within its rim."""
        places = (points - self.points[0, 0]) @ self._to_unit
        u, v = (
            np.column_stack([comb(3, i) * t**i * (1 - t) ** (3 - i) for i in range(4)]) for t in places.clip(0, 1).T
        )
        heights = np.einsum("ni,ni->n", u @ (self.points @ self._normal), v)
        return heights - points @ self._normal, (np.abs(places - 0.5) <= 0.5 + 1e-5).all(axis=1)

    def holds(self, points: Array) -> bool:
        """Whether points lie on the surface."""
        depth, is_within = self.depth(points)
        return bool(is_within.all() and np.abs(depth).max() < self.slack)

    def distance(self, tree: KDTree) -> float:
        """The least distance to some points. Pieces are halved for as long as they could hold a nearer place."""
        nets, best, middle = self.points[None], np.inf, np.array([1, 3, 3, 1]) / 8
        while len(nets) and best > _FINEST_MM:
            centres = np.outer(middle, middle).ravel() @ nets.reshape(-1, 16, 3)
            radii = np.sqrt(np.square(nets - centres[:, None, None]).sum(axis=3).max(axis=(1, 2)))
            apart: Any = tree.query(centres, distance_upper_bound=best + radii.max())[0]
            best = min(best, apart.min())
            is_live, is_small = apart - radii < best, radii <= _FINEST_MM
            ends: Any = tree.query(nets[is_live & is_small, ::3, ::3], distance_upper_bound=best)[0]  # for the rim
            best, nets = ends.min(initial=best), nets[is_live & ~is_small]
            lengths = [
                np.square(ends).sum(axis=(1, 2)) for ends in (nets[:, 3] - nets[:, 0], nets[:, :, 3] - nets[:, :, 0])
            ]
            nets = np.where((lengths[0] >= lengths[1])[:, None, None, None], nets, nets.swapaxes(1, 2))
            nets = (_HALVES[:, None] @ nets.reshape(-1, 4, 12)).reshape(-1, 4, 4, 3)
        return float(best)


def verify(plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, Any]:
    def require(holds: Any, cause: str) -> None:
        if not holds:
            raise CaseError(inputs.subject, f"verification failed: {cause}", "Report this as a bug.", "verification")

    def stored(layer: str) -> Array:
        return Shards(store.array_path(layer))[inputs.box]

    anatomy, found = inputs.anatomy, {}
    require(store.grid() == inputs.grid, "the stored grid is not the source's")
    corners = _corners(anatomy.tumour, anatomy.grid)
    tree, ml = KDTree(corners, leafsize=32, balanced_tree=False), anatomy.grid.voxel_ml
    healthy = np.count_nonzero(anatomy.organ) - np.count_nonzero(anatomy.tumour)
    for row in execution.record["surfaces"]:
        name, piece = row["surface"], stored(row["surface"]).view(bool)
        net = Net(execution.record["control_points"][name], plan.surfaces[name].corners)
        depth, is_within = net.depth(corners)
        margin = found[name] = round(net.distance(tree), 4) if (is_within & (depth > 0)).all() else None
        slack = _SLACK_MM + _FINEST_MM**2 / max(margin or 0, _FINEST_MM)
        require(
            row["margin_mm"] <= slack if margin is None else abs(margin - row["margin_mm"]) <= slack,
            f"the margin of {name} is {margin} mm, not {row['margin_mm']}",
        )
        left = np.count_nonzero(anatomy.tumour > piece)
        require(abs(left * ml - row["tumor_left_ml"]) < 1e-5, f"{name} leaves other tumour than is reported")
        require(abs(np.count_nonzero(piece) * ml - row["resected_ml"]) < 1e-3, f"{name} removes another volume")
        is_freed = _check_piece(net, piece, inputs, require)
        if row["admissible"] == "yes" or name == plan.selected:
            remnant = _remnant(anatomy.organ > piece) > anatomy.tumour
            require(abs(np.count_nonzero(remnant) * ml - row["remnant_ml"]) < 1e-3, f"{name} leaves another remnant")
        if row["admissible"] == "yes":
            require(margin and margin >= plan.rules.least_margin_mm - 1e-3, f"{name} has a margin of {margin} mm")
            require(is_freed and not left, f"{name} does not free every tumour")
            require(
                100 * row["remnant_ml"] + 0.1 >= plan.rules.min_remnant_percent * healthy * ml,
                f"{name} leaves too little",
            )
        if name == plan.selected:
            _check_classes(stored(MAIN_LAYER), piece, row, inputs, require)
            if plan.order:
                check_sequence(store, execution.record["sequence"], net.holds, anatomy, require)
    require(plan.is_confirmed or not plan.order, "an unconfirmed surface was sequenced")
    return {"true_margin_mm": found}


def _corners(tumour: Array, grid: Grid) -> Array:
    """The corners of every tumour voxel that has a face in the open."""
    padded = np.pad(tumour, 1)
    voxels, steps = np.flatnonzero(padded), np.array(padded.strides)
    voxels = voxels[~np.all([padded.ravel()[voxels + step] for step in (*steps, *-steps)], axis=0)]
    marked = np.zeros(padded.size, bool)
    for offset in product((0, 1), repeat=3):
        marked[voxels + int(steps @ offset)] = True
    return grid.world(np.column_stack(np.unravel_index(np.flatnonzero(marked), padded.shape)) - 1.5)


def _check_piece(net: Net, piece: Array, inputs: Inputs, require: Any) -> bool:
    """Sampled voxels of the piece are under the surface, and all that it is parted from are over it."""
    organ, grid = inputs.anatomy.organ, inputs.anatomy.grid
    require(not (piece > organ).any(), "a piece goes outside the liver")
    rest, beside = organ > piece, np.zeros_like(piece)
    for axis in range(3):
        view, own = beside.swapaxes(0, axis), piece.swapaxes(0, axis)
        view[1:] |= own[:-1]
        view[:-1] |= own[1:]
    inner = np.flatnonzero(piece)
    inner = inner[np.random.default_rng(0).integers(len(inner) or 1, size=min(len(inner), _SAMPLES))]
    (under, is_within), (over, _) = (
        net.depth(grid.world(np.column_stack(np.unravel_index(voxels, piece.shape))))
        for voxels in (inner, np.flatnonzero(beside & rest))
    )
    require((under > -net.slack).all() and (over < net.slack).all(), "a piece does not end at its surface")
    return bool(is_within.all())


def _remnant(rest: Array) -> Array:
    labelled: Any = ndimage.label(rest, np.ones((3, 3, 3)))
    if labelled[1] <= 1:
        return rest
    sizes = np.bincount(labelled[0][rest])
    return labelled[0] == np.flatnonzero(sizes == sizes.max())[-1]


def _check_classes(classes: Array, piece: Array, row: Mapping[str, Any], inputs: Inputs, require: Any) -> None:
    own, anatomy = {name: classes == value for value, name in CLASSES.items()}, inputs.anatomy
    require(
        np.array_equal(classes > 0, anatomy.organ) and np.array_equal(own["tumor"], anatomy.tumour),
        "the map has another liver",
    )
    require(np.array_equal(own["resected"], piece > anatomy.tumour), "the map has another piece")
    require(
        abs(np.count_nonzero(own["remnant"]) * anatomy.grid.voxel_ml - row["remnant_ml"]) < 1e-3,
        "the map has another remnant",
    )
