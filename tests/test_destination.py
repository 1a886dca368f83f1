"""`export` and `restore` never overwrite a user's file, and `restore` never mistakes nnU-Net's class numbers."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from ctprep import jobs
from ctprep.storage import destination
from ctprep.storage.files import digest_file
from helpers import add_case, prepare, save, scan

pytestmark = pytest.mark.usefixtures("inline")
NATIVE = {"spacing": "native", "intensity": "hu", "crop": False}


def export(out, dest, format="nifti"):
    return jobs.export(out, dest, format, progress=False)


def restore(out, predictions, dest, **options):
    return jobs.restore(out, predictions, dest, progress=False, **options)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("format", "mine"),
    [
        ("nifti", "labels/b.nii.gz"),
        ("nifti", "labels/a.nii.gz"),
        ("nifti", "dataset.json"),
        ("nnunet-raw", "labelsTr/b.nii.gz"),
        ("nnunet-raw", "splits_final.json"),
    ],
)
def test_an_added_or_changed_file_stops_an_export_before_anything_changes(source, out, tmp_path, format, mine):
    add_case(source, "a")
    add_case(source, "b", seed=1)[1].unlink()
    dest = tmp_path / "Dataset001_X"
    export(prepare(source, out, **NATIVE).path, dest, format)
    (dest / mine).write_bytes(b"mine")
    add_case(source, "b", seed=1)
    prepare(source, out, **NATIVE)
    before = snapshot(dest)
    with pytest.raises(jobs.UsageError, match=mine):
        export(out, dest, format)
    assert snapshot(dest) == before
    (dest / mine).unlink()
    assert export(out, dest, format) == {}


def test_only_our_own_stale_files_are_withdrawn_and_none_is_overwritten_there(source, out, tmp_path):
    dest, versions = tmp_path / "x", set()
    add_case(source, "a")
    for seed in (1, 2):
        paths = add_case(source, "b", seed=seed)
        export(prepare(source, out, **NATIVE).path, dest)
        assert destination.is_as_exported(dest / "labels/b.nii.gz")
        versions.add((dest / "images/b.nii.gz").read_bytes())
        (dest / "labels/c.nii.gz").write_bytes(b"mine")
        for path in paths:
            path.unlink()
        export(prepare(source, out, **NATIVE).path, dest)
    assert {path.read_bytes() for path in dest.glob(".retired/**/images/b.nii.gz")} == versions
    assert sorted(path.name for path in (dest / "labels").iterdir()) == ["a.nii.gz", "c.nii.gz"]
    assert not destination.is_as_exported(dest / "labels/c.nii.gz")


def test_the_first_releases_ledger_is_understood(source, out, tmp_path):
    add_case(source, "a")
    export(prepare(source, out, **NATIVE).path, dest := tmp_path / "x")
    names = ["images/a.nii.gz", "labels/a.nii.gz", "dataset.json"]
    entries = [["a", {}], ["a", {name: digest_file(dest / name) for name in names}]]
    (dest / ".exported").write_text("".join(f"\nkey {json.dumps(entry)}" for entry in entries))
    add_case(source, "a", seed=1)
    assert export(prepare(source, out, **NATIVE).path, dest) == {}


def test_restore_replaces_only_what_it_wrote(source, out, tmp_path):
    given, dest = tmp_path / "given", tmp_path / "back"
    for name in "abc":
        add_case(source, name)
        save(given / f"{name}.nii.gz", scan()[1])
    prepare(source, out, **NATIVE)
    restore(out, given, dest)
    add_case(source, "e")
    prepare(source, out, **NATIVE)
    for name in "abce":
        save(given / f"{name}.nii.gz", scan()[1] // 2)
    (given / "c.nii.gz").write_bytes(b"")
    for name in "be":
        (dest / f"{name}.nii.gz").write_bytes(b"mine")
    before, result = snapshot(dest), restore(out, given, dest)
    assert sorted(result.problems) == ["b.nii.gz", "c.nii.gz", "e.nii.gz"]
    assert {path.name for path, data in snapshot(dest).items() if data != before[path]} == {"a.nii.gz", ".exported"}


@pytest.mark.parametrize(
    ("values", "predicted", "numbering", "expected"),
    [
        ([2, 5, 9], [1, 2, 3], "auto", None),
        ([2, 5, 9], [2, 2, 2], "auto", None),
        ([2, 5, 9], [1, 2, 3], "nnUNet", [2, 5, 9]),
        ([2, 5, 9], [2, 2, 2], "cohort", [2, 2, 2]),
        ([2, 5, 9], [2, 5, 2], "auto", [2, 5, 2]),
        ([1, 2, 9], [1, 2, 2], "auto", [1, 2, 2]),
        ([1, 2, 9], [1, 2, 3], "auto", None),
        ([1, 2, 3], [3, 2, 1], "auto", [3, 2, 1]),
    ],
)
def test_class_numbers_far_from_their_export(source, out, tmp_path, values, predicted, numbering, expected):
    labels = scan()[1]
    add_case(source, "a", labels=np.uint8([0, *values])[labels])
    prepare(source, out, **NATIVE)
    given = save(tmp_path / "x/y/z/a.nii.gz", np.float32([0, *predicted])[labels])
    if expected is None:
        with pytest.raises(jobs.UsageError, match="--numbering"):
            restore(out, given, tmp_path / "back", numbering=numbering)
        assert not (tmp_path / "back").exists()
    else:
        back = restore(out, given, tmp_path / "back", numbering=numbering).files["a"]
        np.testing.assert_array_equal(nib.load(back).dataobj, np.uint8([0, *expected])[labels])


def test_the_export_of_a_cohort_with_other_values_is_not_trusted(source, out, tmp_path):
    for folder, value in ((source, 4), (tmp_path / "other", 7)):
        add_case(folder, "a", labels=np.uint8(value) * (scan()[1] > 0))
        (folder / "dataset.json").write_text(json.dumps({"labels": {"liver": value}}))
    export(prepare(tmp_path / "other", tmp_path / "lent", **NATIVE).path, tmp_path / "Dataset001_X", "nnunet-raw")
    shutil.copy(tmp_path / "Dataset001_X/dataset.json", given := tmp_path / "Dataset001_X/labelsTr")
    with pytest.raises(jobs.UsageError, match="another cohort"):
        restore(prepare(source, out, **NATIVE).path, given, tmp_path / "back")
