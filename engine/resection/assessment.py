"""Measure what a surface removes, leaves and disconnects, and decide whether it is admissible."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...kernels.height_fields import BEYOND
from ...kernels.masks.bits import Bits
from ...kernels.masks.components import Components
from ...storage.grid import corner
from .anatomy import Anatomy, Lesion, has_bits, nearest_mm, without
from .bezier import Patch, Patches
from .cuts import Cut, CutFigures, cut_figures
from .edits import MOST_CUTS
from .rules import Rules
from .supply.roots import HEPATIC, PORTAL
from .supply.trees import Supply

_PROBES = 64
"""The points of a lesion's outline by which a patch that does not cover it is ruled out."""


class Figures(CutFigures):
    """Every measurement of one surface, as in surfaces.csv. What the vessel masks cannot tell is None."""

    cuts: int
    margin_mm: float
    margin_p5_mm: float
    remnant_ml: float
    remnant_percent: float
    perfused_remnant_ml: float | None
    drained_remnant_ml: float | None
    functional_remnant_ml: float | None
    functional_remnant_percent: float | None
    resected_ml: float
    tumor_left_ml: float
    fragments_left: int


@dataclass(frozen=True)
class Wedge:
    """What one patch removes for its group of lesions."""

    patch: Patch
    lesions: tuple[Lesion, ...]
    piece: Bits
    """The connected parts of the organ under the patch that hold those lesions or their margin."""
    is_open: bool
    """Whether the piece continues past the patch's rim."""
    margins: Array
    """The signed distance of each point of the lesions' outlines."""
    trunks: tuple[str, ...]
    """The vessels that it cuts and must not."""

    @property
    def margin_mm(self) -> float | None:
        return _floored(self.margins.min()) if self.lesions else None


@dataclass(frozen=True)
class Resection:
    """The result of making every cut of one surface. Its masks are on the host."""

    wedges: list[Wedge]
    cuts: list[Cut]
    piece: Bits
    """The voxels that are removed."""
    remnant: Bits
    """The largest connected part of the liver that is left, without tumour."""
    severed: list[Array]
    """For each tree, which of its voxels are removed or cut off from their root."""
    perfused: Bits
    drained: Bits
    """The parts of the remnant that keep their inflow and their outflow. All of it, where that is unchecked."""
    figures: Figures
    flaws: list[str]
    """Why it is not admissible. Empty if it is."""
    is_sound: bool
    """Whether it frees every lesion with its margin, whatever it does to the rest of the liver."""

    @property
    def patches(self) -> Patches:
        return tuple(wedge.patch for wedge in self.wedges)

    @property
    def functional(self) -> Bits:
        return Bits(self.perfused.words & self.drained.words, self.remnant.width)


