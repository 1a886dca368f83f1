"""What the scans' headers tell, before any voxel is read."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ....storage.cases import Case, Dataset, Scan
from ....storage.errors import CaseError
from ...policy.series import candidates
from ...volumes.geometry import spacing_zyx
from ..kind import Prepare
from ..recipe import Profile
from ..stash import Stash

_STASHED_BYTES = 5
"""For each voxel of a float32 scan with its labels."""
_SMALLEST_STASH = 2**24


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
                        profile.add({"spacing": spacing_zyx(scan.header()[0]).tolist()})
        return Preview(scans, profile)

    def peak(self, case: Case, kind: Prepare, spacing: float | Literal["native"] | None) -> tuple[int, bool]:
        """A case's bytes of memory, to prepare it at `spacing` or with None to survey it; and whether it is spilled."""
        with suppress(CaseError, OSError):
            return kind.peak(self.scans[case.name], spacing) if case.name in self.scans else (0, False)
        return 0, False

    def stash(self, cases: Sequence[Case], folder: Path, room: int) -> Stash:
        """Choose the cases whose decoded voxels are kept from the survey: as many as fit in `room` bytes."""
        names = []
        for case in cases:
            with suppress(KeyError, CaseError, OSError):
                size = _STASHED_BYTES * self.scans[case.name].header()[0].voxels if room else 0
                if _SMALLEST_STASH <= size <= room:
                    room -= size
                    names.append(case.name)
        return Stash(folder, frozenset(names))
