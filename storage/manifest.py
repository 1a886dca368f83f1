"""A CSV file that lists the cases."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from .cases import SPLITS, Case, Dataset, ImageFile, MaskFile, volume_stem, with_unique_names
from .errors import CaseError, UsageError
from .tables import Row, read_table


def _headings(*roots: str) -> list[str]:
    return [root + ending for root in roots for ending in ("", "s", "path", "file", "filename", "filepath")]


CASE_HEADINGS = ("case", "caseid", "casename", "id", "name", "imageid", "subject", "subjectid")
SPLIT_HEADINGS = ("split", "set", "subset", "partition")
_COLUMNS = {
    "case": CASE_HEADINGS,
    "image": [*_headings("image", "ct", "scan", "volume", "img"), "path", "file", "filename", "filepath"],
    "label": _headings("label", "mask", "segmentation", "seg"),
    "split": SPLIT_HEADINGS,
}


def read_manifest(path: Path) -> Dataset:
    rows = read_table(path, _COLUMNS, required=["image"])
    for row in rows:
        for heading, value in row.others.items():
            if volume_stem(Path(value).name):
                raise UsageError(
                    f"{path}, line {row.line}: '{value}' is under '{heading}', which is neither the image nor "
                    "the label column. Rename or remove that column, or quote a cell that holds the separator."
                )
    cases = [_case(path, row) for row in rows]
    given = Counter(row.cells["case"].casefold() for row in rows)
    for n, row in enumerate(rows):
        if row.cells["case"] and given[row.cells["case"].casefold()] > 1:
            cause = f"the case name '{row.cells['case']}' is on more than one row"
            problem = CaseError(f"{path.name}, line {row.line}", cause, "Give each row a name of its own.")
            cases[n] = replace(cases[n], problem=problem)
    longer = [
        row.cells["case"] or f"{_locate(path, row.cells['image']).parent.name}_{case.name}"
        for row, case in zip(rows, cases, strict=True)
    ]
    ignored = sorted({heading for row in rows for heading in row.others})
    notes = (f"Manifest columns that were not used: {', '.join(ignored)}.",) if ignored else ()
    return Dataset(with_unique_names(cases, longer), notes=notes)


def _locate(manifest: Path, cell: str) -> Path:
    return manifest.parent / cell.replace("\\", "/")


def _case(manifest: Path, row: Row) -> Case:
    image, label, split = row.cells["image"], row.cells["label"], row.cells["split"].casefold() or "train"
    path, where = _locate(manifest, image), f"{manifest.name}, line {row.line}"
    name = row.cells["case"] or volume_stem(path.name) or f"line-{row.line}"
    if not image:
        return Case(name, (), problem=CaseError(where, "its image cell is empty", "Fill it in, or remove the row."))
    if split not in SPLITS:
        cause = f"'{row.cells['split']}' is not a split"
        return Case(name, (), problem=CaseError(where, cause, "Write train, val or test."))
    masks, location = [], _locate(manifest, label)
    if label and location.is_dir():
        files = [file for file in sorted(location.iterdir()) if volume_stem(file.name)]
        masks = [MaskFile(file, f"{label}/{file.name}", volume_stem(file.name)) for file in files]
    if label and not masks:
        masks = [MaskFile(location, label)]
    return Case(name, (ImageFile(path, image, tuple(masks)),), SPLITS[split])
