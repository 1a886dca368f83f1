"""Write a DICOM RTSTRUCT. highdicom has no class for one, and supplies only its patient and study."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import BaseTag, ItemTag, Tag
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from .common import PRODUCT, Source, Structure, item, new_object, save
from .outlines import REACH, trace

_STUDY = "1.2.840.10008.3.1.2.3.1"
"""The class by which structure sets refer to a study."""
_POINT_COUNT, _POINTS = Tag("NumberOfContourPoints"), Tag("ContourData")


def write_rtstruct(path: Path, source: Source, structures: Sequence[Structure], is_predicted: bool) -> None:
    """The VR is implicit, since an explicit one limits a contour to 64 kB."""
    new = new_object(source, structures, RTStructureSetStorage, "RTSTRUCT", ImplicitVRLittleEndian, is_predicted)
    new.StructureSetLabel, new.OperatorsName, new.ApprovalStatus = PRODUCT, None, "UNAPPROVED"
    new.StructureSetDate, new.StructureSetTime = new.SeriesDate, new.SeriesTime
    studies = [
        item(
            ReferencedSOPClassUID=_STUDY,
            ReferencedSOPInstanceUID=uid,
            RTReferencedSeriesSequence=source.series_items(uid, "ContourImageSequence"),
        )
        for uid in source.studies
    ]
    new.ReferencedFrameOfReferenceSequence = [item(FrameOfReferenceUID=source.space, RTReferencedStudySequence=studies)]
    new.StructureSetROISequence, new.ROIContourSequence, new.RTROIObservationsSequence = [], [], []
    for number, structure in enumerate(structures, 1):
        region = item(ROINumber=number, ROIName=structure.label, ReferencedFrameOfReferenceUID=source.space)
        region.ROIGenerationAlgorithm = "AUTOMATIC" if is_predicted else None
        drawn = item(ReferencedROINumber=number, ROIDisplayColor=list(structure.colour))
        if contours := b"".join(_contours(source, structure)):
            drawn.add_new("ContourSequence", "OB", contours)  # an implicit VR leaves "OB" out of the file
        new.StructureSetROISequence.append(region)
        new.ROIContourSequence.append(drawn)
        new.RTROIObservationsSequence.append(
            item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=None, ROIInterpreter=None)
        )
    save(new, path)


def _contours(source: Source, structure: Structure) -> Iterator[bytes]:
    """The items of a ContourSequence, encoded. A Dataset for each would take longer than tracing it."""
    grid = source.grid
    decimals = int(np.ceil(-np.log10((0.5 - REACH) * grid.spacing[1:].min() / 2)))  # no point leaves its pixel
    number, steps = b"%%.%df" % max(decimals, 0), grid.steps.T[1:]
    for k in structure.planes:
        shared = DicomBytesIO()
        shared.is_implicit_VR = shared.is_little_endian = True
        write_dataset(shared, item(ContourImageSequence=[source.reference(k)], ContourGeometricType="CLOSED_PLANAR"))
        for outline in trace(structure.plane(k, grid.shape[1:])):
            values = ((source.positions[k] + outline @ steps).round(decimals) + 0.0).ravel().tolist()
            text = b"\\".join([number] * len(values)) % tuple(values)
            own = _element(_POINT_COUNT, b"%d" % len(outline)) + _element(_POINTS, text)
            yield _element(ItemTag, shared.getvalue() + own)


def _element(tag: BaseTag, value: bytes) -> bytes:
    value += b" " * (len(value) % 2)
    return struct.pack("<HHI", tag.group, tag.element, len(value)) + value
