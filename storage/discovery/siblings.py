"""Data sets that keep each case's files in sibling folders."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .naming import (
    IMAGE_WORDS,
    MASK_WORDS,
    NOT_STRUCTURES,
    key_of,
    role_of,
    stem_of,
    without,
    words_of,
)


def across_folders(
    root: Path, files: Iterable[Path], is_known: Callable[[str], object]
) -> Iterator[dict[str, list[Path]]]:
    """Where sibling folders each hold a file for every case, as liver/a.nii and tumor/a.nii do: each case's files.

    A folder counts if its name `is_known`, or if most of its cases are also in such a folder.
    """
    homes: dict[Path, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in sorted(files):
        if (folder := file.parent) != root and key_of(stem_of(file)):
            is_nested = folder.parent != root and role_of(folder.parent.name)[0] == "mask"
            homes[folder.parents[is_nested]][folder].append(file)
    for folders in homes.values():
        if known := [folder for folder in folders if is_known(folder.name)]:
            others = [f for f in folders if not is_known(f.name) and NOT_STRUCTURES.isdisjoint(words_of(f.name))]
            ways = (_rows(folders, known, others, name_of) for name_of in (stem_of, _bare_stem))
            rows = max(ways, key=_pairs_in)
            if _pairs_in(rows):
                yield rows


def _bare_stem(file: Path) -> str:
    """Of liver/p1_liver_mask.nii, p1."""
    name = stem_of(file)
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
