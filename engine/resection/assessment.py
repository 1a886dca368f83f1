"""Measure what a surface removes and leaves, and decide whether it is admissible."""

import math
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.height_fields import BEYOND, under_patch
from ...kernels.masks.bits import Bits
from ...kernels.masks.components import Components
from ...storage.grid import corner
from .anatomy import VESSEL_REACH_MM, Anatomy, nearest_mm
from .bezier import Patch, Samples
from .rules import Rules

_SAMPLE_MM = 1.5
_SAMPLES = (48, 320)
"""The fewest and the most samples along a side of a surface."""


class CutFigures(TypedDict):
    """The columns of surfaces.csv that describe the cut. They are None if nothing is cut, or there is no vessel."""

    area_cm2: float
    mean_curvature_per_mm: float | None
    max_curvature_per_mm: float | None
    vessel_exposure_cm2: float | None
    vessel_distance_mm: float | None


class Figures(CutFigures):
    """Every measurement of one surface, as in surfaces.csv."""

    margin_mm: float
    margin_p5_mm: float
    remnant_ml: float
    remnant_percent: float
    resected_ml: float
    tumor_left_ml: float


@dataclass(frozen=True)
class Cut:
    """A surface sampled evenly over its rectangle, and which of the samples are cut."""

    u: Array
    v: Array
    samples: Samples
    is_cut: Array
    """For each sample, whether the surface there separates the removed piece from the rest of the liver."""
    areas_mm2: Array
    """The area that each cut sample stands for."""


@dataclass(frozen=True)
class Resection:
    """The result of cutting along one surface."""

    patch: Patch
    piece: Array
    """The voxels that are removed."""
    remnant: Bits
    """The largest connected part of the liver that is left, without tumour."""
    cut: Cut
    figures: Figures
    flaws: list[str]
    """Why it is not admissible. Empty if it is."""
    is_sound: bool
    """Whether it frees every tumour with its margin, whatever the size of the remnant."""


class Assessor:
    """Call it with a surface to get its `Resection`. Results are cached."""

    def __init__(self, anatomy: Anatomy, rules: Rules) -> None:
        self.anatomy, self.rules, xp = anatomy, rules, anatomy.device.xp
        self._organ = xp.asarray(anatomy.organ)
        self._organ_bits, self._tumour_bits = Bits.of(self._organ), Bits.of(xp.asarray(anatomy.tumour))
        self._box, self._near = anatomy.near_tumour(rules.margin_mm)
        self._far = xp.ones(anatomy.organ.shape, np.uint8)
        self._far[self._box] = xp.asarray(~self._near)
        self._known: dict[Patch, Resection] = {}

    def __call__(self, patch: Patch) -> Resection:
        if patch not in self._known:
            self._known[patch] = self._assess(patch)
        return self._known[patch]

    def _assess(self, patch: Patch) -> Resection:
        anatomy, rules, ml = self.anatomy, self.rules, self.anatomy.grid.voxel_ml
        bits, is_open = self._piece(patch)
        rest = Components.of(_without(self._organ_bits, bits))
        sizes, piece = rest.measure().sizes, to_host(bits.unpack())
        remnant = _without(
            rest.select(np.flatnonzero(sizes == sizes.max())[-1:] if rest.count else sizes[:0]), self._tumour_bits
        )
        healthy, left = _without(self._organ_bits, self._tumour_bits).count(), _without(self._tumour_bits, bits).count()
        margins, cut = patch.distances(anatomy.outline), _cut(anatomy, patch, piece)
        margin, share = _floored(margins.min()), 100 * remnant.count() / max(healthy, 1)
        figures: Figures = {
            "margin_mm": margin,
            "margin_p5_mm": _floored(np.percentile(margins, 5)),
            "remnant_ml": round(remnant.count() * ml, 3),
            "remnant_percent": round(share, 2),
            "resected_ml": round(bits.count() * ml, 3),
            "tumor_left_ml": round(left * ml, 6),
            **_shape(anatomy, cut),
        }
        flaws = []
        if left or margin < 0:
            flaws.append(f"it leaves {left * ml:.3g} mL of tumour" if left else "not all tumour lies under it")
        elif margin < rules.least_margin_mm:
            flaws.append(f"its margin of {margin:g} mm is under {rules.least_margin_mm:g} mm")
        elif self._spares_margin(piece):
            flaws.append("liver within the margin lies beyond its rim")
        if is_open:
            flaws.append("its rim lies in the liver, so the piece is not freed")
        is_sound = not flaws
        if share < rules.min_remnant_percent:
            flaws.append(f"its remnant of {share:.1f}% is under {rules.min_remnant_percent:g}%")
        return Resection(patch, piece, remnant, cut, figures, flaws, is_sound)

    def _piece(self, patch: Patch) -> tuple[Bits, bool]:
        """The removed voxels, and whether they continue past the surface's rim.

        They are the connected parts of the organ under the surface that hold tumour or margin.
        """
        frame, grid = patch.frame, self.anatomy.grid
        into_frame = np.column_stack([frame.axes @ grid.steps, frame.local(grid.origin)])
        sides = under_patch(self._organ, into_frame, frame.half, patch.powers)
        parts = Components.of(Bits.of(sides))
        bits = parts.select(np.flatnonzero(parts.least(self._far, np.zeros(3, int)) == 0) + 1)
        return bits, bool((bits.words & Bits.above(sides, BEYOND - 1).words).any())

    def _spares_margin(self, piece: Array) -> bool:
        """Whether some liver within the margin of a tumour is left in place."""
        spared = self.anatomy.grid.world(Bits.of(self._near & ~piece[self._box]).voxels() + corner(self._box))
        return bool(len(spared)) and self.anatomy.outline_tree.query(spared)[0].min() < self.rules.least_margin_mm


