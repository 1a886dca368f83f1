"""Choose which lesions share a cut."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist

from ....kernels.backend.vocabulary import Array
from ..anatomy import Lesion
from ..edits import MOST_CUTS
from .candidates import Candidate, screen
from .survey import Estimate, Group, Survey, estimate

_CUT_ML = 5.0
"""One more cut costs as much as losing this much liver."""


@dataclass(frozen=True, eq=False)
class Screened:
    """A group with its candidates, the best first."""

    group: Group
    candidates: list[Candidate]
    lost: Array
    """How much of each point of the survey's overall sample the best one loses."""

    @staticmethod
    def of(survey: Survey, lesions: Sequence[Lesion], margin_mm: float) -> "Screened":
        group = Group(survey, tuple(sorted(lesions, key=lambda lesion: lesion.number)), margin_mm)
        best, *_ = candidates = screen(group)
        return Screened(group, candidates, estimate(survey.overall, [best.frame], best.powers[None])[1])


def choose_groups(survey: Survey, margin_mm: float) -> tuple[list[Screened], Screened]:
    """The cheapest grouping that was found, in the order of the largest lesions, and the group of all lesions.

    Lesions are clustered by the gaps between them. From the closest upwards, each cluster takes one cut if that is
    cheaper than the best cuts of its two halves.
    """
    clusters = _closest_together(survey.anatomy.lesions)
    wholes = [Screened.of(survey, lesions, margin_mm) for lesions in clusters]
    best = [[whole] for whole in wholes]
    for first, second in _merges(clusters)[:, :2].astype(int) if len(clusters) > 1 else ():
        wholes.append(Screened.of(survey, wholes[first].group.lesions + wholes[second].group.lesions, margin_mm))
        best.append(
            min([wholes[-1]], best[first] + best[second], key=lambda groups: survey.merit(_together(survey, groups)))
        )
    return sorted(best[-1], key=lambda own: own.group.lesions[0].number), wholes[-1]


def _together(survey: Survey, groups: list[Screened]) -> Estimate:
    """Of the best cut of each group. Liver that several of them lose counts once."""
    lost, found = np.array([own.lost for own in groups]), [own.candidates[0].estimate for own in groups]
    twice = float((lost.sum(axis=0) - lost.max(axis=0)) @ survey.overall.ml)
    removed, lost_ml, cost = np.sum([(own.removed_ml, own.lost_ml, own.cost + _CUT_ML) for own in found], axis=0)
    return Estimate(removed, lost_ml - twice, cost - twice, any(own.cuts_trunk for own in found))


def _closest_together(lesions: list[Lesion]) -> list[list[Lesion]]:
    """Each lesion alone, or if there are more than `MOST_CUTS`, that many clusters."""
    if len(lesions) <= MOST_CUTS:
        return [[lesion] for lesion in lesions]
    centres = np.array([lesion.outline.mean(axis=0) for lesion in lesions])
    numbers = hierarchy.fcluster(hierarchy.linkage(centres, "complete"), MOST_CUTS, "maxclust")
    return [[lesions[n] for n in np.flatnonzero(numbers == number)] for number in np.unique(numbers)]


def _merges(clusters: list[list[Lesion]]) -> Array:
    """SciPy's linkage, by the gaps between balls around the clusters."""
    outlines = [np.vstack([lesion.outline for lesion in lesions]) for lesions in clusters]
    centres = np.array([outline.mean(axis=0) for outline in outlines])
    radii = np.array([np.linalg.norm(a - b, axis=1).mean() for a, b in zip(outlines, centres, strict=True)])
    gaps = pdist(centres) - (radii + radii[:, None])[np.triu_indices(len(radii), 1)]
    return hierarchy.linkage(gaps - gaps.min(), "average")
