"""Rigid registration of two different patients, by the outline and the large organs that they have in common."""

from functools import partial

import numpy as np

from ....kernels.backend.vocabulary import Array
from ....kernels.registration.points import Points
from ....kernels.registration.similarity import Similarity, correlation
from ..poses import apart, move, rotation_vector, shift
from ..pyramids import COARSE, FEWEST_POINTS, Pair
from .optimiser import Climb, climb, step_weights
from .search import nudge

OUTLINE_WINDOW_HU = (-300, 300)
"""Within this window, fat, organs and bone count for about as much as the edge of the skin."""
_STIFFNESS = 3.0
"""The penalty for rotation, in nats per squared radian.

Patients lie alike on the table, and a free rotation would only chase the differences between their bodies.
"""
_STRIDE_VOXELS = 2.5
_FINALISTS = 2
_EVALUATIONS = 6
_CLOSE_VOXELS = 0.1


def align_outlines(pair: Pair, seed: int = 0) -> Climb:
    """Slide one body along the other, and refine the best fits. `pair` is narrowed to `OUTLINE_WINDOW_HU`."""
    fixed, moving = pair.fixed.tissue, pair.moving.tissue
    stride = _STRIDE_VOXELS * pair.coarse_mm
    reach = 0.4 * (np.ptp(fixed[:, 2]) + np.ptp(moving[:, 2])) // stride
    middle = moving.mean(axis=0) - fixed.mean(axis=0) + nudge(pair, seed)
    starts = [shift(middle + np.array([0, 0, n * stride])) for n in np.arange(-reach, reach + 1)]
    trials = sorted((_refine(pair, start, 1_500, 4, seed) for start in starts), key=lambda trial: -trial.value)
    finals = (_refine(pair, trial.pose, 16_000, 20, seed) for trial in trials[:_FINALISTS])
    return max(finals, key=lambda final: final.value)


def _refine(pair: Pair, pose: Array, count: int, rounds: int, seed: int) -> Climb:
    """Optimise a pose until it stops moving. The value returned is weighted by the bodies' overlap.

    Which points lie in either body depends on the pose, so each climb is short and the points are then drawn again.
    """
    landmarks, close_mm = pair.fixed.landmarks, _CLOSE_VOXELS * pair.coarse_mm
    weights, moved_mm = step_weights(landmarks), np.inf
    while True:
        there = pair.sample(COARSE, pose, count, seed, "either")
        back = pair.reversed().sample(COARSE, np.linalg.inv(pose), count, seed, "either")
        if min(len(there.points), len(back.points)) < FEWEST_POINTS:
            return Climb(pose, -np.inf, False)
        measure = partial(_both_ways, pair, there.points, back.points)
        if moved_mm < close_mm or not rounds:
            return Climb(pose, float(measure(pose).value[0]) * pair.overlap(there) ** 0.5, moved_mm < close_mm)
        found = climb(measure, pose, there.points.centre, weights, pair.coarse_mm / 2, close_mm / 8, _EVALUATIONS)
        pose, moved_mm, rounds = found.pose, float(apart(found.pose, pose, landmarks)), rounds - 1


def _both_ways(pair: Pair, there: Points, back: Points, pose: Array) -> Similarity:
    """The mean correlation of both directions, less the penalty for rotation.

    One direction alone would push the smaller body to wherever the larger is most like it.
    """
    forward = correlation(there, pair.moving.levels[COARSE], pose, pair.window)
    reverse = correlation(back, pair.fixed.levels[COARSE], np.linalg.inv(pose), pair.window)
    rotation, lever = pose[:3, :3], back.centre - move(pose, there.centre[None])[0]
    undo = -np.block([[rotation, np.zeros((3, 3))], [np.cross(rotation.T, lever).T, rotation]])
    turn = np.concatenate([rotation_vector(pose), np.zeros(3)])
    return Similarity(
        (forward.value + reverse.value) / 2 - _STIFFNESS * turn @ turn,
        (forward.gradient + reverse.gradient @ undo) / 2 - 2 * _STIFFNESS * turn,
        (forward.curvature + undo.T @ reverse.curvature @ undo) / 2 + 2 * _STIFFNESS * np.diag([1, 1, 1, 0, 0, 0]),
        forward.count,
    )
