"""A SEG or RTSTRUCT that we write reads back to the same voxels in readers that are not ours."""

import shutil
import subprocess
import sys
from pathlib import Path

import anatomy
import dicoms
import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
import samples
import SimpleITK as sitk
from ctprep import jobs
from ctprep.jobs.cli import app
from ctprep.storage.dicom.writing.common import Source, Structure
from ctprep.storage.dicom.writing.outlines import trace
from ctprep.storage.dicom.writing.rtstruct import write_rtstruct
from ctprep.storage.dicom.writing.seg import write_seg
from ctprep.storage.errors import CaseError
from helpers import add_case, needs, needs_shared, prepare, save, shared_study
from scipy import ndimage
from typer.testing import CliRunner

TILT = (1, 0, 0, 0, np.cos(0.3), -np.sin(0.3))
GEOMETRIES = {
    "plain": {},
    "feet first": {"orientation": (-1, 0, 0, 0, 1, 0)},
    "tilted": {"orientation": TILT, "along": (0, 0, 1)},
    "tilted and uneven": {"orientation": TILT, "along": (0, 0, 1), "steps": (2.5,) * 5 + (4,) * 6},
    "coronal": {"orientation": (1, 0, 0, 0, 0, -1)},
    "odd frames": {"size": (19, 23)},
}


def awkward(shape):
    """A ring with an island that has a hole, single voxels in the corners, a chequerboard, a line and noise."""
    mask, (y, x) = np.zeros(shape, bool), (size // 2 - 9 for size in shape[1:])
    for n in range(0, 10, 2):
        mask[0, y + n : y + 17 - n, x + n : x + 17 - n] = n % 4 == 0
    mask[1, 0, 0] = mask[1, -1, -1] = mask[1, 0, -1] = mask[1, y + 5, 2:-2] = True
    mask[1, y + 8 : y + 14, x : x + 6] = np.indices((6, 6)).sum(axis=0) % 2
    mask[-1, y : y + 18, x : x + 18] = np.random.default_rng(0).random((18, 18)) < 0.75
    return mask


def filled(outline, shape):
    """The pixels whose centres an outline of rows and columns encloses, by matplotlib."""
    low, high = np.ceil(outline.min(axis=0)).astype(int), np.ceil(outline.max(axis=0)).astype(int)
    centres, plane = np.indices(high - low).reshape(2, -1).T + low, np.zeros(shape, bool)
    plane[tuple(centres[needs("matplotlib.path").Path(outline).contains_points(centres)].T)] = True
    return plane


def read_seg(path, slices):
    """By highdicom, through the references: a mask for each name, in the order of `slices`."""
    seg = highdicom.seg.segread(path)
    uids = [d.SOPInstanceUID for d in slices]
    masks = seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True)
    places = {d.SOPInstanceUID: d.ImagePositionPatient for d in slices}
    for frame in seg.PerFrameFunctionalGroupsSequence:
        uid = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        np.testing.assert_allclose(frame.PlanePositionSequence[0].ImagePositionPatient, places[uid], atol=1e-6)
    shared = seg.SharedFunctionalGroupsSequence[0]
    stated = [
        *shared.PlaneOrientationSequence[0].ImageOrientationPatient,
        *shared.PixelMeasuresSequence[0].PixelSpacing,
    ]
    np.testing.assert_allclose(stated, [*slices[0].ImageOrientationPatient, *slices[0].PixelSpacing], atol=1e-5)
    return {segment.SegmentLabel: masks[..., n] > 0 for n, segment in enumerate(seg.SegmentSequence)}


def read_rtstruct(path, slices):
    """With highdicom's geometry of each slice that is referred to, and matplotlib's polygons."""
    structure_set, masks = pydicom.dcmread(path), {}
    places, size = {d.SOPInstanceUID: k for k, d in enumerate(slices)}, (slices[0].Rows, slices[0].Columns)
    for region, drawn in zip(structure_set.StructureSetROISequence, structure_set.ROIContourSequence, strict=True):
        masks[region.ROIName] = mask = np.zeros((len(slices), *size), bool)
        for contour in drawn.get("ContourSequence", ()):
            d = slices[k := places[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]]
            to_pixels = highdicom.spatial.ReferenceToPixelTransformer(
                d.ImagePositionPatient, d.ImageOrientationPatient, d.PixelSpacing, round_output=False
            )
            points = to_pixels(np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3)))
            assert np.abs(points[:, 2]).max() < 0.005
            mask[k] |= filled(points[:, 1::-1], size)
    return masks


