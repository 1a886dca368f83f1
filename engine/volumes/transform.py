"""A transform from a fixed scan's space to a moving scan's: a matrix, with or without a displacement field."""

import base64
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from isal import isal_zlib
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict

from ...storage.grid import ZYX_TO_LPS, Array, Box, Grid

STEP_MM = 1 / 64
"""Displacements are whole multiples of this."""
_INVERSE_MM, _INVERSE_ROUNDS = 1e-3, 200


class Field(BaseModel):
    """Displacements at the nodes of an upright grid. They are linear in between, and the edge's hold outside."""

    model_config = ConfigDict(frozen=True)

    grid: Grid
    packed: str
    """In base64 and zlib: the low bytes and then the high bytes of int16 differences along x, in `STEP_MM`."""

    @staticmethod
    def of(mm: Array, grid: Grid) -> "Field":
        """From L, P and S millimetres, in an array of the shape (3, z, y, x)."""
        steps = np.rint(mm / STEP_MM).clip(-32767, 32767).astype(np.int16)
        differences = np.diff(steps, prepend=np.int16(0)).astype("<i2").reshape(-1, 1).view(np.uint8)
        return Field(grid=grid, packed=base64.b64encode(isal_zlib.compress(differences.T.tobytes(), 2)).decode())

    def __eq__(self, other: object) -> bool:
        """Pydantic's own would also compare the cached arrays."""
        return isinstance(other, Field) and (self.grid, self.packed) == (other.grid, other.packed)

    def __hash__(self) -> int:
        return hash(self.packed)

    @cached_property
    def mm(self) -> Array:
        """The L, P and S millimetres, as float32 of the shape (3, z, y, x)."""
        planes = np.frombuffer(isal_zlib.decompress(base64.b64decode(self.packed)), np.uint8).reshape(2, -1)
        differences = planes.T.copy().view("<i2").reshape(3, *self.grid.shape)
        return differences.cumsum(axis=-1, dtype=np.int16) * np.float32(STEP_MM)

    @cached_property
    def extremes(self) -> Array:
        """The eight corners of the box that holds every displacement."""
        return np.array(list(product(*((part.min(), part.max()) for part in self.mm))), float)

    def at(self, points: Array) -> Array:
        """The displacement of each point. Points and results are LPS millimetres, one a row."""
        from scipy.ndimage import map_coordinates

        index = self.grid.index(points).T
        return np.column_stack([map_coordinates(part, index, float, order=1, mode="nearest") for part in self.mm])

    def undone(self, points: Array) -> Array:
        """The points that the field moves to these. Half steps converge unless it stretches something fourfold."""
        found, open_ = points - self.at(points), np.arange(len(points))
        for _ in range(_INVERSE_ROUNDS):
            error = points[open_] - found[open_] - self.at(found[open_])
            found[open_] += error / 2
            if not len(open_ := open_[np.abs(error).max(axis=1, initial=0) > _INVERSE_MM]):
                break
        return found


class Transform(BaseModel):
    """Takes a point p of the fixed scan to `pose` × (p + `field`(p)) in the moving scan, in LPS millimetres."""

    model_config = ConfigDict(frozen=True)

    pose: tuple[tuple[float, ...], ...]
    """A 4×4 matrix."""
    field: Field | None = None

    @staticmethod
    def of(matrix: Array, field: Field | None = None) -> "Transform":
        return Transform(pose=tuple(map(tuple, matrix.tolist())), field=field)

    @property
    def matrix(self) -> Array:
        return np.array(self.pose)

    @property
    def is_rigid(self) -> bool:
        linear = self.matrix[:3, :3]
        return not self.field and np.allclose(linear.T @ linear, np.eye(3)) and bool(np.linalg.det(linear) > 0)

    def to_moving(self, points: Array) -> Array:
        return _apply(self.matrix, points + self.field.at(points) if self.field else points)

    def to_fixed(self, points: Array) -> Array:
        points = _apply(np.linalg.inv(self.matrix), points)
        return self.field.undone(points) if self.field else points

    def place(self, moving: Grid) -> Grid:
        """The moving scan's grid as it lies in the fixed scan's space. Resampling from it applies the transform."""
        if not self.is_rigid:
            return MovedGrid(moving.shape, moving.affine, moving.slices, self)
        placed = np.linalg.solve(self.matrix, moving.matrix)
        return Grid.of(moving.shape, placed[:3, :3], placed[:3, 3], moving.slices)

    def inverse(self, moving: Grid) -> "Transform":
        """The transform from the moving scan back to the fixed one. A field is inverted at nodes that span `moving`."""
        back = np.linalg.inv(self.matrix)
        if not self.field:
            return Transform.of(back)
        grid = spanning(moving.corners(), float(self.field.grid.spacing.min()) / 2)
        points = nodes(grid)
        mm = _apply(self.matrix, self.to_fixed(points)) - points
        return Transform.of(back, Field.of(mm.T.reshape(3, *grid.shape), grid))

    def displacement(self) -> Array:
        """From each node of the field to its place in the moving scan, the matrix included: float32 (3, z, y, x)."""
        assert self.field
        points, shape = nodes(self.field.grid), self.field.mm.shape
        moved = _apply(self.matrix, points + self.field.mm.reshape(3, -1).T)
        return np.ascontiguousarray((moved - points).T, np.float32).reshape(shape)


@dataclass(frozen=True)
class MovedGrid(Grid):
    """A moving scan's grid, seen through a transform that is not rigid.

    Positions are in the fixed scan's space. The affine, spacing and voxel volume stay the moving scan's own.
    """

    transform: Transform = Transform.of(np.eye(4))  # noqa: RUF009

    @property
    def own(self) -> Grid:
        return Grid(self.shape, self.affine, self.slices)

    def world(self, index: ArrayLike) -> Array:
        return self.transform.to_fixed(self.own.world(index))

    def index(self, world: ArrayLike) -> Array:
        return self.own.index(self.transform.to_moving(np.array(world, float, ndmin=2)))

    def crop(self, box: Box) -> Grid:
        return self.transform.place(self.own.crop(box))

    def corners(self, box: Box | None = None, reach: float = 0.5) -> Array:
        """Points whose convex hull holds a box of voxels, however the field bends it."""
        corners = _apply(np.linalg.inv(self.transform.matrix), self.own.corners(box, reach))
        return (corners[:, None] - self._extremes).reshape(-1, 3)

    def hull_index(self, corners: Array) -> Array:
        """Indices whose bounding box holds those of every point between `corners`."""
        return self.own.index(_apply(self.transform.matrix, (corners[:, None] + self._extremes).reshape(-1, 3)))

    @property
    def _extremes(self) -> Array:
        return self.transform.field.extremes if self.transform.field else np.zeros((1, 3))


def spanning(points: Array, step_mm: float) -> Grid:
    """An upright grid whose outer nodes enclose the points."""
    low, high = points.min(axis=0), points.max(axis=0)
    return Grid.of(np.ceil((high - low)[::-1] / step_mm) + 1, ZYX_TO_LPS * step_mm, low)


def nodes(grid: Grid) -> Array:
    """The position of each of a grid's points, one a row, in C order."""
    return grid.world(np.indices(grid.shape).reshape(3, -1).T)


def _apply(matrix: Array, points: Array) -> Array:
    return points @ matrix[:3, :3].T + matrix[:3, 3]
