"""The thumbnail of a stored case: three planes with its labels, in radiological orientation."""

import base64
from collections.abc import Mapping

import imagecodecs
import numpy as np

from ...storage.grid import Array, Box, whole
from ...storage.zarr.shards import Shards
from ...storage.zarr.store import MAIN_LAYER, Store, colour

_LEAST_TILE, _LARGEST_TILE = 112, 288
"""The side of one plane in pixels. Between these, a pixel is a voxel."""
_HU_WINDOW = (-200, 300)
_TINT = 0.3


def plane_boxes(shape: tuple[int, ...], focus: tuple[int, ...] | None) -> list[Box]:
    """The plane across each axis that goes through `focus`, or the middle."""
    box, point = whole(shape), focus or [n // 2 for n in shape]
    return [(*box[:axis], slice(at, at + 1), *box[axis + 1 :]) for axis, at in enumerate(point)]


def preview(store: Store, focus: tuple[int, ...] | None, planes: Mapping[int, Array] | None = None) -> str:
    """The `plane_boxes` side by side, as a JPEG in base64. `planes` are the image's, if they have been read already."""
    grid, knots = store.grid(), store.attributes["knots"]
    image = Shards(store.array_path()) if store.has_image else None
    labels = Shards(store.array_path(MAIN_LAYER)) if MAIN_LAYER in store.layers else None
    (low, high), colours = _window(knots), {} if labels is None else store.colours(MAIN_LAYER)
    extent = grid.spacing * grid.shape
    side = int(np.clip(extent.max() / grid.spacing.min(), _LEAST_TILE, _LARGEST_TILE))
    tiles = np.zeros((side, 3 * side, 3), np.uint8)
    for axis, box in enumerate(plane_boxes(grid.shape, focus)):
        others = [other for other in range(3) if other != axis]
        height, width = sizes = np.maximum(np.rint(side * extent[others] / extent[others].max()), 1).astype(int)
        rows, columns = ((2 * np.arange(n) + 1) * grid.shape[o] // (2 * n) for n, o in zip(sizes, others, strict=True))
        top, left = (side - height) // 2, axis * side + (side - width) // 2
        tile, rows = tiles[top : top + height, left : left + width], rows[::-1] if axis else rows
        if image is not None:
            plane = (planes[axis] if planes else image[box]).squeeze(axis).take(rows, 0).take(columns, 1)
            grey = np.clip((plane - np.float32(low)) * np.float32(255 / (high - low)), 0, 255).astype(np.uint8)
            tile[..., 0] = tile[..., 1] = tile[..., 2] = grey
        if labels is not None:
            _tint(tile, labels[box].squeeze(axis).take(rows, 0).take(columns, 1), colours)
    return base64.b64encode(imagecodecs.jpeg8_encode(tiles, level=70)).decode()


def _window(knots: list[list[float]] | None) -> tuple[float, float]:
    """The stored values shown as black and white: a soft-tissue window, or the intensity map's range if narrower."""
    if not knots:
        return _HU_WINDOW
    hu, values = np.transpose(knots)
    if hu[0] < _HU_WINDOW[0] and hu[-1] > _HU_WINDOW[1]:
        shown = np.interp(np.clip(hu, *_HU_WINDOW), hu, values)
        values = shown if np.ptp(shown) else values
    return float(values.min()), float(values.max())


def _tint(tile: Array, labels: Array, colours: Mapping[int, tuple[int, ...]]) -> None:
    """Tint each class in a grey tile, and give its edge the full colour."""
    edge = np.zeros(labels.shape, bool)
    for change, before, after in (
        (labels[1:] != labels[:-1], edge[:-1], edge[1:]),
        (labels[:, 1:] != labels[:, :-1], edge[:, :-1], edge[:, 1:]),
    ):
        before |= change
        after |= change
    at = labels != 0
    found = labels[at]
    values = np.flatnonzero(np.bincount(found))
    palette = np.array([colours.get(value) or colour(value)[:3] for value in values.tolist()], np.float32)
    share, grey = np.where(edge[at], np.float32(1), np.float32(_TINT)), tile[..., 0][at]
    rest, numbers = (1 - share) * grey, np.searchsorted(values, found)
    for band, levels in enumerate(palette.T):
        tile[..., band][at] = rest + share * levels.take(numbers)
