"""Read a stored plan back and check it independently of the planner: from its control points in LPS, in float64."""

from functools import partial
from itertools import product
from math import comb

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from ...kernels.backend.vocabulary import Array
from ...storage.files import Digests
from ...storage.grid import Grid
from ...storage.zarr.store import MAIN_LAYER, Store
from ..flow import Execution
from ..volumes.reference import label_pieces, read_back_file, read_back_layer, require, verifying
from .anatomy import Anatomy, nearest_mm
from .execute import CLASSES, SEQUENCE_FILE, SurfaceRow
from .inputs import Inputs
from .plan import Plan
from .rules import Rules
from .sequence.verify import check_sequence

_FINEST_MM = 0.12
"""Subdivision stops at pieces of this radius. Their centres overstate a margin of 5 mm by about 0.003 mm."""
_SLACK_MM = 0.02
_SAMPLES = 20_000
_HALVES = np.array([[comb(i, j) / 2**i for j in range(4)] for i in range(4)])
_HALVES = np.stack([_HALVES, _HALVES[::-1, ::-1]])
"""De Casteljau's subdivision: the control points of the two halves of a cubic."""


class Net:
    """A Bézier surface given by its 16 control points in LPS and three corners of the rectangle under them."""

    def __init__(self, points: ArrayLike, corners: ArrayLike) -> None:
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
        """The least distance to the tree's points, by halving every piece that could still hold a nearer place."""
        nets, best, middle = self.points[None], np.inf, np.array([1, 3, 3, 1]) / 8
        while len(nets) and best > _FINEST_MM:
            centres = np.outer(middle, middle).ravel() @ nets.reshape(-1, 16, 3)
            radii = np.sqrt(np.square(nets - centres[:, None, None]).sum(axis=3).max(axis=(1, 2)))
            apart = nearest_mm(tree, centres, best + radii.max())
            best = min(best, apart.min())
            is_live, is_small = apart - radii < best, radii <= _FINEST_MM
            ends = nearest_mm(tree, nets[is_live & is_small, ::3, ::3], best)  # for the rim
            best, nets = ends.min(initial=best), nets[is_live & ~is_small]
            lengths = [
                np.square(ends).sum(axis=(1, 2)) for ends in (nets[:, 3] - nets[:, 0], nets[:, :, 3] - nets[:, :, 0])
            ]
            nets = np.where((lengths[0] >= lengths[1])[:, None, None, None], nets, nets.swapaxes(1, 2))
            nets = (_HALVES[:, None] @ nets.reshape(-1, 4, 12)).reshape(-1, 4, 4, 3)
        return float(best)


def verify(plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, object]:
    """Read back every stored byte, and check each surface's figures. Returns the margins that were measured here."""
    anatomy, record, digests, margins = inputs.anatomy, execution.record, Digests(), {}
    with verifying(inputs.subject):
        require(store.layers == [MAIN_LAYER, *plan.surfaces], "a label layer is missing")
        stored = partial(read_back_layer, store, grid=inputs.grid, box=inputs.box, digests=digests)
        files = {name: read_back_file(store, name, digests) for name in store.attachments}
        corners = KDTree(_corners(anatomy.tumour, anatomy.grid), leafsize=32, balanced_tree=False)
        for row in record["surfaces"]:
            name, piece = row["surface"], stored(row["surface"]).view(bool)
            net = Net(record["control_points"][name], plan.surfaces[name].corners)
            margins[name] = _check_margin(net, corners, row)
            _check_volumes(plan, anatomy, piece, row)
            is_freed = _check_piece(net, piece, anatomy)
            if row["admissible"] == "yes":
                _check_admissible(plan.rules, anatomy, row, margins[name], is_freed)
            if name == plan.selected:
                _check_classes(stored(MAIN_LAYER), piece, row, anatomy)
                if plan.order:
                    require(SEQUENCE_FILE in files, "the sequence is missing")
                    check_sequence(files[SEQUENCE_FILE], record["sequence"], net.holds, anatomy)
        require(plan.is_confirmed or not plan.order, "an unconfirmed surface was sequenced")
        require(digests == execution.digests, "the stored bytes are not the ones that were written")
    return {"true_margin_mm": margins}


