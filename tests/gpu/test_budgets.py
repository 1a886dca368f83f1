"""What a full-size case would make a GPU wait for. A slow path shows here on any machine."""

import os

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from gpu.test_cohort import assert_same_on_both
from helpers import needs_shared, prepare, shared_study
from scipy import ndimage

pytestmark = [needs_shared, pytest.mark.usefixtures("inline")]
RECIPE = {"spacing": 1.5, "task": "abdomen", "calibration": False}


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """A real liver scan of 512×512×109 as .nii.gz, with six labels cut from its values."""
    folder, series = tmp_path_factory.mktemp("full-size"), shared_study("hcc_006_liver") / "103_liver_3_phase"
    for role in ("imagesTr", "labelsTr"):
        (folder / role).mkdir()
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)), sitk.sitkInt16)
    sitk.WriteImage(image, folder / "imagesTr" / "liver.nii.gz")
    scan = nib.load(folder / "imagesTr" / "liver.nii.gz")
    coarse = ndimage.gaussian_filter(np.asarray(scan.dataobj)[::8, ::8], 1.5)
    labels = np.digitize(coarse, [-200, -50, 20, 60, 100, 200]).astype(np.uint8).repeat(8, 0).repeat(8, 1)
    nib.save(nib.Nifti1Image(labels, scan.affine), folder / "labelsTr" / "liver.nii.gz")
    return folder


def bytes_in(folder):
    return sum(os.path.getsize(path) for path in folder.rglob("*") if path.is_file())


def check(counts, source, out, launches, waits):
    assert counts["launches"] <= launches
    assert counts["waits"] <= waits
    assert counts["bytes to device"] <= bytes_in(source) + 2 * 10**6
    assert counts["bytes to host"] <= bytes_in(out / "cases") + 9 * 10**6  # samples for checks, and label runs


def test_a_nifti_case_crosses_the_bus_compressed_and_needs_no_cpu_kernel(stand_in, full_size, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("ctprep.kernels.backend.cpu.Cpu.launch")
        assert len(prepare(full_size, tmp_path / "cuda", device="cuda", **RECIPE)) == 1
    check(stand_in.counts, full_size, tmp_path / "cuda", launches=150, waits=56)
    assert_same_on_both(full_size, tmp_path, 1, **RECIPE)


def test_a_deformable_pair_waits_little_once_its_rigid_pose_is_known(stand_in):
    from anatomy import patient
    from ctprep.engine.register.nonrigid.refine import deformable
    from ctprep.engine.register.pyramids import Pair
    from ctprep.kernels.backend.device import get_device
    from ctprep.storage.grid import ZYX_TO_LPS, Grid
    from ctprep.storage.volume import Volume

    array = sitk.GetArrayFromImage(patient()[0])
    scan = Volume(array, Grid.of(array.shape, 3.5 * ZYX_TO_LPS, [0, 0, 0]))
    pair = Pair.of(scan, scan, get_device("cuda"))
    launches, waits = stand_in.counts["launches"], stand_in.counts["waits"]
    assert abs(deformable(pair, np.eye(4)).field.mm).max() < 0.5
    assert stand_in.counts["launches"] - launches <= 850 and stand_in.counts["waits"] - waits <= 16


def test_a_jpeg2000_case_does_too(stand_in, tmp_path):
    source = shared_study("siemens_jpeg2000") / "ct"
    assert len(prepare(source, tmp_path / "cuda", device="cuda", **RECIPE)) == 1
    check(stand_in.counts, source, tmp_path / "cuda", launches=60, waits=30)
    assert_same_on_both(source, tmp_path, 1, **RECIPE)
