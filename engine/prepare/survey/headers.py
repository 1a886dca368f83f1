"""What the scans' headers tell, before any voxel is read."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ....storage.cases import Case, Dataset, Scan
from ....storage.errors import CaseError
from ....storage.files import digest
from ...outcome import Outcome
from ...policy.series import candidates, chosen
from ..inputs import geometry_facts
from ..kind import Prepare
from ..recipe import Profile
from ..spacing import Spacing

SAMPLE_CASES = 40
"""A survey reads this many training cases. The mean is then known to a sixth of its spread between cases."""


@dataclass(frozen=True)
class Preview:
    """What the headers say, before any voxel is read. No policy is asked."""

    scans: dict[str, Scan]
    """The best scan of each usable case."""
    profile: Profile

    @staticmethod
    def of(dataset: Dataset, kind: Prepare) -> "Preview":
        scans, profile = {}, Profile()
        for case in dataset.cases:
            with suppress(CaseError, OSError):
                if not case.problem and (ranked := kind.inspect(case).catalog.choices["series"]):
                    scans[case.name] = scan = candidates(case)[ranked[0]]
                    if case.split == "train":
                        profile.add(geometry_facts(scan.header()[0]))
        return Preview(scans, profile)

    def surveyed(self, cases: Sequence[Case], kind: Prepare, seen: Mapping[str, Outcome]) -> Profile:
        """The profile as a survey would leave it, as far as `seen`, the outcomes of `Flow.foresee`, tell."""
        (sample, others), profile = self.sample(cases, kind), Profile()
        for facts in others:
            profile.add(facts)
        for case in sample:
            if (outcome := seen.get(case.name)) is None or outcome.is_complete:
                scan = chosen(case, outcome.columns) if outcome else self.scans[case.name]
                profile.add(geometry_facts(scan.header()[0]))
        return profile

    def peak(self, case: Case, kind: Prepare, spacing: Spacing | None) -> tuple[int, bool]:
        """A case's bytes of memory, to prepare it at `spacing` or with None to survey it; and whether it is spilled."""
        with suppress(CaseError, OSError):
            return kind.peak(case, self.scans[case.name], spacing) if case.name in self.scans else (0, False)
        return 0, False

    def sample(self, cases: Sequence[Case], kind: Prepare) -> tuple[list[Case], list[dict[str, Any]]]:
        """The training cases to survey, and what the headers say of the others' geometry.

        Those with labels come first, and among them a digest of the name decides, so the input's order does not.
        """
        kept = kind.selection.values if kind.selection.groups else kind.structures.values()
        wanted = {name for name, value in kind.structures.items() if value in kept}

        def rank(case: Case) -> tuple[bool, str]:
            masks = self.scans[case.name].masks
            return not any(not mask.structures or wanted & {*mask.structures} for mask in masks), digest(case.name)

        ranked = sorted((case for case in cases if case.split == "train" and case.name in self.scans), key=rank)
        return ranked[:SAMPLE_CASES], [geometry_facts(self.scans[c.name].header()[0]) for c in ranked[SAMPLE_CASES:]]