class Assessor:
    """Call it with a surface's patches to get their `Resection`.

    Recent results are kept, so after one patch has moved, only that one is measured again.
    """

    def __init__(self, anatomy: Anatomy, rules: Rules, supply: Supply) -> None:
        self.anatomy, self.rules, self.supply = anatomy, rules, supply
        self.healthy = without(anatomy.organ_bits, anatomy.tumour_bits).count()
        """The number of liver voxels that are not tumour."""
        self._organ = anatomy.device.xp.asarray(anatomy.organ)
        self._near = {lesion: lesion.surroundings(rules.margin_mm) for lesion in anatomy.lesions}
        self._probes = np.array(
            [np.resize(a.outline[:: len(a.outline) // _PROBES + 1], (_PROBES, 3)) for a in self._near]
        )
        self._margins = lru_cache(4 * MOST_CUTS + len(self._near))(lambda patch, a: patch.distances(a.outline))
        self.wedge = lru_cache(2 * MOST_CUTS)(self._wedge)
        self._resection = lru_cache(8)(self._assess)

    def __call__(self, patches: Patches) -> Resection:
        return self._resection(patches)

    def _assess(self, patches: Patches) -> Resection:
        anatomy, ml, trees = self.anatomy, self.anatomy.grid.voxel_ml, self.supply.trees
        wedges = list(map(self.wedge, patches, self._groups(patches)))
        piece = Bits.union([wedge.piece for wedge in wedges])
        rest = Components.of(without(anatomy.organ_bits, piece))
        sizes = rest.measure().sizes
        largest = np.flatnonzero(sizes == sizes.max())[-1:] if rest.count else sizes[:0]
        remnant, severed = without(rest.select(largest), anatomy.tumour_bits), [tree.severed(piece) for tree in trees]
        served = {tree.kind: tree.served(remnant, own) for tree, own in zip(trees, severed, strict=True)}
        perfused, drained = (next((served[k] for k in served if k != other), None) for other in (HEPATIC, PORTAL))
        functional = without(perfused or remnant, without(remnant, drained or remnant))
        left = without(anatomy.tumour_bits, piece).count() - int((~has_bits(piece, anatomy.fragments.voxels)).sum())
        margins, cuts = np.concatenate([wedge.margins for wedge in wedges]), self._cuts(wedges)
        share = 100 * functional.count() / max(self.healthy, 1)

        def volume(mask: Bits | None) -> float | None:
            return mask and round(mask.count() * ml, 3)

        figures: Figures = {
            "cuts": len(patches),
            "margin_mm": _floored(margins.min()),
            "margin_p5_mm": _floored(np.percentile(margins, 5)),
            "remnant_ml": round(remnant.count() * ml, 3),
            "remnant_percent": round(100 * remnant.count() / max(self.healthy, 1), 2),
            "perfused_remnant_ml": volume(perfused),
            "drained_remnant_ml": volume(drained),
            "functional_remnant_ml": volume(functional if trees else None),
            "functional_remnant_percent": round(share, 2) if trees else None,
            "resected_ml": round(piece.count() * ml, 3),
            "tumor_left_ml": round(left * ml, 6),
            "fragments_left": int(anatomy.fragments.left_by(piece).sum()),
            **cut_figures(anatomy, cuts),
        }
        flaws = self._flaws_in_removal(wedges, piece, figures)
        is_sound = not flaws
        flaws += [f"it cuts the {trunk}" for trunk in dict.fromkeys(t for wedge in wedges for t in wedge.trunks)]
        if share < (least := self.rules.min_remnant_percent):
            flaws.append(
                f"its {'functional ' * bool(trees)}remnant of {math.floor(10 * share) / 10}% is under {least:g}%"
            )
        flows = perfused or remnant, drained or remnant
        return Resection(wedges, cuts, piece, remnant, severed, *flows, figures, flaws, is_sound)

    def _flaws_in_removal(self, wedges: list[Wedge], piece: Bits, figures: Figures) -> list[str]:
        flaws, margin, left = [], figures["margin_mm"], figures["tumor_left_ml"]
        if left or margin < 0:
            flaws.append(f"it leaves {left:.3g} mL of tumour" if left else "not all tumour lies under it")
        elif margin < self.rules.least_margin_mm:
            flaws.append(f"its margin of {margin:g} mm is under {self.rules.least_margin_mm:g} mm")
        elif self._spares_margin(piece):
            flaws.append("liver within the margin lies beyond its rim")
        if any(wedge.is_open for wedge in wedges):
            flaws.append("its rim lies in the liver, so the piece is not freed")
        return flaws

    def _groups(self, patches: Patches) -> list[tuple[Lesion, ...]]:
        """The lesions of each patch. A lesion goes to the tightest one that keeps its margin, or else to the best."""
        if len(patches) == 1:
            return [tuple(self._near)]
        rough = [patch.distances(self._probes.reshape(-1, 3)).reshape(-1, _PROBES).min(axis=1) for patch in patches]
        groups: list[list[Lesion]] = [[] for _ in patches]
        for lesion, bounds in zip(self._near, np.transpose(rough), strict=True):
            tried = np.flatnonzero((bounds > 0) | (bounds == bounds.max())).tolist()
            margins = {n: float(self._margins(patches[n], lesion).min()) for n in tried}
            kept = {n: margin for n, margin in margins.items() if margin >= self.rules.least_margin_mm}
            groups[min(kept, key=kept.__getitem__) if kept else max(margins, key=margins.__getitem__)].append(lesion)
        return list(map(tuple, groups))

    def _wedge(self, patch: Patch, lesions: tuple[Lesion, ...]) -> Wedge:
        sides = patch.sides(self._organ, self.anatomy.grid)
        parts, far = Components.of(Bits.of(sides).on_host()), np.ones(sides.shape, np.uint8)
        for box, near in map(self._near.__getitem__, lesions):
            far[box] &= ~near
        piece = parts.select(np.flatnonzero(parts.least(far, np.zeros(3, int)) == 0) + 1)
        is_open = bool((piece.words & Bits.above(sides, BEYOND - 1).on_host().words).any())
        margins = np.concatenate([np.zeros(0, np.float32), *(self._margins(patch, lesion) for lesion in lesions)])
        trunks = (tree.trunk_name for tree in self.supply.trees if tree.removed(piece)[tree.trunk].any())
        return Wedge(patch, lesions, piece, is_open, margins, tuple(trunks))

    def _cuts(self, wedges: Sequence[Wedge]) -> list[Cut]:
        cuts, organ = [], self.anatomy.organ_bits
        for wedge in wedges:
            others = [other.piece for other in wedges if other is not wedge]
            tissue = without(organ, Bits.union(others)) if others else organ
            cuts.append(Cut.of(self.anatomy, wedge.patch, wedge.piece, tissue))
        return cuts

    def _spares_margin(self, piece: Bits) -> bool:
        """Whether some liver within the margin of a lesion is left in place."""
        rest, least = without(self.anatomy.organ_bits, piece), self.rules.least_margin_mm
        spared = [Bits.of(near & rest.crop(box).unpack()).voxels() + corner(box) for box, near in self._near.values()]
        points = self.anatomy.grid.world(np.vstack(spared))
        return bool(len(points)) and bool(nearest_mm(self.anatomy.outline_tree, points, least + 1).min() < least)


def _floored(millimetres: float | np.floating) -> float:
    return math.floor(float(millimetres) * 1000) / 1000
