"""Match each region of a SEG or RTSTRUCT to the scan that it was drawn on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...cases import SetAside
from ...errors import CaseError, Doubt
from ...grid import Array
from ..index import Listing
from ..parts import NO_OUTLINE, LabelFile, Part, Region
from ..patients import patient_id
from ..privacy import name_file, scrub_each, scrubber_for
from ..series import Series, blaming
from .masks import Labels

_SAME_SECONDS = 1


@dataclass(eq=False)
class Candidate:
    """A scan that labels may refer to, and what they add to it."""

    scan: Series | SetAside
    study: str
    series: set[str]
    spaces: set[str]
    labels: list[Labels] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def slices(self) -> dict[int, int]:
        """The slice of each instance key, or -1 if several share it. A dropped copy counts as its original."""
        if not isinstance(scan := self.scan, Series):
            return {}
        found = {(int(f["file"]), int(f["frame"])): k for k, f in enumerate(scan.frames)} if len(scan.copies) else {}
        pairs = {(key, k) for k, key in enumerate(scan.frames["uid"].tolist())}
        pairs |= {(int(copy["uid"]), found[int(kept["file"]), int(kept["frame"])]) for kept, copy in scan.copies}
        counts = Counter(key for key, _ in pairs)
        return {key: k if counts[key] == 1 else -1 for key, k in pairs}

    def shared(self, instances: Iterable[int]) -> int:
        return len(self.slices.keys() & instances)

    def finished(self) -> Series | SetAside:
        if not (isinstance(self.scan, Series) and (self.labels or self.notes)):
            return self.scan
        masks = [replace(own, others=tuple(o for o in self.labels if o is not own)) for own in self.labels]
        return replace(self.scan, masks=tuple(masks), notes=(*self.scan.notes, *dict.fromkeys(self.notes)))


class _Match(NamedTuple):
    scans: list[Candidate]
    """Empty if the region's scan is missing, or cannot be told from others."""
    drawn_on: str = "own"
    """ "own", "another modality" or "unknown"."""
    rivals: int = 0
    """How many scans it could equally belong to."""


class Matcher:
    """Puts label files on the scans of a listing. A structure keeps one spelling in all of them."""

    def __init__(self, listing: Listing, candidates: Iterable[Candidate]) -> None:
        self._listing, self._spellings = listing, {}
        self._by_key: dict[str, list[Candidate]] = defaultdict(list)
        """By the hashed UID of their study, series and frame of reference."""
        for candidate in candidates:
            for key in {candidate.study, *candidate.series, *candidate.spaces} - {""}:
                self._by_key[key].append(candidate)
        self._patients: dict[Path | str, str | None] = {}

    def attach(self, frames: Sequence[Array], study_of: Callable[[Part], str]) -> Iterator[tuple[str, SetAside]]:
        """Attach the label files of these index entries. Yields each one that labels nothing, with its study."""
        listing, seen = self._listing, defaultdict(list)
        for frame in sorted(frames, key=lambda frame: (listing.part(frame).number or 0, listing.path(frame["file"]))):
            part, path = listing.part(frame), listing.path(frame["file"])
            if any(_is_copy(path, other) for other in seen[frame["uid"], part]):
                continue
            seen[frame["uid"], part].append(path)
            assert part.labels is not None
            study, regions = study_of(part), part.labels.regions
            named = [
                candidate for region in regions for key in region.series for candidate in self._by_key.get(key, [])
            ]
            try:
                if part.objection:
                    subject, remedy = (
                        f"{part.labels.modality}, {name_file(path)}",
                        "Export it as an uncompressed binary SEG.",
                    )
                    raise CaseError(subject, part.objection[0], remedy, part.objection[1])
                self._attach(part.labels, path, int(frame["signature"]), study)
            except CaseError as problem:
                near = named or [c for region in regions[:1] for c in self._in_space(region.space, path, study)]
                yield study if study in self._by_key or not near else near[0].study, SetAside(problem, (Path(path),))

    def _attach(self, file: LabelFile, path: str, signature: int, study: str) -> None:
        drawn = {key for region in file.regions for key in region.instances}
        matches = [self._match(region, file, drawn, path, study) for region in file.regions]
        scans = list(dict.fromkeys(scan for match in matches for scan in match.scans))
        if not scans and any(region.problem != NO_OUTLINE for region in file.regions):
            cause, remedy = "the CT series that it labels is not in the input, or was set aside", "Add that series."
            if rivals := max(match.rivals for match in matches):
                cause = f"it could label any of {rivals} scans, and refers to the slices of none alone"
                remedy = "Export the labels again with references to their slices, or leave the other scans out."
            raise CaseError(f"{file.modality}, {name_file(path)}", cause, remedy, "missing_metadata")
        for candidate in scans:
            scan = candidate.scan
            assert isinstance(scan, Series)
            key = f"names {signature} {scan.frames['signature'][0]}"
            names, kept = self._listing.remembered(key, partial(_scrubbed_names, file, path, scan)), []
            for region, match, name in zip(file.regions, matches, names, strict=True):
                if cause := _why_not(region, match, candidate):
                    note = f"{file.modality} {name} was left out: {cause}"
                    candidate.notes.append(note if cause == NO_OUTLINE else Doubt(note))
                else:
                    kept.append((region, match, name))
                    candidate.notes += _how(file.modality, match, scan)
            if kept:
                candidate.labels.append(self._labels(file, path, signature, candidate, kept))

    def _labels(
        self, file: LabelFile, path: str, signature: int, candidate: Candidate, kept: list[tuple[Region, _Match, str]]
    ) -> Labels:
        taken = [name for labels in candidate.labels for name in labels.structures]
        for _, _, name in kept:
            name = self._spellings.setdefault(name.casefold(), name)
            taken.append(next(n for n in (name, *(f"{name}_{k + 2}" for k in range(len(taken)))) if n not in taken))
        regions = tuple((r.number if file.modality == "SEG" else r.at, m.drawn_on == "own") for r, m, _ in kept)
        referred = {key for region, _, _ in kept for key in region.instances}
        slices = tuple(sorted((key, k) for key, k in candidate.slices.items() if key in referred and k >= 0))
        return Labels(path, signature, file.modality, tuple(taken[-len(kept) :]), regions, slices)

    def _match(self, region: Region, file: LabelFile, drawn: set[int], path: str, study: str) -> _Match:
        """Go by the region's slices, else by its series, else by its frame of reference.

        `drawn` are the slices of all the file's regions. A region stays with most of them if it has a slice there.
        """
        spaces = {other.space for other in file.regions}

        def usable(candidates: Iterable[Candidate]) -> list[Candidate]:
            """A scan in the frame of reference of other regions is not in this one's."""
            scans = (c for c in dict.fromkeys(candidates) if isinstance(c.scan, Series))
            return [c for c in scans if region.space in c.spaces or spaces.isdisjoint(c.spaces)]

        named = [candidate for key in region.series for candidate in self._by_key.get(key, [])]
        named = [candidate for candidate in named if candidate.study == study] or named
        is_on_ct = any(isinstance(c.scan, Series) or c.scan.problem.category != "modality_mismatch" for c in named)
        around = [] if is_on_ct else self._in_space(region.space, path, study)
        studies = dict.fromkeys([study, *(candidate.study for candidate in named)])
        pool = usable([*named, *around, *(candidate for key in studies for candidate in self._by_key.get(key, []))])
        if hit := [candidate for candidate in pool if candidate.shared(region.instances)]:
            main = [c for c in _best(pool, lambda c: (c.shared(drawn), c in named)) if c in hit]
            return _one(main or _best(hit, lambda c: (c.shared(region.instances), c in named)), "own")
        near = _best(
            usable(named if is_on_ct else around),
            lambda c: (c.shared(drawn), c.shared(file.instances), c.study == study),
        )
        is_elsewhere = region.instances and any(candidate.shared(drawn) for candidate in near)
        if is_on_ct and not is_elsewhere:
            return _one(near, "own")
        return _one(near, "another modality" if named and not is_on_ct else "unknown")

    def _in_space(self, space: str, path: str, study: str) -> list[Candidate]:
        """The patient's scans in a frame of reference. An anonymiser may give all patients the same one."""

        def patient(file: Path | str) -> str | None:
            return self._patients[file] if file in self._patients else self._patients.setdefault(file, patient_id(file))

        scans = self._by_key.get(space, [])
        return [c for c in scans if c.study == study or len({patient(path), patient(c.scan.files[0])} - {None}) < 2]


