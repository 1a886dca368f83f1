"""Find the aorta and the liver on a few slices of a DICOM series, and measure how bright they are."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...storage.dicom.series import Series
from ...storage.grid import Array

PIXEL_MM = 2.0
_SLICE_STEP_MM = 20
_SLICES = (8, 24)
_BODY_HU, _BONE_HU, _ORGAN_HU = -300, 200, (10, 250)
_TRUNK_WIDTH_MM = 220
_AORTA_RADII_MM = (7, 9, 11, 13, 15, 18)
_AORTA_LEFT_MM = (-4, 50)
"""Of the spine."""
_AORTA_AHEAD_MM = (14, 110)
"""Of the back of the spinal canal."""
_VERTEBRA_MM = 35
"""Nearer the canal than this is the vertebra, whose end plates look like an enhanced aorta."""
_DEEPEST_CANAL_MM = 70
_RAYS = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_LEAST_EDGE_HU = 8
_LIVER_CORE_MM = 26
_LEAST_LIVER_MM2 = 1000


class Disc(NamedTuple):
    """The aorta on one slice. Its place is in pixels."""

    row: int
    column: int
    radius_mm: float
    hu: float


@dataclass(frozen=True)
class Enhancement:
    """In HU. A value is None if that part of the body was not found."""

    aorta: float | None = None
    liver: float | None = None
    veins: float | None = None
    """The brightest vessels inside the liver."""

    def __str__(self) -> str:
        found = {"aorta": self.aorta, "liver": self.liver, "liver veins": self.veins}
        values = [f"{name} {hu:.0f} HU" for name, hu in found.items() if hu is not None]
        return ", ".join(["no aorta found"] * (self.aorta is None) + values)


def sample_slices(series: Series) -> list[Array]:
    """A few axial slices with 2 mm pixels, rows running to the back and columns to the left. Only those are decoded."""
    grid, count = series.grid, len(series.frames)
    axes = (grid.steps / grid.spacing)[:2, 1:]  # left and back, along the rows and the columns
    if abs(np.linalg.det(axes)) < 0.9 or np.abs(axes).max(axis=1).min() < 0.9:
        return []
    wanted = int(np.clip(count * grid.spacing[0] / _SLICE_STEP_MM, *_SLICES))
    frames = series.frames[np.unique(((np.arange(wanted) + 0.5) * count / wanted).astype(int))]
    slices = [shrink(plane, grid.spacing[1:]) for plane in series.decode(frames, {})]
    if abs(axes[0, 0]) > abs(axes[0, 1]):
        slices, axes = [plane.T for plane in slices], axes[:, ::-1]
    return [plane[:: int(np.sign(axes[1, 0])), :: int(np.sign(axes[0, 1]))] for plane in slices]


def shrink(plane: Array, spacing: Array) -> Array:
    """Average a slice down to pixels of `PIXEL_MM`, which also removes most of its noise."""
    from PIL import Image

    size = np.maximum(np.round(np.multiply(plane.shape, spacing) / PIXEL_MM), 1).astype(int)
    return np.asarray(Image.fromarray(plane.astype(np.float32)).resize(tuple(size[::-1]), Image.Resampling.BOX))


def measure(slices: list[Array]) -> Enhancement:
    """The aorta is taken beside the liver where there is one, since lower down the psoas muscle looks like it."""
    trunks = [(plane, spine) for plane in slices if (spine := find_spine(plane))]
    livers = [find_liver(plane, *spine) for plane, spine in trunks]
    most = max((int(liver.sum()) for liver in livers), default=0)
    level = [n for n, liver in enumerate(livers) if liver.sum() >= max(most / 4, _LEAST_LIVER_MM2 / PIXEL_MM**2)]
    discs = [find_aorta(trunks[n][0], *trunks[n][1]) for n in (level if len(level) > 1 else range(len(trunks)))]
    aorta = _agreed(discs)
    if not level:
        return Enhancement(aorta)
    liver = np.concatenate([trunks[n][0][livers[n]] for n in level])
    return Enhancement(aorta, *map(float, np.percentile(liver, [50, 99.5])))


def _agreed(discs: list[Disc | None]) -> float | None:
    """The median of the discs that lie over each other and are alike, if they are at least two, and half of all."""

    def is_alike(a: Disc, b: Disc) -> bool:
        is_near = np.hypot(a.row - b.row, a.column - b.column) * PIXEL_MM < 30
        return is_near and abs(a.hu - b.hu) < max(15, 0.2 * max(a.hu, b.hu))

    found = [disc for disc in discs if disc]
    group = max(([other.hu for other in found if is_alike(disc, other)] for disc in found), key=len, default=[])
    return float(np.median(group)) if len(group) >= max(2, len(discs) / 2) else None


def find_spine(plane: Array) -> tuple[int, int] | None:
    """The row of the back's skin, and the column of the spine. None unless the slice is of a whole trunk."""
    from scipy import ndimage

    pieces, count = ndimage.label(ndimage.minimum_filter(plane, 5) > _BODY_HU)  # type: ignore  # without the couch
    if not count:
        return None
    rows, columns = np.nonzero(pieces == np.bincount(pieces.ravel())[1:].argmax() + 1)
    if np.ptp(columns) * PIXEL_MM < _TRUNK_WIDTH_MM:
        return None
    middle = int(np.mean([columns.min(), columns.max()]))
    if not (central := abs(columns - middle) * PIXEL_MM < 20).any():
        return None
    back, reach = int(rows[central].max()) + 2, int(40 / PIXEL_MM)
    bone = plane[max(back - int(90 / PIXEL_MM), 0) : back, middle - reach : middle + reach] > _BONE_HU
    return (back, middle - reach + int(np.median(np.nonzero(bone)[1]))) if bone.sum() * PIXEL_MM**2 > 100 else None


