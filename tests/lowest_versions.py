"""A short run through every dependency, which .ci/lowest makes with the lowest versions that pyproject.toml allows."""

import importlib
import importlib.metadata
import pkgutil

import anatomy
import bundles
import ctprep as package
import livers
import numpy as np
import pydicom
import pytest
import samples
import SimpleITK as sitk
from ctprep import jobs
from ctprep.engine.policy.language_model import LanguageModel
from ctprep.jobs.cli import app
from endpoints import GOOD, serving
from helpers import ctprep, prepare, save
from packaging.requirements import Requirement
from packaging.version import Version
from served import Refused, served
from typer.main import get_command
from typer.testing import CliRunner


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Made by the command, on Dask."""
    folder = tmp_path_factory.mktemp("demo")
    result = ctprep("demo", folder, "--workers", 2, "--device", "cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    return folder


@pytest.mark.parametrize("extra", ["", "torch", "monai", pytest.param("serve", id="workspace")])
def test_each_dependency_is_at_its_lower_bound(extra):
    for needed in map(Requirement, importlib.metadata.requires("ctprep")):
        if (needed.marker.evaluate({"extra": extra}) if needed.marker else not extra) and needed.name != "torch":
            bounds = [Version(clause.version).release for clause in needed.specifier if clause.operator == ">="]
            found = Version(importlib.metadata.version(needed.name)).release
            assert [found[: len(bound)] for bound in bounds] == bounds != [], needed


def test_every_module_imports():
    for module in pkgutil.walk_packages(package.__path__, "ctprep."):
        if not any(word in module.name for word in ("cuda", "__main__", "preload", "server")):
            importlib.import_module(module.name)


def test_every_command_has_help():
    names = get_command(app).list_commands(None)
    assert "prepare" in names
    for name in names:
        assert "Usage:" in CliRunner().invoke(app, [name, "--help"], catch_exceptions=False).output


def test_a_cohort_is_verified_exported_and_restored(demo, tmp_path, inline):
    assert not jobs.verify(demo)
    jobs.export(demo, tmp_path / "nifti", progress=False)
    jobs.restore(demo, tmp_path / "nifti/labels", tmp_path / "restored", progress=False)
    restored, truth = (
        sitk.ReadImage(f / "phantom_1.nii.gz") for f in (tmp_path / "restored", demo / "phantoms/labelsTr")
    )
    assert np.mean(sitk.GetArrayFromImage(restored) == sitk.GetArrayFromImage(truth)) > 0.99


def test_monai_loads_patches_and_nnunet_files_are_written(demo, tmp_path, inline):
    from monai.data import DataLoader

    batch = next(iter(DataLoader(jobs.PatchDataset(demo, size=16), batch_size=2)))
    assert batch["image"].shape == batch["label"].shape == (2, 1, 16, 16, 16)
    jobs.export(demo, tmp_path / "Dataset001_Demo", format="nnunet", progress=False)
    assert list(tmp_path.rglob("*.b2nd"))


def test_a_transform_agrees_with_monais(demo):
    from monai.transforms import Spacingd

    sample = jobs.CaseDataset(demo)[0]
    ours, theirs = (transform("image", 5.0)(sample)["image"] for transform in (jobs.Spacingd, Spacingd))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_compressed_dicom_and_nrrd_are_read(source, out, inline):
    image = sitk.Cast(anatomy.patient()[0], sitk.sitkInt16)
    sitk.WriteImage(image, source / "volume.nrrd", useCompression=True)
    samples.write_study(source / "study", {"portal venous": image})
    for path in source.rglob("*.dcm"):
        dataset = pydicom.dcmread(path)
        dataset.compress(pydicom.uid.RLELossless, encoding_plugin="pydicom")
        dataset.save_as(path)
    cohort = prepare(source, out, spacing="native", intensity="hu", crop=False)
    assert cohort.counts == {"complete_agent": 2}
    for case in cohort:
        np.testing.assert_array_equal(case.image[:], sitk.GetArrayFromImage(image))


def test_a_scan_is_segmented_by_a_bundle_and_measured(source, out, tmp_path, inline):
    save(source / "bare.nii.gz", bundles.scan(livers.phantom()), livers.AFFINE)
    record = livers.measured(source, out, segmenter=bundles.write_bundle(tmp_path / "bundle", is_prompted=True))[1]
    assert len(record["lesions"]) == 2


def test_a_language_model_is_asked():
    with serving() as endpoint:
        assert LanguageModel.at(endpoint.url, "Tiny").choose({}, {"geometry": ("fixed",)}, None) == GOOD


def test_the_workspace_serves_its_page_and_takes_a_file(tmp_path):
    importlib.import_module("ctprep.jobs.workspace.mcp_server")
    with served(tmp_path) as client:
        three = client.raw("GET", "/three.js")[1]
        assert all(name in three[-1000:] for name in (b"THREE", b"GLTFLoader", b"OrbitControls"))
        client.post("uploads/a")
        client.ask("PUT", "uploads/a/scan", b"voxels", ending=".nii")
        client.post("uploads/a/finish")
        with pytest.raises(Refused, match="400: The request's body"):
            client.post("jobs", job="other")
    assert (tmp_path / "uploads/a/scan.nii").read_bytes() == b"voxels"
