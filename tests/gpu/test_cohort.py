"""A job on CUDA gives what the same job gives on the CPU."""

import gzip

import livers
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from anatomy import error_mm, moved, patient, rigid, write
from ctprep import jobs
from ctprep.engine.gpu.decoding import GpuDecoder
from ctprep.kernels.backend.device import get_device, is_on_gpu, to_host
from ctprep.storage.decoder import decoding_with
from ctprep.storage.errors import CaseError
from ctprep.storage.formats import nifti
from helpers import AFFINE, SHARED, add_case, needs_shared, prepare, save, scan, stored
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.usefixtures("inline")


def assert_same_on_both(source, tmp_path, cases, **options):
    cohorts = {device: prepare(source, tmp_path / device, device=device, **options) for device in ("cpu", "cuda")}
    assert [(o.state, o.reason) for o in cohorts["cuda"].outcomes] == [("complete_agent", "")] * cases
    assert cohorts["cuda"].recipe == cohorts["cpu"].recipe
    for case in cohorts["cuda"]:
        on_cpu, on_cuda = stored(tmp_path / "cpu", case.name), stored(tmp_path / "cuda", case.name)
        assert case.records["execution"]["device"] == "cuda"
        assert case.records["execution"]["labels"] == cohorts["cpu"][case.name].records["execution"]["labels"]
        np.testing.assert_allclose(on_cuda[0], on_cpu[0], atol=1e-6 * np.abs(on_cpu[0]).max() + 1e-4)
        np.testing.assert_array_equal(on_cuda[1], on_cpu[1])
        np.testing.assert_array_equal(on_cuda[2], on_cpu[2])
    assert not any(jobs.verify(tmp_path / "cuda", progress=False).values())


@pytest.mark.parametrize(
    "options",
    [
        {"spacing": 4, "distances": "1", "instances": "2"},
        {"spacing": "native"},
        {"spacing": "native", "intensity": "hu"},
        {"spacing": 4, "interpolation": "cubic"},
        {"spacing": "3x3x5", "window": "-900:0,0:1,90:2,200:1,300:3", "labels": "a=2+3,b=1", "crop_to": "a"},
    ],
)
def test_cuda_equals_cpu(source, tmp_path, options):
    image, labels = scan(shape=(90, 70, 40))
    labels[46, 35, 2] = 9
    oblique = AFFINE.copy()
    oblique[:3] = Rotation.from_euler("x", 12, degrees=True).as_matrix() @ AFFINE[:3]
    add_case(source, "straight", image, labels)
    add_case(source, "oblique", image, labels, oblique)
    add_case(source, "turned", image.transpose(2, 0, 1), labels.transpose(2, 0, 1), AFFINE[:, [2, 0, 1, 3]])
    save(add_case(source, "crossed", image)[1], labels.transpose(1, 0, 2), AFFINE[:, [1, 0, 2, 3]])
    save(source / "imagesTr" / "unlabelled.nii.gz", image)
    save(source / "imagesTr" / "plain.nii", image)
    assert_same_on_both(source, tmp_path, 6, **options)


def test_channels(source, tmp_path):
    image, labels = scan()
    save(source / "ct.nii.gz", image)
    save(source / "late.nii.gz", image + np.int16(20))
    save(source / "pet.nii.gz", np.float32(image > -500)[::2, ::2] + labels[::2, ::2], AFFINE @ np.diag([2, 2, 1, 1]))
    save(source / "labels.nii.gz", labels)
    (source / "cases.csv").write_text("ct,late,pet,label\nct.nii.gz,late.nii.gz,pet.nii.gz,labels.nii.gz")
    assert_same_on_both(source / "cases.csv", tmp_path, 1, channels="ct,late,pet", transform="none")


