"""What a data set says of itself, in dataset.json and meta.csv."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from ..cases import SPLIT_ORDER, SPLITS, Split, volume_stem
from ..errors import CaseError, UsageError
from ..files import read_json
from ..formats.tables import CASE_HEADINGS, SPLIT_HEADINGS, read_table
from .naming import composed

ONLY_THE_CT = "of its channels, only the CT"
_ELSEWHERE = re.compile(r"^(\w:)?/.*/(?=[^/]+/[^/]+$)")  # of an absolute path, all but the last folder and the name


@dataclass
class Description:
    """A dataset.json of the Decathlon, MONAI, nnU-Net or our own export."""

    path: Path | None = None
    classes: dict[int, str] = field(default_factory=dict)
    channels: dict[int, str] = field(default_factory=dict)
    splits: dict[str, Split] = field(default_factory=dict)  # by a case's name, or its scan's path without the ending
    problem: CaseError | None = None
    ct_ending: str = "_0000"

    def ct_beside(self, stem: str) -> str | None:
        """For the name of one of nnU-Net's other channels, the name of the CT."""
        is_other = any(stem.endswith(f"_{n:04}") for n in self.channels) and not stem.endswith(self.ct_ending)
        return stem[:-5] + self.ct_ending if is_other else None


class Descriptions:
    """Each dataset.json and meta.csv speaks for the files under its folder. One with a problem costs only those."""

    def __init__(self, paths: Iterable[Path], root: Path | None = None, channels: Sequence[str] = ()) -> None:
        """`channels` are those that the user asked for. They count for the files that no dataset.json speaks for."""
        self._unsaid = Description(channels=assumed_channels(channels))
        self._found, self.classes = {path.parent: _read(path) for path in paths}, dict[int, str]()
        self._root, self._tables = root, {root: _read_splits(root / "meta.csv")} if root else {}
        if root and (own := self.nearest(root / "x")).problem:
            raise UsageError(f"{own.path}: {own.problem.cause}. {own.problem.remedy}")
        uses = Counter(str(own.classes) for own in self._found.values())
        for own in sorted(self._found.values(), key=lambda own: -uses[str(own.classes)]):
            if n := next((n for n, name in own.classes.items() if self.classes.get(n, name) != name), None):
                cause = f"it calls label {n} '{own.classes[n]}', and another one calls it '{self.classes[n]}'"
                own.problem = CaseError("its dataset.json", cause, "Prepare each data set on its own.")
            self.classes |= {} if own.problem else own.classes

    def nearest(self, file: Path) -> Description:
        return next((self._found[folder] for folder in file.parents if folder in self._found), self._unsaid)

    def split_of(self, image: Path, case: str) -> tuple[Split | None, CaseError | None]:
        """The split that a case is listed in, and any problem with what is said of it."""
        try:
            own, word = self.nearest(image), self._listed(image, case)
        except UsageError:
            return None, CaseError("its meta.csv", "it cannot be read as a table", "Save it again as 'CSV UTF-8'.")
        if word and word not in SPLITS:
            return None, CaseError("meta.csv", f"'{word}' is not a split", "Write train, val or test.")
        places = chain([image, image.parent / case], takewhile(self._is_within, image.parents))
        names = (*map(_bare, places), *map(_text, (str(image), case))) if own.splits else ()
        listed = {SPLITS[word]} if word else set(map(own.splits.get, names))
        latest: list[Split] = [split for split in SPLIT_ORDER if split in listed]
        return latest[-1] if latest else None, own.problem

    def _is_within(self, folder: Path) -> bool:
        return self._root is not None and folder.is_relative_to(self._root)

    def _listed(self, image: Path, case: str) -> str | None:
        """What the nearest meta.csv says of the folder that a scan is in, or else of its case.

        A row that names a folder beside the table says nothing of a namesake elsewhere.
        """
        for folder in takewhile(self._is_within, image.parents):
            if folder not in self._tables:
                self._tables[folder] = _read_splits(table) if os.path.isfile(table := folder / "meta.csv") else {}
            if rows := self._tables[folder]:
                names = [image.relative_to(folder).parts[0], *[case] * (not os.path.isdir(folder / case))]
                if word := next(filter(None, (rows.get(_text(name).casefold()) for name in names)), None):
                    return word
        return None


def assumed_channels(asked: Sequence[str]) -> dict[int, str]:
    """Without a dataset.json, nnU-Net's files are numbered as the channels are named, or else in their order."""
    return {int(name) if re.fullmatch("[0-9]{1,4}", name) else n: name for n, name in enumerate(asked)}


def _read(path: Path) -> Description:
    try:
        facts = read_json(path)
        own = Description(path, {value: name for value, name in _class_names(facts.get("labels", {})) if value})
        older = facts["modality"] if isinstance(facts.get("modality"), dict) and len(facts["modality"]) > 1 else {}
        own.channels = {int(n): str(name) for n, name in facts.get("channel_names", older).items()}
        own.ct_ending = f"_{next((n for n, name in own.channels.items() if name.casefold() == 'ct'), 0):04}"
        listed = facts["splits"].items() if isinstance(facts.get("splits"), dict) else ()
        own.splits = {case: SPLITS[word] for case, word in listed if str(word) in SPLITS}
        lists = {SPLITS[k.casefold()]: v for k, v in facts.items() if k.casefold() in SPLITS and isinstance(v, list)}
        for split, row in ((name, entry) for name in SPLIT_ORDER for entry in lists.get(name, ())):
            images = row.get("image", []) if isinstance(row, dict) else row
            for image in (str(i).replace("\\", "/") for i in (images if isinstance(images, list) else [images])):
                name = composed(image if "/" in image else volume_stem(image) or image)
                own.splits[name] = own.splits[_bare(path.parent / _ELSEWHERE.sub("", image))] = SPLITS[split]
        return own
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        why = "an entry has the wrong form" if isinstance(error, TypeError | AttributeError) else error
        cause = f"it is not a valid data set description ({getattr(error, 'strerror', why)})"
        return Description(path, problem=CaseError("its dataset.json", cause, "Mend or remove it."))


def _class_names(labels: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """An nnU-Net region, such as "organ": [1, 2], names the one value that no smaller region has."""
    taken: set[int] = set()
    for key, value in sorted(labels.items(), key=lambda item: len(item[1]) if isinstance(item[1], list) else 0):
        is_region = isinstance(value, list)
        own = {*map(int, value)} - taken if is_region else {int(key if key.isdigit() else value)}
        taken |= own
        name = str(value) if key.isdigit() and not is_region else key
        yield from ((number, name if len(own) == 1 else str(number)) for number in sorted(own))


def _read_splits(path: Path) -> dict[str, str]:
    """Each case's split as TotalSegmentator's meta.csv writes it. A table about something else gives none."""
    try:
        rows = read_table(path, {"case": ("imageid", *CASE_HEADINGS), "split": SPLIT_HEADINGS}, ["case", "split"])
    except UsageError:
        if os.access(path, os.R_OK) and path.is_file() and b"image_id;" in path.read_bytes()[:99]:
            raise
        return {}
    splits = {composed(r.cells["case"]).casefold(): r.cells["split"].casefold() for r in rows if r.cells["split"]}
    return splits if SPLITS.keys() & splits.values() else {}


def _bare(path: Path) -> str:
    return _text(os.path.normpath(path.parent / (volume_stem(path.name) or path.name)))


def _text(name: str) -> str:
    """A file's name as a table would spell it. Under an ASCII locale, Python gives its accents as escaped bytes."""
    return composed(name.encode(errors="surrogateescape").decode(errors="surrogateescape"))
