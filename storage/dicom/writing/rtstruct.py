"""Write a DICOM RTSTRUCT. highdicom has no class for one, and supplies only its patient and study."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from ...grid import corner
from .common import PRODUCT, Source, Structure, item, new_object, save
from .outlines import REACH, trace

_STUDY = "1.2.840.10008.3.1.2.3.1"
"""The class by which structure sets refer to a study."""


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
        if contours := list(_contours(source, structure)):
            drawn.ContourSequence = contours
        new.StructureSetROISequence.append(region)
        new.ROIContourSequence.append(drawn)
        new.RTROIObservationsSequence.append(
            item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=None, ROIInterpreter=None)
        )
    save(new, path)


def _contours(source: Source, structure: Structure) -> Iterator[Dataset]:
    grid, start = source.grid, corner(structure.box)
    decimals = int(np.ceil(-np.log10((0.5 - REACH) * grid.spacing[1:].min() / 2)))  # no point leaves its pixel
    for k in structure.slices:
        image = source.reference(k)
        for outline in trace(structure.mask[k - start[0]]):
            points = source.positions[k] + (outline + start[1:]) @ grid.steps.T[1:]
            text = "\\".join(map(repr, (points.round(decimals) + 0.0).ravel().tolist())).encode()
            contour = item(ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points))
            contour.ContourImageSequence = [image]
            contour.add_new("ContourData", "OB", text + b" " * (len(text) % 2))  # as bytes, to spare an object a number
            yield contour
