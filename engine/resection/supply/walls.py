"""Vessels that run through the liver but are left out of its mask, so that no removed piece holds their voxels."""

from dataclasses import dataclass

import numpy as np

from ....kernels.backend.vocabulary import Array
from ..anatomy import Anatomy

_WAYS = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
_LEAST_WALLS, _REACH_MM = 4, 15.0


@dataclass(frozen=True)
class Walls:
    """The vessel voxels outside the organ from which at least four of the six ways along the axes lead straight to it.

    Such a voxel is removed with most of its walls.
    """

    numbers: Array
    """Their rows among the vessel's voxels."""
    ends: Array
    """n × 6 × 3: the voxel at which each way ends."""
    is_wall: Array
    """n × 6: whether that voxel is in the organ."""

    @staticmethod
    def of(voxels: Array, mask: Array, anatomy: Anatomy) -> "Walls":
        organ, last = anatomy.organ, np.subtract(anatomy.grid.shape, 1)
        numbers = np.flatnonzero(~organ[tuple(voxels.T)])
        ends, ways = voxels[numbers].repeat(6, axis=0), np.tile(_WAYS, (len(numbers), 1))
        going, lengths = np.arange(len(ends)), np.abs(ways) @ anatomy.grid.spacing
        for step in range(1, int(_REACH_MM / anatomy.grid.spacing.min()) + 1):
            ends[going] = reached = (ends[going] + ways[going]).clip(0, last)
            going = going[mask[tuple(reached.T)] & ~organ[tuple(reached.T)] & (step * lengths[going] < _REACH_MM)]
        is_wall = organ[tuple(ends.T)].reshape(-1, 6)
        is_walled = is_wall.sum(axis=1) >= _LEAST_WALLS
        return Walls(numbers[is_walled], ends.reshape(-1, 6, 3)[is_walled], is_wall[is_walled])