WRITERS = {"dicom-seg": write_seg, "rtstruct": write_rtstruct}
READERS = {"dicom-seg": read_seg, "rtstruct": read_rtstruct}
formats = pytest.mark.parametrize("format", WRITERS)


def write(format, path, series, masks):
    planes = {name: {k: np.packbits(own) for k, own in enumerate(mask) if own.any()} for name, mask in masks.items()}
    structures = [Structure(name, (200, 30, 90), own) for name, own in planes.items()]
    WRITERS[format](path, Source.read(series), structures, True)
    return path


def headers(series):
    return [pydicom.dcmread(series.paths[file], stop_before_pixels=True) for file in series.frames["file"].tolist()]


def assert_same(found, masks):
    assert list(found) == list(masks)
    for name, mask in masks.items():
        np.testing.assert_array_equal(found[name], mask, name)


def program(package, name, *arguments):
    needs(package)
    subprocess.run([Path(sys.executable).with_name(name), *map(str, arguments)], check=True, capture_output=True)


@pytest.mark.parametrize("density", [0, 0.2, 0.5, 0.7, 0.9, 1])
def test_outlines_enclose_exactly_their_pixels(density):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        plane = rng.random(rng.integers(1, 24, 2)) < density
        outlines = trace(plane)
        assert len(outlines) == ndimage.label(plane)[1]
        np.testing.assert_array_equal(sum((filled(outline, plane.shape) for outline in outlines), 0 * plane), plane)
        assert all(plane[tuple(np.rint(outline).astype(int).T)].all() for outline in outlines)


@formats
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_awkward_masks_read_back(format, geometry, source, tmp_path):
    dicoms.write(source, dicoms.series(**GEOMETRIES[geometry]))
    (series,) = dicoms.scans_in(source)
    masks = {"liver": (mask := awkward(series.grid.shape)), "tumor": np.roll(mask, 1, axis=2)}
    assert_same(READERS[format](write(format, source / "x.dcm", series, masks), headers(series)), masks)
    (again,) = dicoms.scans_in(source)
    assert_same({v.structure: v.volume.array > 0 for mask in again.masks for v in mask.read(again.grid, {})}, masks)


@needs_shared
@formats
@pytest.mark.parametrize("study", ["ge_head_tilt_uneven", "liver_3slice_seg/ct", "sts_002_ct_pet_mr/ct"])
def test_masks_on_real_series_read_back(format, study, tmp_path):
    """The head is tilted and uneven, and the liver feet first. dcmqi and plastimatch know only regular grids."""
    name, _, part = study.partition("/")
    (series,) = dicoms.scans_in(shared_study(name) / part)
    mask, slices = awkward(series.grid.shape), headers(series)
    mask[2 % len(mask)] |= ndimage.binary_opening(next(series.decode(series.frames[2:3], {})) > 60)
    path = write(format, tmp_path / "x.dcm", series, {"mass": mask})
    assert_same(READERS[format](path, slices), {"mass": mask})
    if series.grid.is_regular:
        scan = sitk.ReadImage([d.filename for d in slices])
        if format == "dicom-seg":
            program("dcmqi", "segimage2itkimage", "--inputDICOM", path, "--outputDirectory", tmp_path)
        else:
            sitk.WriteImage(scan, tmp_path / "scan.mha")
            options = "--fixed", tmp_path / "scan.mha", "--output-prefix", tmp_path, "--prefix-format", "nrrd"
            program("plastimatch", "plastimatch", "convert", "--input", path, *options)
        (theirs,) = map(sitk.ReadImage, tmp_path.glob("*.nrrd"))
        theirs = sitk.Resample(theirs, scan, interpolator=sitk.sitkNearestNeighbor)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(theirs) > 0, mask)


@formats
def test_the_frames_of_a_multi_frame_image_are_referred_to(format, source, tmp_path):
    slices = dicoms.series()[::-1]
    dicoms.write(source, [image := dicoms.enhanced(slices)])
    (series,) = dicoms.scans_in(source)
    path = write(format, tmp_path / "x.dcm", series, {"liver": (mask := awkward(series.grid.shape))})
    if format == "dicom-seg":
        seg, frames = highdicom.seg.segread(path), range(len(slices), 0, -1)
        found = seg.get_pixels_by_source_frame(image.SOPInstanceUID, frames, assert_missing_frames_are_empty=True)
        return np.testing.assert_array_equal(found[..., 0], mask)
    for contour in pydicom.dcmread(path).ROIContourSequence[0].ContourSequence:
        frame = slices[contour.ContourImageSequence[0].ReferencedFrameNumber - 1]
        assert contour.ContourData[2] == pytest.approx(frame.ImagePositionPatient[2])


