"""Pair volume files into cases, by the folder and file names that data sets commonly use."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from .cases import SPLITS, Case, Dataset, ImageFile, MaskFile, Split, starts_with_air, volume_stem, with_unique_names
from .errors import CaseError, UsageError
from .files import read_json
from .tables import CASE_HEADINGS, SPLIT_HEADINGS, read_table

IMAGE_WORDS = {"ct", "image", "images", "imaging", "img", "scan", "scans", "volume", "volumes", "vol"}
MASK_WORDS = {"label", "labels", "mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt"}
_ROLE, _SET = "|".join(IMAGE_WORDS | MASK_WORDS), "set|data|dataset|cases|split"
_SPLIT = "|".join(word for word in SPLITS if len(word) > 2)
_ROLE_FOLDER = re.compile(rf"(?:({_SPLIT})[ _-]?)?({_ROLE})[ _-]?({'|'.join(SPLITS)})?")
_SPLIT_FOLDER = re.compile(rf"(?:(?:{_SET})[ _-]?)?({_SPLIT})(?:[ _-]?(?:{_SET}))?")
_MODALITIES = {"pet", "suv", "mr", "mri", "dose", "rtdose"}
_NOT_STRUCTURES = {*IMAGE_WORDS, *SPLITS, *_MODALITIES, "phase", "arterial", "venous", "delayed"}
_DERIVED = re.compile(r"(distance|instances)_\d+|.+_mended")
OVERLAP = re.compile(r"overlap_\d+")
"""With `_DERIVED`, the folders of an export that add no structure to its label maps."""
_CHANNEL = re.compile(r"(.+)_(\d{4})")
_USE_MANIFEST = "Rename the files so that they pair up, or list them in a CSV manifest."


def arrange(root: Path, files: Sequence[Path]) -> Dataset:
    """Make cases of the volume files under `root`. A file that fits nowhere is a case with a problem."""
    return _Arrangement(root, files).dataset()


def with_lone_masks_named(dataset: Dataset) -> Dataset:
    """A case's only mask, such as liver_mask, is a label map; unless other cases show that it is one of several."""

    def words(name: str | None) -> tuple[str, ...]:
        return tuple(word for word in _key(name or "") if not word.isdigit())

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


def split_of(root: Path, folder: Path) -> Split:
    """The split that the nearest folder under `root` is named after."""
    for part in reversed(folder.relative_to(root).parts):
        if split := _named_split(part) or role_of(part)[1]:
            return split
    return "train"


def _named_split(folder: str) -> Split | None:
    match = _SPLIT_FOLDER.fullmatch(folder.casefold())
    return SPLITS.get(match[1] if match else folder.casefold())


def _place(root: Path, file: Path) -> tuple[Path, str, Split | None]:
    """A file's home, and the role and split that the folders between them give it: imagesTr/ or images/train/."""
    folder, split = file.parent, None
    if root not in (folder, folder.parent) and role_of(folder.parent.name)[0] and (split := _named_split(folder.name)):
        folder = folder.parent
    role, own = role_of(folder.name) if folder != root else ("", None)
    return folder.parent if role else folder, role, split or own


def is_other_modality(file: Path) -> bool:
    return not (_MODALITIES.isdisjoint(words_of(_stem(file))) or _named_as_mask(file))


def _stem(path: Path) -> str:
    return volume_stem(path.name) or path.name


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", text.casefold())


def _key(stem: str) -> tuple[str, ...]:
    """What an image's name and its mask's have in common."""
    return tuple(word for word in words_of(stem) if word not in IMAGE_WORDS and word not in MASK_WORDS)


def _named_as_mask(path: Path) -> bool:
    return not MASK_WORDS.isdisjoint(words_of(_stem(path)))


@cache
def role_of(folder: str) -> tuple[str, Split | None]:
    """Whether a folder's name says that it holds images or masks, and of which split."""
    if match := _ROLE_FOLDER.fullmatch(folder.casefold()):
        return "mask" if match[2] in MASK_WORDS else "image", SPLITS.get(match[1] or match[3])
    return "", None


