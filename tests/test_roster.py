"""A case keeps its name, split and fold whoever joins or leaves, and copies of a scan never straddle two splits."""

import itertools
import shutil
from types import SimpleNamespace

import dicoms
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from ctprep import jobs
from ctprep.engine import splits
from ctprep.engine.prepare.twins import voxel_digest
from ctprep.engine.records import CaseRecords
from ctprep.storage.files import digest
from helpers import AFFINE, PLAIN, add_case, prepare, save, scan

pytestmark = pytest.mark.usefixtures("inline")


def images(cohort):
    return {case.name: case.image[:].tobytes() for case in cohort}


def sides(cohort):
    return {case.name: case.split for case in cohort}


@pytest.mark.parametrize("forgets", [False, True], ids=["roster", "sources.csv"])
def test_namesakes_come_and_go_and_rename_nobody(source, out, tmp_path, forgets):
    save(source / "A/c1.nii.gz", scan(0)[0])
    first = images(prepare(source, out, **PLAIN))
    if forgets:
        (out / "roster.json").unlink()
    save(source / "B/c1.nii.gz", scan(1)[0])
    both = images(prepare(source, out, **PLAIN))
    assert (len(both), both["c1"]) == (2, first["c1"])
    assert images(jobs.replay(out, tmp_path / "again", progress=False, device="cpu")) == both
    (source / "A").rename(tmp_path / "away")
    assert images(prepare(source, out, **PLAIN)) == {name: both[name] for name in both if name != "c1"}
    (tmp_path / "away").rename(source / "A")
    assert images(prepare(source, out, **PLAIN)) == both
    for site in "AB":
        shutil.rmtree(source / site)
    save(source / "C/C1.nii.gz", scan(2)[0])
    assert list(images(prepare(source, out, **PLAIN))) == ["C1-2"]


def test_namesakes_under_a_pattern_rename_nobody_and_another_pattern_does(source, out):
    options = PLAIN | {"images": "*/{case}/ct"}
    save(source / "B/c1/ct.nii.gz", scan(0)[0])
    first = images(prepare(source, out, **options))
    save(source / "A/c1/ct.nii.gz", scan(1)[0])
    both = images(prepare(source, out, **options))
    assert (list(both), both["c1"]) == (["A_c1", "c1"], first["c1"])
    shutil.rmtree(source / "B")
    assert images(prepare(source, out, **options)) == {"A_c1": both["A_c1"]}
    assert list(images(prepare(source, out, **PLAIN, images="{case}/*/ct", overwrite=True))) == ["A"]


def test_a_store_that_cannot_be_read_costs_only_its_case(source, out, monkeypatch):
    add_case(source, "a")
    prepare(source, out, **PLAIN)
    add_case(source, "b", seed=1)

    def read(store, real=CaseRecords.read):
        return real(store) if store.path.name != "a.ome.zarr" else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(CaseRecords, "read", read)
        assert [o.state for o in prepare(source, out, **PLAIN).outcomes] == ["failed_system", "complete_agent"]
    assert [o.resumed for o in prepare(source, out, **PLAIN).outcomes] == [True, True]


def test_a_file_that_is_moved_or_converted_keeps_its_name_and_a_renamed_one_does_not(source, out):
    for seed, name in enumerate(["moved", "converted", "Jane_Doe"]):
        save(source / "imagesTr" / f"{name}.nii.gz", scan(seed)[0])
    prepare(source, out, **PLAIN)
    (source / "more").mkdir()
    (source / "imagesTr/moved.nii.gz").rename(source / "more/moved.nii.gz")
    (source / "imagesTr/Jane_Doe.nii.gz").rename(source / "imagesTr/p7.nii.gz")
    (source / "imagesTr/converted.nii.gz").unlink()
    save(source / "imagesTr/converted.nii", scan(1)[0])
    assert list(sides(prepare(source, out, **PLAIN))) == ["converted", "moved", "p7"]


def manifest(source, *rows):
    for seed, row in enumerate(rows):
        save(source / f"{row.split(',')[0]}.nii.gz", scan(seed)[0])
    lines = [f"{row},{row.split(',')[0]}.nii.gz" for row in rows]
    (source / "list.csv").write_text("\n".join(["case,split,patient,image", *lines]))
    return source / "list.csv"


def test_a_case_leaves_training_when_told_and_enters_it_only_by_overwriting(source, out):
    prepare(manifest(source, "a,train,", "b,test,"), out, **PLAIN)
    cohort = prepare(listed := manifest(source, "a,val,", "b,train,"), out, **PLAIN)
    assert sides(cohort) == {"a": "val", "b": "test"}
    assert any("such as b" in note for note in cohort.notes)
    assert sides(prepare(listed, out, **PLAIN, overwrite=True)) == {"a": "val", "b": "train"}


def test_a_patients_new_case_moves_none_of_their_others(source, out):
    rows = ["m,train,P", "n,test,Q"]
    prepare(manifest(source, *rows), out, **PLAIN)
    for _ in range(2):
        cohort = prepare(listed := manifest(source, *rows, "a,test,P", "b,train,Q"), out, **PLAIN)
        assert sides(cohort) == {"b": "test", "m": "train", "n": "test"}
        assert "already a train case" in cohort.quarantined[0].reason
    assert (cohort["b"].patient, cohort["m"].patient) == ("n", "m")
    assert set(sides(prepare(listed, out, **PLAIN, overwrite=True)).values()) == {"test"}


def members(names):
    return [SimpleNamespace(name=name, split="train", group=name) for name in names]


