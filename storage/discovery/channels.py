"""Find the scans that the input offers for each channel: nnU-Net's numbered files, files named alike, and PET or MR.

A manifest's columns are read with the manifest. The phases of a DICOM study are among its scans already.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..cases import Case, ChannelKind, Dataset, ImageFile, Scan, SetAside, volume_stem, voxels_show
from ..dicom.index import Index
from ..dicom.series import Series
from ..dicom.studies import find_studies
from .descriptions import ONLY_THE_CT, Descriptions, assumed_channels
from .naming import words_of

_MODALITIES = {"PT": {"pet", "pt", "suv"}, "MR": {"mr", "mri", "t1", "t2", "adc", "dwi", "flair"}}
_OTHER_WORDS = {"zscore", "subtraction", "dose"}.union(*_MODALITIES.values())
_CASES_TO_SEE = 5


def with_channels(dataset: Dataset, asked: Sequence[str], index: Index) -> Dataset:
    """With nothing `asked` for, the channels are those that every case's dataset.json lists, a CT first."""

    @cache
    def listed(path: Path | None) -> Mapping[int, str]:
        return Descriptions([path]).nearest(path).channels if path else assumed_channels(asked)

    names = asked or _shared_names([listed(case.description) for case in dataset.cases if not case.problem])
    if not names:
        return dataset
    cases = [_with_files(case, names, listed(case.description)) for case in dataset.cases]
    taken = {scan.files[0] for case in cases for name in names[1:] for scan in case.channels.get(name, ())}
    cases = [case for case in cases if case.is_named or not (len(case.scans) == 1 and taken & {*case.scans[0].files})]
    cases = _with_other_modalities(cases, names[1:], index)
    said = next((listed(case.description) for case in cases if case.description), {})
    kinds = {name: _kind(said.get(_number(name, said), name), name, cases) for name in names}
    return replace(dataset, cases=cases, channels=kinds)


def _shared_names(lists: Sequence[Mapping[int, str]]) -> list[str]:
    """Channels that share a name are known by their numbers."""
    if not lists or len(own := lists[0]) < 2 or any(other != own for other in lists):
        return []
    uses = Counter(name.casefold() for name in own.values())
    order = sorted(own, key=lambda n: (own[n].casefold() != "ct", n))
    plain = {n: name.casefold() for n, name in own.items() if uses[name.casefold()] == 1 and name[:1].isalpha()}
    return [plain.get(n, f"{n:04}") for n in order]


def _number(name: str, listed: Mapping[int, str]) -> int:
    """The number of a channel in dataset.json, or -1."""
    named = [n for n, own in listed.items() if own.casefold() == name]
    return named[0] if len(named) == 1 else int(name) if re.fullmatch("[0-9]{1,4}", name) else -1


def _with_files(case: Case, names: Sequence[str], listed: Mapping[int, str]) -> Case:
    """The files beside a scan's own that differ from it in their channel's number, or else in its name."""
    if len(case.scans) != 1 or not isinstance(scan := case.scans[0], ImageFile):
        return case
    stem, found = volume_stem(scan.path.name) or "", dict(case.channels)
    own = re.compile(rf"(?<![^\W_]){re.escape(names[0])}(?![^\W_])", re.IGNORECASE)
    aligned = []
    for name in (name for name in names if name not in found):
        if re.search(r"_[0-9]{4}$", stem) and (number := _number(name, listed)) >= 0:
            stems = [f"{stem[:-4]}{number:04}"]
            aligned.append(name)
        else:
            stems = [own.sub(lambda _, word=word: word, stem) for word in (name, name.upper(), name.title())]
            stems *= bool(own.search(stem)) and "/" not in name
        paths = (scan.path.with_name(other + scan.path.name[len(stem) :]) for other in stems)
        if path := next(filter(os.path.isfile, paths), None):
            subject = scan.subject if path == scan.path else f"channel {name} of {scan.subject}"
            found[name] = (ImageFile(path, subject, scan.masks * (name == names[0]), orientation=scan.orientation),)
    notes = tuple(note for note in case.notes if not note.startswith(ONLY_THE_CT))
    if names[0] not in found and len(listed) > 1 and case.description:
        return replace(case, notes=notes, channels=found | {names[0]: ()})
    return replace(case, scans=found.get(names[0], case.scans), notes=notes, channels=found, aligned=tuple(aligned))


def _with_other_modalities(cases: list[Case], names: Sequence[str], index: Index) -> list[Case]:
    """Read the headers of the series that were set aside as no CT again, if a channel may be one of them."""
    found: dict[tuple[int, str], list[Scan]] = defaultdict(list)
    for modality in _MODALITIES:
        pools = {
            (n, name): [str(file) for scan in pool if _is_other_modality(scan) for file in scan.files]
            for n, case in enumerate(cases)
            for name in names
            if (pool := _pool(case, name, modality))
        }
        pools = {key: files for key, files in pools.items() if files}
        for key, listing in zip(pools, replace(index, modality=modality).read(list(pools.values())), strict=True):
            scans = (scan for study in find_studies(listing) for scan in study.scans if not _is_other_modality(scan))
            found[key] += [
                replace(s, traits=replace(s.traits, modality=modality)) if isinstance(s, Series) else s for s in scans
            ]
    for (n, name), scans in found.items():
        cases[n] = replace(cases[n], channels={**cases[n].channels, name: tuple(scans)}) if scans else cases[n]
    return cases


def _pool(case: Case, name: str, modality: str) -> Sequence[Scan]:
    """The scans among which a channel of this modality could be."""
    if named := [own for own, words in _MODALITIES.items() if words & {*words_of(name), name}]:
        return case.channels.get(name, case.scans) if modality in named else ()
    given = case.channels.get(name, ())
    return given if all(isinstance(scan, SetAside) for scan in given) else ()


def _is_other_modality(scan: Scan) -> bool:
    return isinstance(scan, SetAside) and scan.problem.category == "modality_mismatch"


def _kind(stated: str, name: str, cases: Sequence[Case]) -> ChannelKind:
    """What its name says or, if nothing, what most of its first few scans show."""
    words = {*words_of(stated), stated.casefold()}
    if "nonorm" in words:
        return "plain"
    if words & _OTHER_WORDS or "ct" in words:
        return "other" if words & _OTHER_WORDS else "ct"
    ordered = sorted(cases, key=lambda case: (case.split != "train", case.name))
    scans = [scan for case in ordered for scan in case.channels.get(name, ()) if not isinstance(scan, SetAside)]
    votes = [
        voxels_show(scan.path) in ("ct", None) if isinstance(scan, ImageFile) else scan.traits.modality == "CT"
        for scan in scans[:_CASES_TO_SEE]
    ]
    return "ct" if 2 * sum(votes) >= len(votes) else "other"
