"""Trace the outlines of a plane of pixels, so that every common way of filling them gives those pixels back.

An outline follows the pixels' edges, a little inside them. A reader that takes the pixel centres within it is then
exact, and so is one that rounds each point to a pixel and includes the boundary. A hole is joined to the outline around
it by a channel of no width, DICOM's "keyhole", so it does not matter how a reader combines the outlines of a plane.
"""

import numpy as np
from scipy import ndimage

from ...grid import Array

REACH = 0.49
"""From a pixel's centre to its outline, in pixels."""
_CHANNEL = -0.25
"""From a column's centres to a channel in it, which then meets no centre and runs along no edge."""
_STEPS = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
"""The way along a pixel's top, right, bottom and left edge. The entry before each points out of the pixel."""
_TOP, _BOTTOM = 0, 2


def trace(plane: Array) -> list[Array]:
    """The corners, as rows and columns, of one outline for each piece. Pixels that touch only at a corner are apart."""
    rows, columns = (np.flatnonzero(plane.any(axis)) for axis in (1, 0))
    if not rows.size:
        return []
    padded = np.pad(plane[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].astype(bool), 1)
    filled, strides = padded.ravel(), (_STEPS @ (padded.shape[1], 1)).astype(np.intp)
    edges = np.concatenate([4 * np.flatnonzero(filled > np.roll(filled, -strides[s - 1])) + s for s in range(4)])
    edges.sort()
    pixel, side = np.divmod(edges, 4)
    ahead, diagonal = pixel + strides[side], pixel + strides[side] + strides[side - 1]
    is_convex, is_concave = ~filled[ahead], filled[ahead] & filled[diagonal]
    turned = [4 * pixel + (side + 1) % 4, 4 * diagonal + (side - 1) % 4]
    following = np.searchsorted(edges, np.select([is_convex, is_concave], turned, 4 * ahead + side))
    centres = np.column_stack(np.divmod(pixel, padded.shape[1])) + np.array([rows[0], columns[0]]) - 1
    ends = centres + np.where(is_convex, REACH, 1 - REACH)[:, None] * _STEPS[side] + REACH * _STEPS[side - 1]

    inner, outer = _channels(padded, pixel, side)
    low, high = centres[inner] + (REACH, _CHANNEL), centres[outer] + (-REACH, _CHANNEL)
    down, up = (len(edges) + np.arange(len(inner)) + n * len(inner) for n in (0, 2))
    before = np.argsort(following)
    following[before[outer]], following[before[inner]] = down, up
    following = np.concatenate([following, down + len(inner), inner, up + len(inner), outer])
    points = np.concatenate([ends, high, low, low, high])
    is_corner = np.concatenate([is_convex | is_concave, np.ones(4 * len(inner), bool)])
    return [points[loop[is_corner[loop]]] for loop in _loops(following.tolist())]


def _channels(padded: Array, pixel: Array, side: Array) -> tuple[Array, Array]:
    """For each hole: the edge over its first pixel, and the next edge straight above that."""
    height, width = padded.shape
    gaps = ndimage.label(~padded, np.ones((3, 3)))[0].ravel()  # type: ignore
    tops, bottoms = np.flatnonzero(side == _TOP), np.flatnonzero(side == _BOTTOM)
    gap, first = np.unique(gaps[pixel[bottoms] + width], return_index=True)
    inner, by_column = bottoms[first[gap != gaps[0]]], pixel % width * height + pixel // width
    tops = tops[np.argsort(by_column[tops])]
    return inner, tops[np.searchsorted(by_column[tops], by_column[inner], "right") - 1]


def _loops(following: list[int]) -> list[Array]:
    """The cycles of a permutation. The list is used up."""
    loops = []
    for node in range(len(following)):
        loop = []
        while (after := following[node]) >= 0:
            loop.append(node)
            following[node], node = -1, after
        loops += [np.array(loop)] if loop else []
    return loops
