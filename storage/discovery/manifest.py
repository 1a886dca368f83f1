"""A CSV file that lists the cases: reading it, and writing what discovery found."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, groupby
from pathlib import Path

from ..archives.scratch import View, opened, origins, prefetch, view_of
from ..cases import SPLITS, Case, Dataset, ImageFile, MaskFile, Scan, SetAside, volume_stem, with_unique_names
from ..dicom.index import Index
from ..dicom.labels.folders import MaskFolder, mask_folders
from ..dicom.patients import with_patients
from ..dicom.privacy import identifies
from ..dicom.series import Series
from ..dicom.studies import find_studies
from ..errors import CaseError, UsageError
from ..files import digest, digest_json
from ..formats.tables import CASE_HEADINGS, SPLIT_HEADINGS, Row, read_table, write_table
from ..phases import phase_called
from .declared_phases import join_phases, with_declared_phase
from .descriptions import Descriptions
from .labelling import labelled, masks_at
from .leftovers import MaskSet
from .naming import IMAGE_WORDS, MASK_WORDS, composed, plain_role, words_of
from .pairing import File, Knows, is_structure, knows_none
from .walking import walk


def headings(*roots: str) -> list[str]:
    return [root + ending for root in roots for ending in ("", "s", "path", "file", "filename", "filepath")]


_COLUMNS = {
    "case": CASE_HEADINGS,
    "image": [*headings("image", "ct", "scan", "volume", "img"), *headings("")[2:], "dicom", "folder"],
    "label": headings("label", "mask", "segmentation", "seg"),
    "structure": ("structure",),
    "split": SPLIT_HEADINGS,
    "patient": ("patient", "patientid", "mrn"),
    "phase": ("phase", "contrastphase"),
    "dataset_json": ("datasetjson",),
    "unresolved": ("unresolved",),
}
_CHANNEL = "channel "


def read_manifest(path: Path, index: Index, knows: Knows = knows_none, channels: Sequence[str] = ()) -> Dataset:
    """Rows with the same case and image add up to one case. A column may be headed as one of `channels`."""
    groups: dict[object, list[Row]] = defaultdict(list)
    listed = read_rows(path, _with_channel_columns(channels), ["image"])
    has_phases = any(phase_called(row.cells["phase"]) for row in listed)
    for row in listed:
        if row.cells["phase"] and not has_phases:  # such as a trial's
            row.others["phase"], row.cells["phase"] = row.cells["phase"], ""
        name = row.cells["case"] or bool(row.cells["structure"]) or str(row.line)
        groups[name, row.cells["image"], phase_called(row.cells["phase"])].append(row)
    rows = [group[0] for group in groups.values()]
    places = list(dict.fromkeys((row.cells["image"], row.cells["label"]) for row in rows))
    prefetch(_in_input(path, cell) for place in places for cell in place if cell)
    studies = dict(zip(places, map(find_studies, index.read([_dicom_files(path, *p) for p in places])), strict=True))
    _hide_patients(rows, [study for found in studies.values() for study in found])
    further = _further_channels(path, rows, channels, index)
    told = Descriptions({locate(path, cell) for row in rows if (cell := row.cells["dataset_json"])})
    cases = []
    for row, group in zip(rows, groups.values(), strict=True):
        case = _case(path, group, studies[row.cells["image"], row.cells["label"]], knows)
        case = with_declared_phase(case, group, f"{path.name}, line {row.line}")
        own = {name: further[name, cell] for name in channels[1:] if (cell := row.cells[_CHANNEL + name])}
        case = replace(case, channels={channels[0]: case.scans, **own}) if own else case
        described = told.nearest(locate(path, cell)).problem if (cell := row.cells["dataset_json"]) else None
        case = replace(case, problem=case.problem or described, is_named=case.is_named or bool(row.cells["case"]))
        cases.append(replace(case, patient=row.cells["patient"].casefold(), columns=_other_cells(group)))
    rows, cases = join_phases(rows, cases)
    others = dict.fromkeys(heading for case in cases for heading in case.columns)
    notes = (f"Manifest columns that are only copied to cases.csv: {', '.join(others)}.",) * bool(others)
    return replace(name_rows(path, rows, with_patients(cases, index.cache), "image"), classes=told.classes, notes=notes)


def _hide_patients(rows: Sequence[Row], studies: Sequence[Case]) -> None:
    """Give a neutral name to each row that would be named after a file or folder that names a patient of `studies`."""
    unnamed = [row for row in rows if not row.cells["case"] and volume_stem(Path(row.cells["image"]).name)]
    if unnamed and studies:
        is_private = identifies(study.scans[0].files[0] for study in studies)
        for row in unnamed:
            if is_private("/".join(Path(row.cells["image"]).parts[-2:])):
                row.cells["case"] = f"unnamed-{digest(row.cells['image'])[:8]}"


def _other_cells(rows: Sequence[Row]) -> dict[str, str]:
    """Where the rows of one case differ, all their values are kept."""
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for heading, cell in (item for row in rows for item in row.others.items()):
        values[heading.strip()][cell] = None
    return {heading: "; ".join(cells) for heading, cells in values.items()}


def _with_channel_columns(channels: Sequence[str]) -> Mapping[str, Sequence[str]]:
    """The first channel's column stands for the image's."""
    keys = [re.sub(r"[\W_]", "", name) for name in channels]
    further = {_CHANNEL + name: headings(key) for name, key in zip(channels[1:], keys[1:], strict=True)}
    taken = {heading for own in further.values() for heading in own}
    images = [heading for heading in (*headings(*keys[:1]), *_COLUMNS["image"]) if heading not in taken]
    return _COLUMNS | {"image": images} | further


def _further_channels(
    manifest: Path, rows: Sequence[Row], channels: Sequence[str], index: Index
) -> dict[tuple[str, str], tuple[Scan, ...]]:
    """The scans that each channel's cells lead to, by the channel and the cell."""
    cells = {(name, cell): row for row in rows for name in channels[1:] if (cell := row.cells[_CHANNEL + name])}
    listings, found = index.read([_dicom_files(manifest, cell, "") for _, cell in cells]), {}
    for ((name, cell), row), studies in zip(cells.items(), map(find_studies, listings), strict=True):
        path, where = locate(manifest, cell), f"the {name} on {manifest.name}, line {row.line}"
        if volume_stem(path.name):
            found[name, cell] = (ImageFile(path, _shown(cell, row, where)),)
        elif len(studies) == 1:
            found[name, cell] = studies[0].scans
        else:
            problem = CaseError(where, f"it leads to {len(studies) or 'no'} DICOM studies", "Check the path.")
            found[name, cell] = (SetAside(problem, (path,)),)
    return found


