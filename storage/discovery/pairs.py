"""Pairs of scans: from two paths, or from the rows of a CSV file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ..cases import Case, Dataset, SetAside, volume_stem
from ..dicom.index import Index
from ..errors import CaseError, UsageError
from ..formats.tables import CASE_HEADINGS, Row
from .find import discover
from .labelling import labelled, masks_at, with_segments
from .manifest import archive_problem, headings, locate, name_rows, read_rows
from .prepared import find_prepared, is_prepared
from .walking import walk

ROLES = ("fixed", "moving")
_COLUMNS = {
    "case": (*CASE_HEADINGS, "pair", "pairid"),
    "fixed": headings("fixed", "fixedimage", "fixedscan", "reference", "template", "target"),
    "moving": headings("moving", "movingimage", "movingscan", "source"),
    "labels": headings("label", "movinglabel", "mask", "movingmask", "segmentation", "seg"),
    "fixed_phase": ("fixedphase",),
    "moving_phase": ("movingphase",),
}


@dataclass(frozen=True, kw_only=True)
class PairCase(Case):
    """Its `scans` are the fixed side's, then the moving side's."""

    fixed_count: int
    phases: tuple[str, str] = ("", "")
    """As the user wrote them for this pair."""
    classes: Mapping[int, str] = field(default_factory=dict)
    """The names of the moving side's label values."""

    @staticmethod
    def of(fixed: Case, moving: Case, classes: Mapping[int, str]) -> "PairCase":
        """It takes the moving case's name. Nothing uses the fixed side's masks."""
        bare = [scan if isinstance(scan, SetAside) else replace(scan, masks=()) for scan in fixed.scans]  # type: ignore
        problem = next((in_role(r, c.problem) for r, c in zip(ROLES, (fixed, moving), strict=True) if c.problem), None)
        scans = (*bare, *moving.scans)
        given = moving.name, scans, moving.split, problem, moving.notes, moving.patient
        return PairCase(*given, fixed_count=len(bare), classes=classes)

    @property
    def sides(self) -> tuple[Case, Case]:
        return Case(self.name, self.scans[: self.fixed_count]), Case(self.name, self.scans[self.fixed_count :])


def in_role(role: str, error: CaseError) -> CaseError:
    """The same error, saying which side it is about."""
    return replace(error, subject=f"{role} {error.subject}")


def pair_up(fixed: Path, moving: Path, labels: Path | None, index: Index) -> tuple[Dataset, bool]:
    """One fixed case goes with every moving one; several go by name. Also tells whether the fixed one is a template."""
    targets = _find(fixed, index)
    sources = targets if moving == fixed else _find(moving, index)
    if labels is not None:
        if len(sources.cases) > 1:
            raise UsageError(f"--labels is for one scan, and {moving} holds {len(sources.cases)}. Use --pairs.")
        if not labels.exists():
            raise UsageError(f"{labels} does not exist. Check the path.")
        sources = replace(sources, cases=[_with_labels(sources.cases[0], labels)])
    by_name = {case.name: case for case in targets.cases}
    if len(by_name) > 1 and by_name.keys().isdisjoint(case.name for case in sources.cases):
        raise UsageError(
            f"{fixed} holds {len(by_name)} cases, and none has the name of a case in {moving}. "
            "Name one fixed scan, or list the pairs in a CSV file for --pairs."
        )

    def partner(case: Case) -> Case:
        lacking = CaseError("cases", f"none is called {case.name}", "Add it, or list the pairs for --pairs.")
        return targets.cases[0] if len(by_name) == 1 else by_name.get(case.name, Case("", (), problem=lacking))

    cases = [PairCase.of(partner(case), case, sources.classes) for case in sources.cases]
    notes = tuple(dict.fromkeys(targets.notes + sources.notes))
    return Dataset(cases, sources.classes, notes), len(by_name) == 1 < len(cases)


def read_pairs(path: Path, index: Index) -> Dataset:
    """A pair a row. Paths are relative to the file."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Give --pairs a CSV file with the columns case, fixed and moving.")
    rows = read_rows(path, _COLUMNS, ROLES)
    if not rows:
        raise UsageError(f"{path} lists no pairs. Add a row for each under the header.")
    _read_headers([locate(path, row.cells[role]) for row in rows for role in ROLES if row.cells[role]], index)

    @cache
    def find(cell: str) -> Dataset | None:
        try:
            return _find(locate(path, cell), index)
        except (UsageError, OSError):  # their messages hold paths, which may name a patient
            return None

    cases = [_row_pair(path, row, [find(row.cells[r]) if row.cells[r] else None for r in ROLES]) for row in rows]
    classes = {value: name for case in cases for value, name in case.classes.items()}
    return replace(name_rows(path, rows, cases, "moving"), classes=classes)


def _row_pair(path: Path, row: Row, found: Sequence[Dataset | None]) -> PairCase:
    def refuse(cause: str, remedy: str) -> PairCase:
        problem = CaseError(f"{path.name}, line {row.line}", cause, remedy)
        return PairCase(row.cells["case"] or f"line-{row.line}", (), problem=problem, fixed_count=0)

    if error := archive_problem(path, [row.cells[column] for column in (*ROLES, "labels")]):
        return refuse(f"it has an archive that cannot be used: {error.cause}", error.remedy)
    for column in (*ROLES, "labels"):
        if not row.cells[column] and column in ROLES:
            return refuse(f"its {column} cell is empty", "Fill it in, or remove the row.")
        if not os.path.exists(locate(path, row.cells[column])):
            return refuse(f"the path in its {column} cell does not exist", "Paths are relative to the CSV file.")
    for role, dataset in zip(ROLES, found, strict=True):
        if dataset is None or len(dataset.cases) != 1:
            cause = f"its {role} cell leads to {len(dataset.cases) if dataset else 'no'} cases, and must lead to one"
            return refuse(cause, "Name one file, one study's folder or one prepared case.")
    fixed, moving = (dataset for dataset in found if dataset)
    source = moving.cases[0]
    if row.cells["labels"]:
        source = _with_labels(source, locate(path, row.cells["labels"]))
    pair = PairCase.of(fixed.cases[0], source, moving.classes)
    phases = row.cells["fixed_phase"], row.cells["moving_phase"]
    return replace(pair, name=row.cells["case"] or pair.name, phases=phases)


def _find(path: Path, index: Index) -> Dataset:
    dataset = find_prepared(path) if is_prepared(path) else discover(path, index)
    if not dataset.cases:
        raise UsageError(f"{path} has no complete case. See its cases.csv.")
    return dataset


def _read_headers(places: Sequence[Path], index: Index) -> None:
    """All at once, so that workers can share them. The index then remembers them for each row."""
    folders = [os.path.abspath(p) for p in dict.fromkeys(places) if os.path.isdir(p) and not is_prepared(p)]
    index.read([[f for f in walk(Path(folder), []) if not volume_stem(os.path.basename(f))] for folder in folders])


def _with_labels(case: Case, path: Path) -> Case:
    """A label map, or a folder with a mask for each structure, in place of the labels that were found."""
    if not (masks := masks_at(path)):
        remedy = "Name a NIfTI, NRRD or MetaImage mask or a folder of them. Put a DICOM SEG beside its series."
        return replace(case, problem=CaseError("labels", "they are not a mask or a folder of masks", remedy))
    case = replace(case, scans=tuple(s if isinstance(s, SetAside) else labelled(s, masks) for s in case.scans))
    return with_segments(Dataset([case])).cases[0]
