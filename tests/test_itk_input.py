"""NRRD and MetaImage."""

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import PLAIN, add_case, prepare, stored

pytestmark = pytest.mark.usefixtures("inline")
ENDINGS = [".nrrd", ".nhdr", ".mha", ".mhd"]


def convert(source, folder, ending, compressed):
    for path in source.glob("*/*.nii.gz"):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(sitk.ReadImage(path), folder / path.parent.name / f"c{ending}", compressed)


@pytest.mark.parametrize("ending", ENDINGS)
def test_equal_to_the_same_nifti(source, tmp_path, ending):
    add_case(source, "c")
    convert(source, tmp_path / "itk", ending, True)
    for name in ("in", "itk"):
        assert prepare(tmp_path / name, tmp_path / f"{name}-out", **PLAIN).exit_code == 0
    for ours, theirs in zip(stored(tmp_path / "itk-out", "c"), stored(tmp_path / "in-out", "c"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.01)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_truncated_data_is_noticed_on_a_rerun(source, out, tmp_path, ending, compressed):
    add_case(source, "c")
    convert(source, tmp_path / "itk", ending, compressed)
    assert prepare(tmp_path / "itk", out, **PLAIN).exit_code == 0
    data = max((tmp_path / "itk" / "imagesTr").iterdir(), key=lambda path: path.stat().st_size)
    data.write_bytes(data.read_bytes()[:-3000])
    assert "truncated" in prepare(tmp_path / "itk", out, **PLAIN).quarantined[0].reason


def test_a_header_without_geometry_is_quarantined(source, out):
    header = b"NRRD0004\ntype: short\ndimension: 3\nsizes: 4 4 4\nendian: little\nencoding: raw\n\n"
    (source / "c.nrrd").write_bytes(header + np.arange(-1000, -936, dtype="<i2").tobytes())
    assert "lacks the spacing" in prepare(source, out, **PLAIN).quarantined[0].reason
