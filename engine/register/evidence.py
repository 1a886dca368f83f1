"""The verifier's measures of how well two scans agree under a transform. They share no code with the optimisers."""

from collections.abc import Callable
from itertools import product

import numpy as np

from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.registration.points import Points
from ...kernels.registration.pyramid import Level
from ...storage.volume import Volume
from ..volumes import reference
from ..volumes.transform import Transform
from .poses import move
from .pyramids import COARSE, FEWEST_POINTS, FULL, MIDDLE, Pair, Pyramid, shrink

LEAST_DETAIL = 0.4
"""The least `detail` of a true alignment.

Real contrast phases reach 0.8. A wrong pose, a mirrored scan and another patient stay under 0.35.
"""
LEAST_FINE_DETAIL = 0.72
"""The least `fine_detail` of one patient under a deformation.

Real pairs reach 0.86, and two patients 0.53 to 0.68.
"""
_POINTS = 3000
_FAT_HU, _BONE_HU = -150, 240
_SEED = 101
_AROUND = np.vstack([np.eye(3), -np.eye(3)])


def detail(pair: Pair, transform: Transform) -> float:
    """The correlation of structures a centimetre or two in size: vessels, ribs and the edges of organs.

    Each value is compared with six around it. That removes the body's outline, which any two torsos share, and the
    contrast phase. A square root keeps the skin from outweighing the rest.
    """
    return detail_at(pair, _shared_body(pair, transform), transform.to_moving)


def detail_at(pair: Pair, centres: Array, to_moving: Callable[[Array], Array]) -> float:
    """`detail` at these points of the fixed scan."""
    return _contrasts(pair.fixed.levels[MIDDLE], pair.moving.levels[MIDDLE], centres, to_moving, pair.coarse_mm)


def fine_detail(pair: Pair, transform: Transform) -> float:
    """As `detail`, at half the size. A deformation can make the organs of two patients match, but not this."""
    fixed, moving = (shrink(scan.levels[FULL], pair.coarse_mm / 4, pair.window) for scan in (pair.fixed, pair.moving))
    return _contrasts(fixed, moving, _shared_body(pair, transform), transform.to_moving, pair.coarse_mm / 2)


def _shared_body(pair: Pair, transform: Transform) -> Array:
    return pair.sample(MIDDLE, transform.matrix, _POINTS, _SEED).points.places


def _contrasts(
    fixed: Level, moving: Level, centres: Array, to_moving: Callable[[Array], Array], radius_mm: float
) -> float:
    if len(centres) < FEWEST_POINTS:
        return 0.0
    places = np.concatenate([centres[None], centres + radius_mm * _AROUND[:, None]]).reshape(-1, 3)
    sides = _look_up(fixed, places), _look_up(moving, to_moving(places))
    usable = (sides[0][1] & sides[1][1]).reshape(7, -1)[1:]
    rises = [((values.reshape(7, -1)[1:] - values[: len(centres)]) * usable).sum(axis=0) for values, _ in sides]
    return _correlation(*(np.sign(rise) * np.sqrt(abs(rise)) for rise in rises))


def firmness(pair: Pair, pose: Array) -> float:
    """How well the anatomy fixes the pose, from 0 to 1.

    It is the ratio of the least to the most that a small rigid motion can change the fixed scan. A tube or a ball
    scores near 0, because it fits equally well after a slide or a turn.
    """
    places = pair.sample(MIDDLE, pose, _POINTS, _SEED).points.places
    around = (places + pair.coarse_mm / 2 * _AROUND[:, None]).reshape(-1, 3)
    values = _look_up(pair.fixed.levels[COARSE], around)[0].reshape(2, 3, -1)
    slopes, arms = (values[0] - values[1]).T, places - places.mean(axis=0)
    strengths = np.linalg.svdvals(np.hstack([np.cross(arms, slopes) / np.linalg.norm(arms.std(axis=0)), slopes]))
    return float(strengths[-1] / max(strengths[0], 1e-9))


def outline(pair: Pair, pose: Array) -> float:
    """The correlation of the two scans at the coarsest level, within either body."""
    places = pair.sample(MIDDLE, pose, _POINTS, _SEED, "either").points.places
    return _correlation(
        _look_up(pair.fixed.levels[COARSE], places)[0], _look_up(pair.moving.levels[COARSE], move(pose, places))[0]
    )


def girth(scan: Pyramid) -> float:
    """The body's width in millimetres: the diameter of a disc with the same spread in the axial plane."""
    return float(4 * np.sqrt(scan.tissue[:, :2].std(axis=0).prod()))


def bone_share(scan: Pyramid) -> float:
    """The share of the body's tissue that is dense bone."""
    values = _look_up(scan.levels[MIDDLE], scan.tissue)[0]
    return float(np.sum(values > _BONE_HU) / max(np.sum(values > _FAT_HU), 1))


def least_jacobian(displacement: Array, step_mm: float) -> float:
    """The least change of volume at any corner of any cell of a displacement field. At 0 or below, it folds."""
    slopes = [np.diff(displacement, axis=3 - n) / np.float32(step_mm) for n in range(3)]
    for n, slope in enumerate(slopes):
        slope[n] += 1
    least, ends = np.inf, (slice(None, -1), slice(1, None))
    for z, y, x in product(ends, repeat=3):
        a, b, c = slopes[0][:, z, y], slopes[1][:, z, :, x], slopes[2][:, :, y, x]
        volumes = sum(a[n] * (b[n - 2] * c[n - 1] - b[n - 1] * c[n - 2]) for n in range(3))
        least = np.minimum(least, np.min(volumes))
    return float(least)


def source_correlation(fixed: Volume, moving: Volume, pair: Pair, points: Points, transform: Transform) -> float:
    """The correlation of the scans as they were read, through their own affines."""
    places = points.places
    sides = (fixed, places), (moving, transform.to_moving(places))
    return _correlation(*(reference.linear(s.array, s.grid.index(at))[0].clip(*pair.window) for s, at in sides))


def _look_up(level: Level, places: Array) -> tuple[Array, Array]:
    """Interpolate a level at points in LPS. Returns the values, and which of the points lie within the scan."""
    from scipy.ndimage import map_coordinates

    array, index = to_host(level.array), move(np.linalg.inv(level.affine), places)
    return map_coordinates(array, index.T, float, order=1, mode="nearest"), reference.depth_inside(
        index, array.shape
    ) > 0


def _correlation(first: Array, second: Array) -> float:
    if len(first) < FEWEST_POINTS or not (first.std() and second.std()):
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])
