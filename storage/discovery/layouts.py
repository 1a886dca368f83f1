"""Pair volume files into cases, by the folder and file names that data sets commonly use."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cases import Case, Dataset, ImageFile, MaskFile, Split, is_binary, starts_with_air, with_unique_names
from ..errors import CaseError
from .descriptions import Description, read_description, read_splits
from .naming import (
    IMAGE_WORDS,
    OVERLAP,
    is_derived,
    key_of,
    named_as_mask,
    names_modality,
    place_of,
    role_of,
    split_of,
    stem_of,
    structure_in,
    words_of,
)
from .siblings import across_folders

_CHANNEL = re.compile(r"(.+)_(\d{4})")
_USE_MANIFEST = "Rename the files so that they pair up, or list them in a CSV manifest."


def arrange(root: Path, files: Sequence[Path]) -> Dataset:
    """Make cases of the volume files under `root`. A file that fits nowhere is a case with a problem."""
    return _Arrangement(root, files).dataset()


def with_lone_masks_named(dataset: Dataset) -> Dataset:
    """A case's only mask, such as liver_mask, is a label map; unless other cases show that it is one of several."""

    def words(name: str | None) -> tuple[str, ...]:
        return tuple(word for word in key_of(name or "") if not word.isdigit())

    masks = [mask for case in dataset.cases for scan in case.scans for mask in scan.masks]
    lone = {words(m.lone_name): m.lone_name for m in masks if isinstance(m, MaskFile) and words(m.lone_name)}
    known = {words(name): name for name in {name for mask in masks for name in mask.structures}} if lone else {}
    if not (names := {key: known.get(key, name) for key, name in lone.items() if key in known or len(lone) > 1}):
        return dataset

    def named(scan: Any) -> Any:
        name = (
            len(scan.masks) == 1 and isinstance(scan.masks[0], MaskFile) and names.get(words(scan.masks[0].lone_name))
        )
        return replace(scan, masks=(replace(scan.masks[0], structure=name),)) if name else scan

    return replace(dataset, cases=[replace(case, scans=tuple(map(named, case.scans))) for case in dataset.cases])


