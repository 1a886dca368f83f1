"""Read a stored plan back and check it independently of the planner: from its control points in LPS, in float64."""

from functools import partial
from itertools import product
from math import comb

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from ...kernels.backend.vocabulary import Array
from ...storage.files import Digests
from ...storage.grid import Box, Grid, corner, shape_of, widened
from ...storage.zarr.store import MAIN_LAYER, Store
from ..flow import Execution
from ..volumes.reference import label_pieces, read_back_file, read_back_layer, require, verifying
from .anatomy import Anatomy, nearest_mm
from .bezier import cut_names
from .execute import CLASSES, SEQUENCE_FILE, CutRow, SurfaceRow
from .inputs import Inputs
from .plan import Plan
from .rules import Rules
from .sequence.verify import check_sequence
from .supply.layers import SUPPLY_LAYER, territory_layer
from .supply.verify import SupplyCheck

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

    def holds(self, points: Array) -> Array:
        """Whether each point lies on the surface."""
        depth, is_within = self.depth(points)
        return is_within & (np.abs(depth) < self.slack)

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
    assess, record, digests, margins = inputs.assessor(plan.rules, plan.method), execution.record, Digests(), {}
    anatomy, trees = assess.anatomy, assess.supply.trees
    with verifying(inputs.subject):
        layers = [MAIN_LAYER, *plan.surfaces, *[SUPPLY_LAYER] * bool(trees), *map(territory_layer, trees)]
        require(store.layers == layers, "a label layer is missing")
        stored = partial(read_back_layer, store, grid=inputs.grid, box=inputs.box, digests=digests)
        files = {name: read_back_file(store, name, digests) for name in store.attachments}
        lesions, supply = _Lesions(anatomy), SupplyCheck(anatomy, trees, stored)
        for row in record["surfaces"]:
            name, patches, numbers = row["surface"], plan.surfaces[row["surface"]], stored(row["surface"])
            names, piece = cut_names(name, len(patches)), numbers > 0
            nets = [Net(record["control_points"][n], patch.corners) for n, patch in zip(names, patches, strict=True)]
            margins[name] = _check_margins(nets, lesions, row, [c for c in record["cuts"] if c["surface"] == name])
            remnant = _check_volumes(anatomy, lesions, piece, row)
            is_freed = _check_pieces(nets, numbers, anatomy)
            supply.check(row, piece, remnant, is_selected=name == plan.selected)
            if row["admissible"] == "yes":
                _check_admissible(plan.rules, anatomy, row, margins[name], is_freed)
            if name == plan.selected:
                _check_classes(stored(MAIN_LAYER), piece, row, anatomy)
                if plan.order:
                    require(SEQUENCE_FILE in files, "the sequence is missing")
                    check_sequence(files[SEQUENCE_FILE], record["sequence"], partial(_lie_on, nets), anatomy)
        require(plan.is_confirmed or not plan.order, "an unconfirmed surface was sequenced")
        require(digests == execution.digests, "the stored bytes are not the ones that were written")
    return {"true_margin_mm": margins}


class _Lesions:
    """The pieces of the tumour mask, told apart by SciPy and numbered from the largest."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.grid, self.voxels = anatomy.grid, np.flatnonzero(anatomy.tumour)
        self.index = np.column_stack(np.unravel_index(self.voxels, anatomy.grid.shape))
        self.numbers, self._trees, self._margins = np.ones(len(self.voxels), int), {}, {}
        self.is_lesion = np.ones(len(self.voxels), bool)
        """For each tumour voxel, whether a surface must remove it."""
        if anatomy.least_voxels is not None:
            box = _box_of(self.index, anatomy.grid)
            labels = label_pieces(anatomy.tumour[box], 1)[0][anatomy.tumour[box]] - 1
            sizes = np.bincount(labels)
            self.numbers = np.argsort(np.argsort(-sizes, kind="stable"))[labels] + 1
            beside = anatomy.organ[box] > anatomy.tumour[box]
            for axis in range(3):
                beside = _widened(beside, axis)
            touches = np.bincount(labels, beside[anatomy.tumour[box]]) > 0
            self.is_lesion = ((sizes >= anatomy.least_voxels) & touches)[labels]

    def margin(self, net: Net, numbers: tuple[int, ...]) -> float | None:
        """A surface's true distance to some lesions' corners, or None if some of them are not under it."""
        if (key := (net.points.tobytes(), numbers)) not in self._margins:
            depth, is_within = net.depth((corners := self._corners(numbers)).data)
            self._margins[key] = round(net.distance(corners), 4) if (is_within & (depth > 0)).all() else None
        return self._margins[key]

    def _corners(self, numbers: tuple[int, ...]) -> KDTree:
        """Of the surfaces of some lesions."""
        if numbers not in self._trees:
            index = self.index[np.isin(self.numbers, numbers)]
            mask = np.zeros(shape_of(box := _box_of(index, self.grid)), bool)
            mask[tuple((index - corner(box)).T)] = True
            self._trees[numbers] = KDTree(_corners(mask, self.grid.crop(box)), leafsize=32, balanced_tree=False)
        return self._trees[numbers]


def _box_of(index: Array, grid: Grid) -> Box:
    """Around some voxels, with one to spare."""
    return widened(tuple(map(slice, index.min(axis=0).tolist(), (index.max(axis=0) + 1).tolist())), 1, grid.shape)


def _widened(mask: Array, axis: int) -> Array:
    """By one voxel each way along an axis."""
    wide = mask.copy()
    view, own = wide.swapaxes(0, axis), mask.swapaxes(0, axis)
    view[1:] |= own[:-1]
    view[:-1] |= own[1:]
    return wide


def _lie_on(nets: list[Net], points: Array) -> bool:
    return bool(np.any([net.holds(points) for net in nets], axis=0).all())


def _check_margins(nets: list[Net], lesions: _Lesions, row: SurfaceRow, cuts: list[CutRow]) -> float | None:
    """Return the least true distance from a cut to its lesions' corners, or None if some are not under it."""
    groups, margins = [tuple(map(int, cut["lesions"].split())) for cut in cuts], []
    wanted = np.unique(lesions.numbers[lesions.is_lesion]).tolist()
    require(sorted(sum(groups, ())) == wanted, f"the cuts of {row['surface']} are not for each lesion once")
    for net, group, cut in zip(nets, groups, cuts, strict=True):
        if (claimed := cut["margin_mm"]) is None:
            require(not group, f"a cut of {row['surface']} has no margin")
            continue
        margins.append(margin := lesions.margin(net, group))
        slack = _SLACK_MM + _FINEST_MM**2 / max(margin or 0, _FINEST_MM)
        is_as_claimed = claimed <= slack if margin is None else abs(margin - claimed) <= slack
        require(is_as_claimed, f"the margin of {row['surface']} is {margin} mm, not {claimed}")
    least = min(cut["margin_mm"] for cut in cuts if cut["margin_mm"] is not None)
    require(row["margin_mm"] == least, f"the margin of {row['surface']} is not that of its tightest cut")
    return None if None in margins else min(margins)


