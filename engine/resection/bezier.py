"""A resection surface: a bicubic Bézier height field over a rectangle. What lies under it is removed."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import numpy as np
from numpy.polynomial import polynomial
from pydantic import BeforeValidator, WrapSerializer

from ...kernels.backend.vocabulary import Array
from ...kernels.height_fields import patch_distances, under_patch
from ...storage.grid import Grid

NODES = np.linspace(-1, 1, 4)
"""The positions of the control points along each side."""

POWERS = np.array([[1, 3, 3, 1], [-3, -3, 3, 3], [3, -3, -3, 3], [-1, 3, -3, 1]]) / 8
"""Converts a cubic's Bernstein coefficients over -1 to 1 into the coefficients of 1, t, t² and t³."""
_THROUGH = np.linalg.inv(polynomial.polyvander(NODES, 3) @ POWERS)
_SIDES_MM = (1, 2000)
_OFF_RECTANGLE_MM = 0.2

Rows = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Frame:
    """A rectangle in LPS. Local coordinates are millimetres from its centre, along its two sides and its normal."""

    centre: Array
    axes: Array
    """Unit vectors, one a row, right-handed. The last points from the removed piece to the remnant."""
    half: Array
    """Half the length of each side, in millimetres."""

    def local(self, points: Array) -> Array:
        return (points - self.centre) @ self.axes.T

    def world(self, points: Array) -> Array:
        return points @ self.axes + self.centre

    @property
    def nodes(self) -> Array:
        """The bases of the 4×4 control points, in local coordinates."""
        return np.stack([*np.meshgrid(*np.outer(self.half, NODES), indexing="ij"), np.zeros((4, 4))], axis=-1)


@dataclass(frozen=True)
class Patch:
    """One surface. Its numbers are rounded to 0.01 mm, so that a spreadsheet saves them unchanged."""

    corners: Rows
    """The bases of the control points A1, D1 and A4, in LPS."""
    heights: Rows
    """Of the 4×4 control points over their bases, in millimetres."""

    @staticmethod
    def through(frame: Frame, heights: Array) -> "Patch":
        """The surface that has these heights at the frame's nodes."""
        corners = frame.world(frame.nodes[[0, 3, 0], [0, 0, 3]])
        return Patch(_rounded(corners), _rounded(_THROUGH @ heights @ _THROUGH.T))

    @staticmethod
    def of(table: Array) -> "Patch":
        """The inverse of `table`. A ValueError says what is wrong with it."""
        patch = Patch(_rounded(table[[0, 3, 0], [0, 0, 3], :3]), _rounded(table[..., 3]))
        with np.errstate(all="ignore"):
            sides, error = 2 * patch.frame.half, np.abs(patch.table - table).max()
        if not (error <= _OFF_RECTANGLE_MM and _SIDES_MM[0] <= sides.min() <= sides.max() <= _SIDES_MM[1]):
            raise ValueError("the bases of its points are not evenly spaced on a rectangle with sides of 1 to 2,000 mm")
        return patch

    @property
    def table(self) -> Array:
        """4×4×4: each control point's base in LPS, and its height."""
        table = np.dstack([self.frame.world(self.frame.nodes), self.heights])
        table[[0, 3, 0], [0, 0, 3], :3] = self.corners
        return table

    @property
    def frame(self) -> Frame:
        return _frame_of(self.corners)

    @property
    def control_points(self) -> Array:
        """4×4×3, in LPS."""
        return self.frame.world(np.dstack([self.frame.nodes[..., :2], self.heights]))

    @property
    def powers(self) -> Array:
        """The height as a polynomial: the 4×4 coefficients of the powers of u and v."""
        return POWERS @ np.array(self.heights) @ POWERS.T

    def lifted(self, millimetres: float) -> "Patch":
        return Patch(self.corners, _rounded(np.add(self.heights, millimetres)))

    def height_over(self, places: Array) -> Array:
        """The height over each row of local coordinates, or past the rim, the height of the rim."""
        u, v = np.clip(places[:, :2] / self.frame.half, -1, 1).T
        return polynomial.polyval2d(u, v, self.powers)

    def sides(self, mask: Array, grid: Grid) -> Array:
        """Classify a mask's voxels as `under_patch` does."""
        frame = self.frame
        into_frame = np.column_stack([frame.axes @ grid.steps, frame.local(grid.origin)])
        return under_patch(mask, into_frame, frame.half, self.powers)

    def distances(self, points: Array) -> Array:
        """The distance in millimetres from each point in LPS. It is negative for points not under the surface."""
        return patch_distances(self.frame.local(points), self.frame.half, self.powers)

    def sample(self, u: Array, v: Array) -> "Samples":
        """Sample the surface at every pair of `u` and `v`: positions along its two sides, from -1 to 1."""
        frame = self.frame

        def derivative(by_u: int, by_v: int) -> Array:
            powers = polynomial.polyder(polynomial.polyder(self.powers, by_u, axis=0), by_v, axis=1)
            return polynomial.polygrid2d(u, v, powers) / (frame.half[0] ** by_u * frame.half[1] ** by_v)

        p, q, r, s, t = (derivative(*orders) for orders in ((1, 0), (0, 1), (2, 0), (1, 1), (0, 2)))
        stretch = np.sqrt(1 + p * p + q * q)
        mean = ((1 + q * q) * r - 2 * p * q * s + (1 + p * p) * t) / (2 * stretch**3)
        curvature = np.abs(mean) + np.sqrt(np.maximum(mean**2 - (r * t - s * s) / stretch**4, 0))
        x, y = np.meshgrid(u * frame.half[0], v * frame.half[1], indexing="ij")
        normals = np.dstack([-p, -q, np.ones_like(p)]) / stretch[..., None]
        return Samples(frame.world(np.dstack([x, y, derivative(0, 0)])), normals @ frame.axes, stretch, curvature)


Patches = Annotated[
    tuple[Patch, ...],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else (given,)),
    WrapSerializer(lambda patches, write: write(patches)[0] if len(patches) == 1 else write(patches)),
]
"""The cuts of one named surface, each around a group of lesions. A single one is stored without a list around it."""


def cut_names(surface: str, count: int) -> list[str]:
    """The names of a surface's cuts: "best" for the only one, or else "best_1", "best_2" and so on."""
    return [surface] if count == 1 else [f"{surface}_{n + 1}" for n in range(count)]


@dataclass(frozen=True)
class Samples:
    """Points of a surface in LPS, with its shape at each."""

    points: Array
    normals: Array
    """Unit vectors that point towards the remnant."""
    stretch: Array
    """The surface's area per unit area of the rectangle under it."""
    curvature: Array
    """The larger principal curvature, unsigned, in 1/mm."""


@lru_cache(256)
def _frame_of(corners: Rows) -> Frame:
    origin, *ends = np.array(corners)
    first, second = ends - origin
    second = second - first * (first @ second) / (first @ first)
    sides = np.linalg.norm([first, second], axis=1)
    axes = np.array([first, second]) / sides[:, None]
    return Frame(origin + (first + second) / 2, np.vstack([axes, np.cross(*axes)]), sides / 2)


def _rounded(rows: Array) -> Rows:
    return tuple(map(tuple, (np.round(rows, 2) + 0.0).tolist()))
