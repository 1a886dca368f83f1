"""Fill contours on a plane of pixels. A pixel belongs to a contour if its centre lies inside it or on it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...grid import Array

_POINT_MM, _CONTOUR_MM, _REGION_MM = 0.0002, 0.006, 0.06
"""Rounding to four decimals, two and one. The more points agree with a rounding, the coarser it may be."""
_TRACED_VALUES = 8
"""So many distinct coordinates do not all lie near pixel centres by chance."""


class Polygon(NamedTuple):
    points: Array
    """Rows and columns."""
    toggles: bool = False
    """Whether it combines with the others by exclusive or."""


class _Filled(NamedTuple):
    box: tuple[slice, ...]
    inside: Array
    """Without the outline."""
    outline: Array


def snap(polygons: Sequence[Polygon], spacing: Array) -> list[Polygon]:
    """Undo the rounding of millimetres in one region's contours, so that points meant for pixel centres lie on them."""
    points = np.concatenate([polygon.points for polygon in polygons])
    is_near = np.abs(points - points.round()) <= np.minimum(_REGION_MM / spacing, 0.2)
    is_traced = is_near.all() and len(np.unique(points.round())) >= _TRACED_VALUES

    def snapped(points: Array) -> Array:
        apart = np.abs(points - points.round())
        is_aligned = (apart <= np.minimum(_CONTOUR_MM / spacing, 0.02)).all(axis=0)
        return np.where(is_traced | is_aligned | (apart * spacing <= _POINT_MM), points.round(), points)

    return [polygon._replace(points=snapped(polygon.points)) for polygon in polygons]


def fill(polygons: Sequence[Polygon], shape: tuple[int, ...]) -> Array:
    """Fill the contours of one plane, the largest first. One that lies inside another is a hole in it."""
    plane, outlines, drawn = np.zeros(shape, bool), np.zeros(shape, bool), set()
    for area, polygon in sorted(((_area(p.points), p) for p in polygons), key=lambda pair: -abs(pair[0])):
        box, inside, outline = _pixels(polygon.points, shape)
        # A hole in a ring one pixel wide may have the ring's own pixels. Unlike a copy, it runs the other way.
        if (key := (repr(box), inside.tobytes(), outline.any() and area > 0)) not in drawn:
            is_hole = polygon.toggles or plane[box][inside].all()
            plane[box] = plane[box] ^ inside if is_hole else plane[box] | inside
            drawn.add(key)
        outlines[box] |= outline
    return plane | outlines


def _area(points: Array) -> float:
    """Twice the signed area."""
    following = np.roll(points, -1, axis=0)
    return float(points[:, 0] @ following[:, 1] - points[:, 1] @ following[:, 0])


def _pixels(points: Array, shape: tuple[int, ...]) -> _Filled:
    """The pixels whose centres lie inside a polygon by the even-odd rule, and those whose centres lie on it."""
    low = np.clip(np.ceil(points.min(axis=0)), 0, shape).astype(int)
    high = np.clip(np.floor(points.max(axis=0)) + 1, low, shape).astype(int)
    a, b, (height, width) = points - low, np.roll(points, -1, axis=0) - low, high - low
    first, stop = (np.clip(np.ceil(end(a[:, 0], b[:, 0])), 0, height).astype(int) for end in (np.minimum, np.maximum))
    edge = np.repeat(np.arange(len(a)), stop - first)
    y = np.arange(len(edge)) + (stop - np.cumsum(stop - first))[edge]
    x = (a[edge, 1] + (y - a[edge, 0]) * (b - a)[edge, 1] / (b - a)[edge, 0]).round(6)
    crossings, outline = np.zeros((height, width + 1), np.uint8), np.zeros((height, width), bool)
    np.add.at(crossings, (y, np.clip(np.ceil(x), 0, width).astype(int)), 1)
    touched = np.concatenate([np.column_stack([y, x]), a])
    is_centre = ((touched == touched.round()) & (touched >= 0) & (touched < (height, width))).all(axis=1)
    outline[tuple(touched[is_centre].astype(int).T)] = True
    for n in np.flatnonzero((a[:, 0] == b[:, 0]) & (a[:, 0] % 1 == 0) & (a[:, 0] >= 0) & (a[:, 0] < height)):
        left, right = sorted((a[n, 1], b[n, 1]))
        outline[int(a[n, 0]), max(int(np.ceil(left)), 0) : max(int(np.floor(right)) + 1, 0)] = True
    inside = (np.cumsum(crossings[:, :-1], axis=1, dtype=np.uint8) & 1).view(bool)
    return _Filled(tuple(map(slice, low, high)), inside & ~outline, outline)