def _check_volumes(anatomy: Anatomy, lesions: _Lesions, piece: Array, row: SurfaceRow) -> Array:
    """Returns the remnant."""
    name, ml, is_left = row["surface"], anatomy.grid.voxel_ml, ~piece.ravel()[lesions.voxels]
    left, fragments = np.count_nonzero(is_left & lesions.is_lesion), lesions.numbers[is_left & ~lesions.is_lesion]
    require(abs(left * ml - row["tumor_left_ml"]) < 1e-5, f"{name} leaves other tumour than is reported")
    require(len(np.unique(fragments)) == row["fragments_left"], f"{name} leaves other fragments than are reported")
    require(not left or row["admissible"] != "yes", f"{name} does not free every tumour")
    require(abs(np.count_nonzero(piece) * ml - row["resected_ml"]) < 1e-3, f"{name} removes another volume")
    remnant = _remnant(anatomy.organ > piece) > anatomy.tumour
    require(abs(np.count_nonzero(remnant) * ml - row["remnant_ml"]) < 1e-3, f"{name} leaves another remnant")
    return remnant


def _check_admissible(rules: Rules, anatomy: Anatomy, row: SurfaceRow, margin: float | None, is_freed: bool) -> None:
    name, healthy = row["surface"], np.count_nonzero(anatomy.organ) - np.count_nonzero(anatomy.tumour)
    require(margin and margin >= rules.least_margin_mm - 1e-3, f"{name} has a margin of {margin} mm")
    require(is_freed, f"{name} does not free every tumour")
    working = row["remnant_ml"] if row["functional_remnant_ml"] is None else row["functional_remnant_ml"]
    require(
        100 * working + 0.1 >= rules.min_remnant_percent * healthy * anatomy.grid.voxel_ml, f"{name} leaves too little"
    )


def _corners(tumour: Array, grid: Grid) -> Array:
    """In LPS, the corners of every tumour voxel that has a face on the tumour's surface."""
    padded = np.pad(tumour, 1)
    voxels, steps = np.flatnonzero(padded), np.array(padded.strides)
    voxels = voxels[~np.all([padded.ravel()[voxels + step] for step in (*steps, *-steps)], axis=0)]
    marked = np.zeros(padded.size, bool)
    for offset in product((0, 1), repeat=3):
        marked[voxels + int(steps @ offset)] = True
    return grid.world(np.column_stack(np.unravel_index(np.flatnonzero(marked), padded.shape)) - 1.5)


def _check_pieces(nets: list[Net], numbers: Array, anatomy: Anatomy) -> bool:
    """Sampled voxels of each cut's piece are under that cut, and the liver voxels that border it and stay are above.

    Returns whether the sampled voxels all lie within their cuts' rims.
    """
    grid, voxels, is_freed = anatomy.grid, np.flatnonzero(numbers != 0), True
    owners = numbers.ravel()[voxels]
    require(
        anatomy.organ.ravel()[voxels].all() and owners.max(initial=0) <= len(nets), "a piece goes outside the liver"
    )
    for number, net in enumerate(nets, 1):
        if not len(own := voxels[owners == number]):
            continue
        index = np.array(np.unravel_index(own, numbers.shape)).T
        piece, inner = numbers[box := _box_of(index, grid)] == number, index[:: len(index) // _SAMPLES + 1]
        beside = _widened(piece, 0) | _widened(piece, 1) | _widened(piece, 2)
        beside = np.flatnonzero(beside & anatomy.organ[box] & (numbers[box] == 0))
        outer = np.column_stack(np.unravel_index(beside, piece.shape)) + corner(box)
        (under, is_within), (over, _) = (net.depth(grid.world(some)) for some in (inner, outer))
        require((under > -net.slack).all() and (over < net.slack).all(), "a piece does not end at its surface")
        is_freed &= bool(is_within.all())
    return is_freed


def _remnant(rest: Array) -> Array:
    """The largest connected part of what is left."""
    labels, count = label_pieces(rest, 3)
    if count <= 1:
        return rest
    likely = labels == np.bincount(labels.ravel()[::101], minlength=2)[1:].argmax() + 1
    if 2 * np.count_nonzero(likely) > np.count_nonzero(rest):
        return likely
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
