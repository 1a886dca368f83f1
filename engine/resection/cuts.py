"""The part of a patch that is cut through liver, and its area, curvature and nearness to vessels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from .anatomy import VESSEL_REACH_MM, Anatomy, nearest_mm
from .bezier import Patch, Samples

_SAMPLE_MM = 1.5
_SAMPLES = (48, 320)
"""The fewest and the most samples along a side of a patch."""


class CutFigures(TypedDict):
    """The columns of surfaces.csv that describe the cuts. They are None if nothing is cut, or there is no vessel."""

    area_cm2: float
    mean_curvature_per_mm: float | None
    max_curvature_per_mm: float | None
    vessel_exposure_cm2: float | None
    vessel_distance_mm: float | None


@dataclass(frozen=True)
class Cut:
    """A patch sampled evenly over its rectangle, and which of the samples are cut."""

    patch: Patch
    tissue: Bits
    """The organ, without what the surface's other cuts remove."""
    piece: Bits
    u: Array
    v: Array
    samples: Samples
    is_cut: Array
    """For each sample, whether the patch there separates its piece from liver that stays."""
    areas_mm2: Array
    """The area that each cut sample stands for."""

    @staticmethod
    def of(anatomy: Anatomy, patch: Patch, piece: Bits, tissue: Bits) -> "Cut":
        counts = np.clip(2 * patch.frame.half / _SAMPLE_MM, *_SAMPLES).astype(int)
        u, v = ((2 * np.arange(count) + 1) / count - 1 for count in counts)
        samples = patch.sample(u, v)
        is_cut = parts_piece(anatomy, tissue, piece, samples)
        areas = samples.stretch[is_cut] * (2 * patch.frame.half / counts).prod()
        return Cut(patch, tissue, piece, u, v, samples, is_cut, areas)

    @property
    def points(self) -> Array:
        """The cut samples, in LPS."""
        return self.samples.points[self.is_cut]


def parts_piece(anatomy: Anatomy, tissue: Bits, piece: Bits, samples: Samples) -> Array:
    """Whether each sample is cut: it lies in the tissue, with the removed piece at most a voxel under it."""
    found = anatomy.look_up(tissue, samples.points)
    points, normals = samples.points[found], samples.normals[found]
    voxel = np.abs(normals @ anatomy.grid.steps).sum(axis=1, keepdims=True)
    found[found.copy()] = np.any([anatomy.look_up(piece, points - normals * voxel * f) for f in (0, 0.5, 1)], axis=0)
    return found


def cut_figures(anatomy: Anatomy, cuts: Sequence[Cut]) -> CutFigures:
    areas = np.concatenate([cut.areas_mm2 for cut in cuts]) / 100
    curvature, exposed, nearest = np.concatenate([cut.samples.curvature[cut.is_cut] for cut in cuts]), None, None
    if anatomy.vessel_tree is not None and len(areas):
        points = np.vstack([cut.points for cut in cuts])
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
