"""Generate planes and curved caps that cover the tumour, and estimate the cost of each on a sample of the liver."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import ConvexHull

from ....kernels.backend.vocabulary import Array
from ....storage.grid import Box, corner, shape_of, whole, widened
from ..anatomy import Anatomy, outline_of
from ..bezier import Frame, Patch

_AREA_ML, _VESSEL_ML = 1.0, 3.0
"""A square centimetre of cut costs as much as removing this many mL of liver, and this many more by a vessel."""
_SOFT_MM = 1.5
"""A sample point goes from removed to kept over about this distance, which keeps the cost smooth."""
_LATTICE = 20_000
_AROUND_MM = 25
_SKIN_MM, _SKIN_POINTS = 2.5, 12_000
_SHAPES = ((0, 0), (0, 12), (0, 30), (0.2, 0), (0.2, 12), (0.5, 0), (1.0, 0))
"""Each candidate's curvature, in units of one over the tumour's half width, and its extra depth in mm."""
_SPREAD_NORMALS = 24
_GAP_MM = 2


@dataclass(frozen=True)
class Survey:
    """A sample of the organ as points in LPS, on which a surface's cost is quick to estimate."""

    points: Array
    """Throughout the organ, closer together around the tumour."""
    ml: Array
    """The volume that each point stands for."""
    area_cost: Array
    """The cost of cutting at each point, in mL for a square centimetre."""
    skin: Array
    """Points on the surface of the organ and of the tumour."""
    border_mm: float
    """How far a surface must reach past the removed piece, so that its rim is clear of those voxels."""

    @staticmethod
    def of(anatomy: Anatomy) -> "Survey":
        grid, rng = anatomy.grid, np.random.default_rng(0)
        near = widened(anatomy.tumour_box, int(_AROUND_MM / grid.spacing.mean()), grid.shape)
        (fine, fine_voxels), (coarse, coarse_voxels) = (
            _lattice(b, grid.spacing, rng) for b in (near, whole(grid.shape))
        )
        coarse = coarse[
            (np.abs(coarse + 0.5 - corner(near) - np.divide(shape_of(near), 2)) * 2 > shape_of(near)).any(1)
        ]
        points = grid.world(np.vstack([fine, coarse]))
        ml = np.repeat([fine_voxels, coarse_voxels], [len(fine), len(coarse)]) * grid.voxel_ml
        is_inside = anatomy.look_up(anatomy.organ, points)
        points, ml = points[is_inside], ml[is_inside]
        strides = np.maximum(_SKIN_MM // grid.spacing, 1).astype(int)
        skin = outline_of(anatomy.organ[tuple(slice(None, None, stride) for stride in strides)]) * strides
        skin = np.vstack([grid.world(_some(skin, _SKIN_POINTS, rng)), _some(anatomy.outline, 500, rng)])
        return Survey(points, ml, _AREA_ML + _VESSEL_ML * anatomy.near_vessel(points), skin, 8 + grid.spacing.max())

    def only(self, wanted: Array) -> "Survey":
        return Survey(self.points[wanted], self.ml[wanted], self.area_cost[wanted], self.skin, self.border_mm)

    def price(self, depth: Array) -> tuple[Array, Array, Array]:
        """Given each point's depth under a surface: the cost, its derivative by each depth, and the mL removed."""
        removed = 0.5 + 0.5 * np.tanh(depth / (2 * _SOFT_MM))
        density, area_cost = removed * (1 - removed) / _SOFT_MM, 10 * self.area_cost
        slope = self.ml * density * (1 + area_cost * (1 - 2 * removed) / _SOFT_MM)
        return (removed + density * area_cost) @ self.ml, slope, removed @ self.ml


def _lattice(box: Box, spacing: Array, rng: np.random.Generator) -> tuple[Array, float]:
    """Divide a box into cells. Returns a random position in each, as an index, and the number of voxels in a cell."""
    extent = spacing * shape_of(box)
    counts = np.maximum(np.rint(extent / np.cbrt(extent.prod() / _LATTICE)), 1).astype(int)
    cells, size = np.indices(counts).reshape(3, -1).T, shape_of(box) / counts
    return (cells + rng.random(cells.shape)) * size + corner(box) - 0.5, size.prod()


def _some(points: Array, count: int, rng: np.random.Generator) -> Array:
    return points if len(points) <= count else points[rng.choice(len(points), count, replace=False)]


@dataclass(frozen=True)
class Candidate:
    """The surface z = top - (bend[0] x² + bend[1] y²) / 2, in the coordinates of `centre` and `axes`."""

    centre: Array
    axes: Array
    bend: Array
    top: float
    shape: tuple[float, float]
    cost: float
    removed_ml: float

    def patch(self, survey: Survey, shell: Array) -> Patch:
        """This surface as a Bézier patch, wide enough for its rim to lie outside the liver."""
        skin, shell = ((points - self.centre) @ self.axes.T for points in (survey.skin, shell))
        under = np.vstack([skin[skin[:, 2] < self._height(skin) + _GAP_MM], shell])[:, :2]
        low, high = under.min(axis=0) - survey.border_mm, under.max(axis=0) + survey.border_mm
        middle = np.array([*(low + high) / 2, 0])
        frame = Frame(self.centre + middle @ self.axes, self.axes, (high - low) / 2)
        return Patch.through(frame, self._height(frame.nodes + middle))

    def _height(self, points: Array) -> Array:
        return self.top - points[..., :2] ** 2 @ self.bend / 2


def directions(count: int) -> Array:
    """Unit vectors spread evenly over the sphere."""
    z, turn = (2 * np.arange(count) + 1) / count - 1, np.arange(count) * np.pi * (3 - np.sqrt(5))
    return np.column_stack([np.sqrt(1 - z * z) * np.cos(turn), np.sqrt(1 - z * z) * np.sin(turn), z])


def shell_of(anatomy: Anatomy, margin_mm: float) -> Array:
    """Points on the convex hull of the tumour plus its margin. A plane or cap that covers them covers the hull."""
    hull, ways = anatomy.outline[ConvexHull(anatomy.outline).vertices], directions(600)
    return hull[(hull @ ways.T).argmax(axis=0)] + margin_mm * ways


def screen(anatomy: Anatomy, survey: Survey, shell: Array) -> list[Candidate]:
    """Every candidate with its estimated cost. Each covers the tumour with its margin."""
    found = []
    for normal in _normals(anatomy, survey, shell):
        flat = shell - np.outer(shell @ normal, normal)
        first = _principal(flat)[-1]
        axes = np.array([first, np.cross(normal, first), normal])
        low, high = (shell @ axes.T).min(axis=0), (shell @ axes.T).max(axis=0)
        centre = (low + high) / 2 @ axes
        own, points = ((points - centre) @ axes.T for points in (shell, survey.points))
        squares = (points[:, :2] ** 2).T
        for shape in _SHAPES:
            bend = shape[0] * 2 / (high - low)[:2]
            top = (own[:, 2] + own[:, :2] ** 2 @ bend / 2).max() + shape[1]
            cost, _, ml = survey.price((top - bend @ squares / 2 - points[:, 2]) / np.sqrt(1 + bend**2 @ squares))
            found.append(Candidate(centre, axes, bend, float(top), shape, float(cost), float(ml)))
    return found


def _principal(points: Array) -> Array:
    """The principal axes of some points, one a row, the longest last."""
    offsets = points - points.mean(axis=0)
    return np.linalg.eigh(offsets.T @ offsets)[1].T


def _normals(anatomy: Anatomy, survey: Survey, shell: Array) -> Iterator[Array]:
    """The directions to try.

    They point towards the liver's centre, away from its nearest surface, along the axes of the patient, the liver and
    its vessels, and evenly all round.
    """
    middle, skin = shell.mean(axis=0), survey.skin[:_SKIN_POINTS]
    nearest = skin[np.argsort(np.linalg.norm(skin - middle, axis=1))]
    around = survey.points[np.linalg.norm(survey.points - middle, axis=1) < np.ptp(shell, axis=0).max()]
    lines = [survey.skin.mean(axis=0) - middle, *(middle - nearest[:n].mean(axis=0) for n in (30, 600))]
    lines += [around.mean(axis=0) - middle] if len(around) else []
    axes = [np.eye(3), _principal(skin), *([_principal(anatomy.vessel_tree.data)] if anatomy.vessel_tree else [])]
    for line in (*lines, *np.vstack(axes), *-np.vstack(axes), *directions(_SPREAD_NORMALS)):
        if (length := np.linalg.norm(line)) > 1e-6:
            yield line / length
