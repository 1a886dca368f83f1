"""Draw an axial slice as a PNG in radiological orientation: anterior up, and the patient's right on the left."""

import io
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ....kernels.backend.vocabulary import Array
from ....storage.grid import Box, Grid, corner, shape_of, whole
from .key_slices import windowed
from .meshes import COLOURS

AXES, AXES_COLOUR = "axes", (60, 255, 110)
"""The name and colour of a lesion's long and short axes."""
GREYS = 255 - len(COLOURS)
"""The number of greys in the palette. The entries after them are in `INKS`."""
INKS = {name: GREYS + n for n, name in enumerate([*COLOURS, AXES])}
LEGEND_HEIGHT, CONTOUR_PIXELS = 44, 2
_WIDTH, _LARGEST, _INSET = 512, 2048, 104
_WHITE = GREYS - 1
_GREY_RAMP = np.linspace(0, 255, GREYS).round().astype(int).repeat(3).tolist()
_PALETTE = [*_GREY_RAMP, *sum(COLOURS.values(), ()), *AXES_COLOUR]
_MOST_NUMBERS = 40
_LEAST_FIELD_MM, _FIELD_IN_DIAMETERS = 110, 2


@dataclass(frozen=True)
class Slice:
    """One whole axial slice of `grid`."""

    hu: Array | None
    masks: Mapping[str, Array]
    lesions: Array
    """The number of each pixel's lesion."""
    grid: Grid


def field_of_view(grid: Grid, axes: Array | None = None) -> Box:
    """The rows and columns that a picture shows: all, or a square around a lesion's axes."""
    if axes is None:
        return whole(grid.shape[1:])
    side_mm = max(_LEAST_FIELD_MM, _FIELD_IN_DIAMETERS * float(np.linalg.norm((axes[0] - axes[1]) * grid.spacing[1:])))
    sides = np.minimum(np.ceil(side_mm / grid.spacing[1:]), grid.shape[1:]).astype(int)
    starts = np.clip(np.rint(axes[:2].mean(axis=0) - sides / 2).astype(int), 0, grid.shape[1:] - sides)
    return tuple(map(slice, starts.tolist(), (starts + sides).tolist()))


def picture_shape(grid: Grid, field: Box) -> list[int]:
    """The height and width in pixels of a field in its picture. Pixels are square, and it lies at the top left."""
    extent = grid.spacing[1:] * shape_of(field)
    pixel_mm = np.clip(grid.spacing[1:].min(), extent.max() / _LARGEST, extent.max() / _WIDTH)
    return np.maximum(np.rint(extent / pixel_mm), 1).astype(int).tolist()


def draw(shown: Slice, caption: str, axes: Array | None = None) -> bytes:
    """A PNG of one slice with its contours, lesion numbers, legend and caption. A contour runs just outside its mask.

    With the `axes` of a lesion, it is a close view with those drawn, and an inset shows where it is in the slice.
    """
    field, grey = field_of_view(shown.grid, axes), _greys(shown)
    height, width = size = picture_shape(shown.grid, field)
    zoom, lesions = np.divide(size, shape_of(field)), shown.lesions[field]
    masks = {name: shown.masks[name][field] for name in COLOURS if name in shown.masks}
    masks = {name: mask for name, mask in masks.items() if mask.any()}
    page = Image.new("L", (max(width, _WIDTH), height + LEGEND_HEIGHT))
    page.paste(Image.fromarray(grey[field]).resize((width, height), Image.Resampling.BILINEAR))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(15)

    def write(text: str, x: float, y: float, anchor: str = "mm") -> None:
        pen.text((x, y), text, _WHITE, font, anchor, stroke_width=2 * (y < height), stroke_fill=0)

    for letter, x, y in (("R", 10, height / 2), ("L", width - 10, height / 2), ("A", width / 2, 11)):
        write(letter, x, y)
    for number in np.unique(lesions[lesions > 0])[:_MOST_NUMBERS].tolist():
        rows, columns = np.nonzero(lesions == number)
        write(str(number), (columns[rows == rows[0]].mean() + 0.5) * zoom[1], max(rows[0] * zoom[0] - 13, 8))
    write(caption, 8, height + 32, "lm")
    left = 8
    for name in [*masks, *[AXES] * (axes is not None)]:
        write(name, left + 16, height + 13, "lm")
        pen.rectangle((left, height + 8, left + 10, height + 18), INKS[name])
        left += 30 + pen.textlength(name, font)
    for name in sorted(masks, key="tumor".__eq__):
        mask = np.asarray(Image.fromarray(masks[name]).resize((width, height), Image.Resampling.NEAREST))
        page.paste(INKS[name], (0, 0), Image.fromarray(outline(mask != 0, CONTOUR_PIXELS)))
    if axes is not None:
        if grey[field].shape != grey.shape and min(size) > 4 * _INSET:
            inset = _inset(grey, shown.grid, field)
            is_low = axes[:2, 0].mean() > (field[0].start + field[0].stop) / 2 + 2
            page.paste(inset, (width - inset.width, 0 if is_low else height - inset.height))
        ends = ((axes - corner(field) + 0.5) * zoom - 0.5)[:, ::-1].round().reshape(2, 4).tolist()
        for line, thickness in zip(ends, (2, 1), strict=True):
            pen.line(line, INKS[AXES], thickness)
    page.putpalette(_PALETTE)
    page.save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


def _inset(grey: Array, grid: Grid, field: Box) -> Image.Image:
    """The whole slice in small, with a frame around `field`."""
    extent = grid.spacing[1:] * grey.shape
    height, width = size = np.maximum(np.rint(_INSET * extent / extent.max()), 1).astype(int).tolist()
    inset = Image.fromarray(grey).resize((width, height), Image.Resampling.BOX)
    frame = np.array([corner(field), corner(field) + shape_of(field) - 1]) * size // grey.shape
    pen = ImageDraw.Draw(inset)
    pen.rectangle(frame[:, ::-1].ravel().tolist(), outline=_WHITE)
    pen.rectangle((0, 0, width - 1, height - 1), outline=GREYS // 3)
    return inset


def _greys(shown: Slice) -> Array:
    """The windowed scan or, in a case without one, its masks."""
    if shown.hu is not None:
        return windowed(shown.hu, GREYS)
    return np.max([mask * np.uint8(60 if name == "liver" else 130) for name, mask in shown.masks.items()], axis=0)


def widened(mask: Array, pixels: int) -> Array:
    """A 2D mask, grown by this many steps up, down, left or right."""
    wide = np.pad(mask, pixels)
    for _ in range(pixels):
        wide = wide[1:-1, 1:-1] | wide[:-2, 1:-1] | wide[2:, 1:-1] | wide[1:-1, :-2] | wide[1:-1, 2:]
    return wide


def outline(mask: Array, pixels: int) -> Array:
    """A line this many pixels wide, just outside a 2D mask."""
    return widened(mask, pixels) & ~mask
