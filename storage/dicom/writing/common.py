"""What a SEG and an RTSTRUCT share: their structures, the patient and study, and references to the source's slices."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from highdicom.base import SOPClass
from pydicom import Dataset, dcmread
from pydicom.uid import CTImageStorage, generate_uid

from ...errors import CaseError
from ...files import replacing
from ...grid import Array, Grid
from ..headers.tags import read_start
from ..series import Series, blaming

PRODUCT = "ctprep"
_UIDS = ("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID")
_SERIES_NUMBER = 9000
"""High, so that viewers list it after the scanner's series."""
_LABEL_BYTES = 64

Planes = Mapping[int, Array]
"""For each slice on which a mask has a voxel, in order: the slice as `np.packbits` flattens it."""


@dataclass(frozen=True)
class Structure:
    """One class, on the grid of a series."""

    name: str
    colour: tuple[int, ...]
    """Red, green and blue, from 0 to 255."""
    planes: Planes

    @property
    def label(self) -> str:
        """The name within DICOM's limits for a label."""
        return re.sub(r"[\\\x00-\x1f\x7f]", " ", self.name).encode()[:_LABEL_BYTES].decode(errors="ignore").strip()

    def plane(self, k: int, size: Sequence[int]) -> Array:
        """Slice `k` as booleans, in `size` rows and columns."""
        bits = self.planes.get(k, np.zeros(1, np.uint8))
        return np.unpackbits(bits, count=size[0] * size[1]).view(bool).reshape(size)


class Instance(NamedTuple):
    """The UIDs of one source file."""

    kind: str
    uid: str
    study: str
    series: str


@dataclass(frozen=True)
class Source:
    """A series as a new object refers to it."""

    header: Dataset
    """That of its first file."""
    instances: Sequence[Instance]
    """For each slice."""
    frames: Sequence[int | None]
    """For each slice of a multi-frame image, its number there."""
    positions: Array
    """Each slice's own ImagePositionPatient. The grid evens out their rounding."""
    grid: Grid
    thickness: float | None

    @staticmethod
    def read(series: Series) -> "Source":
        known, files = {}, series.frames["file"].tolist()
        for file in dict.fromkeys(files):
            with blaming(series.paths[file], series.subject):
                tags = read_start(series.paths[file], _UIDS)
            if lacking := [keyword for keyword in _UIDS[1:] if not tags.text(keyword)]:
                cause = f"its files have no {lacking[0]}, so nothing can refer to them"
                raise CaseError(series.subject, cause, "Export the series again with its UIDs, or use --format nifti.")
            known[file] = Instance(tags.text(_UIDS[0]) or CTImageStorage, *map(tags.text, _UIDS[1:]))
        with blaming(series.paths[files[0]], series.subject):
            header = dcmread(series.paths[files[0]], stop_before_pixels=True, force=True)
        numbers = [int(f["frame"]) + 1 if series.encodings[int(f["part"])].frames > 1 else None for f in series.frames]
        instances = [known[file] for file in files]
        return Source(header, instances, numbers, series.frames["position"], series.grid, series.traits.thickness)

    @property
    def space(self) -> str:
        """The frame of reference. A series that has lost its own gets one that is the same every time."""
        return self.header.get("FrameOfReferenceUID") or generate_uid(entropy_srcs=[self.instances[0].series])

    def reference(self, k: int) -> Dataset:
        """An item that refers to slice `k`."""
        reference = refer_to(self.instances[k])
        if self.frames[k]:
            reference.ReferencedFrameNumber = self.frames[k]
        return reference

    def series_items(self, study: str, keyword: str) -> list[Dataset]:
        """An item for each series UID in a study, with its files listed under `keyword`. Anonymisers split series."""
        listed: dict[str, list[Dataset]] = {}
        for instance in dict.fromkeys(self.instances):
            if instance.study == study:
                listed.setdefault(instance.series, []).append(refer_to(instance))
        return [item(SeriesInstanceUID=uid, **{keyword: own}) for uid, own in listed.items()]

    @property
    def studies(self) -> list[str]:
        """The study's UID, and any others that an anonymiser gave to some slices."""
        return list(dict.fromkeys(instance.study for instance in self.instances))


def item(**values: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def refer_to(instance: Instance) -> Dataset:
    return item(ReferencedSOPClassUID=instance.kind, ReferencedSOPInstanceUID=instance.uid)


def new_object(
    source: Source, structures: Sequence[Structure], kind: str, modality: str, syntax: str, is_predicted: bool
) -> Dataset:
    """A new series of one instance in the source's study, with the patient's and the study's attributes."""
    new = SOPClass(
        study_instance_uid=source.studies[0],
        series_instance_uid=generate_uid(None),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=generate_uid(None),
        sop_class_uid=kind,
        instance_number=1,
        modality=modality,
        manufacturer=PRODUCT,
        manufacturer_model_name=PRODUCT,
        software_versions=version(PRODUCT),
        device_serial_number="1",
        transfer_syntax_uid=syntax,
        series_description=f"{PRODUCT} {'prediction' if is_predicted else 'labels'}, for research",
    )
    source.header.SOPClassUID = CTImageStorage  # highdicom looks up by it which attributes to copy
    with blaming(str(source.header.filename), "the source series"):
        new.copy_patient_and_study_information(source.header)
        new.walk(lambda *_: None)  # pydicom parses a value when it is first used
    is_plain = all(structure.label.isascii() for structure in structures)
    if characters := source.header.get("SpecificCharacterSet") if is_plain else "ISO_IR 192":
        new.SpecificCharacterSet = characters
    new.SeriesDate, new.SeriesTime = new.InstanceCreationDate, new.InstanceCreationTime
    new.FrameOfReferenceUID = source.space
    new.PositionReferenceIndicator = source.header.get("PositionReferenceIndicator")
    return new


def save(dataset: Dataset, path: Path) -> None:
    """The file names the patient, so only its owner can read it."""
    with replacing(path, durable=False, private=True) as temporary:
        dataset.save_as(temporary, enforce_file_format=True)