def find_liver(plane: Array, back: int, spine: int) -> Array:
    """A mask of the liver's inside: thick tissue in front and to the right, with far less of the kind on the left."""
    from scipy import ndimage

    smooth = ndimage.uniform_filter(plane, 2)
    is_organ = (smooth > _ORGAN_HU[0]) & (smooth < _ORGAN_HU[1])
    core = ndimage.minimum_filter(is_organ, int(_LIVER_CORE_MM / PIXEL_MM))
    core[max(back - int(50 / PIXEL_MM), 0) :] = False
    aside = int(35 / PIXEL_MM)
    left = core[:, spine + aside :].sum()
    core[:, max(spine - aside, 0) :] = False
    return core & (core.sum() > 1.5 * left)


def _find_canal(plane: Array, back: int, spine: int) -> int:
    """The first row of soft tissue in front of the vertebra's arch. Where that is unclear, a row nearer the skin."""
    rows, reach = np.arange(back, back - int(_DEEPEST_CANAL_MM / PIXEL_MM), -1).clip(0, len(plane) - 1), 7
    band = plane[rows, max(spine - reach, 0) : spine + reach + 1] > _BONE_HU
    arch = int((band.sum(axis=1) >= reach).argmax())
    return int(rows[arch + (plane[rows[arch:], spine] < _BONE_HU / 2).argmax()])


def find_aorta(plane: Array, back: int, spine: int) -> Disc | None:
    """The even disc in front of the spine that stands out most from what surrounds it. A vertebra has a bright rim."""
    canal = _find_canal(plane, back, spine)
    rows = canal - np.arange(*(int(mm / PIXEL_MM) for mm in _AORTA_AHEAD_MM))
    columns = spine + np.arange(*(int(mm / PIXEL_MM) for mm in _AORTA_LEFT_MM))

    def ring(radius_mm: float) -> Array:
        down, across = (np.round(f(_RAYS) * radius_mm / PIXEL_MM).astype(int)[:, None] for f in (np.cos, np.sin))
        y, x = (rows + down).clip(0, plane.shape[0] - 1), (columns + across).clip(0, plane.shape[1] - 1)
        return plane[y[:, :, None], x[:, None, :]]

    is_vertebra = np.hypot(canal - rows[:, None], columns - spine) * PIXEL_MM < _VERTEBRA_MM
    best, disc = float(_LEAST_EDGE_HU), None
    for radius in _AORTA_RADII_MM:
        inside = np.concatenate([ring(radius - 2)[::2], ring(radius / 3)[1::2]])
        hu = inside.mean(axis=0)
        edge = np.clip(hu - np.minimum(ring(radius + 2), ring(radius + 4)), 0, 60).mean(axis=0)
        behind = np.concatenate([ring(radius + gap)[[0, -1, -2, -3, -4]] for gap in (4, 8, 12, 16)]).max(axis=0)
        score = edge * min(1, radius / 9) - inside.std(axis=0) * 150 / np.maximum(hu, 100)
        score[(hu < 20) | (behind < _BONE_HU - 50) | is_vertebra] = 0
        if score.max() > best:
            at = np.unravel_index(score.argmax(), score.shape)
            best, disc = score.max(), Disc(int(rows[at[0]]), int(columns[at[1]]), radius, float(hu[at]))
    return disc
