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

_FINE_MM, _BODY_VOXELS, _VIEW_VOXELS = 2.0, 3 * 10**6, 6 * 10**6
"""Voxels are finer than this only while the body's box and the field of view hold no more than this many."""
_MOST_VOXELS = 16 * 10**6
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
    voxel_mm = max(
        _least_voxel_mm(grid_of(fixed)),
        np.cbrt(abs(np.linalg.det(moving.affine))),
        min(np.cbrt(np.ptp(pair.fixed.corners, axis=0).prod() / _BODY_VOXELS), _FINE_MM),
    )
    grid = spanning(grid_of(fixed).corners(), CELL * voxel_mm)
    for _ in range(max(math.ceil(math.log2(pair.coarse_mm / voxel_mm)) + 1, _FEWEST_LATTICES)):
        fixed, moving = (_smoothed(level, grid.spacing[0] / CELL, pair.window) for level in (fixed, moving))
        averaged = min(
            pair.fixed.levels[FULL].array.size / fixed.array.size,
            pair.moving.levels[FULL].array.size / moving.array.size,
        )
        yield Lattice(grid, fixed, moving, pair.window, max(_NOISE_HU / math.sqrt(averaged), _LEAST_NOISE_HU))
        grid = Grid.of(np.array(grid.shape) // 2 + 1, 2 * grid.steps, grid.origin)


def most_voxels(fixed: Grid) -> float:
    """The most voxels that the finest lattice over a scan can have, going by its header."""
    return float(np.ptp(fixed.corners(), axis=0).prod() / _least_voxel_mm(fixed) ** 3)


def _least_voxel_mm(fixed: Grid) -> float:
    view = np.ptp(fixed.corners(), axis=0).prod()
    return float(np.cbrt(max(1000 * fixed.voxel_ml, min(view / _VIEW_VOXELS, _FINE_MM**3), view / _MOST_VOXELS)))


def _smoothed(level: Level, voxel_mm: float, window: Window) -> Level:
    most = np.maximum(np.array(level.array.shape) // _FEWEST_VOXELS, 1)
    factors = np.clip(np.rint(voxel_mm / level.spacing), 1, most).astype(int)
    return level.shrink(factors.tolist(), window) if factors.max() > 1 else level