def places(cases, dealt, seed, arrivals=()):
    val = {case.name for case in splits.split(cases, 0.2, seed, dealt, arrivals)["val"]}
    folds = splits.folds(cases, 5, seed, dealt, arrivals)
    assert all(len(fold["train"]) + len(fold["val"]) == len(cases) for fold in folds)
    return {case.name: (n, case.name in val) for n, fold in enumerate(folds) for case in fold["val"]}


@pytest.mark.parametrize("seed", range(3))
def test_side_and_fold_depend_on_the_patient_alone(seed):
    names = [f"case_{n}" for n in range(2000)]
    everyone = places(members(names), {}, seed)
    for size in (40, 43, 500):
        some = np.random.default_rng(size).choice(names, size, replace=False).tolist()
        assert places(members(some), {}, seed) == {name: everyone[name] for name in some}
    folds, is_val = np.transpose(list(everyone.values()))
    assert np.abs(np.bincount(folds) / 2000 - 0.2).max() < 0.03 > abs(is_val.mean() - 0.2)


@pytest.mark.parametrize("sizes", [(5, 8, 40), (10, 13), (1, 2, 5, 6)])
def test_a_small_cohort_has_no_empty_side_and_nobody_moves_as_it_grows(sizes):
    for seed in range(30):
        arrivals, before = [], {}
        for size in sizes:
            names = [f"case_{n}" for n in range(size)]
            arrivals = splits.with_newcomers(arrivals, dict.fromkeys(names, ("train", True)))
            if size >= 5:
                now = places(members(names), {}, seed, arrivals)
                assert [set(column) for column in zip(*now.values(), strict=True)] == [{0, 1, 2, 3, 4}, {False, True}]
                assert before.items() <= now.items()
                before = now
        assert places(members(names[1:]), {}, seed, arrivals).items() <= before.items()


def test_a_cohort_and_its_replay_remember_who_filled_an_empty_fold(source, out, tmp_path):
    def folds(cohort):
        return {(s, case.name, n) for s in range(20) for n, f in enumerate(cohort.folds(2, s)) for case in f["val"]}

    for seed, name in enumerate("ab"):
        add_case(source, name, seed=seed)
    before = folds(prepare(source, out, **PLAIN))
    add_case(source, "c", seed=2)
    prepare(source, out, **PLAIN)
    assert len({(seed, n) for seed, _, n in before}) == 40
    assert before < folds(jobs.open_cohort(out)) == folds(jobs.replay(out, tmp_path / "again", progress=False))


def test_patients_that_the_first_release_dealt_keep_their_places():
    names = sorted((f"case_{n}" for n in range(40)), key=lambda name: digest(f"7 {name}"))
    dealt, expected = dict.fromkeys(names, ("train", True)), {name: (n % 5, n < 8) for n, name in enumerate(names)}
    found = places(members([*names[3:], "x", "y", "z"]), dealt, 7)
    assert all(found[name] == expected[name] for name in names[3:])


def test_a_scan_has_one_digest_however_it_is_laid_out():
    image = scan(shape=(70, 70, 41))[0]
    turns = itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
    copies = [image.transpose(axes)[::z, ::y, ::x] for axes, (z, y, x) in turns]
    copies += [image.astype(np.float32), np.where(image < -1000, -3024, image)]
    assert {voxel_digest(copy) for copy in copies} == {voxel_digest(image)}
    others = [scan(1, (70, 70, 41))[0], np.roll(image, 1, 0), image[..., 1:], image + 1]
    assert len({voxel_digest(other) for other in [image, *others]}) == 5


@pytest.mark.parametrize("form", ["same", "nii", "float and flipped", "mha"])
@pytest.mark.parametrize("later", [False, True], ids=["at once", "added later"])
def test_a_copy_of_a_test_scan_is_kept_out_of_training(source, out, form, later):
    original, _ = add_case(source, "a")
    add_case(source, "b", seed=1)
    if later:
        prepare(source, out)
    (source / "imagesTs").mkdir()
    if form == "same":
        shutil.copy(original, source / "imagesTs/z.nii.gz")
    elif form == "float and flipped":
        flipped = nib.Nifti1Image(scan()[0].astype(np.float32), AFFINE).as_reoriented([[1, -1], [0, 1], [2, -1]])
        nib.save(flipped, source / "imagesTs/z.nii.gz")
    else:
        sitk.WriteImage(sitk.ReadImage(original), source / f"imagesTs/z.{form}")
    for _ in range(2):
        prepare(source, out)
        cohort = jobs.open_cohort(out)
        assert sides(cohort) == {"a": "test", "b": "train", "z": "test"}
        assert [len(outcome.review) for outcome in cohort.outcomes] == [1, 0, 0]
        assert cohort.recipe["calibration"]["cases"] == 1 + later


def test_a_series_and_its_conversion_are_one_scan(source, out):
    dicoms.write(source / "train", dicoms.series())
    reader = sitk.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(source / "train")))
    sitk.WriteImage(reader.Execute(), source / "z.nii.gz")
    (source / "list.csv").write_text("case,image,split\na,train,train\nz,z.nii.gz,val")
    assert sides(prepare(source / "list.csv", out, **PLAIN)) == {"a": "val", "z": "val"}


def test_copies_within_training_share_a_fold(source, out):
    for name, seed in zip("abcdef", (0, 1, 0, 2, 1, 3), strict=True):
        add_case(source, name, seed=seed)
    cohort = prepare(source, out, **PLAIN)
    for seed in range(8):
        for fold in (*cohort.folds(2, seed), cohort.split(0.5, seed)):
            names = {case.name for case in fold["val"]}
            assert ("a" in names, "b" in names) == ("c" in names, "e" in names)
