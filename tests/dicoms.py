"""Write DICOM with pydicom, from a field of HU that is known at every point in space."""

import copy
import itertools
import os
from collections import defaultdict

import imagecodecs
import numpy as np
import pydicom
from ctprep.jobs import open_cohort
from ctprep.storage.discovery.find import discover
from helpers import prepare
from pydicom import uid as syntaxes
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, ExplicitVRLittleEndian, generate_uid

AXIAL = (1, 0, 0, 0, 1, 0)
NATIVE = {"spacing": "native", "intensity": "hu", "crop": False}
PATIENT = {"PatientName": "Quixote^Alonso", "PatientID": "MRN7741", "PatientBirthDate": "19470929"}
_numbers = defaultdict(itertools.count)


def uid(*seed):
    """Without a seed, a new one that does not depend on which tests ran before."""
    test = os.environ.get("PYTEST_CURRENT_TEST")
    return generate_uid("1.2.826.0.1.20190314.", [str(part) for part in seed or [test, next(_numbers[test])]])


def field(points):
    """Linear, and different along each axis: interpolation reproduces it, and a flip or shear does not."""
    return points @ np.array([3.0, 7.0, 11.0]) - 300


def series(
    steps=(2.5,) * 11,
    size=(20, 26),
    spacing=(1.25, 0.75),
    orientation=AXIAL,
    along=None,
    origin=(-9, -12, -14),
    study="study",
    offset=0,
    **tags,
):
    """One data set a slice. `along` is the table's direction, by default the normal; `offset` is added to the HU."""
    row, column = np.reshape(orientation, (2, 3))
    along = np.cross(row, column) if along is None else np.array(along)
    y, x = np.indices(size)
    slices, series_uid = [], uid()
    for number, depth in enumerate(np.cumsum([0, *steps]), 1):
        position = origin + depth * along
        hu = field(position + y[..., None] * spacing[0] * column + x[..., None] * spacing[1] * row) + offset
        d = Dataset()
        d.file_meta = FileMetaDataset()
        d.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        d.update(
            {
                **PATIENT,
                "SOPClassUID": CTImageStorage,
                "SOPInstanceUID": uid(),
                "StudyInstanceUID": uid(study),
                "SeriesInstanceUID": series_uid,
                "FrameOfReferenceUID": uid(study, "space"),
                "StudyDate": "20190314",
                "StudyTime": "101500",
                "StudyID": "1",
                "PatientSex": "M",
                "AccessionNumber": "ACQ5521",
                "Modality": "CT",
                "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
                "SeriesNumber": 2,
                "InstanceNumber": number,
                "ImagePositionPatient": position.round(4).tolist(),
                "ImageOrientationPatient": np.round(orientation, 6).tolist(),
                "PixelSpacing": list(spacing),
                "SliceThickness": 2.5,
                "RescaleSlope": 1,
                "RescaleIntercept": -1024,
                "SamplesPerPixel": 1,
                "PhotometricInterpretation": "MONOCHROME2",
                "Rows": size[0],
                "Columns": size[1],
                "BitsAllocated": 16,
                "BitsStored": 16,
                "HighBit": 15,
                "PixelRepresentation": 1,
                **tags,
            }
        )
        put(d, hu)
        slices.append(d)
    return slices


def put(d, hu):
    stored = np.rint((hu - float(d.RescaleIntercept)) / float(d.RescaleSlope))
    d.PixelData = stored.astype("<i2" if d.PixelRepresentation else "<u2").tobytes()


def hu_of(d):
    return pydicom.pixels.pixel_array(d) * float(d.RescaleSlope) + float(d.RescaleIntercept)


def joined(*passes):
    """Several passes under the first one's series."""
    slices = [d for one in passes for d in one]
    for d in slices:
        d.SeriesInstanceUID = slices[0].SeriesInstanceUID
    return slices


def write(folder, slices, name="{:03}.dcm"):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / name.format(n) for n in range(len(slices))]
    for d, path in zip(slices, paths, strict=True):
        pydicom.dcmwrite(path, d, enforce_file_format=True)
    return paths


def write_tie(root):
    """A study of two series that differ only by 1 HU, so that no rule prefers either."""
    for n in (1, 2):
        slices = series()
        for d in slices:
            d.update(
                {"StudyInstanceUID": uid(0), "SeriesInstanceUID": uid(n), "RescaleIntercept": d.RescaleIntercept + n}
            )
        write(root / f"tied{n}", slices)


