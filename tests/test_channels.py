"""prepare --channels: phases, nnU-Net's numbered files and manifest columns, stored on one grid."""

import json

import dicoms
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from anatomy import moved, patient, rigid
from ctprep import jobs
from ctprep.engine.prepare import execute
from ctprep.engine.stored.patches import Patch, PatchReader
from ctprep.jobs import UsageError
from helpers import AFFINE, contents, needs_shared, prepare, save, scan, shared_study

pytestmark = pytest.mark.usefixtures("inline")
IMAGE, LABELS = scan()
LATER = np.where(IMAGE > -500, IMAGE + 40, IMAGE).astype(np.int16)
PET = np.float32(0.01 * (IMAGE > -500) + 0.03 * LABELS)
NATIVE = {"spacing": "native", "crop": False}


def nnunet(root, channels, cases="ab"):
    for case in cases:
        for n, (_, array) in enumerate(channels):
            save(root / f"imagesTr/{case}_{n:04}.nii.gz", array)
        save(root / f"labelsTr/{case}.nii.gz", LABELS)
    names = {n: name for n, (name, _) in enumerate(channels)}
    (root / "dataset.json").write_text(json.dumps({"channel_names": names, "labels": {"a": 1, "b": 2, "c": 3}}))
    return root


def as_given(case):
    return case.image[:].transpose(0, 3, 2, 1)[:, ::-1, ::-1]


def test_nnunets_channels_are_all_taken_and_each_is_scaled_by_its_kind(source, out):
    nnunet(source, [("PET", PET), ("CT", IMAGE), ("delayed", LATER), ("noNorm", LABELS % 2), ("tracer", PET * 900)])
    case = prepare(source, out, window="-200,400", **NATIVE)["a"]
    assert case.channels == ["ct", "pet", "delayed", "nonorm", "tracer"]
    ct, pet, delayed, mask, tracer = as_given(case)
    for stored, hu in ((ct, IMAGE), (delayed, LATER)):
        hu = hu.clip(-200, 400)
        np.testing.assert_allclose(stored, (hu - hu[LABELS > 0].mean()) / hu[LABELS > 0].std(), atol=1e-4)
    for stored in (pet, tracer):
        np.testing.assert_allclose(stored, (PET - PET.mean()) / PET.std(), atol=1e-4)
    np.testing.assert_array_equal(mask, LABELS % 2)
    padded = PatchReader.of(case, False, np.uint8).read(Patch(np.s_[-1:3, 0:4, 0:4]))[1]["image"]
    np.testing.assert_array_equal(padded[:, 1:], case.image[:, :3, :4, :4])
    np.testing.assert_allclose(padded[:, 0, 0, 0], case.image[:].min(axis=(1, 2, 3)), atol=1e-6)


@pytest.mark.parametrize(("channels", "expected"), [("1,0", [LATER, IMAGE]), ("0000,0001", [IMAGE, LATER])])
def test_channels_are_chosen_by_number(source, out, channels, expected):
    nnunet(source, [("CT", IMAGE), ("CT", LATER), ("PET", PET)])
    case = prepare(source, out, channels=channels, intensity="hu", **NATIVE)["a"]
    np.testing.assert_array_equal(as_given(case), expected)


def test_a_cohort_of_one_channel_stays_so_and_a_recipe_needs_no_dataset_json(source, out, tmp_path):
    nnunet(source, [("CT", IMAGE), ("PET", PET)])
    assert prepare(source, out, channels="ct")["a"].image.ndim == 3
    assert prepare(source, tmp_path / "lent", recipe=out)["a"].image.ndim == 3
    both = prepare(source, tmp_path / "both")
    later = prepare(source / "imagesTr", tmp_path / "later", recipe=both.path)
    np.testing.assert_array_equal(later["a"].image[:], both["a"].image[:])


def test_a_missing_or_changed_channel(source, out):
    nnunet(source, [("CT", IMAGE), ("PET", PET)], "abc")
    (source / "imagesTr/b_0001.nii.gz").unlink()
    save(source / "imagesTr/c_0001.nii.gz", PET, np.diag([1, 1, 1, 1]) @ AFFINE + [[0, 0, 0, 500], *[[0] * 4] * 3])
    a, b, c = prepare(source, out).outcomes
    assert (a.is_complete, b.reason, c.state) == (True, "channel pet: it is missing", "quarantined")
    assert prepare(source, out).outcomes[0].resumed
    save(source / "imagesTr/a_0001.nii.gz", PET**2)
    assert not prepare(source, out).outcomes[0].resumed
    save(source / "imagesTr/a_0001.nii.gz", PET[..., :8])
    kept = prepare(source, out).outcomes[0]
    assert kept.resumed
    assert "its channel pet had 36×30×16 voxels" in kept.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": "ct,pett"}, "No case has the channel 'pett'"),
        ({"channels": "pet,ct"}, "first channel must be a CT"),
        ({"channels": "ct,CT"}, "different names"),
        ({"channels": "ct", "transform": "rigid"}, "two or more"),
    ],
)
def test_what_cannot_be_meant_is_refused(source, out, options, message):
    with pytest.raises(UsageError, match=message):
        prepare(nnunet(source, [("CT", IMAGE), ("PET", PET)]), out, **options)


