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

from ...kernels import connected_components, measure_labels, resample
from ...kernels.backend.device import as_spacing
from ...storage.errors import UsageError
from ...storage.grid import Array, Box, corner, intersection, relative, shape_of, within

_SIZES = 2.5 * 1.5 ** np.arange(9)
"""The radii that are tried, in millimetres."""
_RAYS = 160
_STEPS = np.linspace(np.log(0.3), np.log(2.4), 30)
"""Where a ray is sampled: the logarithm of the distance, in radii."""
_STEP = float(_STEPS[1] - _STEPS[0])
_BINS = 48
_GLOBE = 48
"""Into how many parts half a turn is cut, in a table of directions."""
_APART_MM = 130
"""A positive click further than this from a lesion's first is in another lesion."""
_CONVINCING = 15
"""The merit of a surface that ends the search. One drawn in plain tissue has about 10."""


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

    The mask holds every positive click and no negative one. Of two clicks on one voxel, the later counts. The first
    click in a lesion is best put near its middle.
    """
    inside, outside = clicked_voxels(image.shape, clicks)
    scan, parts = _Scan(image, as_spacing(spacing)), []
    left, avoided = inside * scan.spacing, outside * scan.spacing
    while len(left):
        near = _lengths(left - left[0]) <= _APART_MM
        parts += [_voxels(scan, lesion, avoided) for lesion in _lesions(scan, left[near], avoided)]
        left = left[~near]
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
    kept = [(_box(voxel, voxel + 1), np.ones((1, 1, 1), bool)) for voxel in inside]
    for box, part in parts:
        mask = part.copy()
        mask[_indices(inside, box)], mask[_indices(outside, box)] = True, False
        pieces, _ = connected_components(mask)
        clicked = np.unique(pieces[_indices(inside, box)]).tolist()
        boxes = measure_labels(pieces)
        kept += [(within(box, boxes.box(piece)), pieces[boxes.box(piece)] == piece) for piece in clicked]
    starts, shapes = np.array([corner(box) for box, _ in kept]), np.array([part.shape for _, part in kept])
    outer = _box(starts.min(axis=0), (starts + shapes).max(axis=0))
    mask = np.zeros(shape_of(outer), bool)
    for box, part in kept:
        mask[relative(outer, box)] |= part
    return outer, mask


def _box(start: ArrayLike, stop: ArrayLike) -> Box:
    return tuple(map(slice, np.asarray(start, int).tolist(), np.asarray(stop, int).tolist()))


def _indices(voxels: Array, box: Box) -> tuple[Array, ...]:
    """Those of the voxels that are in a box, as an index into it."""
    voxels = voxels - corner(box)
    return tuple(voxels[((voxels >= 0) & (voxels < shape_of(box))).all(axis=1)].T)


def _lengths(vectors: Array) -> Array:
    return np.linalg.norm(vectors, axis=-1)


@dataclass(frozen=True)
class _View:
    """Values on a regular grid. Beyond it they go on as at its edge."""

    values: Array
    origin: Array
    step: Array

    def at(self, points: Array) -> Array:
        index = np.moveaxis((points - self.origin) / self.step, -1, 0)
        return np.asarray(ndimage.map_coordinates(self.values, index, order=1, mode="nearest"))

    def offsets(self, point: Array) -> tuple[Array, ...]:
        """From a point to the grid's nodes, along each axis. They broadcast to the grid's shape."""
        sides = zip(self.origin - point, self.step, self.values.shape, strict=True)
        return np.ix_(*(first + step * np.arange(count) for first, step, count in sides))

    def bell(self, point: Array, width: float) -> Array:
        z, y, x = (np.exp(-0.5 * (offset / width) ** 2) for offset in self.offsets(point))
        return z * y * x


class _Scan:
    """An image, and the part of it that was last read."""

    def __init__(self, image: Image, spacing: Array) -> None:
        self.image, self.spacing = image, spacing
        self._held: tuple[Box, Array] | None = None

    def between(self, low: Array, high: Array) -> Box:
        last = np.array(self.image.shape) - 1
        return _box(np.clip(np.floor(low / self.spacing), 0, last), np.clip(np.ceil(high / self.spacing), 0, last) + 1)

    def view(self, box: Box, nodes: int, radius: float) -> _View:
        """A box with at most `nodes` values along an axis, smoothed as suits a lesion of this radius."""
        full = np.array(shape_of(box))
        stride, shape = np.maximum(full // (2 * nodes), 1), np.minimum(full, nodes)
        values = self._read(box)[tuple(slice(n // 2, None, n) for n in stride.tolist())].astype(np.float32)
        values = np.clip(np.nan_to_num(values, copy=False, nan=-1000), -1000, 1000)
        shrink = values.shape / shape
        step = shrink * stride * self.spacing
        origin = (corner(box) + stride // 2 + (shrink - 1) / 2 * stride) * self.spacing
        values, blur = resample(values, tuple(shape.tolist())), np.hypot(0.07 * radius, 0.5) / step
        return _View(ndimage.gaussian_filter(values, blur, mode="nearest", truncate=2.5), origin, step)

    def _read(self, box: Box) -> Array:
        """It reads ahead, so that the next sizes need no read of their own."""
        if self._held is None or intersection(self._held[0], box) != box:
            low, size = corner(box) * self.spacing, self.spacing * shape_of(box)
            ahead = np.maximum((100 if size.max() < 100 else 210) - size, 0) / 2
            wider = self.between(low - ahead, low + size + ahead)
            self._held = wider, np.asarray(self.image[wider])
        return self._held[1][relative(self._held[0], box)]


class _Tones:
    """Which intensities are found in a lesion, and which around it."""

    def __init__(self, own: Array, around: Array, volumes: Array | None = None) -> None:
        self.level = float(np.median(own))
        self.contrast = max(float(np.median(np.abs(around - self.level))), 2.0)
        inner, outer = self._shares(own, volumes), self._shares(around, None)
        self.overlap = float(np.minimum(inner, outer).sum())
        outer += 0.15 / _BINS  # an intensity that is seen in neither speaks against the lesion
        self._votes = (inner - outer) / (inner + outer)

    def departure(self, values: Array) -> Array:
        """From the lesion's level, on a scale that keeps air and bone from drowning a faint edge."""
        return np.arcsinh((values - self.level) / self.contrast)

    def vote(self, values: Array) -> Array:
        """From 1 for the lesion to -1 against it."""
        return np.interp(self._bins(values), np.arange(_BINS), self._votes)

    def _bins(self, values: Array) -> Array:
        return np.clip((self.departure(values) / 6 + 0.5) * _BINS, 0, _BINS - 1)

    def _shares(self, values: Array, weights: Array | None) -> Array:
        counts = np.bincount(np.rint(self._bins(values)).astype(int), weights, _BINS)
        return ndimage.gaussian_filter1d(counts / counts.sum(), 1.5)