def without(name: str, part: str) -> str | None:
    """What is left of a name that starts or ends with the words of `part`."""
    pattern = r"[\W_]*".join(map(re.escape, words_of(part)))
    match = pattern and re.fullmatch(rf"{pattern}(?!\d)[\W_]*(.*)|(.*?)[\W_]+{pattern}", name, re.IGNORECASE)
    return (match[1] or match[2] or "") if match else None


def is_derived(file: Path) -> bool:
    return bool(_DERIVED.fullmatch(file.parent.name))


def across_folders(
    root: Path, files: Iterable[Path], is_known: Callable[[str], object]
) -> Iterator[dict[str, list[Path]]]:
    """Where sibling folders each hold a file for every case, as liver/a.nii and tumor/a.nii do: each case's files.

    A folder counts if its name `is_known`, or if most of its cases are also in such a folder.
    """
    homes: dict[Path, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in sorted(files):
        if (folder := file.parent) != root and _key(_stem(file)):
            is_nested = folder.parent != root and role_of(folder.parent.name)[0] == "mask"
            homes[folder.parents[is_nested]][folder].append(file)
    for folders in homes.values():
        if known := [folder for folder in folders if is_known(folder.name)]:
            others = [f for f in folders if not is_known(f.name) and _NOT_STRUCTURES.isdisjoint(words_of(f.name))]
            ways = (_rows(folders, known, others, name_of) for name_of in (_stem, _bare_stem))
            rows = max(ways, key=_pairs_in)
            if _pairs_in(rows):
                yield rows


def _bare_stem(file: Path) -> str:
    """Of liver/p1_liver_mask.nii, p1."""
    name = _stem(file)
    for part in (*(word for word in words_of(name) if word in IMAGE_WORDS | MASK_WORDS), file.parent.name):
        name = without(name, part) or name
    return name


def _rows(
    folders: dict[Path, list[Path]], known: list[Path], others: list[Path], name_of: Callable[[Path], str]
) -> dict[str, list[Path]]:
    names = {name_of(file) for folder in known for file in folders[folder]}
    alike = [f for f in others if 2 * sum(name_of(file) in names for file in folders[f]) > len(folders[f])]
    rows = defaultdict(list)
    for file in (file for folder in known + alike for file in folders[folder]):
        rows[name_of(file)].append(file)
    return rows


def _pairs_in(rows: dict[str, list[Path]]) -> int:
    """How many files join a case from another folder. 0 if a folder has two files of one case."""
    is_clear = all(len({file.parent for file in row}) == len(row) for row in rows.values())
    return is_clear * sum(len(row) - 1 for row in rows.values())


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
        self._exported: dict[tuple[Path, str], Split] = {}
        # A home is a folder together with its image and mask folders of one split.
        self.homes: dict[tuple[Path, Split | None], list[Path]] = defaultdict(list)
        for file in sorted(files):
            home, _, split = _place(root, file)
            self.homes[home, split].append(file)

    def _filed_by_case(self, files: Sequence[Path]) -> dict[Path, list[Path]]:
        """For images/a.nii, the files in masks/a/."""
        images, filed = {}, defaultdict(list)
        for file in files:
            home, role, split = _place(self.root, file)
            images |= {(home, split, _key(_stem(file))): file} if role == "image" and _key(_stem(file)) else {}
        for file in sorted(files) if images else ():
            if file.parent != self.root:
                home, role, split = _place(self.root, file.parent)
                if role == "mask" and (image := images.get((home, split, _key(file.parent.name)))):
                    filed[image].append(file)
        return dict(filed)

    def dataset(self) -> Dataset:
        found = []
        for (home, split), files in self.homes.items():
            split = split or split_of(self.root, home)
            for case, file in self._cases(home, files):
                found.append((replace(case, split=self._exported.get((home, case.name), split)), file))
        listed = self._listed_splits()
        cases = [
            replace(case, split=listed.get(case.name, case.split), patient=self._patients.get(file, ""))
            for case, file in found
        ]
        longer = ["_".join([*file.parent.relative_to(self.root).parts, _stem(file)]) for _, file in found]
        return Dataset(with_unique_names(cases, longer), self.classes)

    def _is_scan(self, file: Path, name: str) -> bool:
        """For a file that `name` would make a structure. The first of each name decides, so few are opened."""
        if name not in self._are_scans:
            self._are_scans[name] = starts_with_air(file)
        return self._are_scans[name]

    def _cases(self, home: Path, files: list[Path]) -> Iterator[tuple[Case, Path]]:
        def is_mask(file: Path) -> bool:
            role = _place(self.root, file)[1]
            return role == "mask" or (role == "" and _named_as_mask(file))

        masks, images = (
            [file for file in files if is_mask(file)],
            [file for file in files if not is_mask(file)],
        )
        plain = [file for file in images if _stem(file).casefold() in IMAGE_WORDS]
        numbered = any(
            re.search(r"\d{3}|^\d", _stem(f)) or IMAGE_WORDS & {*words_of(_stem(f))} for f in {*images} - {*plain}
        )
        if len(plain) == 1 and not numbered and self.beside.keys().isdisjoint(files):
            scans = [
                file
                for file in images
                if file != plain[0] and (is_other_modality(file) or self._is_scan(file, _stem(file)))
            ]
            yield self._case(home.name, plain[0], [file for file in files if file not in (*plain, *scans)]), plain[0]
            for file in scans:
                self._patients[file] = self._patients[plain[0]] = str(home)
                case = self._case(f"{home.name}_{_stem(file)}", file, [])
                yield replace(case, notes=(f"it is a second scan; the folder's masks went to {plain[0].name}",)), file
            return
        named, notes = self._channels(home, images)
        owners: dict[object, list[Path]] = defaultdict(list)
        for image, name in named.items():
            owners[name].append(image)
            owners[_key(name)].append(image)
        paired: dict[Path, list[Path]] = defaultdict(list)
        structures: dict[Path, str] = {}
        for mask in masks:
            key = _key(_stem(mask))
            prefix = next((key[:n] for n in range(len(key), 0, -1) if key[:n] in owners), key)
            matches = owners.get(_stem(mask)) or owners.get(prefix, [])
            rest = key[len(prefix) :] if _stem(mask) not in owners else ()
            if rest and (rest[0].isdigit() or not prefix[-1].isdigit()):
                matches, rest = [], ()
            if not matches and len(named) == 1 and mask not in self.beside and not any(word.isdigit() for word in key):
                matches, rest = list(named), key if len(masks) > 1 else ()
            if not matches:
                problem = CaseError(self._subject(mask), "this mask has no image", f"Add it. {_USE_MANIFEST}")
                yield Case(_stem(mask), (), problem=problem, loose_mask=mask), mask
            for image in matches:
                paired[image].append(mask)
            structures[mask] = "_".join(rest)
        for image, name in named.items():
            beside = self.beside.get(image, [])
            for file in self._filed.get(image, ()):
                paired[image].append(file)
                structures[file] = _structure(file, file.parent.name)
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
        given = {mask: _structure(mask, name) for mask in masks} if names is None else names
        found = [MaskFile(mask, self._subject(mask), given[mask] or None) for mask in masks]
        if names is None and len(masks) == 1 and _named_as_mask(masks[0]):
            found = [replace(found[0], structure=None, lone_name=found[0].structure)]
        maps, parts = [m for m in found if m.structure is None], [m for m in found if m.structure is not None]
        # Structures in a folder of their own are the annotation, and a map is their summary. Others are mere helpers.
        is_annotation = not maps or any(part.path.parent not in (image.parent, maps[0].path.parent) for part in parts)
        used, unused = (parts, maps) if is_annotation else (maps, parts)
        scan = ImageFile(image, self._subject(image), tuple(used))
        if len(maps) > 1 and not is_annotation:
            cause = f"it has more than one label map ({_list(maps)})"
            return Case(name, (scan,), problem=CaseError(scan.subject, cause, _USE_MANIFEST))
        favoured = "the masks of single structures" if is_annotation else "its label map"
        return Case(name, (scan,), notes=(f"{_list(unused)} was left out in favour of {favoured}",) * bool(unused))

    def _channels(self, home: Path, images: list[Path]) -> tuple[dict[Path, str], dict[str, tuple[str, ...]]]:
        """Each image's case name. Of nnU-Net's numbered channels, only the CT is an image."""
        description = self._description(home)
        channels = description.get("channel_names") or {}
        wanted = next((int(n) for n, name in channels.items() if str(name).casefold() == "ct"), 0)
        matches = {image: _CHANNEL.fullmatch(_stem(image)) for image in images}
        numbers = [int(match[2]) for match in matches.values() if match]
        in_folder = any(role_of(image.parent.name)[1] for image in images)
        if not (channels or (numbers and (in_folder or len(numbers) > 1) and not any(numbers))):
            return {image: _stem(image) for image in images}, {}
        complete = {match[1] for match in matches.values() if match and int(match[2]) == wanted}
        named, notes = {}, {}
        for image, match in matches.items():
            if match and int(match[2]) == wanted:
                named[image] = match[1]
            elif match and match[1] in complete:
                notes[match[1]] = (f"of its channels, only the CT ({wanted:04}) is prepared",)
            else:
                named[image] = _stem(image)
        return named, notes

    def _description(self, home: Path) -> dict[str, Any]:
        """A Decathlon or nnU-Net dataset.json. Its class names are added to the data set's."""
        path = home / "dataset.json"
        if not path.is_file():
            return {}
        try:
            description = read_json(path)
            channels = {int(n): name for n, name in description.get("channel_names", {}).items()}
            if isinstance(splits := description.get("splits"), dict):  # of our own NIfTI export
                self._exported |= {
                    (home, n): SPLITS[s] for n, s in splits.items() if isinstance(s, str) and s in SPLITS
                }
            for number, name in _class_names(description.get("labels", {})):
                if number and self.classes.setdefault(number, name) != name:
                    raise UsageError(
                        f"{path} calls label {number} '{name}', but it is also called '{self.classes[number]}'. "
                        "Prepare each data set on its own."
                    )
        except UsageError:
            raise
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is not a valid data set description ({error}). Mend or remove it.") from None
        return {"channel_names": channels}

    def _listed_splits(self) -> dict[str, Split]:
        """The splits in TotalSegmentator's meta.csv."""
        path = self.root / "meta.csv"
        if not path.is_file():
            return {}
        rows = read_table(path, {"case": ("imageid", *CASE_HEADINGS), "split": SPLIT_HEADINGS}, ["case"])
        splits: dict[str, Split] = {}
        for row in rows:
            if (split := row.cells["split"].casefold()) in SPLITS:
                splits[row.cells["case"]] = SPLITS[split]
            elif split:
                raise UsageError(f"{path}, line {row.line}: '{split}' is not a split. Write train, val or test.")
        return splits

    def _subject(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()


def _class_names(labels: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """An nnU-Net region, such as "liver": [1, 2], names the one value that no smaller region has."""
    taken: set[int] = set()
    for key, value in sorted(labels.items(), key=lambda item: len(item[1]) if isinstance(item[1], list) else 0):
        if not isinstance(value, list):
            number, name = (int(key), str(value)) if key.isdigit() else (int(value), key)
        elif len(own := {*map(int, value)} - taken) == 1:
            number, name = own.pop(), key
        else:
            continue
        taken.add(number)
        yield number, name


def _structure(mask: Path, case: str) -> str:
    """What a mask's file name says that it holds; "" for a label map."""
    is_map = _key(_stem(mask)) in ((), _key(case), ("combined",), ("all",))
    return "" if is_map else re.sub(rf"^{re.escape(case)}[\W_]+(?=[^\W\d_])", "", _stem(mask), flags=re.IGNORECASE)


def _list(masks: Iterable[MaskFile]) -> str:
    return ", ".join(mask.subject for mask in masks)
