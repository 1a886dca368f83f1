"""A picture of a pair before and after its transform, as overlays and checkerboards, and the verdict in words."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...kernels import sample_image
from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.registration.pyramid import Level
from ...storage.grid import ZYX_TO_LPS, Grid
from ...storage.volume import AIR_HU
from ..volumes.geometry import sampling
from ..volumes.transform import Transform
from .alignment import Alignment
from .inputs import Scans
from .pyramids import FULL, grid_of

PICTURE = "alignment.jpg"
ROUGHLY = "Roughly aligned"
_TILE, _SQUARE, _CAPTION = 256, 32, 22
_GREYS = ((-1000, -200, 250, 1000), (0, 70, 230, 255))
"""From HU to grey, with contrast both in the lungs and in soft tissue."""
_HEADINGS = ("overlay, axial", "overlay, coronal", "checkerboard, axial", "checkerboard, coronal")
_LEGEND = "Overlay: fixed is magenta and moving is green, so grey is a match. Checkerboard: edges should not break."
_CLOSE_DETAIL = 0.75


def verdict(alignment: Alignment) -> str:
    """How well a verified pair is aligned, in one sentence."""
    if not alignment.after or alignment.after.detail is None:  # the replay of a plan in format 1
        return ""
    after, before = alignment.after.detail, alignment.before and alignment.before.detail
    figures = f"details correlate by {after:.2f}" + ("" if before is None else f", from {before:.2f}")
    if alignment.match == "outline":
        return f"Different patients, matched by outline: {figures}"
    if after >= _CLOSE_DETAIL:
        return f"Well aligned: {figures}"
    return f"{ROUGHLY}: {figures}" + ("" if alignment.field else "; try --transform deformable")


def comparison(scans: Scans, transform: Transform) -> bytes:
    """A JPEG of two planes through the part that both scans show, in radiological orientation."""
    fixed, moving = scans.pair.fixed.levels[FULL], scans.pair.moving.levels[FULL]
    planes, font = _planes(scans, transform), ImageFont.load_default(14)
    page = Image.new("RGB", (4 * _TILE, 2 * _TILE + 3 * _CAPTION))
    pen, squares = ImageDraw.Draw(page), (np.indices((_TILE, _TILE)) // _SQUARE).sum(axis=0) % 2 == 1
    still = [_greys(fixed, grid_of(fixed), plane) for plane in planes]
    for row, (when, grid) in enumerate((("Before", grid_of(moving)), ("After", transform.place(grid_of(moving))))):
        pairs = list(zip(still, (_greys(moving, grid, plane) for plane in planes), strict=True))
        tiles = [np.dstack([a, b, a]) for a, b in pairs] + [np.where(squares, b, a) for a, b in pairs]
        for column, (tile, heading) in enumerate(zip(tiles, _HEADINGS, strict=True)):
            left, top = column * _TILE, row * (_TILE + _CAPTION)
            page.paste(Image.fromarray(tile), (left, top + _CAPTION))
            pen.text((left + 4, top + _CAPTION + _TILE // 2), "R", "yellow", font)
            pen.text((left + 4, top + 3), f"{when}: {heading}", "white", font)
    pen.text((4, page.height - _CAPTION + 3), _LEGEND, "silver", font)
    page.save(file := io.BytesIO(), "JPEG", quality=80, subsampling=0)
    return file.getvalue()


def _planes(scans: Scans, transform: Transform) -> list[Grid]:
    """An axial and a coronal plane through the middle of the fixed body, where both scans show it."""
    boxes = np.array([scans.pair.fixed.corners, transform.to_fixed(scans.pair.moving.corners)])
    low, high = boxes[0].min(axis=0), boxes[0].max(axis=0)
    low[2], high[2] = boxes[..., 2].min(axis=1).max(), boxes[..., 2].max(axis=1).min()
    planes = []
    for axes in (ZYX_TO_LPS, ZYX_TO_LPS[:, [1, 0, 2]] * [1, -1, 1]):
        steps = axes * 1.04 * np.abs((high - low) @ axes)[1:].max() / _TILE
        planes.append(Grid.of((1, _TILE, _TILE), steps, (low + high) / 2 - steps[:, 1:].sum(axis=1) * (_TILE - 1) / 2))
    return planes


def _greys(level: Level, grid: Grid, plane: Grid) -> Array:
    hu = to_host(sample_image(level.array, sampling(grid, plane), outside=AIR_HU))[0]
    return np.interp(hu, *_GREYS).astype(np.uint8)