def _check_margin(net: Net, corners: KDTree, row: SurfaceRow) -> float | None:
    """Return the surface's true distance to the tumour's corners, or None if some of them are not under it."""
    depth, is_within = net.depth(corners.data)
    margin = round(net.distance(corners), 4) if (is_within & (depth > 0)).all() else None
    slack = _SLACK_MM + _FINEST_MM**2 / max(margin or 0, _FINEST_MM)
    is_as_claimed = row["margin_mm"] <= slack if margin is None else abs(margin - row["margin_mm"]) <= slack
    require(is_as_claimed, f"the margin of {row['surface']} is {margin} mm, not {row['margin_mm']}")
    return margin


def _check_volumes(plan: Plan, anatomy: Anatomy, piece: Array, row: SurfaceRow) -> None:
    """The remnant is slow to label, so it is checked only for a surface that is admissible or selected."""
    name, ml = row["surface"], anatomy.grid.voxel_ml
    left = np.count_nonzero(anatomy.tumour > piece)
    require(abs(left * ml - row["tumor_left_ml"]) < 1e-5, f"{name} leaves other tumour than is reported")
    require(not left or row["admissible"] != "yes", f"{name} does not free every tumour")
    require(abs(np.count_nonzero(piece) * ml - row["resected_ml"]) < 1e-3, f"{name} removes another volume")
    if row["admissible"] == "yes" or name == plan.selected:
        remnant = _remnant(anatomy.organ > piece) > anatomy.tumour
        require(abs(np.count_nonzero(remnant) * ml - row["remnant_ml"]) < 1e-3, f"{name} leaves another remnant")


def _check_admissible(rules: Rules, anatomy: Anatomy, row: SurfaceRow, margin: float | None, is_freed: bool) -> None:
    name, healthy = row["surface"], np.count_nonzero(anatomy.organ) - np.count_nonzero(anatomy.tumour)
    require(margin and margin >= rules.least_margin_mm - 1e-3, f"{name} has a margin of {margin} mm")
    require(is_freed, f"{name} does not free every tumour")
    least = rules.min_remnant_percent * healthy * anatomy.grid.voxel_ml
    require(100 * row["remnant_ml"] + 0.1 >= least, f"{name} leaves too little")


def _corners(tumour: Array, grid: Grid) -> Array:
    """In LPS, the corners of every tumour voxel that has a face on the tumour's surface."""
    padded = np.pad(tumour, 1)
    voxels, steps = np.flatnonzero(padded), np.array(padded.strides)
    voxels = voxels[~np.all([padded.ravel()[voxels + step] for step in (*steps, *-steps)], axis=0)]
    marked = np.zeros(padded.size, bool)
    for offset in product((0, 1), repeat=3):
        marked[voxels + int(steps @ offset)] = True
    return grid.world(np.column_stack(np.unravel_index(np.flatnonzero(marked), padded.shape)) - 1.5)


def _check_piece(net: Net, piece: Array, anatomy: Anatomy) -> bool:
    """Sampled voxels of the piece are under the surface, and the liver voxels that border it are above.

    Returns whether the sampled voxels all lie within the surface's rim.
    """
    organ, grid = anatomy.organ, anatomy.grid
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
    """The largest connected part of what is left."""
    labels, count = label_pieces(rest, 3)
    if count <= 1:
        return rest
    sizes = np.bincount(labels[rest])
    return labels == np.flatnonzero(sizes == sizes.max())[-1]


def _check_classes(classes: Array, piece: Array, row: SurfaceRow, anatomy: Anatomy) -> None:
    own = {name: classes == value for value, name in CLASSES.items()}
    require(
        np.array_equal(classes > 0, anatomy.organ) and np.array_equal(own["tumor"], anatomy.tumour),
        "the map has another liver",
    )
    require(np.array_equal(own["resected"], piece > anatomy.tumour), "the map has another piece")
    require(
        abs(np.count_nonzero(own["remnant"]) * anatomy.grid.voxel_ml - row["remnant_ml"]) < 1e-3,
        "the map has another remnant",
    )
