"""What an earlier release stored still opens whole, in every command that reads results.

`format-1.tar.gz` holds a run of `prepare` on `helpers.scan()`. `format-1-jobs.tar.xz` holds a run of every job with
its input, as `released/make.py` made them. Never remake an archive; add one for a new format.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import zarr
from ctprep import jobs
from ctprep.jobs.cli import app
from helpers import add_case, assert_true_to, prepare, scan, table
from livers import liver
from typer.testing import CliRunner

pytestmark = pytest.mark.usefixtures("inline")

RELEASED = Path(__file__).with_name("released")
QUIET = {"progress": False, "device": "cpu"}
PREPARED = {
    "prepared": {"spacing": 2.5, "distances": ["liver"], "instances": ["tumor"]},
    "native": {"spacing": "native", "intensity": "hu"},
}
CASES = {
    "prepared": ["a", "b"],
    "native": ["a", "b"],
    "measured": ["scanned", "unscanned"],
    "planned": ["scanned", "unscanned"],
    "aligned": ["later"],
}


def unpack(name, folder):
    with tarfile.open(RELEASED / name) as file:
        file.extractall(folder, filter="data")
    for sources in folder.glob("*/sources.csv"):
        sources.write_text(sources.read_text().replace("{root}", str(folder)))
    return folder


@pytest.fixture
def old(tmp_path):
    return unpack("format-1-jobs.tar.xz", tmp_path / "old")


def arrays(store):
    """Every array of a store as zarr-python reads it, but for a blank that stands for no image."""
    group = zarr.open_group(store, mode="r")
    paths = [path.parent.relative_to(store).as_posix() for path in store.glob("**/0/zarr.json")]
    return {p: group[p][:] for p in paths if p != "0" or group.attrs["ctprep"]["intensity"] != "none"}


def assert_same_arrays(first, second):
    assert first.keys() == second.keys()
    for path, array in first.items():
        np.testing.assert_allclose(second[path], array, atol=0.01, strict=True, err_msg=path)


def test_the_first_archive_opens_verifies_exports_and_restores(out, tmp_path):
    (case,) = jobs.open_cohort(unpack("format-1.tar.gz", out))
    assert_true_to(out, "c", scan()[0])
    np.testing.assert_array_equal(case.distance(1)[:] < 0, case.mask(1))
    assert (jobs.verify(out), jobs.export(out, tmp_path / "nifti")) == ({}, {})
    assert case.records["verification"]["picture"] in jobs.report(out).read_text()
    assert not jobs.restore(out, tmp_path / "nifti/labels", tmp_path / "back").problems


@pytest.mark.parametrize("name", CASES)
def test_open_verify_status_report_and_export(old, name, tmp_path):
    out, dest = old / name, tmp_path / "nifti"
    cohort = jobs.open_cohort(out)
    assert [case.name for case in cohort] == CASES[name]
    assert (jobs.verify(out, progress=False), jobs.export(out, dest, progress=False)) == ({}, {})
    status = CliRunner().invoke(app, ["status", str(out)])
    assert status.exit_code == 0 and f"{len(cohort)} complete" in status.output
    page = jobs.report(out).read_text()
    for case in cohort:
        assert case.records["verification"]["picture"] in page
        assert all(f'"{file.name}"' in page for file in case.path.glob("review/*") if file.name != "zarr.json")
        stored = arrays(case.path)
        np.testing.assert_array_equal(case.labels[:], stored["labels/segmentation/0"])
        assert len(list(dest.glob(f"*/{case.name}.nii.gz"))) == len(stored)
        for path, array in stored.items():
            folder = {"0": "images", "labels/segmentation/0": "labels"}.get(path) or path.split("/")[1]
            exported = sitk.ReadImage(dest / folder / f"{case.name}.nii.gz")
            np.testing.assert_array_equal(sitk.GetArrayFromImage(exported), array)
            np.testing.assert_allclose(exported.GetOrigin(), case.affine[:3, 3], atol=1e-4)


def test_restore_returns_the_source_labels(old, tmp_path):
    jobs.export(old / "native", tmp_path / "nifti", progress=False)
    assert not jobs.restore(old / "native", tmp_path / "nifti/labels", tmp_path / "back", progress=False).problems
    back, source = (sitk.ReadImage(f) for f in (tmp_path / "back/a.nii.gz", old / "scans/labelsTr/a.nii.gz"))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(back), sitk.GetArrayFromImage(source))


@pytest.mark.parametrize("name", CASES)
def test_replay_gives_the_same_arrays(old, name, out):
    again = jobs.replay(old / name, out, **QUIET)
    confirmed_since = {"unscanned": "replay: its input has changed"} if name == "planned" else {}
    unbridged = "replay: the result differs from the original in its label coverage"  # on these thick slices
    expected = dict.fromkeys(CASES[name], unbridged if name == "measured" else "") | confirmed_since
    assert {o.case: o.reason for o in again.outcomes} == expected
    for case in again:
        assert_same_arrays(arrays(old / name / "cases" / case.path.name), arrays(case.path))


@pytest.mark.parametrize("name", PREPARED)
def test_prepare_stores_the_same_bytes_as_the_release(old, name, out):
    def contents(root):
        files = [*root.glob("cases/**/0/zarr.json"), *(f for f in root.glob("cases/**/c/**/*") if f.is_file())]
        return {file.relative_to(root): file.read_bytes() for file in files}

    prepare(old / "scans", out, **PREPARED[name])
    assert contents(out) == contents(old / name) != {}


@pytest.mark.parametrize("name", ["prepared", "measured", "aligned"])
def test_a_rerun_of_the_same_command_goes_ahead_and_keeps_the_arrays(old, name):
    before = {case.name: arrays(case.path) for case in jobs.open_cohort(old / name)}
    if name == "aligned":
        fixed, moving, labels = (old / f"pair/{stem}.nii.gz" for stem in ("base", "later", "organs"))
        cohort = jobs.register(fixed, moving, old / name, labels=labels, spacing=12, **QUIET)
        assert sitk.ReadTransform(old / "aligned/transforms/later.tfm")
    elif name == "measured":
        cohort = liver(old / "livers", old / name)
    else:
        cohort = prepare(old / "scans", old / name, **PREPARED[name])
    assert [case.name for case in cohort] == CASES[name]
    assert jobs.verify(old / name, progress=False) == {}
    assert all(outcome.resumed and not outcome.attempt for outcome in cohort.outcomes)
    for case in cohort:
        assert_same_arrays(before[case.name], arrays(case.path))


def test_added_cases_change_no_name_split_fold_or_recipe(old):
    first = jobs.open_cohort(old / "prepared")
    add_case(old / "scans/later", "a", seed=2)
    add_case(old / "scans/later", "b", seed=3)
    for _ in range(2):
        cohort = prepare(old / "scans", first.path, **PREPARED["prepared"])
        assert (len(cohort), cohort.recipe, dict(cohort.dealt).keys()) == (4, first.recipe, {"a", "b"})
        assert [(cohort[c.name].seal, cohort[c.name].split) for c in first] == [(c.seal, c.split) for c in first]
    assert all(cohort["a"] in cohort.folds(3, seed)[0]["val"] for seed in range(5))


def test_a_new_copy_of_a_released_training_scan_is_found(old):
    shutil.copy(old / "scans/imagesTr/a.nii.gz", old / "scans/imagesTs/z.nii.gz")
    assert prepare(old / "scans", old / "native", **PREPARED["native"])["a"].split == "test"


@pytest.mark.parametrize("measured_again", [False, True])
def test_edits_and_confirmations_still_hold(old, measured_again):
    """The release sequenced the edited surface of one case. It confirmed the other's best, and stopped there."""
    out, edits = old / "planned", {file: file.read_bytes() for file in old.glob("planned/edits/*/*")}
    steps = table(out / "cases/scanned.ome.zarr/review/sequence.csv")
    if measured_again:
        liver(old / "livers", old / "measured")
    assert table(jobs.sequence(out, "scanned", **QUIET)) == steps
    rows = table(out / "plans.csv")
    assert [(row["confirmed"], row["sequence"]) for row in rows] == [("yes", "done")] * 2
    assert rows[0]["surface"] == "edited"
    assert {file: file.read_bytes() for file in edits} == edits


