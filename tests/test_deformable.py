"""`register --transform affine` and `deformable` as their users meet them."""

import tracemalloc

import numpy as np
import pytest
import SimpleITK as sitk
from anatomy import error_mm, image_of, patient, rigid, write
from ctprep import jobs
from ctprep.engine.register import alignment
from ctprep.engine.register.inputs import Scans
from ctprep.engine.register.verify import verify_alignment
from ctprep.engine.volumes.transform import Field, Transform, nodes
from ctprep.kernels.backend.device import get_device
from ctprep.kernels.backend.threads import get_threads, set_threads
from ctprep.storage.cases import ImageFile
from ctprep.storage.errors import CaseError
from ctprep.storage.zarr.store import Store
from helpers import SHARED, needs_shared, prepare, stored, table
from test_register import head, refusal, register

pytestmark = pytest.mark.usefixtures("inline")

IMAGE, LABELS = patient()
LUNGS = SHARED / "pairs" / "lung_followup"
INSIDE = np.random.default_rng(0).uniform([-80, -60, 330], [80, 60, 490], (300, 3))


def breath():
    """A turn, a shift and a smooth warp of up to 12 mm."""
    spline = sitk.BSplineTransformInitializer(IMAGE, (3, 3, 3))
    spline.SetParameters(np.random.default_rng(1).normal(0, 11, spline.GetNumberOfParameters()).tolist())
    field = sitk.TransformToDisplacementField(
        spline, sitk.sitkVectorFloat64, (27, 24, 21), (-156, -131, 294), (12,) * 3
    )
    return sitk.CompositeTransform([rigid(IMAGE, (3, -2, 5), (4, -3, 2)), sitk.DisplacementFieldTransform(field)])


TRUTH = breath()
FIXED = sitk.Resample(IMAGE, TRUTH, sitk.sitkLinear, -1000, useNearestNeighborExtrapolator=True)
FIXED = image_of(
    np.interp(sitk.GetArrayFromImage(FIXED), [-1000, 0, 200, 600], [-1000, 0, 100, 600]).astype(np.float32)
)


def field_of(out, case):
    return sitk.DisplacementFieldTransform(
        sitk.ReadImage(out / "transforms" / f"{case}.nii.gz", sitk.sitkVectorFloat64)
    )


def apply(transform, points):
    return np.array([transform.TransformPoint(point) for point in points.tolist()])


def mean_error(found, expected):
    return np.linalg.norm(found - expected, axis=1).mean()


@pytest.fixture
def scans(source):
    return write(source / "base.nii", FIXED), write(source / "later.nii", sitk.DICOMOrient(IMAGE, "PIL"))


def test_simpleitk_applies_the_field_and_gets_the_stored_image_and_labels(scans, source, out, tmp_path):
    (case,) = register(*scans, out, transform="deformable", labels=write(source / "organs.nii", LABELS))
    transform, (image, classes, _) = field_of(out, "later"), stored(out, "later")
    assert mean_error(apply(transform, INSIDE), apply(TRUTH, INSIDE)) < 0.7
    assert (
        np.mean(abs(image - sitk.GetArrayFromImage(sitk.Resample(IMAGE, transform, sitk.sitkLinear, -1000))) > 0.1)
        < 1e-4
    )
    assert np.mean(classes != sitk.GetArrayFromImage(sitk.Resample(LABELS, transform, sitk.sitkLabelLinear))) < 1e-4
    assert sitk.GetArrayFromImage(sitk.DisplacementFieldJacobianDeterminant(transform.GetDisplacementField())).min() > 0
    assert table(out / "cases.csv")[0]["verdict"].startswith("Well aligned") and case.store.attachments
    (again,) = jobs.replay(out, tmp_path / "again", progress=False)
    file = out / "transforms" / "later.nii.gz"
    assert again.records["run"]["columns"]["replay"] == "identical"
    original = file.read_bytes()
    assert (tmp_path / "again" / file.relative_to(out)).read_bytes() == original
    file.write_bytes(original[:999])
    assert "transforms/" in jobs.verify(out, progress=False)["later"]
    assert register(*scans, out, transform="deformable", labels=source / "organs.nii").outcomes[0].resumed
    assert file.read_bytes() == original
    register(*scans, out, transform="affine", overwrite=True)
    assert [path.name for path in file.parent.iterdir()] == ["later.tfm"]


@pytest.mark.parametrize("transform", ["rigid", "deformable"])
def test_a_result_can_be_prepared_and_a_prediction_restored_to_the_moving_scan(scans, source, out, tmp_path, transform):
    register(*scans, out, transform=transform, labels=write(source / "organs.nii", LABELS))
    image, labels, _ = stored(out, "later")
    prepare(out, tmp_path / "prepared", spacing="native", intensity="hu", crop=False)
    np.testing.assert_array_equal(stored(tmp_path / "prepared", "later")[:2], (image, labels))
    with pytest.raises(jobs.UsageError, match="holds the input"):
        prepare(tmp_path / "prepared", tmp_path / "prepared", overwrite=True)
    write(tmp_path / "predicted" / "later.nii.gz", image_of(labels))
    back = sitk.ReadImage(jobs.restore(out, tmp_path / "predicted", tmp_path / "back", progress=False).files["later"])
    assert back.GetDirection() == pytest.approx(sitk.ReadImage(scans[1]).GetDirection())
    ours, theirs = sitk.GetArrayFromImage(sitk.DICOMOrient(back)) == 1, sitk.GetArrayFromImage(LABELS) == 1
    assert (ours != theirs).sum() < 0.02 * theirs.sum()


