"""Image pyramids and body masks of two scans, and the sample points at which they are compared."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Literal

import numpy as np

from ...kernels import sample_image
from ...kernels.backend.device import Device, to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...kernels.masks.body import BODY_HU, LARGE_SHARE
from ...kernels.masks.components import Components
from ...kernels.registration.points import BOTH_BODIES, Lattice, Points, scatter
from ...kernels.registration.pyramid import Level, Window
from ...storage.grid import Grid
from ...storage.volume import AIR_HU, Volume
from ..volumes.resampling import resampled
from ..volumes.sample import lattice
from .poses import move

WINDOW_HU = (AIR_HU, 1000)
"""Values are clipped to this, so that padding counts as air and metal as bone."""
FULL, MIDDLE, COARSE = range(3)
"""The levels. `FULL` is the scan itself, and `MIDDLE` has half the spacing of `COARSE`."""
MOST_VOXELS = 2**26
"""Of a larger scan, `FULL` has only some voxels. That bounds the memory of aligning, whatever the limit."""
FEWEST_POINTS = 200
_COARSE_VOXELS = 28
"""The smaller field of view has about this number, cubed, of coarse voxels."""
_FEWEST_VOXELS = 6
_RIM_VOXELS = (1.5, 0.75, 0.5)
"""For each level, the border that is not compared, because smoothing mixed it with what lies outside."""
_SKIN = np.array([(z, y, 1) for z in (-1, 0, 1) for y in (-1, 0, 1)])
_CORNERS = np.array(list(product((0, 1), repeat=3)))
_TISSUE_POINTS = 2000

Where = Literal["both", "either"]


@dataclass(frozen=True)
class Pyramid:
    """One scan at three resolutions, with its body."""

    levels: tuple[Level, Level, Level]
    body: Level
    """A mask at the `MIDDLE` level: the large pieces of tissue, dilated by one voxel."""
    tissue: Array
    """On the host, the positions of some of the body's voxels, one a row. It is empty if there is no body."""
    corners: Array
    """The eight corners of the body's bounding box, in LPS."""
    ml: float
    """The body's volume."""

    @staticmethod
    def of(full: Level, coarse_mm: float, window: Window) -> "Pyramid":
        middle = shrink(full, coarse_mm / 2, window)
        threshold = max(BODY_HU, window[0] + 0.1 * (window[1] - window[0]))
        pieces = Components.of(Bits.above(middle.array, threshold), connectivity=6)
        sizes = pieces.measure().sizes
        large = np.flatnonzero(sizes >= max(LARGE_SHARE * sizes.max(), 1))
        body = pieces.select(large).dilate(_SKIN).unpack()
        voxels = np.flatnonzero(to_host(body))
        index = np.column_stack(np.unravel_index(voxels[:: len(voxels) // _TISSUE_POINTS | 1], body.shape))
        low, high = index.min(axis=0, initial=max(body.shape)) - 0.5, index.max(axis=0, initial=0) + 0.5
        return Pyramid(
            (full, middle, shrink(middle, coarse_mm, window)),
            Level(body.view(np.uint8), middle.affine),
            move(middle.affine, index),
            move(middle.affine, low + _CORNERS * (high - low)),
            float(len(voxels) * abs(np.linalg.det(middle.affine)) / 1000),
        )

    def mirrored(self, signs: tuple[int, int, int]) -> "Pyramid":
        """The same scan with the axes L, P and S multiplied by `signs`."""
        full, middle, coarse, body = (
            Level(v.array, np.diag([*signs, 1]) @ v.affine) for v in (*self.levels, self.body)
        )
        return Pyramid((full, middle, coarse), body, self.tissue * signs, self.corners * signs, self.ml)

    @property
    def landmarks(self) -> Array:
        """About 50 points of the body, by which the distance between two poses is measured."""
        return self.tissue[:: len(self.tissue) // 50 | 1]


@dataclass(frozen=True)
class Sample:
    points: Points
    shared_ml: float
    """The volume that lies in both bodies."""


@dataclass(frozen=True)
class Pair:
    """The pyramids of a fixed and a moving scan, with one window and one coarse spacing."""

    fixed: Pyramid
    moving: Pyramid
    window: Window
    coarse_mm: float

    @staticmethod
    def of(fixed: Volume, moving: Volume, device: Device) -> "Pair":
        """Both scans are clipped to the values that they have in common, since one may have been windowed."""
        lows, highs = zip(WINDOW_HU, value_range(fixed.array), value_range(moving.array), strict=True)
        return Pair._build(_as_level(fixed, device), _as_level(moving, device), max(lows), min(highs))

    @staticmethod
    def _build(fixed: Level, moving: Level, low: float, high: float) -> "Pair":
        side = min(np.cbrt(abs(np.linalg.det(level.affine)) * level.array.size) for level in (fixed, moving))
        coarse_mm = float(max(side / _COARSE_VOXELS, 2 * fixed.spacing.min(), 2 * moving.spacing.min()))
        window = low, max(high, low + 1)
        return Pair(Pyramid.of(fixed, coarse_mm, window), Pyramid.of(moving, coarse_mm, window), window, coarse_mm)

    def narrowed(self, window: Window) -> "Pair":
        """The same scans, clipped further."""
        low, high = max(window[0], self.window[0]), min(window[1], self.window[1])
        return Pair._build(self.fixed.levels[FULL], self.moving.levels[FULL], low, high)

    def reversed(self) -> "Pair":
        return Pair(self.moving, self.fixed, self.window, self.coarse_mm)

    def sample(self, level: int, pose: Array, count: int, seed: int, where: Where = "both") -> Sample:
        """Up to about `count` points that lie in both fields of view, and in both bodies or in either."""
        boxes = np.array([self.fixed.corners, move(np.linalg.inv(pose), self.moving.corners)])
        lows, highs = boxes.min(axis=1), boxes.max(axis=1)
        low, high = lows.max(axis=0), highs.min(axis=0)
        if where == "either":  # along the patient, the shorter body ends where its scan does
            low[:2], high[:2] = lows.min(axis=0)[:2], highs.max(axis=0)[:2]
        cells = Lattice.of(low, high, 3 * count // 2)
        fixed, moving = ((scan.levels[level], scan.body) for scan in (self.fixed, self.moving))
        points, bodies = scatter(cells, fixed, moving, pose, self.window, _RIM_VOXELS[level], seed)
        shared = float(np.count_nonzero(to_host(bodies) == BOTH_BODIES) * cells.cell_ml)
        kept = points.only(bodies == BOTH_BODIES if where == "both" else bodies > 0)
        return Sample(kept, shared)

    def overlap(self, sample: Sample) -> float:
        """The share of the smaller body that lies in the other."""
        return min(sample.shared_ml / min(self.fixed.ml, self.moving.ml), 1.0)


def grid_of(level: Level) -> Grid:
    return Grid.of(level.array.shape, level.affine[:3, :3], level.affine[:3, 3])


def value_range(array: Array) -> Window:
    """The lowest and highest value among some 30,000 evenly spread voxels."""
    some = lattice(array, tuple(np.s_[:: n // cut + 1] for n, cut in zip(array.shape, (16, 16, 128), strict=True)))
    return float(some.min()), float(some.max())


def shrink(level: Level, spacing_mm: float, window: Window) -> Level:
    """Average a level down to about `spacing_mm`.

    Reading memory is the main cost, so planes and rows that are much closer than the new spacing are partly skipped.
    """
    wanted = np.clip(spacing_mm / level.spacing, 1, np.maximum(np.array(level.array.shape) // _FEWEST_VOXELS, 1))
    strides = np.maximum(np.floor(wanted / 2 + 0.3), 1).astype(int)
    strides[2] = 1
    return level.shrink(np.rint(wanted / strides).astype(int).tolist(), window, strides[:2].tolist())


def level_bytes(scan: Grid, is_spilled: bool) -> tuple[int, int]:
    """Going by a header: the memory of the `FULL` level beyond the scan's own, and that of its smoothed copies."""
    voxels = _thinned(_evened(scan))[0].voxels
    if scan.slices is None and voxels < scan.voxels:
        return 2 * voxels, 2 * voxels
    return 4 * voxels * (is_spilled or scan.slices is not None), 2 * voxels


def _evened(grid: Grid) -> Grid:
    if grid.slices is None:
        return grid
    span, steps = grid.slices[-1] - grid.slices[0], grid.steps
    count = min(round(span / np.percentile(np.diff(grid.slices), 25)), 4 * grid.shape[0]) + 1
    steps[:, 0] *= span / (count - 1)
    return Grid.of((count, *grid.shape[1:]), steps, grid.world([0, 0, 0])[0])


def _thinned(grid: Grid) -> tuple[Grid, list[int]]:
    """Every few voxels along the finest axes, so that at most `MOST_VOXELS` are left; and those strides."""
    strides, shape = np.ones(3, int), np.array(grid.shape)
    while (-(-shape // strides)).prod() > MOST_VOXELS:
        strides[np.where(shape // (strides + 1) < _FEWEST_VOXELS, np.inf, strides * grid.spacing).argmin()] += 1
    return Grid.of(-(-shape // strides), grid.steps * strides, grid.origin), strides.tolist()


def _as_level(scan: Volume, device: Device) -> Level:
    """A scan on the device. Uneven slices are interpolated to an even step; shear needs no correction.

    Averaging a large scan, in place of skipping voxels, would lower its noise, and the verifier compares the
    correlation of these levels with that of the sources.
    """
    (grid, (a, b, c)), xp = _thinned(_evened(scan.grid)), device.xp
    if scan.grid.slices is not None:
        return Level(resampled(scan, grid, partial(sample_image, outside=AIR_HU), device), grid.matrix)
    if grid.shape == scan.grid.shape:
        return Level(xp.ascontiguousarray(xp.asarray(scan.array[:])), grid.matrix)
    array = xp.empty(grid.shape, np.int16)
    for z in range(grid.shape[0]):
        plane = xp.asarray(scan.array[a * z : a * z + 1][0, ::b, ::c])
        array[z] = plane if plane.dtype == np.int16 else plane.clip(-32768, 32767).round()
    return Level(array, grid.matrix)