def _without(mask: Bits, other: Bits) -> Bits:
    return Bits(mask.words & ~other.words, mask.width)


def _floored(millimetres: float | np.floating) -> float:
    return math.floor(float(millimetres) * 1000) / 1000


def parts_piece(anatomy: Anatomy, piece: Array, samples: Samples) -> Array:
    """Whether each sample is cut: it lies in the liver, with the removed piece at most a voxel under it."""
    found = anatomy.look_up(anatomy.organ, samples.points)
    points, normals = samples.points[found], samples.normals[found]
    voxel = np.abs(normals @ anatomy.grid.steps).sum(axis=1, keepdims=True)
    found[found.copy()] = np.any([anatomy.look_up(piece, points - normals * voxel * f) for f in (0, 0.5, 1)], axis=0)
    return found


def _cut(anatomy: Anatomy, patch: Patch, piece: Array) -> Cut:
    counts = np.clip(2 * patch.frame.half / _SAMPLE_MM, *_SAMPLES).astype(int)
    u, v = ((2 * np.arange(count) + 1) / count - 1 for count in counts)
    samples = patch.sample(u, v)
    is_cut = parts_piece(anatomy, piece, samples)
    return Cut(u, v, samples, is_cut, samples.stretch[is_cut] * (2 * patch.frame.half / counts).prod())


def _shape(anatomy: Anatomy, cut: Cut) -> CutFigures:
    areas = cut.areas_mm2 / 100
    curvature, exposed, nearest = cut.samples.curvature[cut.is_cut], None, None
    if anatomy.vessel_tree is not None and len(areas):
        points = cut.samples.points[cut.is_cut]
        apart = nearest_mm(anatomy.vessel_tree, points, VESSEL_REACH_MM)
        exposed = round(float(areas[np.isfinite(apart)].sum()), 2)
        nearest = round(
            float((apart if np.isfinite(apart).any() else nearest_mm(anatomy.vessel_tree, points)).min()), 1
        )
    return {
        "area_cm2": round(float(areas.sum()), 2),
        "mean_curvature_per_mm": round(float(np.average(curvature, weights=areas)), 4) if len(areas) else None,
        "max_curvature_per_mm": round(float(curvature.max()), 4) if len(areas) else None,
        "vessel_exposure_cm2": exposed,
        "vessel_distance_mm": nearest,
    }
