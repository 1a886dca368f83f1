"""From whatever the user names as input to a list of cases."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from ..archives.scratch import is_archive, opened, view_of
from ..cases import SPLIT_ORDER, Case, Dataset, ImageFile, SetAside, safe_name, volume_stem
from ..dicom.index import Index
from ..dicom.labels.folders import mask_folders
from ..dicom.patients import with_patients
from ..dicom.privacy import file_tag, identifies, name_file
from ..dicom.studies import find_studies
from ..errors import CaseError, UsageError
from ..files import digest
from .channels import with_channels
from .descriptions import Descriptions
from .labelling import with_segments
from .layouts import Search, arrange
from .manifest import read_manifest
from .naming import composed, folders_of, names_masks
from .pairing import File, knows_none
from .prepared import StoredCt, find_prepared, is_prepared
from .walking import routes, walk


def discover(source: Path, index: Index | None = None, search: Search | None = None) -> Dataset:
    """Find the cases in a folder, a CSV manifest or a single file."""
    source, index, search = Path(os.path.abspath(source)), index or Index(), search or Search()
    try:
        given, source = source, opened(source)
    except CaseError as error:
        raise UsageError(f"{source} cannot be used: {error.cause}. {error.remedy}") from None
    if not os.path.exists(source):
        raise UsageError(f"{given} does not exist. Check the path.")
    if is_prepared(source):
        return _together(find_prepared(source, StoredCt))
    if source.is_dir() or source.name.upper() == "DICOMDIR":
        dataset = _from_files(source if source.is_dir() else source.parent, None, index, search)
    elif search.images or search.masks:
        raise UsageError(f"--images and --masks choose files under a folder, and {source} is a file. Name the folder.")
    elif (stem := volume_stem(source.name)) and search.knows is knows_none:
        dataset = Dataset([Case(safe_name(composed(stem)), (ImageFile(source, source.name),))])
    elif source.suffix.casefold() in (".csv", ".tsv", ".txt"):
        dataset = read_manifest(source, index, search.knows, search.channels or ())
    elif not (dataset := _from_files(source.parent, [str(source)], index, search)).cases:
        raise UsageError(f"{source} is not a scan or a CSV manifest. Name one of those, or a folder.")
    if not dataset.cases:
        raise UsageError(" ".join([f"{given} holds no scans in DICOM, NIfTI, NRRD or MetaImage.", *dataset.notes]))
    dataset = with_segments(dataset)
    return _together(dataset if search.channels is None else with_channels(dataset, search.channels, index))


def _from_files(root: Path, files: list[str] | None, index: Index, search: Search) -> Dataset:
    closed: list[OSError] = []
    view = view_of(root, files := files or list(walk(root, closed)), lambda folder: walk(folder, []))
    if view.root != root:
        root, files = view.root, list(walk(view.root, closed := []))
    found = routes(root, [file for file in files if not is_archive(file)])
    others = [path for path, *_ in found if not volume_stem(os.path.basename(path))]
    masks, others = mask_folders(others, lambda folder: names_masks(Path(folder).relative_to(root).parts))
    studies = with_patients(find_studies(*index.read([others])), index.cache)
    volumes = [paths for paths in found if volume_stem(os.path.basename(paths[0]))] + [[folder] for folder in masks]
    is_private = identifies(case.scans[0].files[0] for case in studies) if studies and volumes else lambda _: False

    def file_at(text: str, *links: str) -> File:
        path, relative = Path(text), os.path.relpath(text, root)
        stem, subject = volume_stem(path.name) or path.name, name_file(path) if is_private(relative) else relative
        return File(path, folders_of(root, path), composed(stem), subject, tuple(map(file_at, links)))

    told = Descriptions(
        [Path(file) for file in files if os.path.basename(file) == "dataset.json"], root, search.channels or ()
    )
    hide = lambda name: f"unnamed-{digest(name)[:8]}" if is_private(name) else name  # noqa: E731
    dataset = arrange(root, [file_at(*paths) for paths in volumes], studies, told, search, hide)
    cases = list(dataset.cases)
    for error in closed:
        cause = f"this folder cannot be listed ({error.strerror})"
        problem = CaseError(f"folder {file_tag(error.filename)} in sources.csv", cause, "Check its permissions.")
        cases.append(Case(f"folder-{file_tag(error.filename)}", (SetAside(problem, (Path(error.filename),)),)))
    cases += [Case(f"archive-{file_tag(path)}", (SetAside(error, (path,)),)) for path, error in view.problems.items()]
    unopened = sum(file.casefold().endswith((".7z", ".rar", ".tar.zst", ".iso")) for file in others)
    counts = {
        "Archives other than zip and tar were not opened ({} found): unpack any that hold scans.": unopened,
        "Archives whose files already lie beside them were not opened ({} found).": view.skipped,
    }
    notes = tuple(note.format(count) for note, count in counts.items() if count)
    is_partial = bool(closed or view.problems) or not all(map(os.path.exists, others))
    return replace(dataset, cases=cases, notes=dataset.notes + notes, is_partial=is_partial)


def _together(dataset: Dataset) -> Dataset:
    """A patient with cases in several splits belongs to test, or else to validation."""
    splits = defaultdict(set)
    for case in dataset.cases:
        splits[case.patient].add(case.split)
    if not (mixed := {who: max(own, key=SPLIT_ORDER.index) for who, own in splits.items() if who and len(own) > 1}):
        return dataset
    note = f"Patients with cases in several splits: {len(mixed)}. All their cases went to test, or else to val."
    cases = [replace(case, split=mixed.get(case.patient, case.split)) for case in dataset.cases]
    return replace(dataset, cases=cases, notes=(*dataset.notes, note))