def test_a_case_with_an_intensity_map_is_not_prepared_again(scans, out, tmp_path):
    prepare(scans[0], out, spacing=6)
    assert "already prepared" in prepare(out, tmp_path / "twice", spacing=6, intensity="hu").outcomes[0].reason


def test_an_affine_transform_is_found_and_applied(source, out):
    truth = sitk.AffineTransform([1.06, 0.03, 0, -0.05, 0.95, 0.02, 0.02, 0, 1.08], (3, -4, 2), (0, 0, 410))
    fixed = sitk.Resample(IMAGE, truth, sitk.sitkLinear, -1000)[:, :, 5:-5]
    paths = write(source / "base.nii", fixed), write(source / "later.nii", IMAGE)
    register(*paths, out, transform="affine", interpolation="cubic")
    found = sitk.ReadTransform(out / "transforms" / "later.tfm")
    assert error_mm(found, truth, IMAGE) < 0.3
    expected = sitk.GetArrayFromImage(sitk.Resample(IMAGE, fixed, found, sitk.sitkBSpline, -1000))
    assert np.mean(abs(stored(out, "later")[0] - expected) > 0.5) < 1e-3


@pytest.mark.parametrize(
    ("other", "reason"),
    [(head, "same anatomy"), (lambda: IMAGE * 0, "blank"), (lambda: patient(1, 0.9)[0], "reverse direction")],
)
def test_no_deformation_makes_another_body_the_same(source, out, other, reason):
    paths = write(source / "a.nii", IMAGE), write(source / "b.nii", other())
    assert reason in refusal(register(*paths, out, transform="deformable"))


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    volumes = (ImageFile(write(folder / f"{n}.nii", image), "").read({}) for n, image in enumerate((FIXED, IMAGE)))
    scans = Scans(("a", "b"), *volumes, get_device("cpu"))
    return scans, alignment.find_alignment(scans, "deformable")


def bump(field, mm, radius):
    distance = np.linalg.norm(nodes(field.grid) - [0, 0, 410], axis=1).reshape(field.grid.shape)
    return field.mm + np.multiply.outer(mm, np.exp(-((distance / radius) ** 2)))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda field: bump(field, [45, 0, 0], 12), "folds the scan"),
        (lambda field: -field.mm, "fits worse than the rigid one"),
        (lambda field: field.mm[::-1], "reverse direction disagrees"),
        (lambda field: bump(field, [0, 0, 3.2], 1e4), "reverse direction disagrees.*half of the body"),
        (lambda field: bump(field, [0, 22, 0], 42), "fits much better there"),
    ],
)
def test_the_verifier_catches_a_faulty_field(aligned, fault, reason):
    scans, found = aligned
    field = Field.of(fault(found.field), found.field.grid)
    honest = alignment._scores(scans.pair, Transform(pose=found.pose, field=field))
    with pytest.raises(CaseError, match=reason):
        verify_alignment(found.model_copy(update={"field": field, "after": honest}), scans)


def test_the_memory_is_as_predicted_and_threads_change_no_bit(aligned):
    (scans, found), threads = aligned, get_threads()
    fresh = Scans(scans.subjects, scans.fixed, scans.moving, scans.device)
    tracemalloc.start()
    try:
        set_threads(1 if threads > 1 else 3)
        verify_alignment(again := alignment.find_alignment(fresh, "deformable"), fresh)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        set_threads(threads)
    assert again == found and peak < alignment.alignment_bytes(scans.fixed.grid, scans.moving.grid, "deformable")


def test_the_verifier_passes_the_true_field_but_not_its_loss(aligned):
    scans, found = aligned
    findings = verify_alignment(found, scans)
    assert findings["gain"] > 0.1 and findings["reverse_mm"] < 1.5 and findings["least_jacobian"] > 0.3
    with pytest.raises(CaseError):
        verify_alignment(found.model_copy(update={"field": None}), scans)


def test_the_verifier_catches_a_stored_field_that_was_not_applied(scans, out, monkeypatch):
    write_field = Store.write_displacement
    monkeypatch.setattr(Store, "write_displacement", lambda store, field, *rest: write_field(store, -field, *rest))
    assert "not the one that was applied" in refusal(register(*scans, out, transform="deformable"))


@needs_shared
def test_the_real_lungs_at_two_depths_of_breath(out, tmp_path):
    paths, marks = (
        (LUNGS / "fixed.mha", LUNGS / "moving.mha"),
        np.loadtxt(LUNGS / "landmarks.csv", str, delimiter=",")[1:],
    )
    (outcome,) = register(*paths, tmp_path / "rigid", spacing=5).outcomes
    assert outcome.is_complete and "--transform deformable" in outcome.review[-1]
    (case,) = register(*paths, out, transform="deformable", labels=LUNGS / "moving_mask.mha")
    assert mean_error(apply(field_of(out, "moving"), marks[:, :3].astype(float)), marks[:, 3:].astype(float)) < 1.4
    ours, theirs = case.labels[:] > 0, sitk.GetArrayFromImage(sitk.ReadImage(LUNGS / "fixed_mask.mha")) > 0
    assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) > 0.985
