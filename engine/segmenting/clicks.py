"""Segment a lesion from positive and negative clicks, with no model.

A lesion is taken to be a smooth, closed surface that can be seen whole from its centre. One such surface is fitted at
each of several sizes, along rays, to the edges and to the intensities within and around it. The most convincing one is
then corrected voxel by voxel. Every size is looked at on a grid of its own, so a large lesion costs little more than
a small one.

Positions are in millimetres from the first voxel's centre, along the axes z, y, x.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from ...kernels import connected_components, resample
from ...kernels.backend.device import as_spacing
from ...storage.errors import UsageError
from ...storage.grid import Array, Box, corner, intersection, placed, relative, shape_of

_SIZES = 2.5 * 1.5 ** np.arange(9)
"""The radii that are tried, in millimetres."""
_STEPS = np.linspace(np.log(0.3), np.log(2.4), 30)
"""Where a ray is sampled: the logarithm of the distance, in radii."""
_STEP = float(_STEPS[1] - _STEPS[0])
_RAYS = 160
_BINS = 48
_APART_MM = 130
"""Positive clicks further apart than this are never in one lesion."""

P = dict(
    blur=0.07,
    blur_mm=0.5,
    edge=2.0,
    region=0.5,
    stiff=0.16,
    spread=0.4,
    click=30.0,
    margin=0.1,
    cone=0.3,
    keep=0.85,
    voxel=0.12,
    vblur=0.07,
    grow=0.0,
    bump=0.4,
    rounds=3,
    shell=0.45,
    floor=0.15,
    split=0.5,
)
W = np.array([1.0, 1.0, 3.0, 0.0, -0.2, -1.0, -1.0, -3.0, -2.0, 0.0, 0.0, 0.0])


@dataclass(frozen=True)
class Click:
    """A voxel, as z, y, x, that is in the lesion if `positive` and otherwise outside it."""

    voxel: tuple[int, int, int]
    positive: bool


class Image(Protocol):
    """Hounsfield units that are read a box at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, box: Any, /) -> Array: ...


def segment_clicks(image: Image, spacing: ArrayLike, clicks: Sequence[Click]) -> tuple[Box, Array]:
    """A box of the image, and in it the mask of the lesions that the clicks point at.

    The mask holds every positive click and no negative one. Of two clicks on one voxel, the later counts.
    """
    inside, outside = clicked_voxels(image.shape, clicks)
    scan, parts = _Scan(image, as_spacing(spacing)), []
    for group in _groups(inside * scan.spacing):
        for lesion in _lesions(scan, group, outside * scan.spacing):
            parts.append(_voxels(scan, lesion, outside * scan.spacing))
    return joined(parts, inside, outside)


def clicked_voxels(shape: tuple[int, ...], clicks: Sequence[Click]) -> tuple[Array, Array]:
    """The positive and the negative voxels, one a row, in the order of their first clicks."""
    latest = {tuple(click.voxel): click.positive for click in clicks}
    for voxel in latest:
        if len(voxel) != 3 or not all(0 <= index < size for index, size in zip(voxel, shape, strict=True)):
            raise UsageError(f"The click at {voxel} is not in the image, of shape {tuple(shape)}. Click on the scan.")
    inside, outside = ([voxel for voxel in latest if latest[voxel] == side] for side in (True, False))
    return np.array(inside, int).reshape(-1, 3), np.array(outside, int).reshape(-1, 3)


