"""A listing to cases: one for each study, with every series as a candidate and labels on their series."""

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path

import numpy as np

from ..cases import Case, SetAside
from ..errors import CaseError
from ..grid import Array
from .index import Listing
from .labels.masks import Labels
from .parts import UNKNOWN_SERIES, Part
from .patients import patient_id
from .privacy import file_tag, name_file
from .series import AGAIN, Series
from .sorting.scans import scans_of

_DICOM_ENDINGS = (".dcm", ".ima", ".dicom")


@dataclass
class _Study:
    scans: list[Series | SetAside] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Place:
    """Where a scan is kept, and how labels may refer to it."""

    study: _Study
    at: int
    part: Part

    @property
    def scan(self) -> Series | SetAside:
        return self.study.scans[self.at]


def find_studies(listing: Listing) -> list[Case]:
    series = _by_series(listing)
    broken = _adopt_broken(listing, series)
    studies: dict[str, _Study] = defaultdict(_Study)
    places: dict[str, list[_Place]] = defaultdict(list)
    firsts = {key: listing.part(frames[0]) for key, frames in series.items()}
    numbers = Counter((part.study, part.number) for part in firsts.values())
    labels = []
    for key, part in sorted(firsts.items(), key=lambda item: (item[1].number is None, item[1].number, item[0])):
        is_label = np.array([listing.parts[number].labels is not None for number in series[key]["part"].tolist()])
        labels += list(series[key][is_label])
        if not is_label.all():
            is_plain = part.number is not None and 0 <= part.number < 10**5 and numbers[part.study, part.number] == 1
            study, subject = studies[part.study], f"series {part.number if is_plain else part.series[:6]}"
            for scan in scans_of(listing, series[key][~is_label], subject):
                place = _Place(study, len(study.scans), part)
                study.scans.append(scan)
                for name in (part.series, part.space):
                    places[name].append(place)
    _attach(listing, labels, places, studies)
    _note_strays(listing, studies)
    cases = [Case(f"study-{key}", tuple(study.scans), notes=tuple(study.notes)) for key, study in studies.items()]
    for path in broken:
        problem = CaseError(
            name_file(path), "the file is truncated, damaged or unreadable", AGAIN, "conversion_failure"
        )
        cases.append(Case(f"file-{file_tag(path)}", (SetAside(problem, (Path(path),)),)))
    return cases


def _by_series(listing: Listing) -> dict[tuple[str, str], Array]:
    keys: dict[tuple[str, str], int] = defaultdict(lambda: len(keys))
    owners = np.array([keys[part.study, part.series] for part in listing.parts], int)[listing.frames["part"]]
    ordered = listing.frames[np.argsort(owners, kind="stable")]
    return dict(zip(keys, np.split(ordered, np.cumsum(np.bincount(owners))[:-1]), strict=False))


def _adopt_broken(listing: Listing, series: dict[tuple[str, str], Array]) -> list[str]:
    """A file too damaged to name its series belongs to the only one in its folder. Return the other such files."""
    broken = series.pop((UNKNOWN_SERIES, UNKNOWN_SERIES), None)
    if broken is None:
        return []
    homes = defaultdict(set)
    for key, frames in series.items():
        for file in frames["file"].tolist():
            homes[os.path.dirname(listing.path(file))].add(key)
    left = []
    for n, file in enumerate(broken["file"].tolist()):
        keys = list(homes[os.path.dirname(listing.path(file))])
        if len(keys) == 1 and listing.part(series[keys[0]][0]).encoding:
            series[keys[0]] = np.concatenate([series[keys[0]], broken[n : n + 1]])
        else:
            left.append(listing.path(file))
    return left


def _attach(listing: Listing, labels: list[Array], places: dict[str, list[_Place]], studies: dict[str, _Study]) -> None:
    """Put each SEG and RTSTRUCT on the stack whose slices it refers to. Structures keep one spelling in a cohort."""
    spellings: dict[str, str] = {}
    seen: dict[object, list[str]] = defaultdict(list)
    for frame in sorted(labels, key=lambda frame: (listing.part(frame).number or 0, listing.path(frame["file"]))):
        part, path = listing.part(frame), listing.path(frame["file"])
        assert part.labels is not None
        modality, names, referred, instances = part.labels
        if not names or any(_is_copy(path, other) for other in seen[frame["uid"], part]):
            continue
        seen[frame["uid"], part].append(path)
        named = [place for name in referred for place in places.get(name, [])]
        near = named or [p for p in places.get(part.space, []) if part.space and _may_be_theirs(p, part, path)]
        scans = [(place, scan) for place in near if isinstance(scan := place.scan, Series)]
        shared = [int(np.isin(scan.frames["uid"], instances).sum()) for _, scan in scans]
        best = [found for found, count in zip(scans, shared, strict=True) if count == max(shared)]
        if len(best) == 1:
            place, scan = best[0]
            taken = [name for mask in scan.masks for name in mask.structures]
            for name in names:
                name = spellings.setdefault(name.casefold(), name)
                taken.append(next(n for n in (name, *(f"{name}_{k + 2}" for k in range(len(taken)))) if n not in taken))
            notes = () if named else (f"the {modality} was matched to {scan.subject} by their frame of reference",)
            mask = Labels(path, modality, tuple(taken[-len(names) :]), bool(named))
            place.study.scans[place.at] = replace(scan, masks=(*scan.masks, mask), notes=scan.notes + notes)
            continue
        cause, remedy = "the CT series that it labels is not in the input, or was set aside", "Add that series."
        if best:
            cause = f"it could label any of {len(best)} scans, and refers to the slices of none alone"
            remedy = "Export the labels again with references to their slices, or leave the other scans out."
        problem = CaseError(f"{modality}, {name_file(path)}", cause, remedy, "missing_metadata")
        (near[0].study if near else studies[part.study]).scans.append(SetAside(problem, (Path(path),)))


def _is_copy(path: str, other: str) -> bool:
    """An editor may keep the UID of what it corrects."""
    with suppress(Exception), import_module(".headers.tags", __package__).quietly():
        first, second = (import_module("pydicom").dcmread(file, force=True) for file in (path, other))
        return all(first.get(key) == second.get(key) for key in ("ROIContourSequence", "PixelData"))
    return False


def _may_be_theirs(place: _Place, labels: Part, path: str) -> bool:
    """An anonymiser may give all patients one frame of reference."""
    return place.part.study == labels.study or len({patient_id(path), patient_id(place.scan.files[0])} - {None}) < 2


def _note_strays(listing: Listing, studies: dict[str, _Study]) -> None:
    """A file that is empty, or is named as DICOM and is not, may be a lost slice."""
    strays = defaultdict(list)
    for number in np.setdiff1d(np.arange(len(listing.files)), listing.frames["file"]).tolist():
        if (path := listing.path(number)).casefold().endswith(_DICOM_ENDINGS) or _is_empty(path):
            strays[os.path.dirname(path)].append(path)
    for study in studies.values() if strays else ():
        folders = {str(file.parent) for scan in study.scans for file in scan.files}
        if paths := sorted(path for folder in folders for path in strays.get(folder, [])):
            more = f" (nor are {len(paths) - 1} more)" if len(paths) > 1 else ""
            problem = CaseError(name_file(paths[0]), f"it is empty or not DICOM{more}", AGAIN, "conversion_failure")
            study.scans.append(SetAside(problem, tuple(map(Path, paths))))


def _is_empty(path: str) -> bool:
    with suppress(OSError):
        return bool(re.search(r"\d", os.path.basename(path))) and os.path.getsize(path) == 0
    return False
