"""Cases whose masks matter more than their scan, which may be absent."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from ..cases import (
    Case,
    Dataset,
    ImageFile,
    Mask,
    MaskFile,
    Scan,
    Traits,
    starts_with_air,
    volume_stem,
    with_unique_names,
)
from ..errors import CaseError
from ..files import Digests
from ..grid import Grid
from .find import with_loose_masks
from .labelling import labelled, with_masks, with_segments
from .naming import IMAGE_WORDS, MASK_WORDS, OVERLAP, is_derived, role_of, split_of, stem_of, without, words_of
from .siblings import across_folders
from .walking import walk

Knows = Callable[[str], object]
"""Whether a name is that of a wanted structure."""


@dataclass(frozen=True)
class MaskSet:
    """Masks without a scan. One of them gives the grid."""

    reference: MaskFile
    masks: tuple[MaskFile, ...]
    files = ()
    traits = Traits()

    @property
    def subject(self) -> str:
        return self.reference.subject

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        return ImageFile(self.reference.path, self.subject).header()

    def read(self, digests: Digests, threads: int = 1) -> NoReturn:
        raise CaseError(self.subject, "it is a mask, and has no scan", "Add the scan.")


def with_mask_sets(source: Path, dataset: Dataset, knows: Knows, wants_scans: bool = False) -> Dataset:
    """Regroup what discovery found at `source` around its masks. With `wants_scans`, scans that have none stay."""
    root = source if source.is_dir() else source.parent
    files = [Path(file) for file in walk(root, []) if volume_stem(Path(file).name)] if source.is_dir() else []
    filed = list(_filed_sets(root, files, knows, dataset.classes))
    taken, unlabelled = {file for _, row in filed for file in row}, 0
    sets = [case for case, _ in filed] + list(_named_sets(root, [f for f in files if f not in taken], knows))
    taken.update(file for case in sets for file in case.files)
    studies = [case for case in dataset.cases if _is_study(case)]
    cases = [_around_masks(root, case, knows) for case in _on_studies(studies, sets, taken)]
    for case in dataset.cases:
        if _is_study(case) or not taken.isdisjoint([*case.files, case.loose_mask]):
            continue
        case = _around_masks(root, case, knows, wants_scans)
        if case.split == "test" and not (wants_scans or case.problem or any(scan.masks for scan in case.scans)):
            unlabelled += 1
        else:
            cases.append(case)
    longer = [_longer(root, case) for case in cases]
    notes = (f"Test scans without masks were left out ({unlabelled}).",) * bool(unlabelled)
    return with_segments(replace(dataset, cases=with_unique_names(cases, longer), notes=dataset.notes + notes))


def _is_study(case: Case) -> bool:
    return any(scan.traits.key for scan in case.scans)


def _on_studies(studies: list[Case], sets: list[Case], taken: set[Path]) -> Iterator[Case]:
    """A set without a scan goes to the nearest DICOM series that has its grid, unless another set does too."""
    members = {s.reference.path: s.masks for case in sets for s in case.scans if isinstance(s, MaskSet)}
    loose = [Case("", (), loose_mask=path) for path in members]

    def bare(scan: Scan) -> tuple[Mask, ...]:
        return tuple(mask for mask in scan.masks if taken.isdisjoint(mask.files))

    def whole(scan: Scan) -> tuple[Mask, ...]:
        paths = [mask.files[0] for mask in scan.masks if mask.files[0] in members]
        if len(paths) != 1:
            apart.update(paths)
            return bare(scan)
        return labelled(scan, members[paths[0]]).masks

    joined = list(with_loose_masks([with_masks(case, bare) for case in studies], loose))
    apart = {case.loose_mask for case in joined}
    yield from [with_masks(case, whole) for case in joined if not case.loose_mask]
    yield from (c for c in sets if not isinstance(scan := c.scans[0], MaskSet) or scan.reference.path in apart)


def _subject(root: Path, file: Path) -> str:
    return file.relative_to(root).as_posix() if file.is_relative_to(root) else file.name


def _home(root: Path, file: Path) -> Path:
    return file.parent.parent if file.parent != root and role_of(file.parent.name)[0] else file.parent


def _longer(root: Path, case: Case) -> str:
    """A DICOM study keeps its name: its folders may name a patient."""
    if not case.files or _is_study(case) or not case.files[0].is_relative_to(root):
        return case.name
    folders = _home(root, case.files[0]).relative_to(root).parts
    return "_".join(folders if folders[-1:] == (case.name,) else (*folders, case.name))


def _is_structure(name: str, knows: Knows) -> bool:
    """A number in a name may count cases, so such a name proves nothing."""
    return bool(knows(name)) and not (re.search(r"\d", name) and knows(re.sub(r"\d", "", name)))


def _filed_sets(
    root: Path, files: Sequence[Path], knows: Knows, classes: Mapping[int, str]
) -> Iterator[tuple[Case, list[Path]]]:
    """A case for each file name in folders named like liver/ and tumor/, with all of its files, used or not."""

    def is_known(folder: str) -> bool:
        return bool(role_of(folder)[0]) or _is_structure(folder, knows)

    mapped = {knows(name) for name in classes.values()} - {None}
    for rows in across_folders(root, (file for file in files if not _is_structure(stem_of(file), knows)), is_known):
        folders = {file.parent.name for row in rows.values() for file in row}
        has_all = bool(mapped) and mapped <= set(map(knows, folders))
        for name, row in rows.items():
            if any(knows(file.parent.name) or OVERLAP.fullmatch(file.parent.name) for file in row):
                left = _repeats(row, knows, has_all)
                case = _case(root, name, {file: _content(file.parent.name) for file in row if file not in left}, knows)
                note = f"its files in {', '.join(f'{file.parent.name}/' for file in left)} were left out, as repeats"
                yield replace(case, notes=(note,) * bool(left)), row


def _repeats(row: list[Path], knows: Knows, has_all: bool) -> list[Path]:
    """What an export makes from a case's masks. With `has_all`, each class of its label maps has a folder too."""
    folders = {file.parent.name for file in row}
    made = {"labels"} if has_all and any(map(knows, folders)) else set()
    made |= {"lesions"} if "tumor" in folders else set()
    return [file for file in row if file.parent.name in made or is_derived(file)]


