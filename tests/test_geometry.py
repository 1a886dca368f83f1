"""Prepared volumes against SimpleITK and brute force, in world space."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import AFFINE, PLAIN, SHARED, add_case, needs_shared, prepare, save, scan, source_coordinates, stored
from references import ORIENTATIONS, assert_argmax
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.usefixtures("inline")
METHODS = {"linear": sitk.sitkLinear, "cubic": sitk.sitkBSpline}


def turned(turn):
    affine = AFFINE.copy()
    affine[:3] = turn @ AFFINE[:3]
    return affine


def assert_agrees(out, case, image_path, labels_path, method="linear", spacing=1.5):
    image, labels, affine = stored(out, case)
    np.testing.assert_array_equal(affine[:3, :3], np.eye(3)[::-1] * spacing)
    grid = (affine[:3, 3].tolist(), [spacing] * 3, np.eye(3).ravel().tolist())
    original = sitk.ReadImage(image_path, sitk.sitkFloat64)
    expected = sitk.Resample(original, image.shape[::-1], sitk.Transform(), METHODS[method], *grid, -1000)
    mask = nib.load(labels_path)
    at = source_coordinates(image.shape, affine, mask.affine)
    off_rim = np.all([np.abs(np.abs(a - (n - 1) / 2) - n / 2) > 1e-4 for a, n in zip(at, mask.shape, strict=True)], 0)
    assert np.abs(image - sitk.GetArrayFromImage(expected))[off_rim].max() < 0.5
    assert_argmax(labels[off_rim], np.asarray(mask.dataobj), at[:, off_rim], tie=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_all_48_orientations_and_oblique_grids(source, out, method):
    turns = [*ORIENTATIONS, *Rotation.random(8, 1).as_matrix(), Rotation.from_euler("z", 0.002).as_matrix()]
    files = [add_case(source, f"c{n}", affine=turned(turn), seed=n) for n, turn in enumerate(turns)]
    cohort = prepare(source, out, spacing=1.5, intensity="hu", interpolation=method)
    assert len(cohort) == len(turns)
    for n, paths in enumerate(files):
        assert_agrees(out, f"c{n}", *paths, method)


@needs_shared
@pytest.mark.parametrize("method", METHODS)
def test_real_scans(out, method):
    root = SHARED / "nifti"
    cohort = prepare(root, out, spacing=2.5, intensity="hu", interpolation=method)
    assert [case.name for case in cohort] == ["example_ct_sm", "liver_31", "liver_45", "sts_002"]
    assert len(cohort["example_ct_sm"].classes) == 41
    liver = [root / "msd_liver_small" / folder / "liver_45.nii.gz" for folder in ("imagesTr", "labelsTr")]
    assert_agrees(out, "liver_45", *liver, method, 2.5)
    assert_agrees(out, "sts_002", root / "sts_002/image.nii.gz", root / "sts_002/mask.nii.gz", method, 2.5)


@pytest.mark.parametrize("crop", [False, True])
def test_native_spacing_keeps_the_voxels(source, out, crop):
    turns = [*ORIENTATIONS[::5], Rotation.from_euler("xz", [20, 100], degrees=True).as_matrix()]
    for n, turn in enumerate(turns):
        add_case(source, f"c{n}", affine=turned(turn))
    prepare(source, out, spacing="native", intensity="hu", crop=crop)
    for n, turn in enumerate(turns):
        image, labels, affine = stored(out, f"c{n}")
        at = source_coordinates(image.shape, affine, turned(turn))
        assert np.abs(at - np.rint(at)).max() < 1e-4
        assert (image.size == scan()[0].size) != crop
        assert (np.diag(affine[:3, 2::-1]) > 0).all()
        for result, original in zip((image, labels), scan(), strict=True):
            np.testing.assert_array_equal(result, original[tuple(np.rint(at).astype(int))], strict=True)


def test_the_crop_is_a_window_that_keeps_the_body_and_every_label(source, tmp_path):
    image, labels = scan()
    labels[:2, 14:17, 5:8] = 7
    add_case(source, "c", image, labels)
    prepare(source, tmp_path / "whole", **PLAIN)
    prepare(source, tmp_path / "cut", **PLAIN | {"crop": True})
    whole, cut = stored(tmp_path / "whole", "c"), stored(tmp_path / "cut", "c")
    start = np.linalg.solve(whole[2], cut[2][:, 3])[:3]
    box = tuple(slice(round(s), round(s) + n) for s, n in zip(start, cut[0].shape, strict=True))
    np.testing.assert_allclose(cut[0], whole[0][box], atol=1e-3)
    assert cut[0].size < whole[0].size
    assert (cut[0] > -500).sum() == (whole[0] > -500).sum()
    assert np.bincount(cut[1].ravel())[1:].tolist() == np.bincount(whole[1].ravel())[1:].tolist()


def test_the_last_thick_slice_keeps_its_value(source, out):
    image = np.broadcast_to(np.array([-300, 20, 500], np.int16), (6, 6, 3))
    prepare(save(source / "c.nii", image, np.diag([1.5, 1.5, 5, 1])), out, **PLAIN)
    assert stored(out, "c")[0][[0, -1], 2, 2].tolist() == [-300, 500]


def test_classes_that_would_vanish_keep_a_voxel_each(source, out):
    image, labels = scan()
    labels[18, 15, 3], labels[19, 15, 3], labels[8, 12, 12] = 10, 11, 12
    add_case(source, "c", image, labels)
    case = prepare(source, out, spacing=5, intensity="hu")["c"]
    _, result, affine = stored(out, "c")
    at = source_coordinates(result.shape, affine, AFFINE)
    for value in (10, 11, 12):
        assert (result == value).sum() == 1
        assert np.linalg.norm(AFFINE[:3, :3] @ (at[:, result == value][:, 0] - np.argwhere(labels == value)[0])) < 8
    for entry in case.records["execution"]["labels"]["segmentation"]:
        assert entry["ml_before"] == pytest.approx((labels == entry["value"]).sum() * 0.9 * 1.2 * 2.6 / 1000)
        assert entry["ml_after"] == pytest.approx((result == entry["value"]).sum() * 0.125)
