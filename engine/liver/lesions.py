"""Lesions: their sizes, diameters and distances to vessels, all between voxel centres in world space."""

from dataclasses import dataclass
from itertools import compress, product

import numpy as np
from scipy.spatial import ConvexHull, KDTree
from scipy.spatial.distance import cdist

from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...kernels.masks.components import Components
from ...kernels.masks.distance import distances
from ...storage.grid import Box, Grid, corner, widened
from ..volumes.geometry import union

_PERPENDICULAR = 1e-5
"""Axes whose cosine is below this make a distance transform exact to a micron in 100 mm."""
_PASSES = 4
_STRIDES = (16_381, 509, 17, 1)
_FEW_POINTS = 500
_ROWS_AT_ONCE = 512
_TIE_MM = 1e-5
NEIGHBOURS = np.array([(z, y, 1) for z, y in product((-1, 0, 1), repeat=2)])
"""The 3×3×3 neighbourhood, as `Bits.dilate` takes it: for each row offset in z and y, the reach along x."""


@dataclass(frozen=True)
class Shape:
    """One lesion's place and size. Points are in LPS millimetres, and each line is given by its two ends."""

    centre: Array
    diameter: Array
    """The longest line between two of its voxels."""
    widest_slice: int
    long_axis: Array
    """The longest such line within one axial slice."""
    short_axis: Array
    """In that slice, the longest line across the lesion's convex outline at a right angle to the long axis."""


@dataclass(frozen=True)
class Lesions:
    """The 6-connected pieces of a tumour mask that are large enough, numbered from 1, largest first."""

    grid: Grid
    box: Box
    """The bounding box of the tumour mask."""
    runs: Components
    """The numbered pieces within the box. Those that are too small have the number 0."""
    sizes: Array
    """Each lesion's number of voxels."""
    fragments: int
    """How many pieces are too small."""

    @staticmethod
    def of(tumour: Bits, grid: Grid, least_voxels: int) -> "Lesions":
        box = tumour.box() or (slice(0, 1),) * 3
        pieces = Components.of(tumour.crop(box), connectivity=6)
        sizes = pieces.measure().sizes
        kept = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= least_voxels)]
        return Lesions(grid, box, pieces.renumbered(kept), sizes[kept], pieces.count - len(kept))

    def shapes(self) -> list[Shape]:
        if not len(self.sizes):
            return []
        first, lengths, owners = self.runs.listed()
        order = np.argsort(owners, kind="stable")
        first, lengths, owners = first[order] + corner(self.box), lengths[order], owners[order]
        last = first + (lengths - 1)[:, None] * [0, 0, 1]
        sums = np.column_stack([np.bincount(owners, lengths * axis)[1:] for axis in (first + last).T / 2])
        sides = [_by_owner(*_bulging(ends, owners, way), len(self.sizes)) for ends, way in ((first, -1), (last, 1))]
        runs, shapes = _by_owner(np.column_stack([first[:, 0], lengths]), owners, len(self.sizes)), []
        for centre, own, *ends in zip(sums / self.sizes[:, None], runs, *sides, strict=True):
            outline, steps = np.concatenate(ends), self.grid.steps
            section = _widest_section(outline, np.bincount(*own.T), centre[0], steps)
            points = self.grid.world(np.vstack([centre, _farthest(outline, steps), _axes(section, steps)]))
            shapes.append(Shape(points[0], points[1:3], int(section[0, 0]), points[3:5], points[5:]))
        return shapes

    def distances(self, vessel: Bits) -> Array | None:
        """Each lesion's least distance to a mask in millimetres, or None if the mask is empty."""
        if not (box := vessel.box()):
            return None
        if not len(self.sizes):
            return np.zeros(0)
        directions = self.grid.steps / self.grid.spacing
        if np.abs(directions.T @ directions - np.eye(3)).max() > _PERPENDICULAR:
            return self._sheared_distances(vessel)
        box = union([box, self.box])
        field = distances(~vessel.crop(box), self.grid.spacing)
        return self.runs.least(field, corner(self.box) - corner(box))

    def _sheared_distances(self, vessel: Bits) -> Array:
        """By nearest-neighbour search, since a distance transform needs perpendicular axes."""
        labels = to_host(self.runs.labels())
        voxels, tree = np.argwhere(labels), KDTree(self.grid.world(vessel.voxels()), balanced_tree=False)
        owners = labels[tuple(voxels.T)]
        order = np.argsort(owners, kind="stable")
        lesions = _by_owner(self.grid.world(voxels[order] + corner(self.box)), owners[order], len(self.sizes))
        return np.array([_least_distance(points, tree) for points in lesions])

    def touch(self, mask: Bits) -> Array:
        """Whether each lesion overlaps a mask or touches it, if only by a corner."""
        around = widened(self.box, 1, mask.shape)
        apart = ~mask.crop(around).dilate(NEIGHBOURS)
        return self.runs.least(apart.unpack().view(np.uint8), corner(self.box) - corner(around)) == 0