class _Arrangement:
    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.root = root
        self._are_scans: dict[str, bool] = {}
        self._patients: dict[Path, str] = {}
        self._filed = self._filed_by_case(files)
        files = list({*files}.difference(*self._filed.values()))
        # For a file in an image or mask folder, its case's files in the folders of single structures.
        self.beside: dict[Path, list[Path]] = {}
        for rows in across_folders(root, files, lambda folder: role_of(folder)[0]):
            for row in rows.values():
                own = [file for file in row if role_of(file.parent.name)[0]]
                parts = [
                    f for f in row if f not in own and (is_derived(f) or not self._is_scan(f, f"{f.parent.name}/"))
                ]
                self.beside |= {file: parts for file in own if parts}
                if len(own) + len(parts) < len(row):
                    self._patients |= dict.fromkeys(row, str(row[0]))
        files = list({*files}.difference(*self.beside.values()))
        self.classes: dict[int, str] = {}
        # A home is a folder together with its image and mask folders of one split.
        self.homes: dict[tuple[Path, Split | None], list[Path]] = defaultdict(list)
        for file in sorted(files):
            home, _, split = place_of(root, file)
            self.homes[home, split].append(file)

    def _filed_by_case(self, files: Sequence[Path]) -> dict[Path, list[Path]]:
        """For images/a.nii, the files in masks/a/."""
        images, filed = {}, defaultdict(list)
        for file in files:
            home, role, split = place_of(self.root, file)
            images |= {(home, split, key_of(stem_of(file))): file} if role == "image" and key_of(stem_of(file)) else {}
        for file in sorted(files) if images else ():
            if file.parent != self.root:
                home, role, split = place_of(self.root, file.parent)
                if role == "mask" and (image := images.get((home, split, key_of(file.parent.name)))):
                    filed[image].append(file)
        return dict(filed)

    def dataset(self) -> Dataset:
        found = []
        for (home, split), files in self.homes.items():
            split, description = (
                split or split_of(self.root, home),
                read_description(home / "dataset.json", self.classes),
            )
            for case, file in self._cases(home, files, description):
                found.append((replace(case, split=description.splits.get(case.name, split)), file))
        listed = read_splits(self.root / "meta.csv")
        cases = [
            replace(case, split=listed.get(case.name, case.split), patient=self._patients.get(file, ""))
            for case, file in found
        ]
        longer = ["_".join([*file.parent.relative_to(self.root).parts, stem_of(file)]) for _, file in found]
        return Dataset(with_unique_names(cases, longer), self.classes)

    def _is_scan(self, file: Path, name: str) -> bool:
        """For a file that `name` would make a structure. The first of each name decides, so few are opened."""
        if name not in self._are_scans:
            self._are_scans[name] = starts_with_air(file) or (names_modality(file) and not is_binary(file))
        return self._are_scans[name]

    def _cases(self, home: Path, files: list[Path], description: Description) -> Iterator[tuple[Case, Path]]:
        roles = {file: place_of(self.root, file)[1] or ("mask" if named_as_mask(file) else "image") for file in files}
        keys = {key_of(stem_of(file)) for file in files if roles[file] == "image" and not named_as_mask(file)}
        roles |= {file: "mask" for file in files if named_as_mask(file) and key_of(stem_of(file)) in keys}
        masks, images = ([file for file in files if roles[file] == role] for role in ("mask", "image"))
        plain = [file for file in images if stem_of(file).casefold() in IMAGE_WORDS]
        others = map(stem_of, {*images} - {*plain})
        numbered = any(re.search(r"\d{3}|^\d", stem) or IMAGE_WORDS & {*words_of(stem)} for stem in others)
        if len(plain) == 1 and not numbered and self.beside.keys().isdisjoint(files):
            return self._folder_case(home, plain[0], files, images)
        return self._paired_cases(masks, *self._channels(description.channels, images))

    def _folder_case(self, home: Path, ct: Path, files: list[Path], images: list[Path]) -> Iterator[tuple[Case, Path]]:
        """The folder is the case, and its other files are masks unless they are plainly scans."""
        scans = [file for file in images if file != ct and self._is_scan(file, stem_of(file))]
        yield self._case(home.name, ct, [file for file in files if file not in (ct, *scans)]), ct
        for file in scans:
            self._patients[file] = self._patients[ct] = str(home)
            case = self._case(f"{home.name}_{stem_of(file)}", file, [])
            yield replace(case, notes=(f"it is a second scan; the folder's masks went to {ct.name}",)), file

    def _paired_cases(
        self, masks: list[Path], named: dict[Path, str], notes: dict[str, tuple[str, ...]]
    ) -> Iterator[tuple[Case, Path]]:
        """Each of the `named` images is a case, with the masks that are named after it."""
        owners: dict[object, list[Path]] = defaultdict(list)
        for image, name in named.items():
            owners[name].append(image)
            owners[key_of(name)].append(image)
        paired: dict[Path, list[Path]] = defaultdict(list)
        structures: dict[Path, str] = {}
        for mask in masks:
            key = key_of(stem_of(mask))
            prefix = next((key[:n] for n in range(len(key), 0, -1) if key[:n] in owners), key)
            matches = owners.get(stem_of(mask)) or owners.get(prefix, [])
            rest = key[len(prefix) :] if stem_of(mask) not in owners else ()
            if rest and (rest[0].isdigit() or not prefix[-1].isdigit()):
                matches, rest = [], ()
            if not matches and len(named) == 1 and mask not in self.beside and not any(word.isdigit() for word in key):
                matches, rest = list(named), key if len(masks) > 1 else ()
            if not matches:
                problem = CaseError(self._subject(mask), "this mask has no image", f"Add it. {_USE_MANIFEST}")
                yield Case(stem_of(mask), (), problem=problem, loose_mask=mask), mask
            for image in matches:
                paired[image].append(mask)
            structures[mask] = "_".join(rest)
        for image, name in named.items():
            beside = self.beside.get(image, [])
            for file in self._filed.get(image, ()):
                paired[image].append(file)
                structures[file] = structure_in(file, file.parent.name)
            parts = (
                [] if paired[image] else [f for f in beside if not (is_derived(f) or OVERLAP.fullmatch(f.parent.name))]
            )
            structures |= {file: file.parent.name for file in parts}
            case = self._case(name, image, paired[image] or parts, structures)
            lacking = ("no mask was found for this image",) if masks and not (paired[image] or parts) else ()
            if unused := ", ".join(f"{file.parent.name}/" for file in beside if file not in parts):
                lacking += (f"its files in {unused} were left out{' in favour of its label map' * (not parts)}",)
            yield replace(case, notes=case.notes + lacking + notes.get(name, ())), image

    def _case(self, name: str, image: Path, masks: list[Path], names: dict[Path, str] | None = None) -> Case:
        """`names` gives each mask's structure, or "" for a label map. By default its file name says which."""
        given = {mask: structure_in(mask, name) for mask in masks} if names is None else names
        found = [MaskFile(mask, self._subject(mask), given[mask] or None) for mask in masks]
        if names is None and len(masks) == 1 and named_as_mask(masks[0]):
            found = [replace(found[0], structure=None, lone_name=found[0].structure)]
        maps, parts = [m for m in found if m.structure is None], [m for m in found if m.structure is not None]
        # Structures in a folder of their own are the annotation, and a map is their summary. Others are mere helpers,
        # unless they are several and the map has only one class.
        is_annotation = not maps or any(part.path.parent not in (image.parent, maps[0].path.parent) for part in parts)
        is_annotation = is_annotation or (len(parts) > 1 and all(is_binary(mask.path) for mask in maps))
        used, unused = (parts, maps) if is_annotation else (maps, parts)
        scan = ImageFile(image, self._subject(image), tuple(used))
        if len(maps) > 1 and not is_annotation:
            cause = f"it has more than one label map ({_list(maps)})"
            return Case(name, (scan,), problem=CaseError(scan.subject, cause, _USE_MANIFEST))
        favoured = "the masks of single structures" if is_annotation else "its label map"
        return Case(name, (scan,), notes=(f"{_list(unused)} was left out in favour of {favoured}",) * bool(unused))

    def _channels(
        self, channels: dict[int, str], images: list[Path]
    ) -> tuple[dict[Path, str], dict[str, tuple[str, ...]]]:
        """Each image's case name. Of nnU-Net's numbered channels, only the CT is an image."""
        wanted = next((n for n, name in channels.items() if name.casefold() == "ct"), 0)
        matches = {image: _CHANNEL.fullmatch(stem_of(image)) for image in images}
        numbers = [int(match[2]) for match in matches.values() if match]
        in_folder = any(role_of(image.parent.name)[1] for image in images)
        if not (channels or (numbers and (in_folder or len(numbers) > 1) and not any(numbers))):
            return {image: stem_of(image) for image in images}, {}
        complete = {match[1] for match in matches.values() if match and int(match[2]) == wanted}
        named, notes = {}, {}
        for image, match in matches.items():
            if match and int(match[2]) == wanted:
                named[image] = match[1]
            elif match and match[1] in complete:
                notes[match[1]] = (f"of its channels, only the CT ({wanted:04}) is prepared",)
            else:
                named[image] = stem_of(image)
        return named, notes

    def _subject(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()


def _list(masks: Iterable[MaskFile]) -> str:
    return ", ".join(mask.subject for mask in masks)
