"""From whatever the user names as input to a list of cases."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..cases import (
    Case,
    Dataset,
    ImageFile,
    MaskFile,
    SetAside,
    Split,
    is_binary,
    safe_name,
    volume_stem,
    with_unique_names,
)
from ..dicom.index import Index
from ..dicom.patients import with_patients
from ..dicom.privacy import file_tag, name_file, scrub_each
from ..dicom.series import Series
from ..dicom.studies import find_studies
from ..errors import CaseError, UsageError
from ..grid import Grid
from .labelling import with_segments
from .layouts import arrange
from .manifest import read_manifest
from .naming import split_of
from .walking import walk

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".7z", ".rar")


def discover(source: Path, index: Index | None = None) -> Dataset:
    """Find the cases in a folder, a CSV manifest or a single file."""
    source, index = Path(os.path.abspath(source)), index or Index()
    if not source.exists():
        raise UsageError(f"{source} does not exist. Check the path.")
    if source.is_dir() or source.name.upper() == "DICOMDIR":
        dataset = _from_folder(source if source.is_dir() else source.parent, index)
    elif stem := volume_stem(source.name):
        dataset = Dataset([Case(safe_name(stem), (ImageFile(source, source.name),))])
    elif source.suffix.casefold() in (".csv", ".tsv", ".txt"):
        dataset = read_manifest(source, index)
    elif not (dataset := Dataset(find_studies(*index.read([[str(source)]])))).cases:
        raise UsageError(f"{source} is not a scan or a CSV manifest. Name one of those, or a folder.")
    if not dataset.cases:
        looked = "ctprep looks for DICOM, NIfTI, NRRD and MetaImage files."
        raise UsageError(" ".join([f"{source} holds no scans.", looked, *dataset.notes]))
    return _together(with_segments(dataset))


def _from_folder(root: Path, index: Index) -> Dataset:
    closed: list[OSError] = []
    volumes, others = [], []
    for file in walk(root, closed):
        (volumes if volume_stem(os.path.basename(file)) else others).append(file)
    dataset = arrange(root, list(map(Path, volumes)))
    studies = with_patients(find_studies(*index.read([others])), index.cache)
    studies = [replace(case, split=split_of(root, next(iter(case.scans[0].files)).parent)) for case in studies]
    cases = [_unnamed(case) if studies else case for case in with_loose_masks(studies, list(dataset.cases))]
    for error in closed:
        cause = f"this folder cannot be listed ({error.strerror})"
        problem = CaseError(f"folder {file_tag(error.filename)} in sources.csv", cause, "Check its permissions.")
        cases.append(Case(f"folder-{file_tag(error.filename)}", (SetAside(problem, (Path(error.filename),)),)))
    archives = sum(file.casefold().endswith(_ARCHIVES) for file in others)
    notes = (f"Archives were not opened ({archives} found): unpack any that hold scans.",) * bool(archives)
    return replace(dataset, cases=with_unique_names(cases, [case.name for case in cases]), notes=dataset.notes + notes)


def _unnamed(case: Case) -> Case:
    """Among DICOM, the path of a mask that fits no series may name a patient."""
    if not (case.loose_mask and case.problem):
        return case
    problem = replace(case.problem, subject=f"file {file_tag(case.loose_mask)} in sources.csv")
    scans = (SetAside(problem, (case.loose_mask,)),)
    return replace(case, name=f"mask-{file_tag(case.loose_mask)}", scans=scans, problem=problem)


def _together(dataset: Dataset) -> Dataset:
    """A patient with cases in several splits belongs to test, or else to validation."""
    order: list[Split] = ["train", "val", "test"]
    splits = defaultdict(set)
    for case in dataset.cases:
        splits[case.patient].add(case.split)
    if not (mixed := {who: max(own, key=order.index) for who, own in splits.items() if who and len(own) > 1}):
        return dataset
    note = f"Patients with cases in several splits: {len(mixed)}. All their cases went to test, or else to val."
    cases = [replace(case, split=mixed.get(case.patient, case.split)) for case in dataset.cases]
    return replace(dataset, cases=cases, notes=(*dataset.notes, note))


def with_loose_masks(studies: list[Case], others: list[Case]) -> Iterator[Case]:
    """A mask file without an image labels the nearest DICOM series that has its grid, if there is only one."""
    loose = [path for case in others if (path := _lone_file(case))] if studies else []
    named = {case.loose_mask for case in others}
    under: dict[Path, list[Series]] = defaultdict(list)
    for scan in (scan for case in studies for scan in case.scans) if loose else ():
        if isinstance(scan, Series):
            for folder in Path(next(iter(scan.paths.values()))).parents:
                under[folder].append(scan)
    owned: dict[object, list[Path]] = defaultdict(list)
    for path in loose:
        near = next((under[folder] for folder in path.parents if folder in under), [])
        try:
            grid = ImageFile(path, "").header()[0]
        except CaseError:
            continue
        matches = [scan for scan in near if _same_voxels(scan.grid, grid)]
        if len(matches) == 1 and (path in named or is_binary(path)):
            owned[matches[0]].append(path)

    def labelled(scan: Series) -> Series:
        paths = owned[scan]
        if scan.masks:
            notes = [f"{name_file(path)} was left out in favour of the DICOM labels" for path in paths]
            return replace(scan, notes=(*scan.notes, *notes))
        names = scrub_each([volume_stem(path.name) or "" for path in paths], scan.scrub)
        if len(paths) == 1:
            return replace(scan, masks=(MaskFile(paths[0], name_file(paths[0]), lone_name=names[0]),))
        return replace(scan, masks=tuple(MaskFile(p, name_file(p), n) for p, n in zip(paths, names, strict=True)))

    for case in studies:
        yield replace(case, scans=tuple(labelled(s) if isinstance(s, Series) and s in owned else s for s in case.scans))
    taken = {path for paths in owned.values() for path in paths}
    yield from (case for case in others if _lone_file(case) not in taken)


def _lone_file(case: Case) -> Path | None:
    """A file with no partner may be a mask, whatever it is called."""
    is_bare = len(case.scans) == 1 and isinstance(case.scans[0], ImageFile) and not case.scans[0].masks
    return case.files[0] if is_bare and not case.problem else case.loose_mask


def _same_voxels(image: Grid, mask: Grid) -> bool:
    mask = mask.reorient(image.steps)
    return mask.shape == image.shape and np.abs(mask.corners() - image.corners()).max() < image.spacing.min() / 2
