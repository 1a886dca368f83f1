"""Sample points in the bodies of two volumes, and linear interpolation with its gradient at such points.

A pose is a 4×4 matrix from the millimetres of one volume to those of another.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.device import Device, device_of, to_host
from ..backend.vocabulary import Array, Crew, items, kernel, lanes, prefetch, share
from ..resampling.sampling import project
from .pyramid import Level, Window, clip, floats

FIXED_BODY, MOVING_BODY, BOTH_BODIES = 1, 2, 3
_WORD = 0xFFFFFFFF
_POINTS_PER_TEAM = {"cpu": 8192, "gpu": 128}


@dataclass(frozen=True)
class Points:
    """Sample points in the fixed volume, with its value at each."""

    rows: Array
    """float32, on the device: x, y and z in millimetres from `centre`, then the fixed volume's value there."""
    centre: Array

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def places(self) -> Array:
        """On the host, in millimetres, one a row."""
        return to_host(self.rows)[:, :3] + self.centre

    def only(self, wanted: Array) -> "Points":
        return Points(self.rows.compress(wanted, 0), self.centre)

    def displaced(self, mm: Array) -> "Points":
        """The same values at other places. `mm` is on the host, with a row for each point."""
        shifts = np.pad(mm, ((0, 0), (0, 1))).astype(np.float32)
        return Points(self.rows + device_of(self.rows).xp.asarray(shifts), self.centre)

    def into(self, level: Level, poses: Array) -> Array:
        """For each pose, the 3×4 matrix from a point to its index in `level`, as a row of twelve float32."""
        return _to_index(level, poses, self.centre)


