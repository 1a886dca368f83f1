"""Draw each surface's cuts, and each tree's territories, on slices of the scan in radiological orientation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import imagecodecs
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ....kernels.backend.vocabulary import Array
from ....storage.formats.meshes import Colour
from ....storage.grid import Box, whole, within
from ....storage.zarr.store import colour
from ...liver.review.key_slices import WINDOW_HU
from ...liver.review.meshes import COLOURS
from ...liver.review.pictures import outline, widened
from ..anatomy import Anatomy, Lesion
from ..assessment import Assessor, Resection
from ..inputs import Inputs
from ..supply.layers import FUNCTIONAL, supply_classes, territory_layer
from ..supply.trees import Tree
from .colours import CUT, LOSSES, REMOVED, TUMOUR

_WIDTH, _TALLEST, _CAPTION = 400, 800, 20
_MOST_SLICES = 8
_TINT = 0.4
_AXIAL, _CORONAL = 0, 1


def pictures(inputs: Inputs, assess: Assessor, resections: Mapping[str, Resection]) -> Iterator[tuple[str, bytes]]:
    """The name and JPEG of each picture: a column of slices, the same ones for every surface.

    They are the axial and coronal slices through the largest lesion, and an axial one for each further cut.
    """
    anatomy, trees = assess.anatomy, assess.supply.trees
    firsts = {wedge.lesions[0] for resection in resections.values() for wedge in resection.wedges if wedge.lesions}
    largest, *others = sorted(firsts, key=lambda lesion: lesion.number)
    places = [(_AXIAL, largest), (_CORONAL, largest), *((_AXIAL, lesion) for lesion in others)][:_MOST_SLICES]
    slices = [_Slice(inputs, anatomy, assess.supply.trees, axis, lesion) for axis, lesion in places]
    for name, resection in resections.items():
        yield f"{name}.jpg", _column(f"The {name} surface", [own.with_cut(resection) for own in slices])
    for tree in trees:
        yield (
            f"{territory_layer(tree)}.jpg",
            _column(f"{tree.kind.capitalize()} territories", [own.with_territories(tree) for own in slices[:2]]),
        )


def _column(title: str, tiles: list[Array]) -> bytes:
    ImageDraw.Draw(head := Image.new("RGB", (_WIDTH, _CAPTION), "white")).text((4, 2), title, "black", _font())
    return bytes(imagecodecs.jpeg8_encode(np.vstack([np.asarray(head), *tiles]), level=88, subsampling="444"))


@cache
def _font() -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    return ImageFont.load_default(14)


@dataclass(frozen=True)
class _Slice:
    """One plane through a lesion."""

    inputs: Inputs
    anatomy: Anatomy
    trees: tuple[Tree, ...]
    axis: int
    lesion: Lesion

    def with_cut(self, resection: Resection) -> Array:
        masks = resection.piece, resection.remnant, resection.perfused, resection.drained
        piece, *supply = (mask.crop(self._box) for mask in masks)
        classes, piece, tile = supply_classes(*supply), piece.unpack(), self._background.copy()
        for value in np.unique(classes[classes > FUNCTIONAL]).tolist():
            _paint(tile, self._smooth(classes == value), LOSSES[value][1], _TINT)
        removed, stays = self._smooth(piece), self._smooth(self.anatomy.organ[self._box] > piece)
        _paint(tile, removed, REMOVED, _TINT)
        _paint(tile, outline(removed, 2) & widened(stays, 1), CUT)
        return self._finished(tile)

    def with_territories(self, tree: Tree) -> Array:
        organ, tile = self.anatomy.organ[self._box], self._background.copy()
        numbers = tree.branches[tree.owners[self._box] * organ] * organ
        for number in np.unique(numbers[organ]).tolist():
            _paint(tile, self._smooth(numbers == number), colour(number)[:3], _TINT)
        return self._finished(tile)

    @cached_property
    def _box(self) -> Box:
        box, at = list(whole(self.anatomy.grid.shape)), int(self.lesion.centre[self.axis])
        box[self.axis] = slice(at, at + 1)
        return tuple(box)

    @cached_property
    def _size(self) -> tuple[int, int]:
        height, width = np.delete(self.anatomy.grid.spacing * self.anatomy.grid.shape, self.axis)
        scale = min(_WIDTH / width, _TALLEST / height)
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def _scaled(self, greys: Array) -> Array:
        """A plane of the grid in square pixels, with the head at the top."""
        plane = greys.squeeze(self.axis)[:: -1 if self.axis else 1]
        return np.asarray(Image.fromarray(plane).resize(self._size, Image.Resampling.BILINEAR))

    def _smooth(self, mask: Array) -> Array:
        return self._scaled(mask * np.uint8(255)) > 127

    @cached_property
    def _background(self) -> Image.Image:
        if self.inputs.scan is None:
            greys = self.anatomy.organ[self._box] * np.uint8(85)
        else:
            hu = np.nan_to_num(self.inputs.scan[within(self.inputs.box, self._box)])
            greys = np.interp(hu, WINDOW_HU, (0, 255)).astype(np.uint8)
        return Image.fromarray(self._scaled(greys)).convert("RGB")

    @cached_property
    def _contours(self) -> list[tuple[Array, Colour]]:
        vessels = {name: mask[self._box] for name, mask in self.anatomy.vessels.items()}
        if len(self.trees) == 2:
            vessels = {tree.kind: self._section(tree) for tree in self.trees}
        lines = [(outline(self._smooth(mask), 1), COLOURS[name]) for name, mask in vessels.items()]
        return [*lines, (outline(self._smooth(self.anatomy.tumour[self._box]), 2), TUMOUR)]

    def _section(self, tree: Tree) -> Array:
        plane, at = np.zeros_like(self.anatomy.organ[self._box]), self._box[self.axis].start
        plane[tuple((tree.voxels[tree.voxels[:, self.axis] == at] - np.eye(3, dtype=int)[self.axis] * at).T)] = True
        return plane

    @cached_property
    def _lettering(self) -> Image.Image:
        """A mask of the caption and of the letters for right and left."""
        (width, height), pen = self._size, ImageDraw.Draw(page := Image.new("L", (_WIDTH, self._size[1] + _CAPTION)))
        level = self.anatomy.grid.world(self.lesion.centre)[0, 2 - self.axis]
        caption = f"{('Axial, S', 'Coronal, P')[self.axis]} {level:.0f} mm, through lesion {self.lesion.number}"
        pen.text((4, _CAPTION / 2), caption + ", no scan" * (self.inputs.scan is None), 255, _font(), "lm")
        for letter, x in (("R", 8), ("L", width - 8)):
            pen.text((x, _CAPTION + height / 2), letter, 255, _font(), "mm")
        return page

    def _finished(self, tile: Image.Image) -> Array:
        for where, ink in self._contours:
            _paint(tile, where, ink)
        (page := Image.new("RGB", self._lettering.size)).paste(tile, (0, _CAPTION))
        middle = _CAPTION + tile.height // 2
        for left, top, right, bottom in ((0, 0, _WIDTH, _CAPTION), (0, middle - 10, _WIDTH, middle + 10)):
            page.paste((255, 255, 255), (left, top, right, bottom), self._lettering.crop((left, top, right, bottom)))
        return np.asarray(page)


def _paint(tile: Image.Image, where: Array, ink: Colour, opacity: float = 1) -> None:
    mask = Image.fromarray(where * np.uint8(255 * opacity) if opacity < 1 else where)
    if box := mask.getbbox():
        tile.paste(tuple(ink), box, mask.crop(box))
