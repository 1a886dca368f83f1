"""Rigid registration of two scans of one patient, in memory."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ....kernels.backend.vocabulary import Array
from ....kernels.registration.points import Points, values_at
from ....kernels.registration.similarity import Similarity, correlation, mutual_information
from ..options import Metric
from ..poses import apart, shift
from ..pyramids import FEWEST_POINTS, FULL, MIDDLE, Pair
from .optimiser import Climb, climb, step_weights
from .search import LARGE_TURNS, SMALL_TURNS, guess, nudge, search

_SURE_NATS, _SURE_OVERLAP = 0.7, 0.5
"""A first guess with this much mutual information and overlap needs no search.

Wrong poses, and other patients, reach about 0.3 nats.
"""
_DOUBTFUL_NATS = 0.45
_HOPELESS_NATS = 0.2
_CHANCE_NATS = 60
"""Divided by the number of points, this is the mutual information that unrelated values score."""
_AIR_SHARE = 0.1
_OUTLIER_SHARE = 0.15
"""Correlation ignores differences above this share of the window: tissue against air or padding."""


@dataclass(frozen=True)
class _Stage:
    """The settings of one stage of refinement."""

    level: int
    points: int
    bins: int
    close: float
    """Stop when a step is shorter than this many coarse voxels."""
    evaluations: int = 60
    rounds: int = 4


_TRIAL = _Stage(MIDDLE, 4_000, 24, 2e-2, evaluations=12, rounds=1)
_APPROACH = (_Stage(MIDDLE, 8_000, 24, 1e-2), _Stage(FULL, 4_000, 24, 5e-3))
_FINAL = _Stage(FULL, 50_000, 48, 5e-4)


@dataclass(frozen=True)
class _Trial:
    pose: Array
    nats: float
    overlap: float

    @property
    def merit(self) -> float:
        return self.nats * self.overlap**0.5


def align(pair: Pair, metric: Metric = "mi", seed: int = 0, thorough: bool = False) -> Climb:
    """Find the pose from the fixed scan to the moving one. With `thorough`, search even if the first guess is good.

    Mutual information, which is robust to outliers, chooses a start and brings it close. `metric` does the final stage.
    """
    best = _best(pair, [guess(pair, seed)], seed)
    if thorough or best.nats < _SURE_NATS or best.overlap < _SURE_OVERLAP:
        best = _best(pair, [*search(pair, SMALL_TURNS, seed), shift(nudge(pair, seed))], seed, best)
    if best.nats < _DOUBTFUL_NATS:
        best = _best(pair, search(pair, LARGE_TURNS, seed), seed, best)
    if best.nats < _HOPELESS_NATS:
        return Climb(best.pose, best.nats, False)
    pose = best.pose
    for stage in _APPROACH[best.nats >= _SURE_NATS :]:
        pose = _refine(pair, "mi", stage, pose, seed).pose
    return _refine(pair, metric, _FINAL, pose, seed)


def mirror_images(pair: Pair, pose: Array) -> list[Array]:
    """For each of the three axes, the best fit near `pose` with that axis reversed. These are not rigid poses."""
    centre = shift(pair.fixed.tissue.mean(axis=0))
    mirrors = (centre @ np.diag(signs) @ np.linalg.inv(centre) for signs in 1 - 2 * np.eye(3, 4))
    return [_refine(pair, "mi", replace(_TRIAL, rounds=2), pose @ mirror, 0).pose for mirror in mirrors]


def _best(pair: Pair, starts: Iterable[Array], seed: int, *earlier: _Trial) -> _Trial:
    """Refine each start briefly, and return the one that scores best on fresh points."""
    trials = list(earlier)
    for start in starts:
        pose = _refine(pair, "mi", _TRIAL, start, seed).pose
        sample, nats = pair.sample(MIDDLE, pose, 2 * _TRIAL.points, seed + 1, "either"), 0.0
        if (count := len(sample.points)) >= FEWEST_POINTS:
            nats = float(_measure(pair, "mi", _TRIAL, sample.points, pose).value[0]) - _CHANCE_NATS / count
        trials.append(_Trial(pose, nats, pair.overlap(sample)))
    return max(trials, key=lambda trial: trial.merit)


def _measure(pair: Pair, metric: Metric, stage: _Stage, points: Points, pose: Array) -> Similarity:
    if metric == "correlation":
        return correlation(points, pair.moving.levels[stage.level], pose, pair.window)
    return mutual_information(points, pair.moving.levels[stage.level], pose, pair.window, stage.bins)


def _telling(pair: Pair, metric: Metric, points: Points, pose: Array) -> Points:
    """Leave out the air around the skin and, for correlation, outliers."""
    (low, high), values = pair.window, points.rows[:, 3]
    wanted = values > low + _AIR_SHARE * (high - low)
    if metric == "correlation":
        wanted &= abs(values_at(points, pair.moving.levels[FULL], pose, pair.window) - values) < _OUTLIER_SHARE * (
            high - low
        )
    return points.only(wanted)


def _refine(pair: Pair, metric: Metric, stage: _Stage, pose: Array, seed: int) -> Climb:
    """Optimise a pose at one stage.

    The sample points stay fixed during a climb, which keeps the metric smooth. They are drawn again if it went far.
    """
    landmarks = pair.fixed.landmarks
    reach_mm = pair.coarse_mm / (8 if stage.level == FULL else 2)
    found = Climb(pose, 0.0, False)
    for _ in range(stage.rounds):
        start = found.pose
        points = pair.sample(stage.level, start, stage.points, seed).points
        if stage.level == FULL and len(points):
            points = _telling(pair, metric, points, start)
        if len(points) < FEWEST_POINTS:
            break
        measure = partial(_measure, pair, metric, stage, points)
        limits = 2 * reach_mm, stage.close * pair.coarse_mm, stage.evaluations
        found = climb(measure, start, points.centre, step_weights(landmarks), *limits)
        if found.converged and apart(found.pose, start, landmarks) < reach_mm:
            return found
    return replace(found, converged=False)
