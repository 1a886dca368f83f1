"""Global search for the few poses worth refining, wherever the headers put the two scans."""

from itertools import permutations, product

import numpy as np

from ....kernels.backend.vocabulary import Array
from ....kernels.registration.points import Points
from ....kernels.registration.similarity import correlation
from ..poses import motion, move
from ..pyramids import COARSE, Pair
from .optimiser import gauss_newton, step_weights


def _turns(degrees: Array) -> Array:
    return motion(np.hstack([np.radians(degrees), np.zeros_like(degrees)]), np.zeros(3))[:, :3, :3]


_DIAGONALS = np.array(list(product((-1.0, 1.0), repeat=3)))
_SWAPS = [np.eye(3)[list(order)] * signs for order in permutations(range(3)) for signs in _DIAGONALS]

_HALF_TURNS = _turns(np.vstack([np.zeros(3), 180 * np.eye(3)]))

SMALL_TURNS = _turns(np.vstack([np.zeros(3), 18 * _DIAGONALS]))
"""The starting rotations for patients who lie as their headers say."""
LARGE_TURNS = np.concatenate(
    [
        _turns(np.vstack([45 * np.eye(3), -45 * np.eye(3), 30 * _DIAGONALS])),
        [swap for swap in _SWAPS if np.linalg.det(swap) > 0 and np.trace(swap) < 3],
    ]
)
"""The starting rotations for a strongly tilted head, or a header that calls a prone patient supine."""

_STRIDE_VOXELS = 2.5
_MOST_STARTS = 2000
_ROUNDS = ((320, 4, 48), (1280, 5, 12), (2560, 4, 4))
"""For each round: the number of sample points, the steps that each pose takes, and how many poses go on."""
_GUESS_POINTS, _GUESS_STEPS = 640, 6
_LEAST_SHARE = 0.1
_BOOST = 1.5
"""Steps are lengthened by this, because Gauss-Newton falls short far from the optimum."""


def guess(pair: Pair, seed: int) -> Array:
    """The best pose from a few quick starts: the headers' own, and those that put the bodies' centres together.

    Half turns are among them, because a trunk's outline also fits itself upside down.
    """
    joined = _placed(pair.fixed.tissue.mean(axis=0), _HALF_TURNS, pair.moving.tissue.mean(axis=0)[None])
    starts = np.concatenate([np.eye(4)[None], joined])
    return _improve(pair, _in_fixed_body(pair, _GUESS_POINTS, seed), starts, _GUESS_STEPS)[0]


def search(pair: Pair, turns: Array, seed: int) -> Array:
    """A few distinct poses, the best first.

    The smaller body is slid through the larger at each rotation in `turns`, since all of it may have a counterpart
    there.
    """
    if pair.fixed.ml > pair.moving.ml:
        return np.linalg.inv(search(pair.reversed(), turns, seed))
    poses = _starts(pair, turns, seed)
    for count, steps, kept in _ROUNDS:
        poses = _improve(pair, _in_fixed_body(pair, count, seed), poses, steps)
        poses = _distinct(poses, pair.fixed.landmarks, pair.coarse_mm, kept)
    return poses


def _in_fixed_body(pair: Pair, count: int, seed: int) -> Points:
    return Pair(pair.fixed, pair.fixed, pair.window, pair.coarse_mm).sample(COARSE, np.eye(4), count, seed).points


def _starts(pair: Pair, turns: Array, seed: int) -> Array:
    """The starting poses: a lattice of positions at each rotation, shifted by `nudge`.

    Head to foot, the lattice runs until the bodies barely overlap. Across, it keeps one body inside the other.
    """
    small, large = pair.fixed.tissue, pair.moving.tissue
    size, room = np.ptp(small, axis=0), np.ptp(large, axis=0)
    middle = np.array([*large.mean(axis=0)[:2], large[:, 2].min() + room[2] / 2]) + nudge(pair, seed)
    reach = np.maximum(room - size, 0) / 2
    reach[2] = (room[2] + size[2]) / 2 - min(room[2], size[2]) * 0.2
    stride = _STRIDE_VOXELS * pair.coarse_mm
    while (2 * (reach // stride) + 1).prod() * len(turns) > _MOST_STARTS:
        stride *= 1.1
    places = np.array(list(product(*(np.arange(-n, n + 1) * stride for n in reach // stride)))) + middle
    return _placed(small.mean(axis=0), turns, places)


def _placed(centre: Array, turns: Array, places: Array) -> Array:
    """The poses that take `centre` to each place, at each turn."""
    poses = np.tile(np.eye(4), (len(turns), len(places), 1, 1))
    poses[..., :3, :3], poses[..., :3, 3] = turns[:, None], places - (turns @ centre)[:, None]
    return poses.reshape(-1, 4, 4)


def nudge(pair: Pair, seed: int) -> Array:
    """A shift for every start: none for seed 0, and half a coarse voxel for any other.

    The verifier uses another seed, which exposes a result that merely repeats its start.
    """
    return np.full(3, pair.coarse_mm / 2 * bool(seed))


def _improve(pair: Pair, points: Points, poses: Array, steps: int) -> Array:
    """Step every pose, and sort them by their correlation, discounted where few points find the other scan."""
    scores, weights = np.zeros(len(poses)), step_weights(pair.fixed.landmarks)
    for _ in range(steps if len(points) else 0):
        found = correlation(points, pair.moving.levels[COARSE], poses, pair.window, reach=0.5)
        share = found.count / len(points)
        scores = np.where(share < _LEAST_SHARE, -1, found.value * np.sqrt(share))
        poses = poses @ motion(gauss_newton(found, weights, 2 * pair.coarse_mm, _BOOST), points.centre)
    return poses[np.argsort(-scores, kind="stable")]


def _distinct(poses: Array, landmarks: Array, least_mm: float, count: int) -> Array:
    """The first `count` poses that are each `least_mm` from all before them."""
    places = move(poses[: 4 * count], landmarks).reshape(min(len(poses), 4 * count), -1)
    places -= places[0]
    products = places @ places.T / len(landmarks)
    close = products.diagonal() + products.diagonal()[:, None] - 2 * products < least_mm**2
    return poses[np.flatnonzero(~np.triu(close, 1).any(axis=0))[:count]]