def _least_distance(points: Array, tree: KDTree) -> float:
    """The least distance from some points to the tree's.

    An unbounded search is slow far from the tree, so each of several ever denser samples bounds the search of the next.
    """
    least = np.inf
    for stride in _STRIDES:
        if least > 0 and stride <= len(points):
            least = min(least, float(np.min(tree.query(points[::stride], distance_upper_bound=least)[0])))
    return least


def _bulging(ends: Array, owners: Array, way: int) -> tuple[Array, Array]:
    """Drop ends of runs that cannot be corners of the convex hull, and so cannot end a diameter.

    `ends` are the first (`way` -1) or last (`way` 1) voxels of each run, in order. One is dropped if it does not stick
    out beyond the line between its two neighbours in the same slice.
    """
    for _ in range(_PASSES):
        dz, dy, dx = np.diff(ends, axis=0).T
        follows = (dz == 0) & (dy > 0) & (np.diff(owners) == 0)
        is_kept = np.ones(len(ends), bool)
        is_kept[1:-1] = ~(follows[:-1] & follows[1:]) | (way * (dx[:-1] * dy[1:] - dx[1:] * dy[:-1]) > 0)
        ends, owners = ends[is_kept], owners[is_kept]
    return ends, owners


def _by_owner(ends: Array, owners: Array, count: int) -> list[Array]:
    """Split rows that are sorted by their lesion's number into one array for each lesion."""
    return np.split(ends, np.searchsorted(owners, np.arange(count) + 1))[1:]


def _widest_section(outline: Array, areas: Array, middle: float, steps: Array) -> Array:
    """The voxels of an outline in its widest slice. In a tie: the largest section, then the most central."""
    outline = outline[np.argsort(outline[:, 0], kind="stable")]
    sections = np.split(outline, np.flatnonzero(np.diff(outline[:, 0])) + 1)
    widths = np.linalg.norm([np.subtract(*_farthest(section, steps)) for section in sections] @ steps.T, axis=1)
    tied = compress(sections, widths >= widths.max() - _TIE_MM)
    return max(tied, key=lambda section: (areas[section[0, 0]], -abs(section[0, 0] - middle)))


def _axes(section: Array, steps: Array) -> Array:
    """The ends of a section's long and short axes, as indices. Of equal long axes, that with the longest short one."""
    if not np.ptp(section, axis=0).any():
        return section[[0] * 4]
    points = section[_hull(section)] @ steps.T
    lengths, normal = cdist(points, points), np.cross(steps[:, 1], steps[:, 2])
    tied = np.argwhere(np.triu(lengths >= lengths.max() - _TIE_MM))
    found = [np.vstack([points[pair], _across(points, points[pair[0]], points[pair[1]], normal)]) for pair in tied]
    return max(found, key=lambda ends: np.linalg.norm(ends[2] - ends[3])) @ np.linalg.inv(steps).T


def _across(corners: Array, start: Array, stop: Array, normal: Array) -> Array:
    """The ends of the longest chord of a convex polygon at a right angle to its diameter, from `start` to `stop`."""
    frame = np.array([stop - start, np.cross(normal, stop - start)])
    frame /= np.linalg.norm(frame, axis=1)[:, None]
    along, aside = frame @ (corners - start).T
    along, aside = along[order := np.argsort(along)], aside[order]
    places = np.append(along, along[-1] / 2)  # the longest chord is at a corner; of equal ones, the middle is preferred
    low, high = (np.interp(places, along[side], aside[side]) for side in (aside <= _TIE_MM, aside >= -_TIE_MM))
    best = np.argmax(high - low - 1e-9 * np.abs(places - places[-1]))
    return start + np.array([[places[best], low[best]], [places[best], high[best]]]) @ frame


def _farthest(voxels: Array, steps: Array) -> Array:
    """The two of some voxels that are farthest apart, exactly."""
    if len(voxels) > _FEW_POINTS:
        voxels = voxels[_may_be_farthest(voxels @ steps.T)]
    if len(voxels) > _FEW_POINTS:
        voxels = voxels[_hull(voxels)]
    points, best, pair = voxels @ steps.T, -1.0, [0, 0]
    for start in range(0, len(points), _ROWS_AT_ONCE):
        squares = cdist(points[start : start + _ROWS_AT_ONCE], points[start:], "sqeuclidean")
        row, column = divmod(int(squares.argmax()), squares.shape[1])
        if squares[row, column] > best:
            best, pair = squares[row, column], [start + row, start + column]
    return voxels[pair]


def _may_be_farthest(points: Array) -> Array:
    """Find one long chord, and keep only the points far enough from its middle to end a longer one."""

    def reach(point: Array) -> Array:
        return cdist(point[None], points)[0]

    a = points[reach(points[0]).argmax()]
    b = points[reach(a).argmax()]
    radii = reach((a + b) / 2)
    return radii + radii.max() >= np.linalg.norm(a - b) - 1e-6


def _hull(voxels: Array) -> Array:
    """The corners of the convex hull, found in as many dimensions as the voxels span."""
    offsets = (voxels - voxels[0]).astype(float)
    spreads, axes = np.linalg.eigh(offsets.T @ offsets)
    flat = offsets @ axes[:, spreads > 1e-12 * spreads[-1]]
    return ConvexHull(flat).vertices if flat.shape[1] > 1 else np.array([flat.argmin(), flat.argmax()])