def test_a_manifests_phases_are_registered_replayed_and_exported(source, out, tmp_path):
    (image, labels), rows = (
        patient(),
        ["Case,Portal venous,Arterial,Label", "a,pv.nii,art.nii,labels.nii", "b,pv.nii,,"],
    )
    brighter = image + 30 * sitk.Cast(labels == 1, sitk.sitkFloat32)
    arterial = moved(brighter, rigid(image, (2, -1, 3), (6, -9, 5)))
    for name, volume in {"pv": image, "art": arterial, "labels": labels}.items():
        sitk.WriteImage(volume, source / f"{name}.nii")
    (source / "cases.csv").write_text("\n".join(rows))
    cohort = prepare(source / "cases.csv", out, channels="portal_venous,arterial", task="abdomen", **NATIVE)
    assert "channel arterial: it is missing" in cohort.outcomes[1].reason
    first, second = cohort.recipe["channels"]
    assert (second["calibration"]["mean"] - first["calibration"]["mean"]) * 500 == pytest.approx(30, abs=5)
    liver = cohort["a"].labels[:] == 1
    assert np.corrcoef(*cohort["a"].image[:][:, liver])[0, 1] > 0.95
    assert cohort["a"].store.attachments == ["channel_1.jpg"]
    assert jobs.replay(out, tmp_path / "again", progress=False).outcomes[0].columns["replay"] == "identical"

    raw = tmp_path / "Dataset001_A"
    assert jobs.export(out, raw, "nnunet-raw", progress=False) == {}
    assert json.loads((raw / "dataset.json").read_text())["channel_names"] == {"0": "CT", "1": "CT"}
    found = sitk.GetArrayFromImage(sitk.ReadImage(raw / "imagesTr/a_0001.nii.gz") - brighter)
    assert np.abs(found[liver]).mean() < 10


def test_the_phases_of_a_study_and_its_pet(source, out):
    def add(study, number, offset, **tags):
        dicoms.write(
            source / f"{study}{number}", dicoms.series(study=study, offset=offset, SeriesNumber=number, **tags)
        )

    add("whole", 2, 0, SeriesDescription="arterial")
    add("whole", 3, 50, SeriesDescription="portal venous")
    add("whole", 4, 900, Modality="PT", SOPClassUID="1.2.840.10008.5.1.4.1.1.128")
    add("part", 3, 50, SeriesDescription="portal venous", PatientID="other")
    cohort = prepare(source, out, channels="pv,arterial,pet", transform="none", **dicoms.NATIVE)
    venous, arterial, pet = cohort[0].image[:]
    np.testing.assert_allclose(
        [venous - arterial, pet - arterial], np.full((2, *pet.shape), [[[[50]]], [[[900]]]]), atol=1.1
    )
    assert "channel arterial: it is missing" in cohort.quarantined[0].reason


def test_files_that_are_named_for_their_phase(source, out):
    save(source / "p1/venous.nii.gz", IMAGE)
    save(source / "p1/delayed.nii.gz", LATER)
    (case,) = cohort = prepare(source, out, channels="venous,delayed", transform="none", intensity="hu", **NATIVE)
    np.testing.assert_array_equal(as_given(case), [IMAGE, LATER])
    assert cohort.exit_code == 0


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_slabs_give_the_same_bytes(source, out, tmp_path, monkeypatch, interpolation):
    nnunet(source, [("CT", IMAGE), ("late", LATER), ("PET", PET)], "a")
    save(source / "imagesTr/a_0002.nii.gz", PET[::2, ::2], AFFINE @ np.diag([2, 2, 1, 1]))
    assert prepare(source, out, interpolation=interpolation).exit_code == 0
    monkeypatch.setattr("ctprep.engine.hardware.Hardware.fit", lambda _, held, spilled: (spilled, True))
    assert prepare(source, tmp_path / "spilled", interpolation=interpolation)["a"].records["execution"]["in_slabs"]
    assert contents(tmp_path / "spilled") == contents(out)


def test_the_verifier_checks_every_channel(source, out, monkeypatch):
    real = execute._image
    monkeypatch.setattr(execute, "_image", lambda p, *a: real(p, *a) if p.whole else np.roll(real(p, *a), 1, 2))
    outcome = prepare(nnunet(source, [("CT", IMAGE), ("PET", PET)], "a"), out).outcomes[0]
    assert "differ from the source" in outcome.reason


def test_the_nifti_export_is_input_again_and_its_labels_are_restored(source, out, tmp_path):
    first = prepare(nnunet(source, [("CT", IMAGE), ("PET", PET)]), out, intensity="hu", spacing="native")
    jobs.export(out, files := tmp_path / "files", progress=False)
    again = prepare(files, tmp_path / "again", intensity="hu", **NATIVE)
    np.testing.assert_allclose(again["a"].image[:], first["a"].image[:], atol=1e-6)
    back = jobs.restore(out, files / "labels", tmp_path / "back", progress=False).files["a"]
    np.testing.assert_array_equal(nib.load(back).dataobj, LABELS)


@needs_shared
def test_a_real_pet_lies_where_simpleitk_puts_it(out):
    study = shared_study("sts_002_ct_pet_mr")
    (case,) = prepare(study, out, channels="ct,pet", spacing=2, intensity="hu")
    pet = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(study / "pet"), sitk.sitkFloat32)
    grid = {"size": case.shape[::-1], "outputOrigin": case.affine[:3, 3].tolist(), "outputSpacing": (2, 2, 2)}
    np.testing.assert_allclose(case.image[1], sitk.GetArrayFromImage(sitk.Resample(pet, **grid)), atol=0.01)