@cache
def _directions() -> Array:
    """The rays: unit vectors, spread evenly along a spiral."""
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
    ellipsoid, blend = 0.85 * terms @ np.linalg.pinv(terms, 1e-9), _blend(rays, 0.3)
    return blend + (np.eye(_RAYS) - blend) @ ellipsoid


@cache
def _globe() -> Array:
    """Weights that interpolate between the rays, for each angle from the z axis and each angle about it."""
    tilt, turn = np.mgrid[: _GLOBE + 1, -_GLOBE : _GLOBE + 1] * np.pi / _GLOBE
    towards = np.stack([np.cos(tilt), np.sin(tilt) * np.sin(turn), np.sin(tilt) * np.cos(turn)], axis=-1)
    return _blend(towards.reshape(-1, 3), 0.17).reshape(*tilt.shape, _RAYS)


@dataclass(frozen=True)
class _Lesion:
    clicks: Array
    centre: Array
    radii: Array
    """From the centre to the surface, along each ray."""
    merit: float

    @property
    def radius(self) -> float:
        return float(np.exp(np.log(self.radii).mean()))


def _lesions(scan: _Scan, inside: Array, outside: Array) -> list[_Lesion]:
    """One lesion that holds all the positive clicks, or several that lie apart if those are clearly better."""
    together, spread = _best(scan, inside, outside), float(_lengths(inside - inside[0]).max())
    if together.merit >= _CONVINCING or spread < 4 * _SIZES[0]:
        return [together]
    first, needed = _best(scan, inside[:1], outside, spread / 2), together.merit + 1.5
    own = _lengths(inside - first.centre) < 2 * first.radius
    own[0] = True
    if first.merit < needed or own.all():
        return [together]
    if own.sum() > 1:
        first = _best(scan, inside[own], outside, spread / 2)
    others = _lesions(scan, inside[~own], outside)
    apart = all(_lengths(other.centre - first.centre) > 1.1 * (other.radius + first.radius) for other in others)
    return [first, *others] if apart and np.mean([one.merit for one in (first, *others)]) > needed else [together]