def _content(folder: str) -> str:
    """What a folder's files hold, as a file's own name would say it."""
    return "labels" if OVERLAP.fullmatch(folder) else role_of(folder)[0] or folder


def _named_sets(root: Path, files: Sequence[Path], knows: Knows) -> Iterator[Case]:
    """A case for each folder with a file named like liver.nii.gz, and each prefix as in case1_liver.nii.gz."""
    homes: dict[Path, dict[Path, str]] = defaultdict(dict)
    for file in files:
        home, name = _home(root, file), stem_of(file)
        rest = None if _is_structure(name, knows) or name.casefold() in IMAGE_WORDS else without(name, home.name)
        homes[home][file] = name if rest is None or rest[:1].isdigit() else rest
    for home, names in homes.items():
        splits = {file: list(_splits(name)) for file, name in _numbers_first(names, knows).items()}
        anchors = {
            tuple(words_of(p)): p for found in splits.values() for p, rest in found if _is_structure(rest, knows)
        }
        members: dict[str, dict[Path, str]] = defaultdict(dict)
        for file, found in splits.items():
            for prefix, rest in reversed(found):
                if (key := tuple(words_of(prefix))) in anchors:
                    members[anchors[key]][file] = rest
                    break
        for prefix, named in members.items():
            yield _case(root, prefix or home.name, named, knows)


def _numbers_first(names: dict[Path, str], knows: Knows) -> dict[Path, str]:
    """Beside tumor_001, liver_001 is a structure of the case 001. Alone it is a case, as in the Decathlon."""
    found = {file: match for file, name in names.items() if (match := re.fullmatch(r"(\D+?)[\W_]*(\d+)", name))}
    structures = {knows(match[1]) for match in found.values()} - {None}
    has_whole = any(knows(match[1]) and not knows(match[0]) for match in found.values())  # one that has no parts
    if len(structures) < 2 or not has_whole or any(_is_structure(name, knows) for name in names.values()):
        return names
    return names | {file: f"{match[2]}_{match[1]}" for file, match in found.items()}


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """The ways to read a name as a case and a structure. A case's name ends in a number."""
    yield "", name
    for number in re.finditer(r"\d+", name):
        yield name[: number.end()], name[number.end() :].lstrip(" _-.")


def _case(root: Path, name: str, named: dict[Path, str], knows: Knows) -> Case:
    images, masks = [], []
    for file, rest in named.items():
        words = {word for word in words_of(rest) if not word.isdigit()}
        is_plain = not knows(rest) and words <= IMAGE_WORDS | MASK_WORDS
        in_mask_folder = file.parent != root and role_of(file.parent.name)[0] == "mask"
        is_scan = is_plain or (bool(words & IMAGE_WORDS) and starts_with_air(file))  # such as ct_portal
        if is_scan and not words & MASK_WORDS and not in_mask_folder:
            images.append(file)
        else:
            masks.append(MaskFile(file, _subject(root, file), None if is_plain else rest))
    masks.sort(key=lambda mask: mask.structure is None)
    split, wanted = split_of(root, masks[0].path.parent), [m for m in masks if m.structure and knows(m.structure)]
    scans: list[Scan] = [ImageFile(image, _subject(root, image), tuple(masks)) for image in images]
    if len(scans) > 1:
        cause = f"it is one of several scans beside the same masks ({', '.join(image.name for image in images)})"
        return Case(name, tuple(scans), split, CaseError(scans[0].subject, cause, "Keep the one that was segmented."))
    return Case(name, tuple(scans) or (MaskSet(max(wanted or masks, key=_extent), tuple(masks)),), split)


def _extent(mask: MaskFile) -> tuple[int, bool]:
    """The largest grid holds any cropped or coarser masks. Of equals, an organ's is the likeliest to be right."""
    with suppress(CaseError):
        return ImageFile(mask.path, mask.subject).header()[0].voxels, "liver" in words_of(mask.structure or "")
    return 0, False


def _around_masks(root: Path, case: Case, knows: Knows, wants_scans: bool = False) -> Case:
    """A volume file with no partner is taken for a label map, unless it is named as a scan or scans are wanted."""

    def named(mask: MaskFile) -> MaskFile:
        is_one = mask.structure is None and _is_structure(stem_of(mask.path), knows)
        return replace(mask, structure=stem_of(mask.path)) if is_one else mask

    file = case.loose_mask
    if len(case.scans) == 1 and isinstance(scan := case.scans[0], ImageFile) and not (scan.masks or case.notes):
        is_scan = IMAGE_WORDS & {*words_of(stem_of(scan.path))} or role_of(scan.path.parent.name)[0] == "image"
        file = None if is_scan or wants_scans or case.problem else scan.path
    if file:
        mask = named(MaskFile(file, _subject(root, file)))
        name = _home(root, file).name if {*words_of(stem_of(file))} <= MASK_WORDS else case.name
        return Case(name, (MaskSet(mask, (mask,)),), case.split)
    return with_masks(case, lambda scan: [named(m) if isinstance(m, MaskFile) else m for m in scan.masks])