def item(**tags):
    d = Dataset()
    d.update(tags)
    return d


def enhanced(slices):
    """The same slices as one multi-frame object."""
    d = copy.deepcopy(slices[0])
    d.SOPClassUID, d.NumberOfFrames = EnhancedCTImageStorage, len(slices)
    d.PixelData = b"".join(s.PixelData for s in slices)
    d.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=d.ImageOrientationPatient)],
            PixelMeasuresSequence=[item(PixelSpacing=d.PixelSpacing, SliceThickness=d.SliceThickness)],
        )
    ]
    d.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=s.ImagePositionPatient)],
            PixelValueTransformationSequence=[item(RescaleSlope=s.RescaleSlope, RescaleIntercept=s.RescaleIntercept)],
            FrameContentSequence=[
                item(
                    TemporalPositionIndex=s.get("TemporalPositionIdentifier", 1), InStackPositionNumber=s.InstanceNumber
                )
            ],
        )
        for s in slices
    ]
    del d.ImagePositionPatient, d.ImageOrientationPatient, d.PixelSpacing, d.RescaleSlope, d.RescaleIntercept
    return d


def encode(d, syntax):
    """Signed values of 12 bits, which every codec but JPEG 2000 carries as unsigned."""
    stored = d.pixel_array
    d.BitsStored, d.HighBit = 12, 11
    unsigned = stored.view(np.uint16) & 0xFFF
    coders = {
        syntaxes.JPEGLosslessSV1: lambda: imagecodecs.jpeg8_encode(unsigned, lossless=True, bitspersample=12),
        syntaxes.JPEGLossless: lambda: imagecodecs.jpeg8_encode(unsigned, lossless=True, predictor=6, bitspersample=16),
        syntaxes.JPEGLSLossless: lambda: imagecodecs.jpegls_encode(unsigned),
        syntaxes.JPEG2000Lossless: lambda: imagecodecs.jpeg2k_encode(stored, reversible=True, codecformat="j2k"),
        syntaxes.JPEG2000: lambda: imagecodecs.jpeg2k_encode(unsigned, codecformat="j2k", bitspersample=12),
        syntaxes.HTJ2KLossless: lambda: imagecodecs.htj2k_encode(stored, reversible=True),
    }
    if syntax == syntaxes.RLELossless:
        return d.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
    d.file_meta.TransferSyntaxUID = syntax
    if syntax in coders:
        d.PixelData = encapsulate([bytes(coders[syntax]())], fragments_per_frame=2)
    else:
        d.PixelData = (unsigned | 0x5000).astype(">u2" if syntax == syntaxes.ExplicitVRBigEndian else "<u2").tobytes()
    d["PixelData"].VR = "OB" if syntax in coders else "OW"


def scans_in(source):
    """The scans of a folder that holds one study."""
    (case,) = discover(source).cases
    return case.scans


def only(source, out, **options):
    """The outcome of a cohort of one study, and its stored case if it is complete."""
    (outcome,) = prepare(source, out, **{**NATIVE, **options}).outcomes
    return outcome, open_cohort(out)[0] if outcome.is_complete else None


def centres(case):
    return np.moveaxis(np.indices(case.image.shape), 0, -1) @ case.affine[:3, :3].T + case.affine[:3, 3]


def assert_is_the_field(case, slices, offset=0, atol=0.6):
    """Inside the scanned region the result is the field; well outside it is air."""
    positions = np.array([d.ImagePositionPatient for d in slices], float)
    row, column = np.reshape(slices[0].ImageOrientationPatient, (2, 3))
    first, last = positions[np.argsort(positions @ np.cross(row, column))[[0, -1]]]
    extent = np.multiply(slices[0].PixelSpacing, [slices[0].Rows - 1, slices[0].Columns - 1])
    points, image = centres(case), case.image[:]
    part = (points - first) @ np.linalg.inv([last - first, column * extent[0], row * extent[1]])
    inside = (np.abs(part - 0.5) <= 0.5001).all(axis=-1)
    volume = abs(np.linalg.det([last - first, column * extent[0], row * extent[1]]))
    assert inside.sum() * abs(np.linalg.det(case.affine)) > 0.85 * volume
    np.testing.assert_allclose(image[inside], field(points[inside]) + offset, atol=atol)
    assert (image[(np.abs(part - 0.5) > 0.65).any(axis=-1)] == -1000).all()
