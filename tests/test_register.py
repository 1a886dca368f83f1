"""`register` as its users meet it."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from anatomy import error_mm, image_of, moved, patient, rigid, write
from ctprep import jobs
from ctprep.engine.register import alignment, kind, plan, verify
from ctprep.engine.register.poses import shift
from ctprep.engine.register.rigid.optimiser import Climb
from ctprep.jobs import UsageError
from ctprep.jobs.batch import Tasks
from ctprep.storage.dicom.index import Index
from ctprep.storage.discovery.pairs import read_pairs
from helpers import SHARED, ctprep, needs_shared, prepare, stored, table

pytestmark = pytest.mark.usefixtures("inline")

IMAGE, LABELS = patient()
TRUTH = rigid(IMAGE, (6, -4, 9), (12, -7, 15))


def register(*paths, **options):
    return jobs.register(*paths, **{"progress": False, "device": "cpu", **options})


def found(out, case):
    return sitk.ReadTransform(out / "transforms" / f"{case}.tfm")


def transforms(out):
    return sorted(path.stem for path in out.glob("transforms/*"))


def refusal(cohort):
    (outcome,) = cohort.outcomes
    assert (outcome.state, cohort.exit_code) == ("quarantined", 3)
    assert outcome.remedy and not transforms(cohort.path) and not list(cohort.path.glob("cases/*"))
    return outcome.reason


@pytest.fixture
def scans(source):
    return write(source / "base.nii", IMAGE), write(source / "later.nii", moved(IMAGE, TRUTH, 10))


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "PIL"])
def test_simpleitk_applies_the_transform_and_gets_the_stored_image_and_labels(source, out, orientation):
    moving, labels = (sitk.DICOMOrient(moved(image, TRUTH), orientation) for image in (IMAGE, LABELS))
    fixed = write(source / "base.nii", sitk.DICOMOrient(IMAGE, orientation))
    register(fixed, write(source / "later.nii", moving), out, labels=write(source / "organs.nii", labels))
    transform, (image, classes, affine) = found(out, "later"), stored(out, "later")
    assert error_mm(transform, TRUTH, IMAGE) < 0.2
    np.testing.assert_allclose(
        affine[:3], np.column_stack([np.diag(IMAGE.GetSpacing())[:, ::-1], IMAGE.GetOrigin()]), atol=1e-4
    )
    expected = sitk.GetArrayFromImage(sitk.Resample(moving, IMAGE, transform, sitk.sitkLinear, -1000))
    assert np.mean(abs(image - expected) > 0.1) < 1e-4
    assert (
        np.mean(classes != sitk.GetArrayFromImage(sitk.Resample(labels, IMAGE, transform, sitk.sitkLabelLinear))) < 1e-4
    )
    (row,) = table(out / "cases.csv")
    assert (row["fixed"], row["moving"], row["match"]) == ("base.nii", "later.nii", "detail")
    assert float(row["ncc_before"]) < 0.7 < 0.8 < float(row["ncc_after"])
    assert float(row["mi_before"]) < float(row["mi_after"]) / 2
    assert float(row["rotation_degrees"]) == pytest.approx(11.5, abs=0.5)


def test_a_label_outside_the_fixed_scan_is_named_and_a_tiny_one_inside_is_kept(source, out):
    labels = sitk.Image(LABELS)
    labels[50, 40, 30] = 3
    fixed, moving = write(source / "upper.nii", IMAGE[:, :, 15:]), write(source / "whole.nii", IMAGE)
    cohort = register(fixed, moving, out, labels=write(source / "organs.nii", labels), spacing=9, interpolation="cubic")
    assert cohort[0].spacing == (9, 9, 9)
    assert set(np.unique(cohort[0].labels[:])) == {0, 1, 3}
    assert "labels outside the fixed scan's field of view: 2" in cohort.outcomes[0].notes


def test_scans_far_apart_have_no_score_before(source, out):
    truth = rigid(IMAGE, (2, 3, 1), (900, -400, 1200))
    register(write(source / "a.nii", IMAGE), write(source / "b.nii", moved(IMAGE, truth)), out, metric="Correlation")
    assert error_mm(found(out, "b"), truth, IMAGE) < 0.3
    assert table(out / "cases.csv")[0]["ncc_before"] == ""


def test_a_cohort_goes_to_a_template_and_other_patients_need_that(source, out, tmp_path):
    template = write(tmp_path / "template.nii", IMAGE)
    write(source / "imagesTr" / "own.nii", moved(IMAGE, TRUTH))
    write(source / "labelsTr" / "own.nii", moved(LABELS, TRUTH))
    other = write(source / "imagesTr" / "other.nii", patient(1, width=0.9)[0])
    cohort = register(template, source, out)
    assert {row["case"]: row["match"] for row in table(out / "cases.csv")} == {"other": "outline", "own": "detail"}
    assert error_mm(found(out, "own"), TRUTH, IMAGE) < 0.2
    assert np.mean(cohort["own"].labels[:] != sitk.GetArrayFromImage(LABELS)) < 0.01
    alone = register(template, other, tmp_path / "alone")
    assert "same anatomy" in refusal(alone) and "--patients different" in alone.outcomes[0].remedy
    assert register(template, other, tmp_path / "alone", patients="different").exit_code == 0


def test_verify_finds_a_changed_transform(scans, out):
    register(*scans, out)
    assert jobs.verify(out, progress=False) == {}
    sitk.WriteTransform(sitk.TranslationTransform(3, (99, 0, 0)), out / "transforms/later.tfm")
    assert "transforms/" in jobs.verify(out, progress=False)["later"]


def test_names_do_not_depend_on_the_order_of_rows(source):
    rows = ["p1/base/ct.nii,p1/later/ct.nii", "p2/base/ct.nii,p2/later/ct.nii", "p1/base/ct.nii,p2/later/ct.nii"]
    for path in ",".join(rows).split(","):
        write(source / path, LABELS)

    def named(ordered):
        (source / "pairs.csv").write_text("\n".join(["fixed,moving", *ordered]))
        return {case.name: case.files for case in read_pairs(source / "pairs.csv", Index()).cases}

    assert named(rows) == named(rows[::-1])
    assert [name.partition("-")[0] for name in named(rows)] == ["p1_later_ct", "p2_later_ct", "p2_later_ct"]


def test_a_scan_onto_itself_is_noted_even_through_a_link(scans, source, out):
    (source / "link.nii").symlink_to(scans[0])
    assert "one and the same scan" in register(scans[0], source / "link.nii", out).outcomes[0].notes[0]


def test_two_folders_pair_by_name(tmp_path, out):
    for name, seed in (("a", 0), ("b", 1)):
        write(tmp_path / "first" / f"{name}.nii", patient(seed)[0])
        write(tmp_path / "second" / f"{name}.nii", moved(patient(seed)[0], TRUTH))
    write(tmp_path / "second" / "c.nii", IMAGE)
    cohort = register(tmp_path / "first", tmp_path / "second", out)
    assert transforms(out) == ["a", "b"] and "none is called c" in cohort.quarantined[0].reason
    assert all(error_mm(found(out, name), TRUTH, IMAGE) < 0.2 for name in "ab")


def test_a_prepared_case_keeps_its_intensity_map_and_class_names(source, out, tmp_path):
    write(source / "later" / "ct.nii", moved(IMAGE, TRUTH))
    write(source / "later" / "liver.nii", moved(LABELS, TRUTH) == 1)
    before = prepare(source, tmp_path / "prepared", task="abdomen", spacing=4)[0]
    after = register(write(tmp_path / "base.nii", IMAGE), tmp_path / "prepared", out)[0]
    assert error_mm(found(out, "later"), TRUTH, IMAGE) < 0.5
    assert after.classes == {1: "liver"}
    assert after.store.attributes["knots"] == before.store.attributes["knots"]
    assert after.image[:].min() == pytest.approx(before.image[:].min(), abs=1e-4)
    with pytest.raises(UsageError, match="holds some of the input"):
        register(tmp_path / "base.nii", after.path, out)


def head():
    z, y, x = np.ogrid[-1:1:40j, -1:1:64j, -1:1:64j]
    radius = np.sqrt((x / 0.7) ** 2 + (y / 0.9) ** 2 + z**2)
    return image_of(np.select([radius < 0.85, radius < 1], [30, 1200], -1000).astype(np.int16), (3.2, 3.2, 4))


def column(seed):
    """Every slice is the same, so nothing fixes the pose along the patient."""
    array = sitk.GetArrayFromImage(IMAGE)[[20] * 56]
    return image_of(array + np.random.default_rng(seed).normal(0, 10, array.shape).astype(np.float32))


@pytest.mark.parametrize(
    ("make", "patients", "reason"),
    [
        (lambda: (IMAGE, IMAGE * 0), "same", "moving b.nii: it is blank: every voxel is 0"),
        (lambda: (IMAGE * 0.01 - 990, IMAGE), "same", "fixed a.nii: it shows no tissue"),
        (lambda: (IMAGE, IMAGE + 1024), "same", "moving b.nii: its values are not HU"),
        (lambda: (IMAGE, IMAGE[:, :, :3]), "same", "too thin"),
        (lambda: (IMAGE, head()), "same", "do not show the same anatomy"),
        (lambda: (IMAGE, head()), "different", "do not show the same part of the body"),
        (lambda: (IMAGE, image_of(sitk.GetArrayFromImage(IMAGE)[:, :, ::-1].copy())), "same", "one is mirrored"),
        (lambda: (IMAGE[:, :, :25], IMAGE[:, :, 30:]), "same", "same anatomy|too little overlap|reverse direction"),
        (lambda: (IMAGE[:, :, :30], IMAGE[:, :, 25:]), "same", "too little overlap"),
        (lambda: (column(0), column(1)), "same", "nothing in them fixes the pose"),
    ],
)
def test_a_pair_that_cannot_be_aligned_is_quarantined_with_the_reason(source, out, make, patients, reason):
    paths = [write(source / f"{name}.nii", image) for name, image in zip("ab", make(), strict=True)]
    given = refusal(register(*paths, out, patients=patients))
    assert any(words in given for words in reason.split("|")), given


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda result: replace(result, converged=False), "did not converge"),
        (lambda result: replace(result, pose=result.pose @ shift([3, 0, 0])), "reverse direction disagrees by 3.0 mm"),
        (lambda result: replace(result, pose=result.pose @ shift([0, 60, 20])), "reverse direction disagrees by 6"),
        (lambda result: Climb(shift([0, 0, 900]), 1, True), "too little overlap"),
        (lambda result: replace(result, pose=result.pose @ np.diag([1.002, 1, 1, 1])), "not rigid"),
    ],
)
def test_the_verifier_catches_a_faulty_optimiser(scans, out, monkeypatch, fault, reason):
    monkeypatch.setattr(alignment, "align", lambda *arguments: fault(verify.align(*arguments)))
    assert reason in refusal(register(*scans, out))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda made: {"moved": made.moved.model_copy(update={"source": made.moved.target})}, "another pose"),
        (lambda made: {"after": made.before}, "not as claimed"),
    ],
)
def test_the_verifier_catches_a_faulty_plan(scans, out, monkeypatch, fault, reason):
    def resolve(*arguments):
        made = plan.resolve(*arguments)
        return made.model_copy(update=fault(made))

    monkeypatch.setattr(kind, "resolve", resolve)
    assert reason in refusal(register(*scans, out))


def test_transforms_follow_their_cases_through_reruns(scans, out, tmp_path):
    register(*scans, out)
    file, own = out / "transforms" / "later.tfm", out / "transforms" / "mine.tfm"
    first = file.read_bytes()
    file.rename(own)
    assert register(*scans, out).outcomes[0].resumed and file.read_bytes() == first
    register(*scans, tmp_path / "again")
    assert (tmp_path / "again" / "transforms" / "later.tfm").read_bytes() == first
    truth = rigid(IMAGE, (0, 0, 0), (5, 5, 5))
    write(scans[0], moved(IMAGE, truth))
    register(*scans, out)
    assert error_mm(sitk.CompositeTransform([found(out, "later"), truth]), TRUTH, IMAGE) < 0.3
    write(scans[1], IMAGE * 0)
    assert register(*scans, out).exit_code == 3
    assert transforms(out) == ["later", "mine"] and own.read_bytes() == first
    register(scans[0], scans[0], out, overwrite=True)
    register(scans[0], shutil.copy(scans[0], tmp_path / "copy.nii"), out, overwrite=True)
    assert transforms(out) == ["copy", "mine"]


def test_a_replay_has_the_same_transforms_and_refuses_a_changed_fixed_scan(scans, source, out, tmp_path):
    register(*scans, out, labels=write(source / "organs.nii", moved(LABELS, TRUTH)))
    (case,) = jobs.replay(out, tmp_path / "again", progress=False)
    assert case.records["run"]["columns"]["replay"] == "identical" and case.labels is not None
    assert found(tmp_path / "again", "later").GetParameters() == found(out, "later").GetParameters()
    write(scans[0], IMAGE + 1)
    assert "its input has changed" in refusal(jobs.replay(out, tmp_path / "changed", progress=False))


def test_a_pair_that_exceeds_the_memory_limit_is_refused_before_it_is_read(scans, out):
    assert "of memory, and the limit is" in refusal(register(*scans, out, memory_limit="310MB"))


def test_the_plan_is_data_and_the_kind_travels(scans, out, monkeypatch):
    run = Tasks.run
    monkeypatch.setattr(Tasks, "run", lambda tasks, *given: run(pickle.loads(pickle.dumps(tasks)), *given))
    recorded = register(*scans, out)[0].records["decision"]["plan"]
    assert plan.Plan.model_validate(recorded).model_dump(mode="json") == recorded


@pytest.mark.parametrize(
    "text",
    [
        "case,fixed,moving\n007,base.nii,later.nii\n",
        "\ufeffFollow-ups\r\n\r\nMoving; Case ID ;FIXED;remark\r\n;;;\r\nlater.nii;007; base.nii;ok\r\n\r\n",
        'case\tfixed_image\tmoving path\n"007"\t.\\base.nii\t./later.nii',
    ],
)
def test_pairs_as_people_save_them(scans, source, out, text):
    (source / "pairs.csv").write_text(text, newline="")
    assert register(out, pairs=source / "pairs.csv").exit_code == 0
    assert error_mm(found(out, "007"), TRUTH, IMAGE) < 0.2


def test_a_bad_row_stops_no_other(scans, source, out):
    write(source / "organs.nii", moved(LABELS, TRUTH))
    (source / "cut.nii").write_bytes(scans[1].read_bytes()[:9000])
    rows = {
        "=1+1,base.nii,later.nii,organs.nii": "",
        "../up,base.nii,later.nii": "",
        "empty,base.nii,": "line 4: its moving cell is empty",
        "absent,Doeberlein_Jane,later.nii": "line 5: the path in its fixed cell does not exist",
        "folder,base.nii,.": "cases, and must lead to one",
        "cut,base.nii,cut.nii": "moving cut.nii",
        "phase,base.nii,later.nii,,blue": "'blue' is not a phase",
        "twice,base.nii,later.nii": "more than one row",
        "Twice,base.nii,later.nii": "more than one row",
    }
    (source / "pairs.csv").write_text("\n".join(["case,fixed,moving,labels,moving_phase", *rows]))
    cohort = register(out=out, pairs=source / "pairs.csv")
    assert transforms(out) == ["=1+1", "_._up"] and cohort["=1+1"].labels is not None
    reasons = [outcome.reason for outcome in cohort.quarantined]
    assert len(reasons) == 7 and all(any(words in reason for reason in reasons) for words in rows.values())
    written = (out / "cases.csv").read_text()
    assert "'=1+1" in written and "Doeberlein" not in written + (out / "run.json").read_text()


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (["base.nii"], {}, "FIXED MOVING OUT"),
        (["base.nii", "later.nii"], {"pairs": "base.nii"}, "FIXED MOVING OUT"),
        (["base.nii", "none.nii"], {}, "does not exist"),
        (["base.nii", "later.nii"], {"metric": "ssd"}, "not a valid metric"),
        (["base.nii", "later.nii"], {"fixed_phase": "blue"}, "not a phase"),
        (["base.nii", "."], {"labels": "base.nii"}, "for one scan"),
        ([".", "../one"], {}, "none has the name"),
        ([], {"pairs": "none.csv"}, "not a file"),
        ([], {"pairs": "../header.csv"}, "lists no pairs"),
    ],
)
def test_bad_usage_leaves_nothing_behind(scans, source, out, monkeypatch, paths, options, message):
    monkeypatch.chdir(source)
    write(source.parent / "one" / "x.nii", LABELS)
    (source.parent / "header.csv").write_text("case,fixed,moving\n")
    with pytest.raises(UsageError, match=message):
        register(*paths, out, **options)
    assert not out.exists()


def test_the_command_runs_pairs_on_workers(scans, source, out):
    write(source / "blank.nii", IMAGE * 0)
    (source / "pairs.csv").write_text("fixed,moving\nbase.nii,later.nii\nbase.nii,blank.nii\n")
    result = ctprep("register", "--pairs", source / "pairs.csv", out, "--device", "cpu")
    assert result.returncode == 3 and "1 complete, 1 quarantined" in result.stdout and "it is blank" in result.stdout
    assert error_mm(found(out, "later"), TRUTH, IMAGE) < 0.2
    assert ctprep("register", scans[0], out).returncode == 2


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("studies")
    for name in ("hcc_011_three_phases", "ge_head_tilt_uneven", "crlm_1004"):
        shutil.unpack_archive(SHARED / "dicom" / f"{name}.tar.xz", folder, filter="data")
    return folder


@needs_shared
def test_the_real_phases_of_one_study(studies, out, tmp_path):
    study = studies / "hcc_011_three_phases"
    register(study, study, out, spacing=5)
    rows = table(out / "cases.csv")
    assert [(row["fixed_phase"], row["moving_phase"]) for row in rows] == [
        ("portal_venous", "arterial"),
        ("portal_venous", "late_arterial"),
    ]
    assert all(float(row["mi_after"]) > float(row["mi_before"]) and float(row["shift_mm"]) < 2 for row in rows)
    register(study, study, tmp_path / "two", fixed_phase=1, moving_phase="late arterial", spacing=5)
    (row,) = table(tmp_path / "two" / "cases.csv")
    assert (row["fixed"], row["moving"]) == ("series 4, pass 1 of 3", "series 4, pass 2 of 3")
    assert "delayed was asked for" in refusal(register(study, study, tmp_path / "none", moving_phase="delayed"))


@needs_shared
@pytest.mark.parametrize("patients", ["same", "different"])
def test_a_real_head_does_not_go_into_a_slim_abdomen(studies, out, patients):
    cohort = register(studies / "crlm_1004", studies / "ge_head_tilt_uneven", out, patients=patients, spacing=5)
    assert "do not show the same" in refusal(cohort)


@needs_shared
def test_real_abdomens_of_two_patients_meet_at_the_diaphragm(studies, out):
    study = studies / "hcc_011_three_phases"
    (case,) = register(study, studies / "crlm_1004", out, patients="different", spacing=5)
    (own,) = prepare(study, out.with_name("own"), spacing=5, intensity="hu", crop=False)
    domes = [
        np.argmax((image[:, 35:50, 20:30] < -500).mean(axis=(1, 2))[15:] > 0.5) for image in (case.image, own.image)
    ]
    assert min(domes) > 0 and abs(domes[0] - domes[1]) <= 5


@needs_shared
@pytest.mark.parametrize("axes", [(0,), (0, 2)])
def test_another_patient_whose_header_is_reversed_is_not_matched_by_outline(studies, source, out, axes):
    other = prepare(studies / "crlm_1004", out.with_name("other"), spacing=4, intensity="hu")[0].image[:]
    image = sitk.GetImageFromArray(np.flip(other, axes).copy())
    image.SetSpacing((4, 4, 4))
    cohort = register(studies / "hcc_011_three_phases", write(source / "p.nii", image), out, patients="different")
    assert "fit better with one scan" in refusal(cohort)
