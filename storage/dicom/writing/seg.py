"""Write a binary DICOM SEG, with a frame for each structure on each slice that it touches.

highdicom describes the patient, the study and the segments. The frames are made here: its `Segmentation` wants a whole
volume for each of a set of overlapping segments, and refuses series whose UIDs or orientations vary between slices.
"""

import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

import highdicom
import numpy as np
from highdicom.color import CIELabColor
from pydicom import Dataset
from pydicom.sr.codedict import Collection, codes
from pydicom.sr.coding import Code
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, SegmentationStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from ...grid import Array
from .common import PRODUCT, Source, Structure, item, new_object, save

_TISSUE = Code("85756007", "SCT", "Tissue")
_ANATOMY = Code("91723000", "SCT", "Anatomical Structure")
_ABNORMAL = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}
_BINARY_IMAGE = {
    "ImageType": ["DERIVED", "PRIMARY"],
    "SegmentationType": "BINARY",
    "ContentLabel": "SEGMENTATION",
    "ContentDescription": None,
    "ContentCreatorName": None,
    "SamplesPerPixel": 1,
    "PhotometricInterpretation": "MONOCHROME2",
    "BitsAllocated": 1,
    "BitsStored": 1,
    "HighBit": 0,
    "PixelRepresentation": 0,
}


def write_seg(path: Path, source: Source, structures: Sequence[Structure], is_predicted: bool) -> None:
    """Segments are numbered from 1 in the order given. An empty one gets one blank frame."""
    seg = new_object(source, structures, SegmentationStorage, "SEG", ExplicitVRLittleEndian, is_predicted)
    frames = [(n, k) for n, structure in enumerate(structures, 1) for k in structure.planes or [0]]
    seg.update(item(**_BINARY_IMAGE, ContentDate=seg.SeriesDate, ContentTime=seg.SeriesTime))
    seg.NumberOfFrames, (seg.Rows, seg.Columns) = len(frames), source.grid.shape[1:]
    seg.LossyImageCompression = "01" if source.header.get("LossyImageCompression") == "01" else "00"
    seg.SegmentSequence = [_describe(n, structure, is_predicted) for n, structure in enumerate(structures, 1)]
    organisation = {"DimensionOrganizationUID": generate_uid(None)}
    seg.DimensionOrganizationSequence = [item(**organisation)]
    seg.DimensionIndexSequence = [
        item(**organisation, DimensionIndexPointer=Tag(keyword), FunctionalGroupPointer=Tag(group))
        for keyword, group in _DIMENSIONS.items()
    ]
    own, *others = (
        item(StudyInstanceUID=uid, ReferencedSeriesSequence=source.series_items(uid, "ReferencedInstanceSequence"))
        for uid in source.studies
    )
    seg.ReferencedSeriesSequence = own.ReferencedSeriesSequence
    if others:
        seg.StudiesContainingOtherReferencedInstancesSequence = others
    seg.SharedFunctionalGroupsSequence = [_geometry(source)]
    places = {k: (place, _slice_groups(source, k)) for place, k in enumerate(sorted({k for _, k in frames}), 1)}
    seg.PerFrameFunctionalGroupsSequence = [_frame_groups(n, *places[k]) for n, k in frames]
    pixels, seg.SegmentsOverlap = _pack(structures, frames, source.grid.shape[1:]), _overlap(structures)
    seg.add_new("PixelData", "OB", pixels + bytes(len(pixels) % 2))
    save(seg, path)


def _describe(number: int, structure: Structure, is_predicted: bool) -> Dataset:
    category, kind = _coded().get(_key(structure.name), (_TISSUE, _TISSUE))
    family = codes.DCM.ArtificialIntelligence if is_predicted else codes.DCM.ManualProcessing
    return highdicom.seg.SegmentDescription(
        number,
        structure.label or f"segment {number}",
        category,
        kind,
        "AUTOMATIC" if is_predicted else "SEMIAUTOMATIC",
        highdicom.AlgorithmIdentificationSequence(PRODUCT, family, version(PRODUCT)),
        display_color=CIELabColor.from_rgb(*structure.colour),
    )


@cache
def _coded() -> dict[str, tuple[Code, Code]]:
    """The category and type for each name in DICOM's lists of anatomical and of abnormal structures."""
    lists = {"CID7192": _ANATOMY, "CID7194": _ABNORMAL}
    known = {_key(c.meaning): (kind, c) for cid, kind in lists.items() for c in Collection(cid).concepts.values()}
    return known | dict.fromkeys(("tumor", "tumour"), (_ABNORMAL, Code("108369006", "SCT", "Neoplasm")))


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _decimals(values: Array | float) -> list[str]:
    return [format_number_as_ds(round(value, 9) + 0.0) for value in np.ravel(values).tolist()]


def _geometry(source: Source) -> Dataset:
    grid = source.grid
    row, column = (grid.steps / grid.spacing).T[:0:-1]
    step = abs(grid.steps[:, 0] @ np.cross(row, column))
    measures = item(PixelSpacing=_decimals(grid.spacing[1:]), SliceThickness=_decimals(source.thickness or step))
    if grid.slices is None:
        measures.SpacingBetweenSlices = _decimals(step)
    orientation = item(ImageOrientationPatient=_decimals(np.array([row, column])))
    return item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])


def _slice_groups(source: Source, k: int) -> Dataset:
    """What all the frames on one slice have in common."""
    image, coded = source.reference(k), highdicom.sr.CodedConcept.from_code
    image.PurposeOfReferenceCodeSequence = [coded(codes.DCM.SourceImageForImageProcessingOperation)]
    image.SpatialLocationsPreserved = "YES"
    derivation = item(
        SourceImageSequence=[image], DerivationCodeSequence=[coded(codes.DCM.SegmentationImageDerivation)]
    )
    position = item(ImagePositionPatient=_decimals(source.positions[k]))
    return item(DerivationImageSequence=[derivation], PlanePositionSequence=[position])


def _frame_groups(number: int, place: int, shared: Dataset) -> Dataset:
    groups = item(
        FrameContentSequence=[item(DimensionIndexValues=[number, place])],
        SegmentIdentificationSequence=[item(ReferencedSegmentNumber=number)],
    )
    groups.update(shared)
    return groups


def _pack(structures: Sequence[Structure], frames: Sequence[tuple[int, int]], size: tuple[int, ...]) -> bytes:
    """Frames follow each other bit by bit, so eight of them always end on a whole byte."""
    batches = (frames[start : start + 8] for start in range(0, len(frames), 8))
    planes = (np.stack([structures[number - 1].plane(k, size) for number, k in batch]) for batch in batches)
    return b"".join(np.packbits(eight, bitorder="little").tobytes() for eight in planes)


def _overlap(structures: Sequence[Structure]) -> str:
    covered: dict[int, Array] = {}
    for structure in structures:
        for k, bits in structure.planes.items():
            if (covered.get(k, 0) & bits).any():
                return "YES"
            covered[k] = covered.get(k, 0) | bits
    return "NO"
