"""A CSV file that lists the cases."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from ..cases import SPLITS, Case, Dataset, ImageFile, MaskFile, volume_stem, with_unique_names
from ..dicom.index import Index
from ..dicom.patients import with_patients
from ..dicom.series import Series
from ..dicom.studies import find_studies
from ..errors import CaseError, UsageError
from ..files import digest_json
from ..formats.tables import CASE_HEADINGS, SPLIT_HEADINGS, Row, read_table
from .labelling import labelled, masks_at
from .naming import IMAGE_WORDS, MASK_WORDS, role_of, words_of
from .walking import walk


def headings(*roots: str) -> list[str]:
    return [root + ending for root in roots for ending in ("", "s", "path", "file", "filename", "filepath")]


_COLUMNS = {
    "case": CASE_HEADINGS,
    "image": [
        *headings("image", "ct", "scan", "volume", "img"),
        "path",
        "file",
        "filename",
        "filepath",
        "dicom",
        "folder",
    ],
    "label": headings("label", "mask", "segmentation", "seg"),
    "split": SPLIT_HEADINGS,
    "patient": ("patient", "patientid", "mrn"),
}


def read_manifest(path: Path, index: Index) -> Dataset:
    rows = read_rows(path, _COLUMNS, ["image"])
    listings = index.read([_dicom_files(path, row) for row in rows])
    cases = [_case(path, row, find_studies(listing)) for row, listing in zip(rows, listings, strict=True)]
    cases = [replace(case, patient=row.cells["patient"].casefold()) for case, row in zip(cases, rows, strict=True)]
    return name_rows(path, rows, with_patients(cases, index.cache), "image")


def read_rows(path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str]) -> list[Row]:
    """As `read_table`, but a scan under a heading that means nothing to us is an error."""
    rows = read_table(path, columns, required)
    for row in rows:
        for heading, value in row.others.items():
            if volume_stem(Path(value).name):
                raise UsageError(
                    f"{path}, line {row.line}: '{value}' is under '{heading}', which is neither the "
                    f"{', the '.join(required)} nor the label column. Rename or remove that column, or quote a cell "
                    "that holds the separator."
                )
    return rows


def name_rows(path: Path, rows: Sequence[Row], found: Sequence[Case], column: str) -> Dataset:
    """Make the names of the rows' cases unique. One that a row does not give may take its folder's from `column`."""
    cases = list(found)
    given = Counter(row.cells["case"].casefold() for row in rows)
    for n, row in enumerate(rows):
        if row.cells["case"] and given[row.cells["case"].casefold()] > 1:
            cause = f"the case name '{row.cells['case']}' is on more than one row"
            problem = CaseError(f"{path.name}, line {row.line}", cause, "Give each row a name of its own.")
            cases[n] = replace(cases[n], problem=problem)
    longer = [case.name for case in cases]
    namesakes = defaultdict(list)
    for n, row in enumerate(rows):
        namesakes[cases[n].name.casefold()] += [n] * (not row.cells["case"])
    for group in (group for group in namesakes.values() if len(group) > 1):
        for n, prefix, suffix in zip(group, *_telling_apart(path, [rows[n] for n in group], column), strict=True):
            longer[n] = f"{prefix}{longer[n]}{suffix}"
    ignored = sorted({heading for row in rows for heading in row.others})
    notes = (f"Manifest columns that were not used: {', '.join(ignored)}.",) if ignored else ()
    return Dataset(with_unique_names(cases, longer), notes=notes)


def _telling_apart(path: Path, rows: Sequence[Row], column: str) -> tuple[list[str], list[str]]:
    """For cases of one name: the fewest folders that differ, or else a tag of the row. Neither rests on their order."""
    files = [locate(path, row.cells[column]) for row in rows]
    folders = [file.parent.parts[1:] if volume_stem(file.name) else () for file in files]  # DICOM's may name a patient
    depth = next(n for n in count(1) if len({parts[-n:] for parts in folders}) == len(set(folders)))
    prefixes = ["".join(f"{part}_" for part in parts[-depth:]) for parts in folders]
    uses = Counter(prefixes)
    return prefixes, [f"-{digest_json(row.cells)[:6]}" * (uses[p] > 1) for row, p in zip(rows, prefixes, strict=True)]


def locate(manifest: Path, cell: str) -> Path:
    return manifest.parent / cell.replace("\\", "/")


def _dicom_files(manifest: Path, row: Row) -> list[str]:
    """The files of a row whose image is a DICOM folder or file, with those of its labels."""
    if not row.cells["image"] or volume_stem(locate(manifest, row.cells["image"]).name):
        return []
    places = [locate(manifest, cell) for cell in (row.cells["image"], row.cells["label"]) if cell]
    files = [file for place in places for file in (walk(place, []) if place.is_dir() else [str(place)])]
    return [file for file in dict.fromkeys(files) if not volume_stem(Path(file).name) and Path(file).exists()]


def _case(manifest: Path, row: Row, studies: list[Case]) -> Case:
    image, label, split = row.cells["image"], row.cells["label"], row.cells["split"].casefold() or "train"
    path, where = locate(manifest, image), f"{manifest.name}, line {row.line}"
    name = row.cells["case"] or volume_stem(path.name) or (studies[0].name if studies else f"line-{row.line}")
    if not image:
        return Case(name, (), problem=CaseError(where, "its image cell is empty", "Fill it in, or remove the row."))
    if split not in SPLITS:
        cause = f"'{row.cells['split']}' is not a split"
        return Case(name, (), problem=CaseError(where, cause, "Write train, val or test."))
    location = locate(manifest, label)
    masks = masks_at(location, path) if label else []
    if volume_stem(path.name):
        shown = _shown(label, row, f"the label on {where}")
        masks = [replace(mask, subject=f"{shown}/{mask.structure}") for mask in masks if mask.structure]
        masks = masks or [MaskFile(location, shown)] * bool(label)
        return Case(name, (ImageFile(path, _shown(image, row, f"the image on {where}"), tuple(masks)),), SPLITS[split])
    if len(studies) != 1:
        cause = f"its image and label cells lead to {len(studies) or 'no'} DICOM studies, and a row is one case"
        return Case(name, (), problem=CaseError(where, cause, "Check the paths, and name the folder of one study."))
    scans = studies[0].scans
    if masks:
        scans = tuple(labelled(scan, masks) if isinstance(scan, Series) else scan for scan in scans)
    elif label and not any(scan.masks for scan in scans):
        cause = "its label cell leads to no mask, SEG or RTSTRUCT of a usable series"
        return Case(name, scans, problem=CaseError(where, cause, "Check the path, or empty the cell."))
    return replace(studies[0], name=name, scans=scans, split=SPLITS[split])


def _shown(cell: str, row: Row, place: str) -> str:
    """A path may be what the case's new name hides, so it is shown only as far as it says no more than that name."""
    known = {*words_of(row.cells["case"]), *IMAGE_WORDS, *MASK_WORDS, *SPLITS, "0000", "data"}

    def is_plain(part: str) -> bool:
        return not row.cells["case"] or bool(role_of(part)[0]) or {*words_of(volume_stem(part) or part)} <= known

    parts = cell.replace("\\", "/").split("/")
    return cell if all(map(is_plain, parts)) else f"{place} ({parts[-1]})" if is_plain(parts[-1]) else place