def test_a_released_plan_can_be_edited_and_confirmed(old):
    assert len(table(jobs.edit(old / "planned", "unscanned", "second"))) == 16
    assert jobs.confirm(old / "planned", "scanned", "best")["confirmed"] == "yes"
    confirmations = json.loads((old / "planned/edits/scanned/confirmed.json").read_text())
    assert [entry["name"] for entry in confirmations] == ["edited", "best"]


def test_a_folder_that_mixes_both_formats(old, out, tmp_path):
    """As an interrupted rerun leaves it: one case is the release's, and the other is new."""
    liver(old / "livers", out)
    shutil.rmtree(out / "cases/scanned.ome.zarr")
    shutil.copytree(old / "measured/cases/scanned.ome.zarr", out / "cases/scanned.ome.zarr")
    run, released = (json.loads((folder / "run.json").read_text()) for folder in (out, old / "measured"))
    (out / "run.json").write_text(json.dumps(run | {"cases": [released["cases"][0], run["cases"][1]]}))
    cohort = jobs.open_cohort(out)
    assert [case.store.attributes["format_version"] for case in cohort] == [1, 2]
    assert (jobs.verify(out, progress=False), jobs.export(out, tmp_path / "nifti", progress=False)) == ({}, {})
    assert all(case.records["verification"]["picture"] in jobs.report(out).read_text() for case in cohort)
    jobs.plan(out, tmp_path / "planned", **QUIET)
    first, second = table(tmp_path / "planned/plans.csv")
    assert first | {"case": ""} == second | {"case": ""}
