"""The lattices of nodes on which two scans are compared, each with twice the spacing of the one before."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....kernels.registration.matching import CELL, Matcher
from ....kernels.registration.pyramid import Level, Window
from ....storage.grid import Grid
from ...volumes.transform import spanning
from ..pyramids import FULL, Pair, grid_of

MOST_VOXELS = 16 * 10**6
"""Of the finest lattice, over the fixed scan's field of view."""
_BODY_VOXELS, _FINE_MM = 3 * 10**6, 2.0
"""Voxels are finer than this only while the body's box holds no more than this many."""
_NOISE_HU, _LEAST_NOISE_HU = 20.0, 8.0
_FEWEST_LATTICES, _FEWEST_VOXELS = 3, 4


@dataclass(frozen=True)
class Lattice:
    """An upright grid of nodes over the fixed scan, with both scans smoothed to match."""

    grid: Grid
    fixed: Level
    moving: Level
    window: Window
    noise: float
    """Contrast below this many HU is taken for noise. Smoothing lowers it."""

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.fixed, self.moving, self.grid.matrix, self.grid.shape, self.window)


def lattices(pair: Pair) -> Iterator[Lattice]:
    """The finest comes first. The voxels of the last are at least as large as the pair's coarse ones."""
    fixed, moving = pair.fixed.levels[FULL], pair.moving.levels[FULL]
    corners = grid_of(fixed).corners()
    voxel_mm = max(
        *(np.cbrt(abs(np.linalg.det(level.affine))) for level in (fixed, moving)),
        min(np.cbrt(np.ptp(pair.fixed.corners, axis=0).prod() / _BODY_VOXELS), _FINE_MM),
        np.cbrt(np.ptp(corners, axis=0).prod() / MOST_VOXELS),
    )
    grid = spanning(corners, CELL * voxel_mm)
    for _ in range(max(math.ceil(math.log2(pair.coarse_mm / voxel_mm)) + 1, _FEWEST_LATTICES)):
        fixed, moving = (_smoothed(level, grid.spacing[0] / CELL, pair.window) for level in (fixed, moving))
        averaged = min(
            pair.fixed.levels[FULL].array.size / fixed.array.size,
            pair.moving.levels[FULL].array.size / moving.array.size,
        )
        yield Lattice(grid, fixed, moving, pair.window, max(_NOISE_HU / math.sqrt(averaged), _LEAST_NOISE_HU))
        grid = Grid.of(np.array(grid.shape) // 2 + 1, 2 * grid.steps, grid.origin)


def _smoothed(level: Level, voxel_mm: float, window: Window) -> Level:
    most = np.maximum(np.array(level.array.shape) // _FEWEST_VOXELS, 1)
    factors = np.clip(np.rint(voxel_mm / level.spacing), 1, most).astype(int)
    return level.shrink(factors.tolist(), window) if factors.max() > 1 else level