def joined(parts: Sequence[tuple[Box, Array]], inside: Array, outside: Array) -> tuple[Box, Array]:
    """The pieces of some masks that hold a positive click, in a tight box, with each clicked voxel as it was asked."""
    if not len(inside):
        return _box([0, 0, 0], [1, 1, 1]), np.zeros((1, 1, 1), bool)
    ends = np.vstack([inside, *([corner(box), corner(box) + shape_of(box) - 1] for box, _ in parts)])
    box = _box(ends.min(axis=0), ends.max(axis=0) + 1)
    mask = np.zeros(shape_of(box), bool)
    for part_box, part in parts:
        mask[relative(box, part_box)] |= part
    inside, outside = inside - corner(box), outside - corner(box)
    mask[tuple(inside.T)] = True
    mask[tuple(outside[((outside >= 0) & (outside < mask.shape)).all(axis=1)].T)] = False
    pieces, count = connected_components(mask)
    if len(clicked := np.unique(pieces[tuple(inside.T)])) < count:
        mask = np.isin(np.arange(count + 1), clicked)[pieces]
    held = [np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    tight = _box(corner(box) + [line[0] for line in held], corner(box) + [line[-1] + 1 for line in held])
    return tight, placed(mask, box, tight)


def _box(start: ArrayLike, stop: ArrayLike) -> Box:
    return tuple(map(slice, np.asarray(start, int).tolist(), np.asarray(stop, int).tolist()))


@dataclass(frozen=True)
class _View:
    """Smoothed Hounsfield units of a box, on a grid of bounded size."""

    box: Box
    values: Array
    origin: Array
    step: Array

    def at(self, points: Array) -> Array:
        index = np.moveaxis((points - self.origin) / self.step, -1, 0)
        return ndimage.map_coordinates(self.values, index, order=1, mode="nearest")


class _Scan:
    """An image, and the part of it that was last read."""

    def __init__(self, image: Image, spacing: Array) -> None:
        self.image, self.spacing = image, spacing
        self._held: tuple[Box, Array] | None = None

    def around(self, low: Array, high: Array) -> Box:
        last = np.array(self.image.shape) - 1
        return _box(np.clip(np.floor(low / self.spacing), 0, last), np.clip(np.ceil(high / self.spacing), 0, last) + 1)

    def view(self, box: Box, size: int, blur_mm: float) -> _View:
        if self._held is None or intersection(self._held[0], box) != box:
            middle = (corner(box) + np.array(shape_of(box)) / 2) * self.spacing
            reach = np.maximum(np.array(shape_of(box)) * self.spacing / 2, 50)
            wider = self.around(middle - reach, middle + reach)
            self._held = wider, np.asarray(self.image[wider])
        full = np.array(shape_of(box))
        stride = np.maximum(full // (2 * size), 1)
        values = self._held[1][relative(self._held[0], box)][tuple(slice(n // 2, None, n) for n in stride.tolist())]
        values = np.clip(np.nan_to_num(values.astype(np.float32), copy=False), -1000, 1000)
        shape = np.minimum(full, size)
        shrink = np.array(values.shape) / shape
        step = shrink * stride * self.spacing
        origin = (corner(box) + stride // 2 + (shrink - 1) / 2 * stride) * self.spacing
        values = ndimage.gaussian_filter(
            resample(values, tuple(shape.tolist())), blur_mm / step, mode="nearest", truncate=2.5
        )
        return _View(box, values, origin, step)


@dataclass(frozen=True)
class _Tones:
    """Which intensities speak for the lesion, from -1 to 1."""

    level: float
    contrast: float
    votes: Array
    overlap: float

    @staticmethod
    def of(inside: Array, outside: Array, weights: tuple[Array, Array]) -> "_Tones":
        level = float(np.average(inside, weights=weights[0]))
        level = float(np.median(inside))
        contrast = max(float(np.median(np.abs(outside - level))), 2.0)
        shares = []
        for values, weight in zip((inside, outside), weights, strict=True):
            counts = np.bincount(np.rint(_tone(values, level, contrast)).astype(int), weight, _BINS)
            shares.append(_soften() @ counts / weight.sum())
        own, other = shares[0], shares[1] + P["floor"] / _BINS
        return _Tones(level, contrast, (own - other) / (own + other), float(np.minimum(*shares).sum()))

    def vote(self, values: Array) -> Array:
        return np.interp(_tone(values, self.level, self.contrast), np.arange(_BINS), self.votes)


def _tone(values: Array, level: float, contrast: float) -> Array:
    """The fractional bin of each value. Bins are narrow near the lesion's own level."""
    return np.clip(np.arcsinh((values - level) / contrast) * (_BINS / 6) + _BINS / 2, 0, _BINS - 1)


@cache
def _soften() -> Array:
    return ndimage.gaussian_filter1d(np.eye(_BINS), P.get("soft", 1.5), axis=0)


@dataclass(frozen=True)
class _Lesion:
    clicks: Array
    centre: Array
    radii: Array
    """Millimetres to the surface along each ray."""
    merit: float
    features: Array


@cache
def _directions() -> Array:
    """Unit vectors, spread evenly along a spiral."""
    z = 1 - (2 * np.arange(_RAYS) + 1) / _RAYS
    turn = np.arange(_RAYS) * np.pi * (3 - np.sqrt(5))
    return np.stack([z, np.sqrt(1 - z * z) * np.sin(turn), np.sqrt(1 - z * z) * np.cos(turn)], axis=1)


def _near(directions: Array, angle: float) -> Array:
    """For each direction and each ray, a Gaussian of the angle between them."""
    return np.exp((directions @ _directions().T - 1) / angle**2)


def _blend(directions: Array, angle: float) -> Array:
    weights = _near(directions, angle)
    return weights / weights.sum(axis=1, keepdims=True)


@cache
def _smoother() -> Array:
    """A matrix that smooths a value on each ray. It keeps most of what an ellipsoid would explain."""
    rays = _directions()
    terms = np.hstack([rays, (rays[:, :, None] * rays[:, None, :]).reshape(-1, 9)])
    ellipsoid, blend = P["keep"] * terms @ np.linalg.pinv(terms), _blend(rays, P["spread"])
    return blend + (np.eye(_RAYS) - blend) @ ellipsoid


def _groups(points: Array) -> list[Array]:
    groups = []
    while len(points):
        near = np.linalg.norm(points - points[0], axis=1) <= _APART_MM
        groups.append(points[near])
        points = points[~near]
    return groups


def _lesions(scan: _Scan, inside: Array, outside: Array) -> list[_Lesion]:
    return [_best(scan, inside, outside)]


def _best(scan: _Scan, inside: Array, outside: Array) -> _Lesion:
    return max(_candidates(scan, inside, outside), key=lambda lesion: lesion.merit)


def _candidates(scan: _Scan, inside: Array, outside: Array) -> list[_Lesion]:
    centre = (inside.mean(axis=0) + inside[0]) / 2
    least = min(np.linalg.norm(inside - centre, axis=1).max() / 2, _SIZES[-1])
    sizes = [size for size in _SIZES[::-1] if size >= min(max(least, scan.spacing.min()), _SIZES[-1])]
    return [_fit(scan, centre, size, inside, outside) for size in sizes]


def _demands(centre: Array, size: float, inside: Array, outside: Array, spacing: Array) -> Array:
    """For each ray and step, how far a surface there would be on the wrong side of the clicks near the ray."""
    cost = np.zeros((_RAYS, len(_STEPS)))
    for points, sign in ((inside, 1), (outside, -1)):
        distance = np.maximum(np.linalg.norm(points - centre, axis=1), 1e-3)
        towards = (points - centre) / distance[:, None]
        half_voxel = np.linalg.norm(towards * spacing, axis=1) / 2
        limit = np.log(np.maximum(distance + sign * half_voxel, distance / 2) / size) + sign * P["margin"]
        cost += _near(towards, P["cone"]).T @ np.maximum(sign * (limit[:, None] - _STEPS), 0)
    return cost


def _fit(scan: _Scan, centre: Array, size: float, inside: Array, outside: Array) -> _Lesion:
    """The surface that a ball of radius `size` settles on. Its centre follows it."""
    view = scan.view(
        scan.around(centre - 2.4 * size, centre + 2.4 * size), 36, np.hypot(P["blur"] * size, P["blur_mm"])
    )
    rays, distances, smoother = _directions(), size * np.exp(_STEPS), _smoother()
    surface, area = np.zeros(_RAYS), np.broadcast_to(distances**2, (_RAYS, len(_STEPS)))
    for turn in range(int(P["rounds"])):
        if turn:
            radii = size * np.exp(surface)
            shift = (radii**3) @ (rays * radii[:, None]) / (radii**3).sum() * 0.75
            centre = centre + shift
            surface = np.log(np.maximum(radii - rays @ shift, 0.3 * size) / size)
        values = view.at(centre + rays[:, None] * distances[:, None])
        depth = _STEPS - np.clip(surface, _STEPS[2], _STEPS[-3])[:, None]
        within, around = depth < (0 if turn else -0.3), (depth > 0) & (depth < P["shell"])
        tones = _Tones.of(values[within], values[around], (area[within], np.ones(around.sum())))
        votes = tones.vote(values)
        change = np.gradient(np.abs(np.arcsinh((values - tones.level) / tones.contrast)), axis=1) / _STEP
        gain = P["region"] * (np.cumsum(votes, axis=1) - votes / 2) + P["edge"] * np.tanh(change / P.get("sat", 4))
        demands = _demands(centre, size, inside, outside, scan.spacing)
        gain -= P["click"] * demands
        for slack in P["stiff"] * np.array([1.5, 1.3, 1.1, 1, 1]):
            odds = gain - 0.5 * ((_STEPS - (smoother @ surface)[:, None]) / slack) ** 2
            odds = np.exp(odds - odds.max(axis=1, keepdims=True))
            surface = odds @ _STEPS / odds.sum(axis=1)
    radii = size * np.exp(surface)
    step = np.rint((surface - _STEPS[0]) / _STEP).astype(int)

    def beside(array: Array, offset: int) -> Array:
        return array[np.arange(_RAYS), np.clip(step + offset, 0, len(_STEPS) - 1)]

    jump = np.abs(beside(values, 3) - tones.level) - np.abs(beside(values, -3) - tones.level)
    low, middle = np.percentile(jump, [25, 50]).clip(0)
    noise = float(np.median(np.abs(values[within] - tones.level))) + 1
    radius = float(np.exp(np.log(radii).mean()))
    features = np.array(
        [
            np.log1p(min(low, 40) / 3),
            np.log1p(min(middle, 40) / 3),
            1 - tones.overlap,
            np.log(noise),
            np.log(radius),
            np.linalg.norm(inside[0] - centre) / radius,
            np.tanh(beside(demands, 0).sum() / 3),
            np.std(surface - smoother @ surface),
            np.std(surface),
            tones.vote(view.at(inside)).mean(),
            np.tanh(beside(change, 0) / 4).mean(),
            np.log1p(middle / 100),
        ]
    )
    return _Lesion(inside, centre, radii, float(W @ features), features)


@cache
def _globe() -> Array:
    """Weights that interpolate between the rays, for a table of heights and longitudes."""
    tilt, turn = np.meshgrid(np.linspace(0, np.pi, 49), np.linspace(-np.pi, np.pi, 97), indexing="ij")
    towards = np.stack([np.cos(tilt), np.sin(tilt) * np.sin(turn), np.sin(tilt) * np.cos(turn)], axis=-1)
    return _blend(towards.reshape(-1, 3), 0.17)


def _voxels(scan: _Scan, lesion: _Lesion, outside: Array) -> tuple[Box, Array]:
    """A lesion's mask. Near the surface the intensities have a say, and near a click the click has the last word."""
    radius = float(np.exp(np.log(lesion.radii).mean()))
    rim = np.vstack([lesion.centre + _directions() * lesion.radii[:, None], lesion.clicks])
    box = scan.around(rim.min(axis=0) - 0.3 * radius, rim.max(axis=0) + 0.3 * radius)
    view = scan.view(box, 48, np.hypot(P["vblur"] * radius, P["blur_mm"]))
    axes = [view.origin[axis] + view.step[axis] * np.arange(n) for axis, n in enumerate(view.values.shape)]
    z, y, x = np.ix_(*(line - middle for line, middle in zip(axes, lesion.centre, strict=True)))
    table = (_globe() @ lesion.radii).reshape(49, 97)
    tilt, turn = np.arctan2(np.hypot(y, x), z), np.arctan2(y, x) + np.pi
    reach = table[np.rint(tilt * 48 / np.pi).astype(int), np.rint(turn * 48 / np.pi).astype(int)]
    field = (reach - np.sqrt(z * z + y * y + x * x)) / radius + P["grow"] / radius
    within, around = view.values[field > 0], view.values[(field <= 0) & (field > -0.4)]
    if len(within) and len(around):
        field += P["voxel"] * _Tones.of(within, around, (np.ones(len(within)), np.ones(len(around)))).vote(view.values)
    clicks = [(point, 1) for point in lesion.clicks] + [(point, -1) for point in outside]
    for point, sign in clicks * 2:
        index = np.rint((point - view.origin) / view.step).astype(int)
        if (
            (index >= 0).all()
            and (index < field.shape).all()
            and (short := P.get("firm", 0.08) - sign * field[tuple(index)]) > 0
        ):
            bells = np.ix_(
                *(
                    np.exp(-0.5 * ((line - at) / (P["bump"] * radius)) ** 2)
                    for line, at in zip(axes, point, strict=True)
                )
            )
            field += sign * short * bells[0] * bells[1] * bells[2]
    return box, resample(field.astype(np.float32), shape_of(box)) > 0
