"""Draw the regions of a DICOM RTSTRUCT on a scan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...grid import Grid
from ...volume import Volume
from ...zarr.spill import allocate
from ..headers.tags import Tags
from .objects import filled_contours, instances_in
from .planes import Drawing, by_reference, displaced, is_beyond, on_slices, referred_slice
from .polygons import Polygon, fill, snap

_NEAR_MM = 10.5


class _Contour(NamedTuple):
    level: float
    """As a slice index."""
    referred: int | None
    polygon: Polygon


class StructureSet:
    """The contours of some regions, in a scan's indices. `slices` has the scan's slice for each instance key."""

    def __init__(self, tags: Tags, wanted: Iterable[int], image: Grid, slices: Mapping[int, int]) -> None:
        if tags.is_cut_short:
            raise EOFError
        self._image, self._slices, self._sets = image, slices, tags.items("ROIContourSequence")
        self._contours = {at: list(self._read(self._sets[at])) for at in wanted}
        self._referred = by_reference((c.level, c.referred) for own in self._contours.values() for c in own)

    def _read(self, contour_set: Tags) -> Iterator[_Contour]:
        for contour in filled_contours(contour_set):
            if values := contour.numbers("ContourData"):
                points = self._image.index(np.reshape(values, (-1, 3)))
                referred = referred_slice(instances_in(contour.items("ContourImageSequence")), self._slices)
                polygon = Polygon(points[:, 1:], "XOR" in contour.text("ContourGeometricType"))
                yield _Contour(round(float(points[:, 0].mean()), 1), referred, polygon)

    def drawing(self, at: int, is_own: bool) -> Drawing:
        """`is_own` says that the region was drawn on this scan, and not on another in the same space."""
        contours, image = self._contours[at], self._image
        planes: dict[float, list[Polygon]] = defaultdict(list)
        for contour, polygon in zip(contours, snap([c.polygon for c in contours], image.spacing[1:]), strict=True):
            planes[self._referred.get(contour.level, contour.level)].append(polygon)
        levels, step = np.array(list(planes)), _usual_step(planes, image, is_own)
        chosen = {k: planes[levels[n]] for k, n in on_slices(levels, max(0.5, step / 2), image).items()}
        doubts = displaced([contour.level for contour in contours], self._referred, image)
        if is_own and step > 1.5:
            doubts += (f"its contours are {step:.0f} slices apart, and the slices between took the nearest one",)
        if "OPEN" in "".join(c.text("ContourGeometricType") for c in self._sets[at].items("ContourSequence")):
            doubts += ("some of its contours are open lines, and were left out",)
        return Drawing(partial(_draw, chosen, image), len(levels), int(is_beyond(levels, image).sum()), doubts)


def _draw(chosen: dict[int, list[Polygon]], image: Grid) -> Volume:
    out = allocate(image.shape, np.uint8)
    for k, polygons in chosen.items():
        out[k : k + 1] = fill(polygons, image.shape[1:])[None]
    return Volume(out, image)


def _usual_step(planes: dict[float, list[Polygon]], image: Grid, is_own: bool) -> float:
    """The step in slices between contours that skip slices evenly, as those drawn on a coarser series do; or else 1.

    On their own series, contours that skip slices are one piece only if they are near and lie over each other.
    """
    gaps = np.diff(levels := sorted(planes))
    if len(gaps) < 3 or np.median(gaps) > 1.2 * gaps.min():
        return 1.0
    outlines = [np.concatenate([polygon.points for polygon in planes[level]]) for level in levels]
    stacked = [(a.min(0) <= b.max(0)).all() and (b.min(0) <= a.max(0)).all() for a, b in pairwise(outlines)]
    is_one_piece = np.mean(stacked) > 0.5 and gaps.min() * image.spacing[0] <= _NEAR_MM
    return float(gaps.min()) if is_one_piece or not is_own else 1.0
