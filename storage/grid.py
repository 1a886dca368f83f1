"""Geometry: where the voxels of an array lie in the patient."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Box = tuple[slice, ...]

SHEAR_DEGREES = 0.1
"""Axes this close to perpendicular count as perpendicular."""

ZYX_TO_LPS = np.eye(3)[::-1]
"""The directions of an array whose axes z, y, x point superior, posterior and left."""
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Its own inverse."""


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, n) for n in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def corner(box: Box) -> Array:
    return np.array([side.start for side in box])


def within(outer: Box, inner: Box) -> Box:
    """A box that is given from the corner of `outer`, as seen from the array's."""
    return tuple(slice(o.start + i.start, o.start + i.stop) for o, i in zip(outer, inner, strict=True))


def intersection(first: Box, second: Box) -> Box | None:
    """The voxels that two boxes share, or None if there are none."""
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return box if min(shape_of(box)) > 0 else None


def relative(outer: Box, inner: Box) -> Box:
    """A box as seen from the corner of `outer`: the inverse of `within`."""
    return tuple(slice(i.start - o.start, i.stop - o.start) for o, i in zip(outer, inner, strict=True))


def placed(part: Array, box: Box, window: Box) -> Array:
    """The voxels in `window` of an array that is `part` in `box` and 0 elsewhere."""
    out = np.zeros(shape_of(window), part.dtype)
    if shared := intersection(box, window):
        out[relative(window, shared)] = part[relative(box, shared)]
    return out


def widened(box: Box, margin: int, shape: tuple[int, ...]) -> Box:
    return tuple(slice(max(s.start - margin, 0), min(s.stop + margin, n)) for s, n in zip(box, shape, strict=True))


@dataclass(frozen=True)
class Grid:
    """An array's shape, and the affine from its index (axis 0, 1, 2, then 1) to LPS millimetres (x, y, z, 1).

    If slices are unevenly spaced, slice k lies where the affine puts index `slices[k]`.
    """

    shape: tuple[int, int, int]
    affine: tuple[tuple[float, ...], ...]
    slices: tuple[float, ...] | None = None

    @staticmethod
    def of(shape: ArrayLike, steps: ArrayLike, origin: ArrayLike, slices: ArrayLike | None = None) -> "Grid":
        """From the step along each axis, as the columns of a 3×3 matrix, and the first voxel's centre."""
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = steps, origin
        depth, height, width = np.asarray(shape, int).tolist()
        uneven = None if slices is None else tuple(np.asarray(slices, float).tolist())
        return Grid((depth, height, width), tuple(map(tuple, (affine + 0.0).tolist())), uneven)

    @property
    def matrix(self) -> Array:
        return np.array(self.affine)

    @property
    def steps(self) -> Array:
        return self.matrix[:3, :3]

    @property
    def origin(self) -> Array:
        return self.matrix[:3, 3]

    @property
    def spacing(self) -> Array:
        """Millimetres a step along each array axis."""
        return np.linalg.norm(self.steps, axis=0)

    @property
    def voxels(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.steps))) / 1000

    @property
    def is_regular(self) -> bool:
        """Whether the slices are evenly spaced and the axes perpendicular."""
        directions = self.steps / self.spacing
        shear = np.abs(directions.T @ directions - np.eye(3)).max()
        return self.slices is None and bool(shear < np.radians(SHEAR_DEGREES))

    def world(self, index: ArrayLike) -> Array:
        """LPS positions of indices, which may be fractional; one a row."""
        index = np.array(index, float, ndmin=2)
        if self.slices is not None:
            index[:, 0] = _extrapolate(index[:, 0], np.arange(self.shape[0]), np.array(self.slices))
        return index @ self.steps.T + self.origin

    def index(self, world: ArrayLike) -> Array:
        """The inverse of `world`."""
        index = np.linalg.solve(self.steps, (np.array(world, float, ndmin=2) - self.origin).T).T
        if self.slices is not None:
            index[:, 0] = _extrapolate(index[:, 0], np.array(self.slices), np.arange(self.shape[0]))
        return index

    def corners(self, box: Box | None = None, reach: float = 0.5) -> Array:
        """The eight corners of a box of voxels in LPS, `reach` voxels beyond the outer centres."""
        box = box or whole(self.shape)
        return self.world(list(product(*((part.start - reach, part.stop - 1 + reach) for part in box))))

    def crop(self, box: Box) -> "Grid":
        """Part of the grid. Of uneven slices it must hold at least two."""
        origin = self.world(corner(box))[0]
        slices = None if self.slices is None else np.subtract(self.slices[box[0]], self.slices[box[0].start])
        return Grid.of(shape_of(box), self.steps, origin, slices)

    def axes_along(self, directions: Array = ZYX_TO_LPS) -> tuple[list[int], list[bool]]:
        """For each column of `directions`: the nearest array axis, and whether it runs the other way."""
        cosines = (directions / np.linalg.norm(directions, axis=0)).T @ (self.steps / self.spacing)
        left, axes = np.abs(cosines), [0, 0, 0]
        for _ in range(3):
            direction, axis = divmod(int(left.argmax()), 3)
            axes[direction] = axis
            left[direction], left[:, axis] = -1, -1
        return axes, [bool(cosines[n, axis] < 0) for n, axis in enumerate(axes)]

    def reorient(self, directions: Array = ZYX_TO_LPS) -> "Grid":
        """The same evenly spaced voxels, their axes swapped and reversed to follow `directions` best."""
        axes, flips = self.axes_along(directions)
        first = np.zeros(3)
        first[axes] = np.where(flips, np.array(self.shape)[axes] - 1, 0)
        steps = self.steps[:, axes] * np.where(flips, -1, 1)
        return Grid.of(np.array(self.shape)[axes], steps, self.world(first)[0])

    def window(self, part: "Grid", tolerance_mm: float) -> Box | None:
        """The box of this grid whose voxels are `part`'s, or None if they are not all among its voxels."""
        start = np.rint(self.index(part.world([0, 0, 0]))[0]).astype(int)
        if (start < 0).any() or (start + part.shape > self.shape).any():
            return None
        rim = [0, part.shape[1] - 1], [0, part.shape[2] - 1]
        probes = np.array(list(product(range(part.shape[0]), *rim)))
        if np.linalg.norm(self.world(probes + start) - part.world(probes), axis=1).max() > tolerance_mm:
            return None
        return tuple(map(slice, start.tolist(), (start + part.shape).tolist()))

    def describe(self) -> str:
        """Columns × rows × slices and their spacing, for messages."""
        size, spacing = "×".join(map(str, self.shape[::-1])), "×".join(f"{s:.3g}" for s in self.spacing[::-1])
        return f"{size} at {spacing} mm"


def _extrapolate(x: Array, known_x: Array, known_y: Array) -> Array:
    below = np.clip(np.searchsorted(known_x, x) - 1, 0, len(known_x) - 2)
    return known_y[below] + (x - known_x[below]) * (np.diff(known_y) / np.diff(known_x))[below]