def _best(candidates: list[Candidate], score: Callable[[Candidate], tuple[int, ...]]) -> list[Candidate]:
    scores = list(map(score, candidates))
    return [candidate for candidate, own in zip(candidates, scores, strict=True) if own == max(scores)]


def _one(candidates: list[Candidate], drawn_on: str) -> _Match:
    """Several scans are one match only if they show the same moment: copies, or reconstructions of one acquisition."""
    scans = [candidate.scan for candidate in candidates if isinstance(candidate.scan, Series)]
    is_copied = len({scan.traits.content for scan in scans}) <= 1
    if is_copied or (drawn_on != "own" and np.ptp([scan.frames["time"].min() for scan in scans]) <= _SAME_SECONDS):
        return _Match(candidates, drawn_on)
    return _Match([], drawn_on, len(candidates))


def _why_not(region: Region, match: _Match, candidate: Candidate) -> str:
    """Why a region is not drawn on a scan that other regions of its file label, or nothing."""
    scan = candidate.scan
    assert isinstance(scan, Series)
    if region.problem:
        return region.problem
    if match.scans and candidate not in match.scans:
        return f"it belongs to {match.scans[0].scan.subject}"
    if not match.scans:
        is_foreign = not match.rivals and region.space not in candidate.spaces
        return "it is in another frame of reference" if is_foreign else "it is not clear which series it was drawn on"
    normal = np.cross(*scan.grid.steps.T[1:])
    slope = np.linalg.norm(np.cross(region.facing, normal / np.linalg.norm(normal)))
    return "its contours do not lie in the planes of the slices" * bool(slope + region.warp > scan.grid.spacing[0] / 2)


def _how(modality: str, match: _Match, scan: Series) -> list[str]:
    note = f"the {modality} was matched to {scan.subject} by their frame of reference"
    return {"own": [], "unknown": [Doubt(note)]}.get(match.drawn_on, [f"{note}, as it was drawn on another modality"])


def _scrubbed_names(file: LabelFile, path: str, scan: Series) -> list[str]:
    """A label file may lack IDs and dates that its scan has, so both say what to take out."""
    from ..headers.tags import quietly
    from .objects import read_names

    with blaming(path, file.modality), quietly():
        return scrub_each(read_names(path, file), scrubber_for([path, scan.files[0]]).scrub)


def _is_copy(path: str, other: str) -> bool:
    """An editor may keep the UID of what it corrects, so the contents are compared."""
    from pydicom import dcmread

    from ..headers.tags import quietly

    with suppress(Exception), quietly():
        first, second = (dcmread(file, force=True) for file in (path, other))
        return all(first.get(key) == second.get(key) for key in ("ROIContourSequence", "PixelData"))
    return False