def teams_for(device: Device, points: int) -> int:
    return device.teams(-(-points // _POINTS_PER_TEAM["gpu" if device.is_gpu else "cpu"]))


def _to_index(level: Level, poses: Array, centre: Array) -> Array:
    matrices = np.linalg.inv(level.affine)[:3] @ poses
    matrices[..., 3] += matrices[..., :3] @ centre
    return matrices.astype(np.float32).reshape(-1, 12)


@dataclass(frozen=True)
class Lattice:
    """A box of equal cells, aligned with the axes of the fixed volume's millimetres."""

    centre: Array
    size: Array
    cells: tuple[int, int, int]
    """Along x, y and z."""

    @staticmethod
    def of(low: Array, high: Array, count: int) -> "Lattice":
        """About `count` cells between two corners."""
        size = np.maximum(high - low, 1e-6)
        nx, ny, nz = np.clip(np.rint(size / np.cbrt(size.prod() / count)), 1, np.sqrt(count)).astype(int).tolist()
        return Lattice((low + high) / 2, size, (nx, ny, nz))

    @property
    def cell_ml(self) -> float:
        return float((self.size / self.cells).prod()) / 1000


def scatter(
    lattice: Lattice,
    fixed: tuple[Level, Level],
    moving: tuple[Level, Level],
    pose: Array,
    window: Window,
    margin: float,
    seed: int,
) -> tuple[Points, Array]:
    """Draw one random point in each cell of a lattice. Returns the points, and which bodies each lies in.

    `fixed` and `moving` are each a volume and its uint8 body mask, which may be coarser. The second result is a sum of
    `FIXED_BODY` and `MOVING_BODY`. It is 0 for a point that is not `margin` voxels inside the outer voxel centres of
    both volumes. Random points keep interpolation from favouring any fraction of a voxel.
    """
    device, same = device_of(fixed[0].array), np.eye(4)
    nx, ny, nz = lattice.cells
    rows, bodies = device.xp.empty((nx * ny * nz, 4), np.float32), device.xp.empty(nx * ny * nz, np.uint8)
    placed = (fixed[0], same), (fixed[1], same), (moving[0], pose), (moving[1], pose)
    matrices = np.concatenate([_to_index(level, matrix, lattice.centre) for level, matrix in placed])
    shapes = np.array([fixed[0].array.shape, moving[0].array.shape])
    rims = np.minimum(margin, (shapes - 1) / 4)
    device.launch(
        _scatter,
        min(teams_for(device, len(rows)), ny * nz),
        (nx, ny, nz, seed & _WORD),
        floats(*lattice.size / lattice.cells, *-lattice.size / 2),
        fixed[0].array,
        fixed[1].array,
        moving[1].array,
        device.xp.asarray(matrices),
        device.xp.asarray(np.hstack([rims, shapes - 1 - rims]).astype(np.float32)),
        floats(*window),
        rows,
        bodies,
    )
    return Points(rows, lattice.centre), bodies


def _hash(number: Any) -> Any:
    for _ in range(2):
        number = ((number ^ (number >> 16)) * 0x45D9F3B) & _WORD
    return number ^ (number >> 16)


def _jitter(cell: Any, bits: Any, step: Any, start: Any) -> Any:
    return (np.float32(cell) + np.float32(bits & 1023) * np.float32(1 / 1024)) * step + start


def _between(at: Any, ends: Array) -> bool:
    above = (at[0] >= ends[0]) & (at[1] >= ends[1]) & (at[2] >= ends[2])
    return above & (at[0] <= ends[3]) & (at[1] <= ends[4]) & (at[2] <= ends[5])


def _held(position: Any, count: int) -> Any:
    """Clamp a position to the outer voxel centres. NaN becomes 0."""
    position = position if position > np.float32(0) else np.float32(0)
    return position if position < np.float32(count - 1) else np.float32(count - 1)


def _nearest(mask: Array, at: Any) -> Any:
    half = np.float32(0.5)
    k, j = np.uint32(_held(at[0], mask.shape[0]) + half), np.uint32(_held(at[1], mask.shape[1]) + half)
    return np.int64(mask[k, j, np.uint32(_held(at[2], mask.shape[2]) + half)])


@kernel
def _scatter(
    crew: Crew,
    cells: tuple[int, int, int, int],
    steps: Any,
    fixed: Array,
    fixed_body: Array,
    moving_body: Array,
    matrices: Array,
    ends: Array,
    window: Any,
    rows: Array,
    bodies: Array,
) -> None:
    nx, ny, nz, seed = cells
    for task in share(crew, ny * nz):
        cy, cz = task % ny, task // ny
        for cx in lanes(nx):
            n = task * nx + np.int64(cx)
            bits = _hash((n + _hash(seed)) & _WORD)
            x, y = _jitter(np.int64(cx), bits, steps[0], steps[3]), _jitter(cy, bits >> 10, steps[1], steps[4])
            z = _jitter(cz, bits >> 20, steps[2], steps[5])
            at, found = project(matrices[0], x, y, z), 0
            if _between(at, ends[0]) and _between(project(matrices[2], x, y, z), ends[1]):
                found = FIXED_BODY * _nearest(fixed_body, project(matrices[1], x, y, z))
                found += MOVING_BODY * _nearest(moving_body, project(matrices[3], x, y, z))
            if found:
                fetch(fixed, at)
            row = rows[n]
            row[0], row[1], row[2], row[3], bodies[n] = x, y, z, np.float32(0), found
        for cx in lanes(nx):
            n = task * nx + np.int64(cx)
            if bodies[n]:
                row = rows[n]
                row[3] = interpolate(fixed, project(matrices[0], row[0], row[1], row[2]), window)[0]


def values_at(points: Points, level: Level, pose: Array, window: Window) -> Array:
    """The clipped float32 values of a volume where a pose puts the points."""
    device = device_of(points.rows)
    out, matrix = device.xp.empty(len(points), np.float32), device.xp.asarray(points.into(level, pose)[0])
    device.launch(_values_at, teams_for(device, len(out)), points.rows, level.array, matrix, floats(*window), out)
    return out


@kernel
def _values_at(crew: Crew, rows: Array, volume: Array, m: Array, window: Any, out: Array) -> None:
    for n in items(crew, out.size):
        out[n] = interpolate(volume, project(m, rows[n, 0], rows[n, 1], rows[n, 2]), window)[0]


def fetch(volume: Array, at: Any) -> None:
    """Prefetch the four rows of voxels around an index."""
    _, height, width = volume.shape
    first = (np.int64(at[0]) * height + np.int64(at[1])) * width + np.int64(at[2])
    for plane in range(2):
        prefetch(volume[0, 0], first + plane * height * width)
        prefetch(volume[0, 0], first + plane * height * width + width)


def _cell(position: Any, count: int) -> tuple[Any, Any, Any, Any]:
    """Along one axis: the two voxels around it, the second's weight, and 1 if the position is inside or else 0."""
    held = _held(position, count)
    low = np.int64(held)
    inside = np.float32(1) if held == position else np.float32(0)
    return np.uint64(low), np.uint64(min(low + 1, count - 1)), held - np.float32(low), inside


def _along(row: Array, first: Any, second: Any, part: Any) -> tuple[Any, Any]:
    start = np.float32(row[first])
    rise = np.float32(row[second]) - start
    return start + rise * part, rise


def _across(plane: Array, j: Any, i: Any) -> tuple[Any, Any, Any]:
    near, near_rise = _along(plane[j[0]], i[0], i[1], i[2])
    far, far_rise = _along(plane[j[1]], i[0], i[1], i[2])
    return near + (far - near) * j[2], far - near, near_rise + (far_rise - near_rise) * j[2]


def interpolate(volume: Array, at: Any, window: Any) -> tuple[Any, Any, Any, Any]:
    """The clipped value at an index, and its derivative along each array axis. Outside, the edge value repeats."""
    k, j, i = _cell(at[0], volume.shape[0]), _cell(at[1], volume.shape[1]), _cell(at[2], volume.shape[2])
    a, a_j, a_i = _across(volume[k[0]], j, i)
    b, b_j, b_i = _across(volume[k[1]], j, i)
    value = a + (b - a) * k[2]
    clipped = clip(value, window)
    live = np.float32(1) if clipped == value else np.float32(0)
    along_j, along_i = a_j + (b_j - a_j) * k[2], a_i + (b_i - a_i) * k[2]
    return clipped, (b - a) * k[3] * live, along_j * j[3] * live, along_i * i[3] * live