@formats
@pytest.mark.parametrize("name", ["liver", "肝\\" + "x" * 70])
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_the_patient_is_copied_from_an_untidy_series(format, name, source, tmp_path):
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Jörg", "PatientSex": "U", "StudyTime": "10:15"}
    for n, d in enumerate(slices := dicoms.series(**tags)):
        d.SeriesInstanceUID = dicoms.uid(n)
        del d.FrameOfReferenceUID, d.AccessionNumber
    dicoms.write(source, slices)
    (series,) = dicoms.scans_in(source)
    path = write(format, tmp_path / "x.dcm", series, {name: (mask := awkward(series.grid.shape))})
    new = pydicom.dcmread(path)
    for keyword in ("PatientName", "PatientID", "PatientBirthDate", "StudyInstanceUID", "StudyDate", "StudyID"):
        assert new[keyword].value == slices[0][keyword].value
    assert {e.value for e in new.iterall() if e.keyword == "SeriesInstanceUID"} > {d.SeriesInstanceUID for d in slices}
    assert_same(READERS[format](path, slices), {name.replace("\\", " ")[:62]: mask})


def test_a_damaged_patient_attribute_is_the_fault_of_one_case(source, tmp_path):
    for path in dicoms.write(source, dicoms.series(PregnancyStatus=4)):
        path.write_bytes(path.read_bytes().replace(b"US\2\0\4\0", b"UL\2\0\4\0"))
    (series,) = dicoms.scans_in(source)
    with pytest.raises(CaseError, match="damaged"):
        write("rtstruct", tmp_path / "x.dcm", series, {"liver": awkward(series.grid.shape)})


def labelled_study(folder, **geometry):
    """Two overlapping structures on the second of two passes that share a series."""
    passes = [dicoms.series(AcquisitionNumber=n, offset=40 * n, **geometry) for n in (1, 2)]
    dicoms.write(folder, dicoms.joined(*passes))
    series = dicoms.scans_in(folder)[1]
    masks = {"liver": np.zeros(series.grid.shape, bool), "tumor": awkward(series.grid.shape)}
    masks["liver"][:9, 3:15, 4:20] = True
    write("dicom-seg", folder / "labels.dcm", series, masks)
    return headers(series), masks


def predict(case, folder, labels):
    return save(folder / f"{case.name}.nii.gz", labels, np.diag([-1, -1, 1, 1]) @ case.affine)


@formats
@pytest.mark.parametrize("options", [{}, {"all_series": True, "spacing": (0.25, 0.25, 0.5)}], ids=["native", "fine"])
def test_export_gives_whole_classes_on_the_chosen_pass(format, options, inline, source, out, tmp_path):
    slices, masks = labelled_study(source / "study", **GEOMETRIES["feet first"])
    (case,) = (case for case in prepare(source, out, **dicoms.NATIVE | options) if case.classes)
    problems = jobs.export(out, tmp_path / "x", format, progress=False)
    assert ["it has no labels" in problem for problem in problems.values()] == [True] * bool(options)
    (path,) = (tmp_path / "x").glob("*.dcm")
    assert (path.stem, path.stat().st_mode & 0o777) == (case.name, 0o600)
    assert_same(READERS[format](path, slices), masks)


def test_liver_results_are_exported_with_their_codes(inline, source, out, tmp_path):
    slices, masks = labelled_study(source / "study")
    (case,) = jobs.liver(source, out, progress=False, device="cpu", review=False)
    assert not jobs.export(out, tmp_path / "x", "dicom-seg", progress=False)
    assert_same(read_seg(path := tmp_path / "x" / f"{case.name}.dcm", slices), {n: case.mask(n) for n in masks})
    seg = pydicom.dcmread(path)
    assert [s.SegmentedPropertyTypeCodeSequence[0].CodeValue for s in seg.SegmentSequence] == ["10200004", "108369006"]
    assert seg.SegmentsOverlap == "YES"


