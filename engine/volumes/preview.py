"""The thumbnail of a stored case: three planes with its labels, in radiological orientation."""

import base64

import imagecodecs
import numpy as np

from ...storage.grid import Array, whole
from ...storage.zarr.shards import Shards
from ...storage.zarr.store import MAIN_LAYER, Store, colour

TILE = 112
_HU_WINDOW = (-200, 300)
_TINT = 0.4


def preview(store: Store, focus: tuple[int, ...] | None) -> str:
    """Axial, coronal and sagittal planes through `focus` or the middle, side by side: a JPEG in base64."""
    grid, knots = store.grid(), store.attributes["knots"]
    image = Shards(store.array_path()) if store.has_image else np.broadcast_to(np.uint8(0), grid.shape)
    labels = Shards(store.array_path(MAIN_LAYER)) if MAIN_LAYER in store.layers else None
    low, high = _window(knots)
    extent, tiles = grid.spacing * grid.shape, np.zeros((TILE, 3 * TILE, 3), np.uint8)
    for axis, at in enumerate(focus or tuple(n // 2 for n in grid.shape)):
        box, others = list(whole(grid.shape)), [other for other in range(3) if other != axis]
        box[axis] = slice(at, at + 1)
        height, width = sizes = np.maximum(np.rint(TILE * extent[others] / extent[others].max()), 1).astype(int)
        rows, columns = ((2 * np.arange(n) + 1) * grid.shape[o] // (2 * n) for n, o in zip(sizes, others, strict=True))
        picks = np.ix_(rows[::-1] if axis else rows, columns)
        grey = np.clip((image[tuple(box)].squeeze(axis)[picks] - np.float32(low)) * (255 / (high - low)), 0, 255)
        top, left = (TILE - height) // 2, axis * TILE + (TILE - width) // 2
        tile = tiles[top : top + height, left : left + width]
        tile[...] = grey[..., None]
        if labels is not None:
            _tint(tile, labels[tuple(box)].squeeze(axis)[picks])
    return base64.b64encode(imagecodecs.jpeg8_encode(tiles, level=65, optimize=True)).decode()


def _window(knots: list[list[float]] | None) -> tuple[float, float]:
    """The stored values shown as black and white: a soft-tissue window, or the intensity map's range if narrower."""
    if not knots:
        return _HU_WINDOW
    if knots[0][0] < _HU_WINDOW[0] and knots[-1][0] > _HU_WINDOW[1]:
        return tuple(np.interp(_HU_WINDOW, *np.transpose(knots)).tolist())
    return knots[0][1], knots[-1][1]


def _tint(tile: Array, labels: Array) -> None:
    values, which = np.unique(labels[inside := labels > 0], return_inverse=True)
    colours = np.array([colour(value)[:3] for value in values.tolist()], np.float32).reshape(-1, 3)
    tile[inside] = (1 - _TINT) * tile[inside] + _TINT * colours[which]
