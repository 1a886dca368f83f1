"""Write SEG objects with highdicom, and structure sets with pydicom, for the series of `dicoms`."""

import highdicom
import numpy as np
from dicoms import PATIENT, item, uid
from pydicom import uid as uids
from pydicom.dataset import FileMetaDataset
from pydicom.sr.coding import Code

TISSUE = Code("85756007", "SCT", "Tissue")


def blocks():
    masks = np.zeros((12, 20, 26, 3), np.uint8)
    masks[1:9, 3:15, 2:20, 0] = masks[4:7, 5:9, 15:24, 1] = masks[10, 0, 0, 2] = 1
    return masks


def seg(slices, masks, names=("Liver", "Tumor", "Dot"), kind="BINARY", **options):
    described = [highdicom.seg.SegmentDescription(n, name, TISSUE, TISSUE, "MANUAL") for n, name in enumerate(names, 1)]
    for d in slices:
        d.ReferringPhysicianName = ""
    return highdicom.seg.Segmentation(slices, masks.copy(), kind, described, uid(), 300, uid(), 1, *"abcd", **options)


def structure_set(slices, regions):
    """`regions` gives each name's contours, as arrays of LPS points."""
    referred = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=slices[0].SeriesInstanceUID)])
    space = item(FrameOfReferenceUID=slices[0].FrameOfReferenceUID, RTReferencedStudySequence=[referred])
    d = item(**PATIENT, SOPClassUID=uids.RTStructureSetStorage, SOPInstanceUID=uid(), Modality="RTSTRUCT")
    d.update({"StudyInstanceUID": uid(), "SeriesInstanceUID": uid(), "ReferencedFrameOfReferenceSequence": [space]})
    d.PatientName = slices[0].PatientName
    d.StructureSetROISequence = [item(ROINumber=n, ROIName=name) for n, name in enumerate(regions, 1)]
    d.ROIContourSequence = [
        item(
            ReferencedROINumber=n,
            ContourSequence=[
                item(
                    ContourGeometricType="CLOSED_PLANAR" if len(points) > 1 else "POINT",
                    NumberOfContourPoints=len(points),
                    ContourData=points.round(4).ravel().tolist(),
                )
                for points in contours
            ],
        )
        for n, contours in enumerate(regions.values(), 1)
    ]
    d.file_meta = FileMetaDataset()
    d.file_meta.TransferSyntaxUID = uids.ImplicitVRLittleEndian
    return d


def squares(*planes, x=0.0):
    """One on each of these slices of `series`, moving along x by `x` mm a slice."""
    corners = np.array([[-7, -8, 0], [-4, -8, 0], [-4, -4, 0], [-7, -4, 0]]) + 0.1 * np.array([1, 1, 0])
    return [corners + np.array([x * k, 0, -14 + 2.5 * k]) for k in planes]
