"""The thumbnail of a stored case: three planes with its labels, in radiological orientation."""

import base64
from collections.abc import Mapping

import imagecodecs
import numpy as np

from ...storage.grid import Array, whole
from ...storage.zarr.shards import Shards
from ...storage.zarr.store import MAIN_LAYER, Store, colour

_LEAST_TILE, _LARGEST_TILE = 112, 288
"""The side of one plane in pixels. Between these, a pixel is a voxel."""
_HU_WINDOW = (-200, 300)
_TINT = 0.3


def preview(store: Store, focus: tuple[int, ...] | None) -> str:
    """Axial, coronal and sagittal planes through `focus` or the middle, side by side: a JPEG in base64."""
    grid, knots = store.grid(), store.attributes["knots"]
    image = Shards(store.array_path()) if store.has_image else None
    labels = Shards(store.array_path(MAIN_LAYER)) if MAIN_LAYER in store.layers else None
    (low, high), colours = _window(knots), {} if labels is None else store.colours(MAIN_LAYER)
    extent = grid.spacing * grid.shape
    side = int(np.clip(extent.max() / grid.spacing.min(), _LEAST_TILE, _LARGEST_TILE))
    tiles = np.zeros((side, 3 * side, 3), np.uint8)
    for axis, at in enumerate(focus or tuple(n // 2 for n in grid.shape)):
        box, others = list(whole(grid.shape)), [other for other in range(3) if other != axis]
        box[axis] = slice(at, at + 1)
        height, width = sizes = np.maximum(np.rint(side * extent[others] / extent[others].max()), 1).astype(int)
        rows, columns = ((2 * np.arange(n) + 1) * grid.shape[o] // (2 * n) for n, o in zip(sizes, others, strict=True))
        top, left = (side - height) // 2, axis * side + (side - width) // 2
        tile, rows = tiles[top : top + height, left : left + width], rows[::-1] if axis else rows
        if image is not None:
            plane = image[tuple(box)].squeeze(axis).take(rows, 0).take(columns, 1)
            grey = np.clip((plane - np.float32(low)) * np.float32(255 / (high - low)), 0, 255).astype(np.uint8)
            tile[..., 0] = tile[..., 1] = tile[..., 2] = grey
        if labels is not None:
            _tint(tile, labels[tuple(box)].squeeze(axis).take(rows, 0).take(columns, 1), colours)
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
    """Tint each class, and give its edge the full colour."""
    edge = np.zeros(labels.shape, bool)
    for change, before, after in (
        (labels[1:] != labels[:-1], edge[:-1], edge[1:]),
        (labels[:, 1:] != labels[:, :-1], edge[:, :-1], edge[:, 1:]),
    ):
        before |= change
        after |= change
    at = np.nonzero(labels)
    values = np.unique(labels[at])
    palette = np.array([colours.get(value) or colour(value)[:3] for value in values.tolist()], np.float32).reshape(
        -1, 3
    )
    share = np.where(edge[at], np.float32(1), np.float32(_TINT))[:, None]
    tile[at] = (1 - share) * tile[at] + share * palette.take(np.searchsorted(values, labels[at]), 0)
