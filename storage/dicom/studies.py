"""Turn a listing into cases: one for each study, with every series as a candidate and labels on their series."""

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..cases import Case, SetAside
from ..errors import CaseError
from ..grid import Array
from .index import Listing
from .labels.matching import Candidate, Matcher
from .parts import UNKNOWN_SERIES, Part
from .privacy import file_tag, name_file
from .series import AGAIN, Series
from .sorting.grouping import Key, group_series
from .sorting.scans import scans_of

_DICOM_ENDINGS = (".dcm", ".ima", ".dicom")


def find_studies(listing: Listing) -> list[Case]:
    series, merged = group_series(listing)
    broken = _adopt_broken(listing, series)

    def study_of(part: Part) -> str:
        return merged.get(part.study, part.study)

    firsts = {key: listing.part(frames[0]) for key, frames in series.items()}
    numbers = Counter((study_of(part), part.number) for part in firsts.values())
    candidates, labels = [], []
    for key, part in sorted(firsts.items(), key=lambda item: (item[1].number is None, item[1].number, item[0])):
        parts, study = [listing.parts[number] for number in series[key]["part"].tolist()], study_of(part)
        is_label = np.array([own.labels is not None for own in parts])
        labels += list(series[key][is_label])
        if not is_label.all():
            is_plain = part.number is not None and 0 <= part.number < 10**5 and numbers[study, part.number] == 1
            scans = scans_of(listing, series[key][~is_label], f"series {part.number if is_plain else part.series[:6]}")
            uids, spaces = {own.series for own in parts}, {own.space for own in parts} - {""}
            candidates += [Candidate(scan, study, uids, spaces) for scan in scans]
    unused = list(Matcher(listing, candidates).attach(labels, study_of))
    studies: dict[str, list[Series | SetAside]] = defaultdict(list)
    for study, scan in [*((candidate.study, candidate.finished()) for candidate in candidates), *unused]:
        studies[study].append(scan)
    _note_strays(listing, studies)
    cases = [Case(f"study-{key}", tuple(scans)) for key, scans in studies.items()]
    for path in broken:
        problem = CaseError(
            name_file(path), "the file is truncated, damaged or unreadable", AGAIN, "conversion_failure"
        )
        cases.append(Case(f"file-{file_tag(path)}", (SetAside(problem, (Path(path),)),)))
    return cases


def _adopt_broken(listing: Listing, series: dict[Key, Array]) -> list[str]:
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


def _note_strays(listing: Listing, studies: dict[str, list[Series | SetAside]]) -> None:
    """A file that is empty, or is named as DICOM and is not, may be a lost slice."""
    strays = defaultdict(list)
    for number in np.setdiff1d(np.arange(len(listing.files)), listing.frames["file"]).tolist():
        if (path := listing.path(number)).casefold().endswith(_DICOM_ENDINGS) or _is_empty(path):
            strays[os.path.dirname(path)].append(path)
    for scans in studies.values() if strays else ():
        folders = {str(file.parent) for scan in scans for file in scan.files}
        if paths := sorted(path for folder in folders for path in strays.get(folder, [])):
            more = f" (nor are {len(paths) - 1} more)" if len(paths) > 1 else ""
            problem = CaseError(name_file(paths[0]), f"it is empty or not DICOM{more}", AGAIN, "conversion_failure")
            scans.append(SetAside(problem, tuple(map(Path, paths))))


def _is_empty(path: str) -> bool:
    with suppress(OSError):
        return bool(re.search(r"\d", os.path.basename(path))) and os.path.getsize(path) == 0
    return False
