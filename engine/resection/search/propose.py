"""Choose the best surface and two alternatives: screen the candidates, refine the best, and assess those exactly."""

from collections.abc import Iterator

import numpy as np

from ..assessment import Assessor, Resection
from ..bezier import Patch
from .candidates import Candidate, Survey, screen, shell_of
from .refine import Refined, lift, refine

BEST, ALTERNATIVES = "best", ("second", "third")
_SHORTLIST, _FINALISTS = 12, 4
_ALIKE = np.cos(np.radians(25))
_LARGER, _OTHER_SHARE = 1.4, 0.03
"""An alternative should differ from the other surfaces in volume by this factor, and by this share of the liver."""


def propose(assess: Assessor) -> dict[str, Patch]:
    """The surfaces named "best", "second" and "third".

    If none is admissible, the best is the one with the largest remnant among those that free every tumour.
    """
    anatomy, margin = assess.anatomy, assess.rules.margin_mm
    survey, shell = Survey.of(anatomy), shell_of(anatomy, margin)
    total = survey.ml.sum()
    healthy = total - np.count_nonzero(anatomy.tumour) * anatomy.grid.voxel_ml
    most = total - healthy * (assess.rules.min_remnant_percent + 2) / 100

    def merit(surface: Candidate | Refined) -> tuple[float, float]:
        return max(surface.removed_ml, most), surface.cost

    def settled(patch: Patch) -> Resection:
        return assess(lift(patch, anatomy.outline, margin))

    def first_good(patches: Iterator[Patch]) -> Resection:
        tried = []
        for _, patch in zip(range(_FINALISTS), patches, strict=False):
            tried.append(settled(patch))
            if not tried[-1].flaws:
                break
        return max(tried, key=lambda found: (not found.flaws, found.is_sound, found.figures["remnant_ml"]))

    bank = sorted(screen(anatomy, survey, shell), key=merit)
    refined = [refine(c.patch(survey, shell), survey, anatomy.outline, margin) for c in _varied(bank)]
    chosen = [first_good(surface.patch for surface in sorted(refined, key=merit))]
    for _ in ALTERNATIVES:
        sizes = [found.figures["resected_ml"] for found in chosen]
        pool = [candidate for candidate in bank if candidate.removed_ml <= most] or _varied(bank)[:_FINALISTS]
        other = max(pool, key=lambda c: min(_contrast(c.removed_ml, size, total) for size in sizes))
        chosen.append(settled(other.patch(survey, shell)))
        bank = [candidate for candidate in bank if candidate is not other]
    if chosen[0].flaws:
        chosen.sort(key=lambda found: bool(found.flaws))
    return {name: found.patch for name, found in zip((BEST, *ALTERNATIVES), chosen, strict=True)}


def _varied(bank: list[Candidate]) -> list[Candidate]:
    """The first few candidates, leaving out any that has the shape and nearly the direction of an earlier one.

    Those with extra depth are left out too, because refining would remove that depth.
    """
    kept: list[Candidate] = []
    for candidate in (candidate for candidate in bank if not candidate.shape[1]):
        if not any(candidate.shape == other.shape and candidate.axes[2] @ other.axes[2] > _ALIKE for other in kept):
            kept.append(candidate)
        if len(kept) == _SHORTLIST:
            break
    return kept


def _contrast(ml: float, other: float, total: float) -> float:
    """How different two volumes are: 0 if equal, rising to 1 where they differ enough for an alternative."""
    return min(abs(ml - other) / max((_LARGER - 1) * min(ml, other), _OTHER_SHARE * total, 1e-9), 1)
