"""Give every voxel of a vessel mask a path to a root, along the vessel's centreline and across gaps in the mask."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, dijkstra

from ....kernels.backend.vocabulary import Array
from ....storage.grid import Grid
from .roots import Vessels

_THICK = 4.0
"""In choosing the end of a piece that faces the root, a millimetre of radius counts as this many nearer."""
_ALIKE = 0.7
"""A piece hangs only on a vessel that has at least this share of its radius."""
_LARGE_ML, _NEAR_ROOT_MM, _WIDEST_GAP_MM = 0.5, 25.0, 10.0
"""A piece this large has a root of its own if it comes this near the root, or if its gap is wider than this."""
_FORWARD = np.array([step for step in product((-1, 0, 1), repeat=3) if step > (0, 0, 0)])


def trace(vessels: Vessels, roots: Sequence[int], grid: Grid) -> tuple[Array, Array]:
    """Returns the voxels' numbers with parents before children, and in that order each one's parent, or -1.

    A path is the cheapest one, where a step costs its length over the cube of the radius. It therefore keeps to the
    middle of a vessel, and does not pass from one vessel to another where they merely touch.
    """
    count, heads = len(vessels.voxels), _heads(vessels, roots)
    found = dijkstra(_steps(vessels, grid), False, list(heads), return_predecessors=True, min_only=True)
    parents = found[1].astype(np.int64)
    parents[list(heads)] = list(heads.values())
    links = csr_array((np.ones(count), (parents % (count + 1), np.arange(count))), shape=(count + 1, count + 1))
    order = breadth_first_order(links, count, return_predecessors=False)[1:]
    ranks = np.full(count + 1, -1, np.int32)
    ranks[order] = np.arange(count)
    return order, ranks[parents[order]]


def _heads(vessels: Vessels, roots: Sequence[int]) -> dict[int, int]:
    """The first voxel of each piece, and the voxel that it hangs on, or -1 for a root.

    A piece with no root hangs, by its end that faces the root, on the nearest vessel that is nearer to the root still.
    """
    apart = np.min([vessels.apart(root) for root in roots], axis=0)
    order = np.argsort(apart - _THICK * vessels.radii, kind="stable")
    points, radii, heads = vessels.points[order], vessels.radii[order], dict.fromkeys(roots, -1)
    squares = np.square(points).sum(axis=1)
    for piece, rank in zip(*np.unique(vessels.pieces[order], return_index=True), strict=True):
        if piece in vessels.pieces[list(roots)]:
            continue
        gaps = squares[:rank] - 2 * points[:rank] @ points[rank] + squares[rank]
        gaps[radii[:rank] < _ALIKE * radii[rank]] = np.inf
        head, gap = int(order[rank]), gaps.min(initial=np.inf)
        is_alone = vessels.piece_ml[piece] >= _LARGE_ML and (apart[head] < _NEAR_ROOT_MM or gap > _WIDEST_GAP_MM**2)
        heads[head] = -1 if is_alone or np.isinf(gap) else int(order[gaps.argmin()])
    return heads


def _steps(vessels: Vessels, grid: Grid) -> csr_array:
    """The cost of the step between each two voxels that touch."""
    shape, count = np.add(grid.shape, 2), len(vessels.voxels)
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    places, numbers = (vessels.voxels + 1) @ strides, np.zeros(shape.prod(), np.int32)
    numbers[places] = np.arange(count) + 1
    others = numbers[places[:, None] + _FORWARD @ strides]
    own, way = np.nonzero(others)
    others, resistance = others[own, way] - 1, vessels.radii**-3
    costs = np.linalg.norm(_FORWARD @ grid.steps.T, axis=1)[way] * (resistance[own] + resistance[others])
    return csr_array((costs, others, np.searchsorted(own, np.arange(count + 1)).astype(np.int32)), shape=(count, count))