@formats
def test_restore_writes_the_voxels_of_its_nifti(format, inline, source, out, tmp_path):
    slices, _ = labelled_study(source / "study", **GEOMETRIES["tilted and uneven"])
    shutil.make_archive(source / "study", "zip", source / "study")
    shutil.rmtree(source / "study")
    (case,) = prepare(source, out, spacing=1, intensity="hu", crop=False)
    labels = case.labels[:]
    labels[8:16, 2:6, 2:6] = 7
    predict(case, tmp_path / "predicted", labels)
    plain = nib.load(jobs.restore(out, tmp_path / "predicted", tmp_path / "a", progress=False).files[case.name])
    result = jobs.restore(out, tmp_path / "predicted", tmp_path / "b", format=format, progress=False)
    masks = {name: value == plain.get_fdata().T for value, name in {**case.classes, 7: "label 7"}.items()}
    assert_same(READERS[format](result.files[case.name], slices), masks)
    assert "name their patients" in result.notes[-1]
    predict(case, tmp_path / "one-hot", np.eye(8, dtype=np.float32)[labels])
    soft = nib.load(jobs.restore(out, tmp_path / "one-hot", tmp_path / "c", progress=False).files[case.name])
    assert np.mean(soft.get_fdata() != plain.get_fdata()) < 0.005
    predict(case, tmp_path / "predicted", 0 * labels)
    result = jobs.restore(out, tmp_path / "predicted", tmp_path / "b", format=format, progress=False)
    assert_same(READERS[format](result.files[case.name], slices), {n: 0 * masks[n] for n in case.classes.values()})


def test_a_pair_exports_to_its_fixed_scan_and_restores_to_its_moving_one(inline, source, out, tmp_path):
    image, _ = anatomy.patient()
    later = anatomy.moved(image, anatomy.rigid(image, (2, -1, 3), (4, -6, 5)), noise=10)
    samples.write_study(source, {"portal venous": image, "arterial": later})
    fixed, moving = dicoms.scans_in(source)
    body = [ndimage.binary_opening(scan.read({}).array > -300) for scan in (fixed, moving)]
    write("dicom-seg", source / "labels.dcm", moving, {"body": body[1]})
    phases = {"fixed_phase": "portal_venous", "moving_phase": "arterial"}
    (case,) = jobs.register(source, source, out, **phases, progress=False, device="cpu")
    jobs.export(out, tmp_path / "a", "dicom-seg", progress=False)
    predict(case, tmp_path / "predicted", case.labels[:])
    jobs.restore(out, tmp_path / "predicted", tmp_path / "b", format="dicom-seg", progress=False)
    for folder, series, expected in zip("ab", (fixed, moving), body, strict=True):
        found = read_seg(tmp_path / folder / f"{case.name}.dcm", headers(series))["body"]
        assert (found != expected)[4:-4].sum() < 0.4 * (body[0] != body[1])[4:-4].sum()


def test_a_case_without_its_series_says_why_and_stops_no_other(inline, source, out, tmp_path):
    for study in ("good", "gone", "replaced", "soft"):
        dicoms.write(source / study, dicoms.series(study=study, offset=len(study) + ord(study[-1]), PatientID=study))
    add_case(source, "volume")
    cohort, sources = prepare(source, out, **dicoms.NATIVE), (out / "sources.csv").read_text().splitlines()
    name = {
        s: next(row.split(",")[0] for row in sources if f"/{s}/" in row) for s in ("good", "gone", "replaced", "soft")
    }
    for case in cohort:
        predict(case, tmp_path / "predicted", np.full(case.shape, 0.5 if case.name == name["soft"] else 1, np.float32))
    (source / "gone/011.dcm").unlink()
    shutil.rmtree(source / "replaced")
    dicoms.write(source / "replaced", dicoms.series(study="another patient's"))
    words = ["restore", out, tmp_path / "predicted", tmp_path / "back", "--format", "DICOM_SEG"]
    result = CliRunner().invoke(app, list(map(str, words)))
    said = " ".join(result.output.split())
    assert result.exit_code == 3
    assert [path.stem for path in (tmp_path / "back").glob("*.dcm")] == [name["good"]]
    for expected in ("it was not made from a DICOM series", "values are not labels", "Only you can read"):
        assert expected in said
    assert said.count("is no longer where sources.csv says") == 2
    assert "Quixote" not in said