def _best(scan: _Scan, inside: Array, outside: Array, largest: float = np.inf) -> _Lesion:
    """Sizes are tried from the smallest that can hold the clicks, for as long as a larger one may do better."""
    centre = (inside.mean(axis=0) + inside[0]) / 2
    least = min(max(_lengths(inside - centre).max() / 2, scan.spacing.min()), _SIZES[-1])
    sizes = _SIZES[np.searchsorted(_SIZES, least) :].tolist()
    best = _fit(scan, centre, sizes[0], inside, outside)
    for size in sizes[1:]:
        settled = best.merit >= _CONVINCING or size == _SIZES[-1]
        if size > largest or (settled and size > 2.3 * best.radius):
            break
        best = max(best, _fit(scan, centre, size, inside, outside), key=lambda lesion: lesion.merit)
    return best


def _fit(scan: _Scan, centre: Array, size: float, inside: Array, outside: Array) -> _Lesion:
    """The surface that a ball of radius `size` settles on. The rays' centre follows it."""
    distances = size * np.exp(_STEPS)
    view = scan.view(scan.between(centre - distances[-1], centre + distances[-1]), 36, size)
    rays, surface = _directions(), np.zeros(_RAYS)
    volumes = np.broadcast_to(distances**2, (_RAYS, len(_STEPS)))
    turn = 0
    while True:
        values = view.at(centre + rays[:, None] * distances[:, None])
        height = _STEPS - np.clip(surface, _STEPS[2], _STEPS[-3])[:, None]
        own = height < (0 if turn else -0.3)
        tones = _Tones(values[own], values[(height > 0) & (height < 0.45)], volumes[own])
        votes, edges = tones.vote(values), np.gradient(np.abs(tones.departure(values)), _STEP, axis=1)
        gain = 0.25 * (np.cumsum(votes, axis=1) - votes / 2) + 1.3 * np.tanh(edges / 2)
        surface = _settle(surface, gain - 5 * _violations(centre, size, inside, outside, scan.spacing))
        radii = size * np.exp(surface)
        if (turn := turn + 1) == 3:
            merit = _merit(surface, size, values, edges, own, tones) + _fit_to_clicks(centre, radii, inside, outside)
            return _Lesion(inside, centre, radii, merit)
        shift = 0.75 * radii**4 @ rays / (radii**3).sum()  # to the centroid
        centre, surface = centre + shift, np.log(np.maximum(radii - rays @ shift, distances[0]) / size)


def _violations(centre: Array, size: float, inside: Array, outside: Array, spacing: Array) -> Array:
    """For each ray and step, how far a surface there would be on the wrong side of the clicks near the ray."""
    cost = np.zeros((_RAYS, len(_STEPS)))
    for points, side, margin in ((inside, 1, 0.03), (outside, -1, 0.06)):
        distance = np.maximum(_lengths(points - centre), 1e-3)
        towards = (points - centre) / distance[:, None]
        beyond = np.maximum(distance + side * _lengths(towards * spacing) / 2, distance / 2)
        cost += _near(towards, 0.25).T @ np.maximum(side * (np.log(beyond / size)[:, None] - _STEPS) + margin, 0)
    return cost


def _settle(surface: Array, gain: Array) -> Array:
    """Move a surface to the steps of high gain, while each ray is held near its neighbours: mean-field inference."""
    for slack in (0.165, 0.143, 0.121, 0.11, 0.11):
        odds = gain - 0.5 * ((_STEPS - (_smoother() @ surface)[:, None]) / slack) ** 2
        odds = np.exp(odds - odds.max(axis=1, keepdims=True))
        surface = odds @ _STEPS / odds.sum(axis=1)
    return surface


