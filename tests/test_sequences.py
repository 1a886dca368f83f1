"""Cohorts that mix conventions, and commands that follow one another."""

import json

import numpy as np
import pytest
from ctprep import jobs
from dicoms import series, uid, write
from helpers import add_case, contents, prepare, save, scan, table

pytestmark = pytest.mark.usefixtures("inline")


def add_masks(root, case, *names):
    image, labels = scan()
    save(root / case / "ct.nii.gz", image)
    for value, name in enumerate(names, 1):
        save(root / case / f"{name}.nii.gz", (labels == value).astype(np.uint8))


def leaks(out, *words):
    files = [file for file in out.rglob("*") if file.is_file() and file.name != "sources.csv"]
    return [(file.name, word) for file in files for word in words if word.encode() in file.read_bytes()]


def test_lone_masks_of_different_organs_stay_apart(source, out):
    add_masks(source, "s0", "s0_liver_mask")
    add_masks(source, "s1", "tumor_mask")
    add_masks(source, "s2", "Liver_mask", "tumor_mask")
    assert [list(case.classes) for case in prepare(source, out)] == [[1], [2], [1, 2]]


def test_a_name_has_one_value_with_and_without_a_recipe(source, out, tmp_path):
    add_case(source, "map")
    (source / "dataset.json").write_text(json.dumps({"labels": {"1": "spleen", "2": "liver", "3": "cyst"}}))
    add_masks(source, "s1", "Liver", "aorta")
    assert prepare(source, out)["s1"].classes == {2: "liver", 4: "aorta"}
    add_masks(tmp_path / "more", "c", "adrenal", "spleen")
    assert prepare(tmp_path / "more", tmp_path / "a", recipe=out)[0].classes == {1: "spleen", 5: "adrenal"}
    add_case(tmp_path / "renumbered", "c")
    (tmp_path / "renumbered/dataset.json").write_text(json.dumps({"labels": {"9": "liver"}}))
    with pytest.raises(jobs.UsageError, match="label 9 here, and 2"):
        prepare(tmp_path / "renumbered", tmp_path / "b", recipe=out)
    (tmp_path / "renumbered/dataset.json").unlink()
    prepare(tmp_path / "renumbered", tmp_path / "unnamed")
    assert min(prepare(tmp_path / "more", tmp_path / "c", recipe=tmp_path / "unnamed")[0].classes) == 256


def test_files_beside_dicom_and_renamed_rows_leak_nothing(source, out, tmp_path):
    slices = series()
    for d in slices:
        d.PatientName, d.PatientID = "Okonkwo^Ada", "MRN5521"
    write(source / "study", slices)
    (plain,) = prepare(source, tmp_path / "plain", spacing="native", intensity="hu", crop=False)
    for name in ("tumour", "node"):
        mask, affine = (
            (plain.image[:] > plain.image[:].mean() + len(name) * 9).astype(np.uint8),
            np.diag([-1, -1, 1, 1]) @ plain.affine,
        )
        save(source / f"study/MRN5521_Okonkwo_2019-03-14_{name}_mask.nii.gz", mask, affine)
    save(source / "DOEBERLEIN_JOHN/DOEBERLEIN_mask.nii.gz", scan()[1])
    cohort = prepare(source, out)
    assert (sorted(cohort[0].classes.values()), len(cohort.quarantined)) == (["node_mask", "tumour_mask"], 1)
    assert leaks(out, "MRN5521", "Okonkwo", "2019-03", "DOEBERLEIN") == []
    (source / "DOEBERLEIN_JOHN/ct.nii.gz").write_bytes(b"")
    (source / "list.csv").write_text("case,image\np2,DOEBERLEIN_JOHN/ct.nii.gz")
    assert "line 2" in prepare(source / "list.csv", tmp_path / "listed").quarantined[0].reason
    assert leaks(tmp_path / "listed", "DOEBERLEIN") == []


def test_a_patient_is_one_by_either_account_and_stays_out_of_the_calibration(source, out):
    for n, patient in enumerate(["A17", "A17", "B22"]):
        slices = series(offset=n)
        for d in slices:
            d.update({"StudyInstanceUID": uid(n), "SeriesInstanceUID": uid(9 + n), "PatientID": patient})
        write(source / str(n), slices)
    (source / "list.csv").write_text("case,image,split,patient,group\na,0,train,p1,x\nb,1,test,,x\nc,2,train,,x")
    cohort = prepare(source / "list.csv", out)
    assert [case.split for case in cohort] == ["test", "test", "train"]
    assert cohort.recipe["calibration"]["cases"] == 1


def test_a_refused_run_and_a_replay_leave_finished_results_alone(source, out, tmp_path):
    add_case(source, "c")
    add_case(tmp_path / "other", "held_out", split="Ts")
    recipe, before = prepare(source, out).recipe, (contents(out), table(out / "sources.csv"))
    with pytest.raises(jobs.UsageError, match="no usable training case"):
        prepare(tmp_path / "other", out, overwrite=True)
    prepare(source, tmp_path / "coarse", spacing=3)
    with pytest.raises(jobs.UsageError, match="holds other results"):
        jobs.replay(tmp_path / "coarse", out)
    assert (jobs.open_cohort(out).recipe, jobs.verify(out)) == (recipe, {})
    assert (contents(out), table(out / "sources.csv")) == before
    assert [jobs.replay(out, tmp_path / "again").outcomes[0].resumed for _ in range(2)] == [False, True]


def test_a_raw_export_notices_a_renamed_mask(source, out, tmp_path):
    add_masks(source, "c", "liver", "spleen")
    prepare(source, out)
    (source / "c/liver.nii.gz").rename(source / "c/lung.nii.gz")
    assert "source has changed" in jobs.export(out, tmp_path / "Dataset001_X", "nnunet-raw")["c"]
