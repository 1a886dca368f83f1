"""Choose the best surface and two alternatives: group the lesions, refine each group's cut, and assess it exactly."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..assessment import Assessor, Resection, Wedge
from ..bezier import Patch, Patches
from .candidates import Candidate
from .grouping import Screened, choose_groups
from .refine import lift, refine
from .survey import Estimate, Group, Survey

BEST, ALTERNATIVES = "best", ("second", "third")
_REFINED = 8
"""About this many candidates are refined for a surface. Its cuts share them by their costs."""
_FINALISTS, _SPARES = 3, 2
_ALIKE = np.cos(np.radians(25))
_WIDER_MM = 8
_LARGER, _OTHER_SHARE = 1.4, 0.03
"""An alternative should differ from the other surfaces in volume by this factor, and by this share of the liver."""


def propose(assess: Assessor) -> dict[str, Patches]:
    """The surfaces named "best", "second" and "third".

    An alternative is the best one with its largest cut replaced, or else has a single cut in place of several.
    """
    organ, ml = assess.anatomy.organ_bits.count(), assess.anatomy.grid.voxel_ml
    most = ml * (organ - assess.healthy * (assess.rules.min_remnant_percent + 2) / 100)
    survey = Survey(assess.anatomy, assess.supply, most)
    groups, whole = choose_groups(survey, assess.rules.margin_mm)
    costs = np.array([own.candidates[0].estimate.cost for own in groups]) + 1
    counts = np.maximum(_REFINED * costs // costs.sum(), 1).astype(int).tolist()
    wedges = [_best_cut(assess, own, count) for own, count in zip(groups, counts, strict=True)]
    patches = [wedge.patch for wedge in wedges]
    chosen = [_pruned(assess, patches)]
    n = max(range(len(groups)), key=lambda n: wedges[n].piece.count())
    estimates = [own.group.estimate(patch) for own, patch in zip(groups, patches, strict=True)]
    spare, sizes = most - sum(e.lost_ml for e in estimates) + estimates[n].lost_ml, [estimates[n].removed_ml]
    is_single_tried = len(groups) > 1 and (bool(chosen[0].flaws) or _is_allowed(whole.candidates[0].estimate, most))
    bank = list(groups[n].candidates)
    for _ in ALTERNATIVES[is_single_tried:]:
        pool = [candidate for candidate in bank if _is_allowed(candidate.estimate, spare)] or bank[:_REFINED]
        other = max(pool, key=lambda c: min(_contrast(c.estimate.removed_ml, ml, survey.total_ml) for ml in sizes))
        patches[n] = _settled(assess, groups[n].group, _as_it_is(groups[n].group, other)).patch
        chosen.append(_pruned(assess, patches))
        sizes.append(other.estimate.removed_ml)
        bank.remove(other)
    if is_single_tried:
        chosen.append(assess((_best_cut(assess, whole, 2).patch,)))
    if chosen[0].flaws:
        chosen.sort(key=lambda found: (bool(found.flaws), not found.is_sound, -found.functional.count()))
    return {name: found.patches for name, found in zip((BEST, *ALTERNATIVES), chosen, strict=True)}


def _is_allowed(found: Estimate, most_ml: float) -> bool:
    return found.lost_ml <= most_ml and not found.cuts_trunk


def _best_cut(assess: Assessor, screened: Screened, count: int) -> Wedge:
    """Refine `count` varied candidates, and return the cheapest whose exact result is good."""
    group, merit = screened.group, screened.group.survey.merit

    def finalists() -> Iterator[Patch]:
        bank = _varied(screened.candidates, count + _SPARES)
        refined = [refine(candidate.patch(group), group) for candidate in bank[:count]]
        ranked = sorted(((merit(group.estimate(patch)), n) for n, patch in enumerate(refined)))
        yield from (refined[n] for _, n in ranked[:_FINALISTS])
        yield from (refine(candidate.patch(group), group) for candidate in bank[count:])
        yield from _as_it_is(group, bank[0])

    return _settled(assess, group, finalists())


def _as_it_is(group: Group, candidate: Candidate) -> Iterator[Patch]:
    """A candidate with its control points drawn in towards its cut, and then, in case that fails, without."""
    if candidate.curvature:
        yield refine(candidate.patch(group), group, keeps_shape=True)
    yield candidate.patch(group)
    yield candidate.patch(group, _WIDER_MM)


def _settled(assess: Assessor, group: Group, patches: Iterable[Patch]) -> Wedge:
    """Raise each patch to its exact margin, until one frees the lesions and spares the trunks. Else the least bad."""

    def faults(wedge: Wedge) -> tuple[bool, bool]:
        return wedge.is_open or wedge.margins.min() < assess.rules.least_margin_mm, bool(wedge.trunks)

    tried = []
    for patch in patches:
        tried.append(assess.wedge(lift(patch, group.outline, group.margin_mm), group.lesions))
        if not any(faults(tried[-1])):
            break
    return min(tried, key=faults)


def _pruned(assess: Assessor, patches: list[Patch]) -> Resection:
    """The surface without any cut whose lesions another cut takes anyway."""
    found = assess(tuple(patches))
    needed = tuple(w.patch for w, cut in zip(found.wedges, found.cuts, strict=True) if w.lesions and cut.is_cut.any())
    return min(assess(needed or found.patches), found, key=lambda resection: len(resection.flaws))


def _varied(bank: list[Candidate], count: int) -> list[Candidate]:
    """The first few candidates, leaving out any that has the shape and nearly the direction of an earlier one.

    Those with extra depth are left out too, because refining would remove that depth.
    """
    kept: list[Candidate] = []
    for candidate in (candidate for candidate in bank if not candidate.extra_mm):
        alike = (other for other in kept if other.curvature == candidate.curvature)
        if all(candidate.frame.axes[2] @ other.frame.axes[2] <= _ALIKE for other in alike):
            kept.append(candidate)
        if len(kept) == count:
            break
    return kept


def _contrast(ml: float, other: float, total: float) -> float:
    """How different two volumes are: 0 if equal, rising to 1 where they differ enough for an alternative."""
    return min(abs(ml - other) / max((_LARGER - 1) * min(ml, other), _OTHER_SHARE * total, 1e-9), 1)