def test_a_case_in_slabs_has_the_same_bytes_as_a_whole_one(source, tmp_path, monkeypatch):
    add_case(source, "a")
    whole = prepare(source, tmp_path / "whole", device="cuda")[0].records["execution"]
    monkeypatch.setattr("ctprep.engine.hardware.Hardware.fit", lambda _, held, spilled: (spilled, True))
    spilled = prepare(source, tmp_path / "spilled", device="cuda")[0].records["execution"]
    assert (spilled["in_slabs"], spilled["output"]["digest"]) == (True, whole["output"]["digest"])


@needs_shared
@pytest.mark.parametrize("name", ["totalsegmentator", "sts_002"])
def test_real_scans(tmp_path, name):
    assert_same_on_both(SHARED / "nifti" / name, tmp_path, 1, spacing=2)


def read_both(path, content):
    def read(decoder):
        digests = {}
        with decoding_with(decoder):
            try:
                volume = nifti.read_volume(path, "it", content, digests)
            except CaseError as error:
                return str(error), False
        found = to_host(volume.array).dtype, to_host(volume.array).tobytes(), volume.spots.values.tobytes(), digests
        return found, is_on_gpu(volume.array)

    (on_host, _), (on_gpu, stayed) = read(None), read(GpuDecoder(get_device("cuda"), 10**10))
    assert on_gpu == on_host
    return stayed


@needs_shared
def test_every_real_file_is_inflated_on_the_gpu_to_the_hosts_voxels():
    paths = [
        path for folder in ("nifti", "pairs", "masks/msd_vessel_tumour") for path in (SHARED / folder).rglob("*.nii.gz")
    ]
    assert len(paths) > 8
    assert [path.name for path in paths if not read_both(path, "image")] == []


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "f4", "f8"])
@pytest.mark.parametrize("scaling", [(1, 0), (1, -1024), (0.5, 3), (300, 0)])
def test_types_and_scaling_are_the_hosts(tmp_path, dtype, scaling):
    values = np.random.default_rng(0).integers(0, 200, (9, 8, 7)).astype(dtype)
    path = save(tmp_path / "a.nii.gz", values, scl_slope=scaling[0], scl_inter=scaling[1])
    assert read_both(path, "image")
    assert read_both(path, "labels") == (scaling[1] == 0)


def test_what_the_gpu_cannot_take_is_read_or_refused_by_the_host(tmp_path):
    image = scan()[0]
    packed, path = save(tmp_path / "a.nii.gz", image).read_bytes(), tmp_path / "b.nii.gz"
    raw, flipped = gzip.decompress(packed), bytes([packed[5000] ^ 4])
    swapped = nib.Nifti1Image(image, AFFINE, nib.Nifti1Header(endianness=">")).to_bytes()
    members, longer, shorter = gzip.compress(raw[:900]) + gzip.compress(raw[900:]), raw + b"more", raw[:-2]
    damaged = packed[:5000] + flipped + packed[5001:]
    for data in (members, damaged, packed[:-900], raw, *map(gzip.compress, (swapped, longer, shorter))):
        path.write_bytes(data)
        assert not read_both(path, "image")
    assert not read_both(save(path, np.where(image > 0, np.nan, image)), "image")


@pytest.mark.parametrize("metric", ["mi", "correlation"])
def test_registration_on_cuda_equals_that_on_the_cpu(source, tmp_path, metric):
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


def test_deformable_registration_on_cuda_equals_cpu(source, tmp_path):
    from test_deformable import FIXED, IMAGE, INSIDE, LABELS, apply, field_of, mean_error

    scans, labels = (
        [write(source / "a.nii", FIXED), write(source / "b.nii", IMAGE)],
        write(source / "organs.nii", LABELS),
    )
    for device in ("cpu", "cuda"):
        cohort = jobs.register(
            *scans, tmp_path / device, labels=labels, transform="deformable", device=device, progress=False
        )
        assert [case.records["execution"]["device"] for case in cohort] == [device], cohort.outcomes
    assert mean_error(*(apply(field_of(tmp_path / device, "b"), INSIDE) for device in ("cpu", "cuda"))) < 0.1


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
