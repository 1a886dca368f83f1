"""Show where a prediction is wrong: a label layer of one class's errors, and a picture of the worst classes."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...kernels.backend.vocabulary import Array
from ...storage.files import Digests
from ...storage.grid import Box, Grid, corner, placed, whole
from ...storage.volume import Volume
from ...storage.zarr.shards import Shards, write_shard
from ...storage.zarr.spill import allocate, split
from ...storage.zarr.store import MAIN_LAYER, Store
from .classes import ScoredClass
from .inputs import Inputs
from .scores import Masks

PICTURE_FILE = "errors.jpg"
PICTURED_CLASSES = 3
ERROR_CLASSES = {1: "missed", 2: "extra", 3: "both"}
"""The values of the stored layer: 1 for the truth plus 2 for the prediction."""
ERROR_COLOURS = {1: (60, 150, 255), 2: (255, 140, 0), 3: (225, 225, 225)}
_COLOURS = np.array([(0, 0, 0), *ERROR_COLOURS.values()], np.float32)
_OPACITY = np.array([0, 0.85, 0.85, 0.3], np.float32)[:, None]
_TILE, _CAPTION, _LEGEND = 256, 38, 22
_LEAST_VIEW_MM = 120
_HU_WINDOW = (-150, 250)


def error_map(masks: Masks) -> tuple[Box, Array, tuple[int, ...]]:
    """The masks' box, the values of `ERROR_CLASSES` in it, and a voxel of the grid that shows them well."""
    sides, errors = (masks.truth.on_host(), masks.predicted.on_host()), allocate(masks.truth.shape, np.uint8)
    for slab in split(whole(errors.shape)):
        truth, predicted = (bits.crop(slab).unpack().view(np.uint8) for bits in sides)
        errors[slab] = truth + predicted + predicted
    plane = int(np.bitwise_count(sides[0].words | sides[1].words).sum(axis=(1, 2)).argmax())
    held = np.argwhere(errors[plane : plane + 1][0])
    return masks.box, errors, tuple((corner(masks.box) + np.append(plane, held[len(held) // 2])).tolist())


@dataclass(frozen=True)
class _Placed:
    """An array that is `part` in `box`, and 0 elsewhere."""

    part: Array
    box: Box

    def __getitem__(self, window: Box) -> Array:
        return placed(self.part, self.box, window)


def store_errors(store: Store, grid: Grid, box: Box, errors: Array, digests: Digests, threads: int) -> None:
    """Store a map of errors that fills `box` of `grid`, with its axes turned to superior, posterior and left."""
    volume, upright = Volume(cast(Array, _Placed(errors, box)), grid), grid.reorient()
    store.declare_no_image(upright)
    layout = store.declare_layer(MAIN_LAYER, upright, errors.dtype, ERROR_CLASSES, ERROR_COLOURS)
    for slab in layout.slabs:
        digests |= write_shard(store.array_path(MAIN_LAYER), layout, slab, volume.turned(slab), threads)


def draw(inputs: Inputs, classes: Sequence[tuple[ScoredClass, Mapping[str, Any]]]) -> bytes:
    """A JPEG with a tile for each class: its axial slice with the most wrong voxels, as a radiologist views it."""
    page = Image.new("RGB", (_TILE * len(classes), _TILE + _CAPTION + _LEGEND))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(13)
    for n, (scored, row) in enumerate(classes):
        page.paste(_tile(inputs, scored), (n * _TILE, 0))
        distance = "infinite" if row["hd95_mm"] is None else f"{row['hd95_mm']:.1f} mm"
        caption = f"{' '.join(scored.name.split())[:32]}\nDice {row['dice']:.3f}, HD95 {distance}"
        pen.text((n * _TILE + 6, _TILE + 3), caption, "white", font)
        pen.text((n * _TILE + 4, _TILE // 2), "R", "white", font, "lm", stroke_width=1, stroke_fill="black")
    for value, name in ERROR_CLASSES.items():
        left, top = 80 * value - 74, _TILE + _CAPTION + 4
        pen.rectangle((left, top + 2, left + 10, top + 12), ERROR_COLOURS[value])
        pen.text((left + 15, top), name, "white", font)
    page.save(file := io.BytesIO(), "jpeg", quality=85, subsampling=0)
    return file.getvalue()


def _tile(inputs: Inputs, scored: ScoredClass) -> Image.Image:
    grid, box = inputs.grid, list(whole(inputs.grid.shape))
    axis, at = grid.axes_along()[0][0], _worst_slice(Masks.of(scored, inputs), grid)
    box[axis] = slice(at, at + 1)
    plane = grid.crop(cut := tuple(box))
    truth, predicted = inputs.truth.host[cut], inputs.prediction.host[cut]
    codes = np.isin(truth, scored.truth, kind="sort") + 2 * np.isin(predicted, scored.predicted, kind="sort")
    codes, grey = (Volume(array, plane).reorient().array[0] for array in (codes, _background(inputs, cut)))
    spacing, shown = plane.reorient().spacing[1:], np.argwhere(codes)
    side = max(_LEAST_VIEW_MM, 1.2 * float(((np.ptp(shown, axis=0) + 1) * spacing).max()))
    middle, across = (shown.min(axis=0) + shown.max(axis=0)) / 2, np.linspace(-side / 2, side / 2, _TILE)
    lines = [
        np.clip(np.rint(m + across / s), -1, n).astype(int) + 1
        for m, s, n in zip(middle, spacing, codes.shape, strict=True)
    ]
    codes, grey = (np.pad(array, 1)[lines[0]][:, lines[1]] for array in (codes, grey))
    colours = (1 - _OPACITY[:, None]) * np.arange(256)[:, None] + (_OPACITY * _COLOURS)[:, None]
    return Image.fromarray(colours.astype(np.uint8).reshape(-1, 3).take(codes * 256 + grey, axis=0))


def _worst_slice(masks: Masks, grid: Grid) -> int:
    """The index of the axial slice with the most wrong voxels or, if none is wrong, with the most true ones."""
    axis, truth, predicted = grid.axes_along()[0][0], masks.truth.on_host(), masks.predicted.on_host()
    wrong = truth.words ^ predicted.words
    words = wrong if wrong.any() else truth.words
    if axis == 2:
        counts = sum(np.unpackbits(plane.view(np.uint8), 1, bitorder="little").sum(axis=0) for plane in words)
    else:
        counts = np.bitwise_count(words).sum(axis=(1 - axis, 2))
    return int(corner(masks.box)[axis] + np.argmax(counts))


def _background(inputs: Inputs, cut: Box) -> Array:
    """Greys: the scan if the truth's cohort has it, and else the truth's other classes."""
    store = inputs.maps[0].source
    if not (isinstance(store, Store) and store.has_image):
        return np.where(inputs.truth.host[cut] != 0, 50, 0).astype(np.uint8)
    knots = store.attributes["knots"]
    low, high = np.interp(_HU_WINDOW, *np.transpose(knots)) if knots else _HU_WINDOW
    low, high = (low, high) if low < high else (knots[0][1], knots[-1][1])
    return np.clip((Shards(store.array_path())[cut] - np.float32(low)) * (255 / (high - low)), 0, 255).astype(np.uint8)
