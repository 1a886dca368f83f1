"""A cohort on CUDA equals the same cohort on the CPU. On hardware it goes through Dask-CUDA."""

import os

import livers
import numpy as np
import pytest
import SimpleITK as sitk
from anatomy import error_mm, moved, patient, rigid, write
from ctprep import jobs
from helpers import AFFINE, add_case, prepare, save, scan, stored
from scipy.spatial.transform import Rotation

DEVICE = os.environ.get("CTPREP_TEST_DEVICE", "cpu")
pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="runs under the simulator, and in make gpu-check")


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch):
    if DEVICE == "simulator":
        import simulator

        simulator.install()
        request.getfixturevalue("inline")
        monkeypatch.setattr("ctprep.engine.hardware.count_gpus", lambda: 1)
        monkeypatch.setattr("ctprep.jobs.executors.resources.count_gpus", lambda: 1)
        monkeypatch.setattr("ctprep.jobs.executors.worker.count_gpus", lambda: 1)
        monkeypatch.setattr("ctprep.jobs.executors.resources.find_spec", lambda name: name)


@pytest.mark.parametrize("options", [{"spacing": 4}, {"spacing": "native"}, {"spacing": 4, "interpolation": "cubic"}])
def test_cuda_equals_cpu(source, tmp_path, options):
    image, labels = scan(shape=(12, 10, 6) if DEVICE == "simulator" else (300, 260, 120))
    labels[6, 5, 1] = 9
    oblique = AFFINE.copy()
    oblique[:3] = Rotation.from_euler("x", 12, degrees=True).as_matrix() @ AFFINE[:3]
    add_case(source, "straight", image, labels)
    add_case(source, "oblique", image, labels, oblique)
    save(source / "imagesTr" / "unlabelled.nii.gz", image)
    cohorts = {device: prepare(source, tmp_path / device, device=device, **options) for device in ("cpu", "cuda")}
    assert [(o.state, o.reason) for o in cohorts["cuda"].outcomes] == [("complete_agent", "")] * 3
    assert cohorts["cuda"].recipe == cohorts["cpu"].recipe
    for case in cohorts["cuda"]:
        assert case.records["execution"]["device"] == "cuda"
        on_cpu, on_cuda = stored(tmp_path / "cpu", case.name), stored(tmp_path / "cuda", case.name)
        np.testing.assert_allclose(on_cuda[0], on_cpu[0], atol=1e-4)
        np.testing.assert_array_equal(on_cuda[1], on_cpu[1])
        np.testing.assert_array_equal(on_cuda[2], on_cpu[2])


@pytest.mark.parametrize("metric", ["mi", "correlation"])
def test_registration_on_cuda_equals_that_on_the_cpu(monkeypatch, source, tmp_path, metric):
    if DEVICE == "simulator":  # it would take hours, so only the arrays are a device's and the CPU runs the kernels
        from ctprep.kernels.backend import cpu, cuda
        from simulator import DeviceArray

        def launch(_, body, teams, *args):
            assert all(isinstance(arg, DeviceArray) for arg in args if isinstance(arg, np.ndarray))
            cpu.Cpu().launch(body, teams, *(a.view(np.ndarray) if isinstance(a, np.ndarray) else a for a in args))

        monkeypatch.setattr(cuda.Cuda, "launch", launch)
    image, labels = patient()
    truth = rigid(image, (6, -4, 9), (12, -7, 15))
    write(source / "imagesTr" / "own.nii", moved(image, truth, 10))
    write(source / "labelsTr" / "own.nii", moved(labels, truth))
    write(source / "imagesTr" / "other.nii", patient(1, width=0.9)[0])
    template = write(tmp_path / "template.nii", image)
    for device in ("cpu", "cuda"):
        cohort = jobs.register(template, source, tmp_path / device, metric=metric, device=device, progress=False)
        assert [case.records["execution"]["device"] for case in cohort] == [device] * 2, cohort.outcomes
    for case, mm in (("own", 0.05), ("other", 2)):
        both = (sitk.ReadTransform(tmp_path / device / "transforms" / f"{case}.tfm") for device in ("cpu", "cuda"))
        assert error_mm(*both, image) < mm


def test_liver_on_cuda_equals_cpu(source, tmp_path):
    masks = {name: np.zeros((27, 6, 4), bool) for name in ("liver", "tumor", "portal")}
    masks["liver"][:] = masks["portal"][:, :2, :2] = masks["tumor"][11:16, 4:, 1:] = True
    masks["portal"][12:15] = False
    for name in "ab":
        livers.write(source / name, masks)
    on_cpu, on_cuda = (livers.liver(source, tmp_path / d, device=d)[0].records["execution"] for d in ("cpu", "cuda"))
    assert (on_cuda["device"], on_cuda["measurements"]["portal_links"]) == ("cuda", 1)
    assert on_cuda["lesions"] == on_cpu["lesions"]
    assert on_cuda["output"]["digest"] == on_cpu["output"]["digest"]
