"""Write a case's labels, or a prediction for it, as a SEG or RTSTRUCT on the DICOM series that it was made from."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...kernels import measure_labels
from ...storage.archives.scratch import opened, unpacking
from ...storage.dicom.index import Index
from ...storage.dicom.series import Series
from ...storage.dicom.studies import find_studies
from ...storage.errors import CaseError
from ...storage.grid import Array, Grid
from ...storage.volume import Volume
from ...storage.zarr.store import colour
from ..restore import IGNORE, restored
from ..roster import SOURCES_FILE, recorded_files
from .case import StoredCase
from .writer import Files, Writer

DicomFormat = Literal["dicom-seg", "rtstruct"]
ENDING = ".dcm"
NAMES_PATIENTS = "These files name their patients, as a PACS needs. Only you can read them."
_SAME_MM = 0.25
"""Above the rounding that a series' grid evens out."""

Masks = dict[int, dict[int, Array]]
"""The `planes` of a structure for each value of a label map."""


@dataclass(frozen=True)
class DicomOutput:
    """Writes one format for the cases of a cohort."""

    format: DicomFormat
    files: Mapping[str, Sequence[str] | CaseError]
    """Where each case's input files can be read, or why they cannot."""

    def series(self, case: StoredCase, role: str) -> Series:
        """The series that a case was made from, found again by its UID and grid. A pair has one for each `role`."""
        facts = _chosen(case, role)
        if not (key := facts.get("key")):
            cause = f"it was not made from a DICOM series, and {self.format} must refer to one"
            raise CaseError(case.name, cause, "Use --format nifti, or run the job on the DICOM study itself.")
        if isinstance(files := self.files.get(case.name, ()), CaseError):
            raise CaseError(case.name, files.reason, files.remedy)
        (listing,), grid = Index().read([list(filter(os.path.isfile, files))]), Grid(**facts["grid"])
        found = [
            scan
            for study in find_studies(listing)
            for scan in study.scans
            if isinstance(scan, Series) and scan.traits.key.split("-")[0] == key.split("-")[0]
            if scan.grid.shape == tuple(grid.shape) and scan.grid.window(grid, _SAME_MM)
        ]
        if len(found := [scan for scan in found if scan.traits.key == key] or found) != 1:
            cause = f"its {facts['series']} is no longer where {SOURCES_FILE} says, or has changed"
            cause = cause if files else f"{SOURCES_FILE} does not list its files, or is not yours to read"
            raise CaseError(case.name, cause, "Put the input back, or run the job again on its new place.")
        return found[0]

    def write(self, target: Path, series: Series, masks: Masks, names: Mapping[int, str], is_predicted: bool) -> None:
        """Write the classes that are present or, if none is, all of them as empty."""
        from ...storage.dicom.writing.common import Source, Structure  # highdicom is slow to load
        from ...storage.dicom.writing.rtstruct import write_rtstruct
        from ...storage.dicom.writing.seg import write_seg

        values = [value for value in sorted(names) if names[value] != IGNORE]
        every = [Structure(names[value], tuple(colour(value)[:3]), masks.get(value, {})) for value in values]
        every = every or [Structure("label 1", tuple(colour(1)[:3]), {})]
        source, write = Source.read(series), write_seg if self.format == "dicom-seg" else write_rtstruct
        write(target, source, [structure for structure in every if structure.planes] or every, is_predicted)

    def write_stored(self, writer: Writer) -> None:
        """Write a stored case's classes, each whole even where another covers it. A pair's lie on its fixed scan."""
        case, (name,) = writer.case, writer.files
        if not case.classes:
            raise CaseError(case.name, "it has no labels", "To write a model's labels for it, use 'ctprep restore'.")
        series, store, masks, written = self.series(case, "fixed"), case.store, {}, {}
        alone = {v: n for v, n in case.classes.items() if n in store.layers and not store.classes(n)}
        for layer in store.layers:
            own = {v: n for v, n in store.classes(layer).items() if v not in alone and store.layer_of(v) == layer}
            if names := own or {v: n for v, n in alone.items() if n == layer}:
                labels = writer.array(layer)
                labels = labels if own else np.multiply(labels != 0, min(names), dtype=np.uint16)
                found = self._masks(restored(Volume(labels, store.grid(layer)), series.grid), case.name)
                masks |= {value: found.get(value, {}) for value in names}
                written |= names
        self.write(writer.path(name), series, masks, written, bool(case.records["decision"]["plan"].get("predicted")))

    def write_prediction(
        self, target: Path, series: Series, slabs: Iterable[Array], names: Mapping[int, str], subject: str
    ) -> None:
        """Write a label map that lies on the series' grid. A value without a name is called by its number."""
        masks = self._masks(slabs, subject)
        self.write(target, series, masks, {value: f"label {value}" for value in masks} | dict(names), True)

    def _masks(self, slabs: Iterable[Array], subject: str) -> Masks:
        masks, start = {}, 0
        for slab in slabs:
            if slab.dtype.kind != "u":
                remedy = "Threshold it, or save the softmax of every class as one 4-D file."
                raise CaseError(subject, f"its values are not labels, and {self.format} holds only masks", remedy)
            for value in (regions := measure_labels(slab)).present.tolist():
                for k in range(len(slab))[regions.box(value)[0]]:
                    if (bits := np.packbits(slab[k] == value)).any():
                        masks.setdefault(value, {})[start + k] = bits
            start += len(slab)
        return masks


def dicom_files(case: StoredCase) -> Files:
    return {case.name + ENDING: None}


def _chosen(case: StoredCase, role: str) -> Mapping[str, Any]:
    """What the case's profile says of the scan that was chosen. Empty for a shared copy, which has no profile."""
    records = case.records
    profile, choice = records["profile"], records["decision"]["choice"]
    name = choice[role].removeprefix(f"{role} ") if role in choice else choice.get("series")
    return profile.get(role, profile).get("candidates", {}).get(name, {})


@contextmanager
def dicom_output(format: DicomFormat, root: Path, cases: Collection[str], scratch: Path) -> Iterator[DicomOutput]:
    """For these cases of the cohort in `root`. Archives that hold their files are unpacked in `scratch`."""
    from ...storage.dicom.headers.tags import quietly

    scratch.mkdir(exist_ok=True)
    with quietly(), unpacking(scratch):
        yield DicomOutput(format, {case: _readable(files) for case, files in recorded_files(root, cases).items()})


def _readable(files: Iterable[str]) -> list[str] | CaseError:
    try:
        return [str(opened(Path(file))) for file in files]
    except CaseError as error:
        return error
