"""The rule: each file is a scan or a mask, and a mask goes with the one scan that it is named for."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ..cases import SPLITS, Split, is_binary, voxels_show
from ..errors import CaseError
from . import naming
from .naming import PHASE, is_version, joined, key_of, naming_words, plain_role, role_of, series_of, words_of

Knows = Callable[[str], int | None]
"""For a job that works on certain structures: a number for each that a name can stand for; None for other names."""

knows_none: Knows = lambda _: None  # noqa: E731
_MODALITIES = {"pet", "suv", "mr", "mri", "dose", "rtdose"}
_SCAN_NAME = re.compile(rf"(?!portal$){PHASE.pattern}|.*(baseline|followup).*")
_ROOT = "/"  # the key of INPUT itself


@dataclass(eq=False)
class File:
    """A scan or a mask, as its path under INPUT names it. `links` are its other paths."""

    path: Path
    folders: tuple[str, ...]
    stem: str
    subject: str = ""  # how messages name it; empty for the place of a scan that is not there
    links: tuple["File", ...] = ()
    is_stated: bool = False  # by --masks: then its only folder is its case, and its stem is its structure

    def __post_init__(self) -> None:
        self.folder, self.keys = "".join(self.folders[-1:]), [key for key in map(key_of, self.folders) if key]
        self.home = self.folders[:-1] if plain_role(self.folder) else self.folders  # the folder above images/
        self.is_said = self.is_stated or naming.names_masks(self.folders) or naming.names_masks([self.stem])  # a mask
        above = zip(reversed(self.folders), self.path.parents, strict=False)
        short = next((name for name, at in above if name in ("va", "ts") and at.with_name("tr").is_dir()), "")
        self.split: Split | None = naming.split_of((self.stem, *self.folders)) or SPLITS.get(short)

    def role(self, knows: Knows) -> naming.Role:
        """From this file alone. Empty if its name and its voxels leave it open."""
        words, folder, named = words_of(self.stem), plain_role(self.folder), role_of(self.stem)
        ends_as_mask = naming.MASK_WORDS & {*words[-1:]}  # "gt" is also said of scans, so its voxels are asked
        if (folder == "mask" and named != "scan") or (ends_as_mask - {"gt"} and not folder) or self.path.is_dir():
            return "mask"
        if (shown := voxels_show(self.path)) == "ct":
            return "scan"
        if folder == "mask" or ends_as_mask or (not folder and (named == "mask" or knows(self.stem))):
            return "mask"
        if _MODALITIES & {*words, *words_of(self.folder)} and not is_binary(self.path):
            return "scan"
        if shown in ("labels", "blank"):
            return "" if named or folder or shown == "blank" else "mask"
        return "scan" if named or folder or shown else ""


class Claim(NamedTuple):
    """A mask, as the scan that it is named for sees it."""

    file: File
    structure: str | None = None  # None for a label map
    case: str = ""  # the part of its path that names the case
    is_filed: bool = False  # whether a folder, and not its own name, gives the structure
    may_be_map: bool = False  # whether that name has a word like "mask"


@dataclass(eq=False)
class Owner:
    """A scan, or the place where one would be, with its masks."""

    file: File
    name: str = ""
    claims: list[Claim] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    problem: CaseError | None = None
    patient: str = ""
    scan: Any = None  # for DICOM
    is_named: bool = False  # by --images
    is_wanted: bool = True  # unless --images leaves it out
    is_certain: bool = True  # what may be no scan yields its name to any other case

    def refuse(self, cause: str) -> None:
        remedy = "Rename the files, give --images and --masks, or correct what 'ctprep inspect --manifest FILE' writes."
        self.problem = CaseError(self.scan.subject if self.scan else self.file.subject or "the case", cause, remedy)


def is_structure(name: str, knows: Knows) -> bool:
    """A number in a name may count cases, as in organ_31, so such a name proves nothing."""
    return bool(knows(name)) and not (re.search(r"\d", name) and knows(re.sub(r"\d", "", name)))


class Owners:
    """An index of scans by the keys under which masks may name them.

    A key has strength 2 if it is the scan's own, 1 if it is a folder that is evidently the scan's case, and 0 if it
    only hints at the scan. A hint serves no mask with a further name, since that name may be another case's.
    """

    def __init__(self, owners: Collection[Owner], root: Path, knows: Knows, hint: int = 0) -> None:
        self._knows, self._own = knows, {key_of(owner.file.stem) for owner in owners}
        self._stems, self._folders = defaultdict[str, dict[Owner, int]](dict), defaultdict[str, dict[Owner, int]](dict)
        self._under, self._numbered = defaultdict[str, set[Owner]](set), defaultdict[str, set[Owner]](set)
        self._cohorts = {o.file.home for o in owners if o.is_certain and not _is_own_folder(o.file, key_of(root.name))}
        for owner in owners:
            for file in (owner.file, *owner.file.links):
                self._add(owner, file, key_of(root.name), hint)
        for shared in (own for own in self._folders.values() if len(own) > 20 and not any(own.values())):
            shared.clear()  # a hint at so many scans settles nothing, and would be tried for every stray mask
        self._series = {series_of(key) for key, named in self._stems.items() if 2 in named.values()} - {""}

    def _add(self, owner: Owner, file: File, root: str, hint: int) -> None:
        own, (*above, home) = key_of(file.stem), [root, *filter(None, map(key_of, file.home))]
        is_case = _is_own_folder(file, root) and file.home not in self._cohorts
        strength = 2 if not own else 1 if is_case else 0
        start = takewhile(lambda w: not (role_of(w.text) or PHASE.fullmatch(w.text)), naming.spans_of(file.stem))
        hints = [joined(start), own[: own.rfind(".") + 1], re.sub(r"^dataset\d+\.", "", own)]  # p1 for p1_orig
        stems = dict.fromkeys([*hints, *(k for k in file.keys if "." in k)], hint) | {home * bool(strength): strength}
        stems |= dict.fromkeys([own, own.removesuffix("0000."), home + own if own else "".join(above[-1:]) + home], 2)
        folders = dict.fromkeys([_ROOT, *file.keys], hint) | stems | ({} if above else {_ROOT: strength})
        for table, keys in ((self._stems, stems), (self._folders, folders)):
            for key in filter(None, keys):
                table[key][owner] = max(keys[key], table[key].get(owner, 0))
        for key in (*file.keys, own):
            self._under[key].add(owner)
        for series in filter(None, map(series_of, file.keys)):
            self._numbered[series].add(owner)

    def admitted(self, mask: File, owners: Collection[Owner]) -> set[Owner]:
        """Those that the mask's place allows. A split, a folder with scans, and p2/ beside p1/ keep their own masks."""
        fences = [owners, *(self._under[key] for key in mask.keys if key in self._under)]
        others = [self._numbered.get(series_of(key), ()) for key in mask.keys if key not in self._under]
        return {
            owner
            for owner in min(fences, key=len)
            if all(owner in fence for fence in fences) and not any(owner in other for other in others)
            if any(file.split in (None, mask.split or file.split) for file in (owner.file, *owner.file.links))
        }

    def named(self, mask: File, among: Collection[Owner] | None = None) -> dict[Owner, Claim]:
        """The scans that a mask is named for: one, unless that is in doubt. `among` holds those with its grid."""
        for file, by, case, rest in ((own, *way) for own in (mask, *mask.links) for way in self._readings(own)):
            strengths = (self._folders if by == "folder" else self._stems).get(key_of(case) if case else _ROOT, {})
            near = self.admitted(file, strengths)
            fitting = near if among is None else near.intersection(among)
            found = {o: claim for o in fitting if (claim := self._claim(file, o, by, case, rest, strengths[o]))}
            if among is not None and (found or near - fitting):
                return found
            if merits := {owner: (strengths[owner], *_likeness(file, owner.file)) for owner in found}:
                best = max(merits.values())
                return {owner: claim for owner, claim in found.items() if merits[owner] == best}
        return {}

    def give(self, mask: File) -> list[Owner] | None:
        """Give a mask to the scan that it is named for. If there are none or several, return them."""
        if len(found := self.named(mask)) != 1:
            return list(found)
        next(iter(found)).claims.extend(found.values())

    def _readings(self, mask: File) -> Iterator[tuple[str, str, str]]:
        """Each way to read a path as a case and a rest: by the start as in p1_organ, by the end, then by a folder."""
        words = [] if is_structure(stem := mask.stem, self._knows) or mask.is_stated else naming_words(stem)
        for n, last in reversed(list(enumerate(words, 1))):
            if n == len(words) or not (words[n].text.isdigit() or len(joined(words[n:])) < 2):
                yield "start", stem[words[0].start : last.stop], stem[last.stop :]
        for n, first in enumerate(words[1:], 1):
            is_count = len(key := joined(words[n:])) < 4 and first.text.isdigit() and key in mask.keys  # 9/rib_9
            if "." not in joined(words[:n]) and not is_count:
                yield "end", stem[first.start : words[-1].stop], stem[: first.start]
        yield from (("folder", folder, stem) for folder in [*reversed(mask.folders), *[""] * (not mask.is_stated)])

    def _claim(self, mask: File, owner: Owner, by: str, case: str, rest: str, strength: int) -> Claim | None:
        """What the mask would be to this scan. None if its path also names something that may be another case."""
        if mask.is_stated:
            return Claim(mask, mask.stem or None, case)
        key, is_worded = key_of(case), role_of(mask.stem) == "mask"
        theirs = {key, *(key for file in (owner.file, *owner.file.links) for key in (*file.keys, key_of(file.stem)))}
        spare = [name for name in mask.folders if key_of(name) not in theirs and not _only_files(name, is_worded)]
        is_filed = by != "folder" and bool(spare) and is_version(rest)
        if by != "start" and any("." in key_of(folder) or not strength for folder in spare):
            return None
        words = [word for word in naming.spans_of(rest) if word.text == "gt" or word in naming_words(rest)]
        name = rest[words[0].start : words[-1].stop] if words and by != "folder" and key_of(owner.file.stem) else rest
        name = spare[-1] if is_filed else "" if is_version(rest) else name.strip(" _-.")
        is_other = series_of(key_of(mask.stem if by == "end" else name)) in self._series  # p2_seg beside p1
        is_other |= is_worded and (key_of(name) in self._own or bool(_SCAN_NAME.fullmatch(key_of(name))))  # late_seg
        is_bare = by != "folder" and "." not in key and not role_of(owner.file.stem) and key not in mask.keys
        is_other |= is_bare and not is_filed and (is_worded or bool(plain_role(mask.folder)))  # anna_maria_seg for anna
        if name and ((is_other and not self._knows(name)) or not (strength or is_structure(name, self._knows))):
            return None
        may_be_map = role_of(name) == "mask" or (is_worded and (by == "end" or bool(re.search("seg-|dseg", rest))))
        name = "" if naming.LAYER_FOLDER.fullmatch(name) or (is_filed and "dseg" in words_of(rest)) else name
        return Claim(mask, name or None, case, is_filed, may_be_map or bool(owner.scan))


def _is_own_folder(scan: File, root: str) -> bool:
    """Whether a scan's name suggests that its folder is one case. It is only if all the folder's scans do."""
    own, (*above, home) = key_of(scan.stem), [root, *filter(None, map(key_of, scan.home))]
    is_numbered = "." in home and "." not in own and bool(above)
    return not own or own.startswith(home or _ROOT) or bool(PHASE.fullmatch(own)) or is_numbered


def _only_files(folder: str, is_worded: bool) -> bool:
    """Whether a folder's name says nothing of what its masks show, as labels_v2/ and seg-LUNA16/ do."""
    is_batch = "." in key_of(folder) or naming.split_of([folder])
    return is_version(folder) or bool(plain_role(folder) or (is_batch and (is_worded or role_of(folder) == "mask")))


def _likeness(mask: File, scan: File) -> tuple[bool, int, bool]:
    """Between scans of one key: images/a goes before denoised/a, and ct_1_seg is for ct_1 and not for scan_1."""
    shared = len({*words_of(mask.stem)} & {*words_of(scan.stem)})
    return {*scan.keys} <= {*mask.keys}, shared, mask.stem.startswith(scan.stem)
