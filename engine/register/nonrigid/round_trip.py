"""Test an affine or deformable transform against a fresh one in the reverse direction."""

from dataclasses import dataclass

import numpy as np

from ....kernels.backend.vocabulary import Array
from ...volumes.transform import Transform
from .. import evidence
from ..poses import shift
from ..pyramids import FULL, Pair
from .refine import affine, deformable

MOST_VOXELS = {"detail": (0.3, 1.0), "outline": (1.5, 4.0)}
"""For each kind of match, the largest median and 90th percentile of the error over the body, in coarse voxels.

Real pairs of one patient stay under 0.2 and 0.7, and those of two patients start at 0.7 and 1.9.
"""
_POINTS, _SEED = 20_000, 11
_NUDGE_VOXELS = 0.25
"""The reverse direction starts this far off, which exposes a result that merely repeats its start."""
_DISPUTED_VOXELS, _LEAST_DISPUTED, _MOST_BEHIND = 0.5, 0.02, 0.3


@dataclass(frozen=True)
class RoundTrip:
    """How far points of the body end from where they began, after going to the moving scan and back."""

    median_mm: float
    tenth_mm: float
    """A tenth of the body ends further off than this."""
    disputed: float
    """The share of the body that ends over half a coarse voxel off."""
    behind: float
    """By how much the details of that part correlate better under the reverse transform."""
    coarse_mm: float
    match: str

    @staticmethod
    def of(pair: Pair, rigid: Array, transform: Transform, match: str = "detail") -> "RoundTrip":
        """`transform` was refined from the pose `rigid`. A rough reverse field may clear it, but not condemn it."""
        trip = RoundTrip._measure(pair, rigid, transform, match, rough=True)
        return (
            RoundTrip._measure(pair, rigid, transform, match, rough=False) if trip.fault and transform.field else trip
        )

    @staticmethod
    def _measure(pair: Pair, rigid: Array, transform: Transform, match: str, rough: bool) -> "RoundTrip":
        start = np.linalg.inv(rigid @ shift(np.full(3, _NUDGE_VOXELS * pair.coarse_mm)))
        back = deformable(pair.reversed(), start, rough) if transform.field else affine(pair.reversed(), start)
        places = pair.sample(FULL, transform.matrix, _POINTS, _SEED).points.places
        if not len(places):
            return RoundTrip(np.inf, np.inf, 1, 0, pair.coarse_mm, match)
        errors = np.linalg.norm(back.to_moving(transform.to_moving(places)) - places, axis=1)
        is_disputed, behind = errors > _DISPUTED_VOXELS * pair.coarse_mm, 0.0
        if is_disputed.mean() >= _LEAST_DISPUTED:
            some = places[is_disputed][:: is_disputed.sum() // 500 + 1]
            behind = evidence.detail_at(pair, some, back.to_fixed) - evidence.detail_at(pair, some, transform.to_moving)
        median, tenth = np.percentile(errors, [50, 90]).tolist()
        return RoundTrip(median, tenth, float(is_disputed.mean()), behind, pair.coarse_mm, match)

    @property
    def fault(self) -> str | None:
        """Why the two directions cannot be said to agree, or None if they do."""
        errors = {"half": self.median_mm, "a tenth": self.tenth_mm}
        for (share, error), voxels in zip(errors.items(), MOST_VOXELS[self.match], strict=True):
            if error > (most := voxels * self.coarse_mm):
                found = f"by over {error:.1f} mm in {share} of the body"
                return f"the reverse direction disagrees {found}, and {most:.1f} mm is allowed"
        if self.behind > _MOST_BEHIND:
            return f"the reverse direction disagrees in {self.disputed:.0%} of the body, and fits much better there"
        return None
