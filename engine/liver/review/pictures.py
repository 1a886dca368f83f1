"""Draw an axial slice as a PNG in radiological orientation: anterior up, and the patient's right on the left."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ....kernels.backend.vocabulary import Array
from ....storage.grid import Grid
from .key_slices import windowed
from .meshes import COLOURS

GREYS = 256 - len(COLOURS)
"""The number of greys in the palette. The entries after them are the structures' colours."""
LEGEND_HEIGHT, CONTOUR_PIXELS = 44, 2
_WIDTH, _LARGEST = 512, 2048
_WHITE = GREYS - 1
_INK = {name: GREYS + n for n, name in enumerate(COLOURS)}
_PALETTE = [*np.linspace(0, 255, GREYS).round().astype(int).repeat(3).tolist(), *sum(COLOURS.values(), ())]
_MOST_NUMBERS = 40


def picture_shape(grid: Grid) -> list[int]:
    """The height and width in pixels of a slice in its picture. Pixels are square, and it lies at the top left."""
    extent = grid.spacing[1:] * grid.shape[1:]
    pixel_mm = np.clip(grid.spacing[1:].min(), extent.max() / _LARGEST, extent.max() / _WIDTH)
    return np.maximum(np.rint(extent / pixel_mm), 1).astype(int).tolist()


def draw(hu: Array | None, masks: Mapping[str, Array], lesions: Array, grid: Grid, caption: str) -> bytes:
    """A PNG of one slice with its contours, lesion numbers, legend and caption.

    Each array is one whole slice of `grid`. A contour runs just outside its mask.
    """
    height, width = picture_shape(grid)
    grey = _without_scan(masks) if hu is None else windowed(hu, GREYS)
    page = Image.new("L", (max(width, _WIDTH), height + LEGEND_HEIGHT))
    page.paste(Image.fromarray(grey).resize((width, height), Image.Resampling.BILINEAR))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(15)

    def write(text: str, x: float, y: float, anchor: str = "mm") -> None:
        pen.text((x, y), text, _WHITE, font, anchor, stroke_width=2 * (y < height), stroke_fill=0)

    for letter, x, y in (("R", 10, height / 2), ("L", width - 10, height / 2), ("A", width / 2, 11)):
        write(letter, x, y)
    for number in np.unique(lesions[lesions > 0])[:_MOST_NUMBERS].tolist():
        rows, columns = np.nonzero(lesions == number)
        x, y = (columns[rows == rows[0]].mean() + 0.5) * width / grid.shape[2], rows[0] * height / grid.shape[1]
        write(str(number), x, max(y - 13, 8))
    write(caption, 8, height + 32, "lm")
    left, shown = 8, [name for name in COLOURS if name in masks and masks[name].any()]
    for name in shown:
        write(name, left + 16, height + 13, "lm")
        pen.rectangle((left, height + 8, left + 10, height + 18), _INK[name])
        left += 30 + pen.textlength(name, font)
    for name in sorted(shown, key="tumor".__eq__):
        mask = np.asarray(Image.fromarray(masks[name]).resize((width, height), Image.Resampling.NEAREST))
        page.paste(_INK[name], (0, 0), Image.fromarray(_outline(mask != 0)))
    page.putpalette(_PALETTE)
    page.save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


def _without_scan(masks: Mapping[str, Array]) -> Array:
    """Greys for a case that has only masks."""
    return np.max([mask * np.uint8(60 if name == "liver" else 130) for name, mask in masks.items()], axis=0)


def _outline(mask: Array) -> Array:
    wide = np.pad(mask, CONTOUR_PIXELS)
    for _ in range(CONTOUR_PIXELS):
        wide = wide[1:-1, 1:-1] | wide[:-2, 1:-1] | wide[2:, 1:-1] | wide[1:-1, :-2] | wide[1:-1, 2:]
    return wide & ~mask