def write_manifest(path: Path, dataset: Dataset) -> None:
    """A row for each mask, or for each case without one. Reading it gives the same cases."""
    if os.path.lexists(path):
        raise UsageError(f"{path} exists, and may hold your corrections. Remove it, or choose another name.")
    firsts = {case.patient: case.name for case in reversed(dataset.cases) if case.patient}

    origin, home = origins(), os.path.realpath(path.parent)

    def cell(*files: Path) -> str:
        return os.path.relpath(os.path.commonpath(map(origin, files)), home) if files else ""

    def is_declared(case: Case) -> bool:
        return any(scan.traits.phase_from == "manifest" for scan in case.scans)

    def by_phase(case: Case) -> Iterator[Case]:
        usable = [scan for scan in case.scans if not isinstance(scan, SetAside)]
        groups = groupby(usable, lambda scan: scan.traits.phase) if is_declared(case) else [(None, case.scans)]
        return (replace(case, scans=tuple(scans)) for _, scans in groups)

    def rows(case: Case) -> Iterator[dict[str, str]]:
        usable = [scan for scan in case.scans if not isinstance(scan, SetAside)]
        scans = [scan for scan in usable if scan.masks] or usable or case.scans
        masks = [mask for scan in scans for mask in scan.masks]
        images = cell(*(file for scan in scans for file in scan.files[: 1 if isinstance(scan, ImageFile) else None]))
        row = {"case": case.name, "image": images, "split": case.split, "patient": firsts.get(case.patient, "")}
        row |= {"dataset_json": cell(*filter(None, [case.description])), "unresolved": str(case.problem or "")}
        own = [
            {"label": cell(m.path), "structure": m.structure or ""}
            for m in masks
            if isinstance(m, MaskFile | MaskFolder)
        ]
        row |= {"phase": scans[0].traits.phase or ""} if is_declared(case) else {}
        is_stray = not usable and volume_stem(os.path.basename(images))
        labels = {"image": "", "label": images} if is_stray else {"label": cell(*(m.files[0] for m in masks))}
        return ({**case.columns, **row, **mask} for mask in own or [labels])

    columns = dict.fromkeys([*_COLUMNS, *(heading for case in dataset.cases for heading in case.columns)])
    write_table(path, list(columns), (row for case in dataset.cases for own in by_phase(case) for row in rows(own)))


