"""Predictions go back onto the source's exact grid."""

import json
import tarfile

import nibabel as nib
import numpy as np
import pydicom
import pytest
from ctprep import jobs
from helpers import AFFINE, SHARED, add_case, ctprep, needs_shared, prepare, save, scan, table
from scipy import ndimage
from scipy.spatial.transform import Rotation


def dice(a, b):
    return 2 * np.count_nonzero(a & b) / (np.count_nonzero(a) + np.count_nonzero(b))


def round_trip(source, tmp_path, folder="labels", **options):
    prepare(source, tmp_path / "out", **{"spacing": 1, "intensity": "hu", **options})
    jobs.export(tmp_path / "out", tmp_path / "x", progress=False)
    result = jobs.restore(tmp_path / "out", tmp_path / "x" / folder, tmp_path / "back", progress=False)
    assert not result.problems
    return result


@pytest.fixture
def liver():
    mask = nib.load(SHARED / "masks/msd_liver_vessel/175/liver.nii.gz")
    labels = np.asarray(mask.dataobj).astype(np.uint8)
    return labels[ndimage.find_objects(labels)[0]], mask.affine


@needs_shared
@pytest.mark.parametrize("angles", [(0, 0, 0), (17, -8, 31)])
def test_a_real_liver_comes_back(liver, source, tmp_path, angles):
    labels, affine = np.pad(liver[0], 3), liver[1].copy()
    affine[:3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() @ affine[:3]
    paths = add_case(source, "c", np.int16([-1000, 60])[labels], labels, affine)
    back, original = nib.load(round_trip(source, tmp_path).files["c"]), nib.load(paths[1])
    np.testing.assert_array_equal(back.affine, original.affine)
    assert dice(np.asarray(back.dataobj) > 0, labels > 0) >= 0.99


@needs_shared
@pytest.mark.parametrize("uneven", [False, True])
def test_a_real_liver_comes_back_onto_tilted_dicom(liver, source, tmp_path, uneven):
    with tarfile.open(SHARED / "dicom/crlm_1004.tar.xz") as archive:
        d = pydicom.dcmread(archive.extractfile(next(m for m in archive if m.name.endswith(".dcm"))))
    planes, tilt = np.pad(liver[0], 3).T, np.radians(18)
    heights = 2.5 * np.arange(len(planes)) + uneven * 1.2 * np.maximum(np.arange(len(planes)) - 30, 0)
    d.Rows, d.Columns = planes.shape[1:]
    d.ImageOrientationPatient = [1, 0, 0, 0, round(np.cos(tilt), 8), round(np.sin(tilt), 8)]
    for n, (plane, z) in enumerate(zip(planes, heights, strict=True)):
        d.ImagePositionPatient, d.SOPInstanceUID, d.InstanceNumber = [-90, -70, round(z, 3)], f"2.25.{n + 1}", n
        d.PixelData = (np.int16([-1000, 60])[plane] - np.int16(d.RescaleIntercept)).tobytes()
        d.save_as(source / f"{n}.dcm")
    (case,) = prepare(source, tmp_path / "out", spacing=1, intensity="hu")
    affine = np.diag([-1, -1, 1, 1]) @ case.affine
    save(tmp_path / "predicted" / f"{case.name}.nii.gz", (case.image[:] > -470).astype(np.uint8), affine)
    result = jobs.restore(tmp_path / "out", tmp_path / "predicted", tmp_path / "back", progress=False)
    back = nib.load(result.files[case.name])
    assert dice(np.asarray(back.dataobj).T > 0, planes > 0) >= 0.99
    in_plane = np.reshape(d.ImageOrientationPatient, (2, 3)).T * d.PixelSpacing[0]
    lps, positions = np.diag([-1, -1, 1]) @ back.affine[:3], [[-90, -70, z] for z in heights]
    np.testing.assert_allclose(lps[:, :2], in_plane, atol=1e-6)
    if uneven:
        sidecar = json.loads((tmp_path / "back" / f"{case.name}.slices.json").read_text())
        np.testing.assert_allclose(sidecar["ImagePositionPatient"], positions, atol=1e-6)
        assert "unevenly" in result.notes[0]
    else:
        np.testing.assert_allclose(np.outer(range(len(planes)), lps[:, 2]) + lps[:, 3], positions, atol=1e-4)
    assert table(tmp_path / "out/cases.csv")[0]["state"] == "complete_agent"


def test_other_values_are_interpolated(source, tmp_path):
    image = ndimage.gaussian_filter(scan()[0].astype(np.float32), 2)
    save(source / "c.nii.gz", image)
    back = nib.load(round_trip(source, tmp_path, "images", spacing=0.3, crop=False).files["c"])
    np.testing.assert_allclose(back.dataobj, image, atol=12)


def test_a_bad_prediction_stops_no_other(inline, source, out, tmp_path):
    for name in "abcd":
        add_case(source, name)
    cohort, given = prepare(source, out, spacing=1), tmp_path / "given"
    labels, affine = cohort[0].labels[:], np.diag([-1, -1, 1, 1]) @ cohort[0].affine
    save(given / "A.nii", labels.astype(np.float32), affine)
    save(given / "b.nii.gz", labels, np.eye(4))
    save(given / "c.nii.gz", labels[1:], affine)
    (given / "d.nii.gz").write_bytes(b"")
    save(given / "e.nii.gz", labels, affine)
    result = ctprep("restore", out, given, tmp_path / "back")
    assert result.returncode == 3
    for words in ("1 of 5", "b.nii.gz: it has the prepared size", "not on the prepared grid", "no complete case"):
        assert words in result.stdout
    (path,) = (tmp_path / "back").glob("*.gz")
    np.testing.assert_allclose(nib.load(path).affine, AFFINE, atol=1e-5)
    assert np.mean(np.asarray(nib.load(path).dataobj) == scan()[1]) > 0.995
    assert ctprep("restore", out, given, given).returncode == 2