def _merit(surface: Array, size: float, values: Array, edges: Array, own: Array, tones: _Tones) -> float:
    """How much a surface looks like a lesion's.

    The factors were fitted to rank the sizes by their Dice, on planted lesions and a few organs.
    """
    steps = np.rint((surface - _STEPS[0]) / _STEP).astype(int)

    def beside(array: Array, offset: int) -> Array:
        return array[np.arange(_RAYS), np.clip(steps + offset, 0, len(_STEPS) - 1)]

    unlike, around, radius = np.abs(values - tones.level), beside(values, 4), size * np.exp(surface.mean())
    jumps = beside(unlike, 3) - beside(unlike, -3)
    distinctness = 1 - tones.overlap
    closure = (jumps > max(float(np.median(jumps)), 0) / 2).mean()
    sharpness = np.tanh((beside(edges, 0) - (beside(edges, 3) + beside(edges, -3)) / 2) / 4).mean()
    texture = np.log1p(min(float(np.median(unlike[own])), 7))
    clutter = np.log1p(np.median(np.abs(around - np.median(around))))
    travel = abs(surface.mean())
    too_small, too_large = max(np.log(5 / radius), 0), max(np.log(radius / 35), 0)
    credit = 9.6 * distinctness + 5.2 * closure + 2.8 * sharpness + 2 * texture + 1.4 * travel
    return float(credit - 0.3 * clutter - 2.1 * too_small - 4.3 * too_large)


def _fit_to_clicks(centre: Array, radii: Array, inside: Array, outside: Array) -> float:
    """Clicks far on the wrong side speak against a surface.

    So do a negative click near the first, and a later positive one near the middle, which suggest a smaller lesion.
    """
    reach = [radii[((points - centre) @ _directions().T).argmax(axis=1)] for points in (inside, outside)]
    beyond = np.concatenate([_lengths(inside - centre) / reach[0] - 1, 1 - _lengths(outside - centre) / reach[1]])
    radius = np.exp(np.log(radii).mean())
    denied = np.log(np.maximum(radius / np.maximum(_lengths(outside - inside[0]), 1), 1)).sum()
    needless = np.maximum(0.6 - _lengths(inside[1:] - centre) / radius, 0).sum()
    return float(-10 * np.maximum(beyond - 0.25, 0).sum() - 1.3 * denied - 3.7 * min(needless, 1))


def _voxels(scan: _Scan, lesion: _Lesion, outside: Array) -> tuple[Box, Array]:
    """A lesion's mask. Near the surface the intensities have a say, and the clicks have the last word."""
    radius = lesion.radius
    rim = np.vstack([lesion.centre + _directions() * lesion.radii[:, None], lesion.clicks])
    box = scan.between(rim.min(axis=0) - 0.4 * radius, rim.max(axis=0) + 0.4 * radius)
    view = scan.view(box, 48, radius)
    z, y, x = view.offsets(lesion.centre)
    tilt, turn = np.arctan2(np.hypot(y, x), z), np.arctan2(y, x) + np.pi
    reach = (_globe() @ lesion.radii)[tuple(np.rint(angle * _GLOBE / np.pi).astype(int) for angle in (tilt, turn))]
    depth = (reach + 0.5 - np.sqrt(z * z + y * y + x * x)) / radius  # the steepest edge is a little inside a lesion
    own, around = view.values[depth > 0], view.values[(depth <= 0) & (depth > -0.4)]
    if len(own) and len(around):
        depth += 0.15 * _Tones(own, around).vote(view.values)
    outside = (np.transpose(_indices(np.rint(outside / scan.spacing), box)) + corner(box)) * scan.spacing
    sides = np.repeat([1, -1], [len(lesion.clicks), len(outside)])
    _bend(_View(depth, view.origin, view.step), np.vstack([lesion.clicks, outside]), sides, radius)
    return box, resample(depth.astype(np.float32), shape_of(box)) > 0


def _bend(field: _View, points: Array, sides: Array, radius: float) -> None:
    """Change a field of depths, in radii, so that each point lies on its side of zero.

    First comes a soft margin, as in a support vector machine. Half of its kernel is constant, so that a few clicks on a
    rim that was missed bring in all of it. A small bump then moves each point that is still on the wrong side.
    """
    depth, short = field.values, 0.25 - sides * field.at(points)
    kernel = 1 + np.exp(-0.5 * (_lengths(points[:, None] - points) / (radius / 2)) ** 2)
    coupling, pushes = kernel * sides * sides[:, None] + 0.6 * np.eye(len(points)), np.zeros(len(points))
    for n in list(range(len(points))) * 4:
        pushes[n] = max(pushes[n] + (short[n] - coupling[n] @ pushes) / coupling[n, n], 0)
    depth += max(sides @ pushes, -0.15)  # a click deep inside must not eat the far side
    for n in np.flatnonzero(pushes):
        depth += sides[n] * pushes[n] * field.bell(points[n], radius / 2)
    for n in list(range(len(points))) * 2:
        if (lack := 0.08 - sides[n] * field.at(points[n : n + 1])[0]) > 0:
            depth += sides[n] * lack * field.bell(points[n], 0.3 * radius)