def read_rows(path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str]) -> list[Row]:
    """As `read_table`, but a scan under a heading that means nothing to us is an error."""
    rows = read_table(path, columns, required)
    for row in rows:
        # We write a quote before what a spreadsheet would take for a formula.
        row.cells.update({name: re.sub(r"^'(?=[=+@-])", "", cell) for name, cell in row.cells.items()})
        for heading, value in row.others.items():
            if volume_stem(Path(value).name):
                raise UsageError(
                    f"{path}, line {row.line}: '{value}' is under '{heading}', which is neither the "
                    f"{', the '.join(required)} nor the label column. Rename or remove that column, or quote a cell "
                    "that holds the separator. If it is a further channel for prepare, name it in --channels."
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
    """Where what a cell names can be read. For an archive that cannot be used, see `archive_problem`."""
    with suppress(CaseError):
        return opened(_in_input(manifest, cell))
    return _in_input(manifest, cell)


def archive_problem(manifest: Path, cells: Sequence[str]) -> CaseError | None:
    """Why an archive that one of these cells leads through, or that its folder holds, cannot be used."""
    try:
        places = [opened(_in_input(manifest, cell)) for cell in cells if cell]
    except CaseError as error:
        return error
    return next((error for place in places if place.is_dir() for error in _view(place).problems.values()), None)


def _view(folder: Path) -> View:
    return view_of(folder, list(walk(folder, [])), lambda inner: walk(inner, []))


def _in_input(manifest: Path, cell: str) -> Path:
    """A list that was typed, or saved on macOS, may have its accents in another Unicode form than the files."""
    paths = [manifest.parent / form.replace("\\", "/") for form in (cell, composed(cell), composed(cell, "NFD"))]
    return next(filter(os.path.exists, paths), paths[0])


def _dicom_files(manifest: Path, image: str, label: str) -> list[str]:
    """The files of a row whose image is a DICOM folder or file, with those of its SEG or RTSTRUCT."""
    if not image or volume_stem(locate(manifest, image).name):
        return []
    places = [locate(manifest, cell) for cell in (image, label) if cell]
    places = [_view(place).root if place.is_dir() else place for place in places]
    files = [file for place in places for file in (walk(place, []) if place.is_dir() else [str(place)])]
    files = [file for file in dict.fromkeys(files) if not volume_stem(Path(file).name) and os.path.exists(file)]
    return mask_folders(files, lambda folder: bool(label) and Path(folder).is_relative_to(places[-1]))[1]


def _case(manifest: Path, rows: list[Row], studies: list[Case], knows: Knows) -> Case:
    cells, where = rows[0].cells, f"{manifest.name}, line {rows[0].line}"
    path, split = locate(manifest, cells["image"]), SPLITS.get(cells["split"].casefold() or "train")
    studies = [study for study in studies if study.name == cells["case"]] or studies
    name = composed(cells["case"] or volume_stem(path.name) or (studies[0].name if studies else f"line-{rows[0].line}"))

    def refuse(cause: str, remedy: str) -> Case:
        problem = CaseError(where, cause, remedy)
        return Case(name, (SetAside(problem, (path,)),) * bool(cells["image"]), split or "train", problem)

    if not cells["image"]:
        return refuse("its image cell is empty", "Fill it in, or remove the row.")
    if any(row.cells["unresolved"] for row in rows):
        return refuse("it is marked as unresolved", "Correct the row, and empty its 'unresolved' cell.")
    if error := archive_problem(manifest, [row.cells[column] for row in rows for column in ("image", "label")]):
        return refuse(f"it has an archive that cannot be used: {error.cause}", error.remedy)
    if not split or len({SPLITS.get(row.cells["split"].casefold()) for row in rows if row.cells["split"]}) > 1:
        cause = "its rows give different splits" if split else f"'{cells['split']}' is not a split"
        return refuse(cause, "Write train, val or test.")
    masks = []
    for row in (row for row in rows if row.cells["label"]):
        location, shown = locate(manifest, row.cells["label"]), _shown(row.cells["label"], row, f"the label on {where}")
        found = masks_at(location, path) or [MaskFile(location, "")] * bool(volume_stem(path.name))
        for mask in found:
            stem = volume_stem(mask.path.name) or ""
            named = row.cells["structure"] * (len(found) == 1) or mask.structure or stem * is_structure(stem, knows)
            masks.append(
                replace(mask, structure=named or None, subject=f"{shown}/{named}" if mask.structure else shown)
            )
    if (maps := sum(not mask.structure for mask in masks)) and len(masks) > 1 and (maps > 1 or knows is knows_none):
        return refuse("its rows give it a label map and further masks", "Keep one map, or name each mask's structure.")
    if volume_stem(path.name):
        scan = ImageFile(path, _shown(cells["image"], rows[0], f"the image on {where}"), tuple(masks))
        is_map = knows is not knows_none and not masks and File(path, path.parent.parts, name).role(knows) != "scan"
        return Case(name, (MaskSet.of([MaskFile(path, scan.subject)], knows) if is_map else scan,), split)
    if len(studies) != 1:
        cause = f"its image and label cells lead to {len(studies) or 'no'} DICOM studies, and a row is one case"
        return refuse(cause, "Check the paths, and name the folder of one study.")
    scans = tuple(labelled(scan, masks) if masks and isinstance(scan, Series) else scan for scan in studies[0].scans)
    if cells["label"] and not any(scan.masks for scan in scans):
        cause = "its label cell leads to no mask, SEG or RTSTRUCT of a usable series"
        return refuse(cause, "Check the path, or empty the cell.")
    return replace(studies[0], name=name, scans=scans, split=split)


def _shown(cell: str, row: Row, place: str) -> str:
    """A path may be what the case's new name hides, so it is shown only as far as it says no more than that name."""
    known = {*words_of(row.cells["case"]), *IMAGE_WORDS, *MASK_WORDS, *SPLITS, "0000", "data"}

    def is_plain(part: str) -> bool:
        return not row.cells["case"] or bool(plain_role(part)) or {*words_of(volume_stem(part) or part)} <= known

    parts = cell.replace("\\", "/").split("/")
    return cell if all(map(is_plain, parts)) else f"{place} ({parts[-1]})" if is_plain(parts[-1]) else place
