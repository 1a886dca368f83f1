"""Running a job again in its folder: other options, added cases, input that has shrunk, and failed attempts."""

import errno
import json
import os
import shutil
from contextlib import contextmanager

import anatomy
import dicoms
import livers
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from ctprep import jobs
from ctprep.jobs import UsageError
from ctprep.jobs.slurm.steps import run_step
from ctprep.storage.cases import ImageFile
from ctprep.storage.zarr.store import Store
from helpers import PLAIN, add_case, contents, prepare, save, scan, table

pytestmark = pytest.mark.usefixtures("inline")
QUIET = {"progress": False, "device": "cpu"}


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def redone(cohort):
    return [outcome.case for outcome in cohort.outcomes if not outcome.resumed]


def retired(out):
    return sorted(path.name.removesuffix(".ome.zarr") for path in out.glob("retired/**/*.ome.zarr"))


@contextmanager
def full_disk(spared=None):
    def write_records(store, records, real=Store.write_records):
        if records["run"]["payload"]["case"] != spared:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(store, records)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "write_records", write_records)
        yield


class Prepare:
    other, flag = {"spacing": 3}, "--spacing"

    def add(self, source, name, seed=0):
        image, labels = scan(seed)
        save(source / name / "ct.nii.gz", image)
        save(source / name / "liver.nii.gz", np.uint8(labels == 1))
        save(source / name / f"{'aorta' if name == 'b' else 'tumor'}.nii.gz", np.uint8(labels == 2))

    def run(self, source, out, **options):
        return prepare(source, out, **options)


class Liver:
    other, flag = {"min_lesion_voxels": 1}, "--min-lesion-voxels"

    def add(self, source, name, seed=0):
        livers.write(source / name, {key: np.roll(mask, seed, 0) for key, mask in livers.phantom().items()})

    def run(self, source, out, **options):
        return livers.liver(source, out, review=False, **options)


class Plan(Liver):
    other, flag = {"margin": 2}, "--margin"

    def run(self, source, out, **options):
        measured = super().run(source, source.with_name(f"{source.name}-measured"))
        return jobs.plan(measured.path, out, **QUIET | options)


class Register:
    other, flag = {"metric": "correlation"}, "--metric"
    image, labels = anatomy.patient()

    def add(self, source, name, seed=0):
        moved = anatomy.moved(self.image, anatomy.rigid(self.image, (2, 1, 3), (seed + 3, 2, 4)))
        small = sitk.Cast(sitk.BinShrink(moved, [2] * 3), sitk.sitkInt16)
        anatomy.write(source / name / "ct.nii.gz", small)
        for structure, level in (("liver", -500), ("aorta" if name == "b" else "tumor", 60)):
            anatomy.write(source / name / f"{structure}.nii.gz", small > level)

    def run(self, source, out, **options):
        if not (fixed := out.with_name("fixed.nii")).exists():
            anatomy.write(fixed, sitk.Cast(sitk.BinShrink(self.image, [2] * 3), sitk.sitkInt16))
        return jobs.register(fixed, source, out, spacing=12, **QUIET | options)


@pytest.mark.parametrize("job", [Prepare(), Liver(), Plan(), Register()], ids=lambda job: type(job).__name__)
def test_every_job_keeps_what_it_made(job, source, out, tmp_path):
    job.add(source, "a")
    first = job.run(source, out)
    job.add(other := tmp_path / "other", "a", seed=1)
    before = snapshot(out)
    for arguments, options, words in (((source, out), job.other, job.flag), ((other, out), {}, "other")):
        with pytest.raises(UsageError, match=f"{words}.*--overwrite"):
            job.run(*arguments, **options)
        assert snapshot(out) == before

    job.add(source, "b", seed=2)
    second = job.run(source, out)
    assert (redone(second), second.exit_code, second.recipe and second.recipe["knots"]) == (
        ["b"],
        0,
        first.recipe and first.recipe["knots"],
    )

    good, tables = contents(out), {path: path.read_bytes() for path in out.glob("transforms/*")}
    job.add(source, "a", seed=1)
    if isinstance(job, Plan):
        Liver().run(source, source.with_name("in-measured"))
    with full_disk():
        failed = job.run(source, out)
    assert (failed.exit_code, len(jobs.open_cohort(out)), contents(out)) == (1, 2, good)
    assert "No space left" in table(out / "cases.csv")[0]["reason"]
    assert (jobs.verify(out, progress=False), retired(out)) == ({}, [])
    assert {path: path.read_bytes() for path in out.glob("transforms/*")} == tables

    if not isinstance(job, Plan):
        (source / "a/tumor.nii.gz").unlink()
        shrunk = job.run(source, out)
        assert (shrunk.exit_code, len(shrunk), contents(out)) == (3, 2, good)
        assert "lost the masks of tumor" in shrunk.quarantined[0].reason
    shutil.rmtree(source / "b")
    last = job.run(source, out, overwrite=True, **job.other)
    assert (redone(last), last.exit_code, retired(out), jobs.verify(out, progress=False)) == (["a"], 0, ["a", "b"], {})


def test_input_that_only_moved_is_the_same_input(source, out, tmp_path):
    add_case(source / "A", "c1")
    prepare(source / "A", out, **PLAIN)
    (tmp_path / "link").symlink_to(source / "A")
    shutil.copytree(source / "A", tmp_path / "copy")
    for place in (tmp_path / "link", tmp_path / "copy"):
        assert redone(prepare(place, out, **PLAIN)) == []
    add_case(source / "B", "c1", seed=1)
    wider = prepare(source, out, **PLAIN)
    assert (len(wider), len(redone(wider)), "c1" in wider, "c1" in redone(wider)) == (2, 1, True, False)


def test_a_folder_without_results_takes_any_options(source, out):
    add_case(source, "a")
    with full_disk():
        prepare(source, out, spacing=2)
    assert prepare(source, out, spacing=3)["a"].spacing == (3, 3, 3)


def test_another_cohorts_recipe_is_another_option(source, out, tmp_path):
    add_case(source, "a")
    add_case(tmp_path / "other", "z", seed=1)
    lender = prepare(tmp_path / "other", tmp_path / "lender")
    prepare(source, out)
    with pytest.raises(UsageError, match=r"recipe.*--overwrite"):
        prepare(source, out, recipe=lender.path)
    assert prepare(source, out, recipe=lender.path, overwrite=True).recipe["knots"] == lender.recipe["knots"]
    assert redone(prepare(source, out, recipe=lender.path)) == redone(prepare(source, out)) == []


def test_a_class_that_only_new_cases_have_redoes_no_other(source, out):
    def describe(*names):
        (source / "dataset.json").write_text(json.dumps({"labels": dict(enumerate(["background", *names]))}))

    add_case(source, "a", labels=scan()[1].clip(0, 2))
    describe("liver", "tumor")
    prepare(source, out)
    add_case(source, "b", seed=1)
    describe("liver", "tumor", "cyst")
    assert redone(prepare(source, out)) == ["b"]
    describe("liver", "lesion", "cyst")
    with pytest.raises(UsageError, match="--overwrite"):
        prepare(source, out)
    assert prepare(source, out, overwrite=True)["a"].classes == {1: "liver", 2: "lesion"}


def test_an_overwrite_that_completes_no_case_changes_nothing(source, out):
    for seed, name in enumerate("ab"):
        add_case(source, name, seed=seed)
    first, good = prepare(source, out, spacing=2), contents(out)
    with full_disk():
        assert prepare(source, out, spacing=3, overwrite=True).exit_code == 1
    cohort = jobs.open_cohort(out)
    assert (len(cohort), cohort.options, cohort.recipe, contents(out)) == (2, first.options, first.recipe, good)
    assert redone(prepare(source, out, spacing=2)) == []

    with full_disk(spared="a"):
        assert [case.name for case in prepare(source, out, spacing=3, overwrite=True)] == ["a"]
    assert (retired(out), (out / "cases/b.ome.zarr").exists()) == (["a"], True)
    assert [case.spacing for case in prepare(source, out, spacing=3)] == [(3, 3, 3)] * 2


SHRINKS = {
    "labels unmounted": lambda image, labels: labels.unlink(),
    "scans unmounted": lambda image, labels: image.unlink(),
    "labels emptied": lambda image, labels: save(labels, 0 * scan()[1]),
    "file half copied": lambda image, labels: image.write_bytes(image.read_bytes()[:5000]),
    "slices missing": lambda *paths: [save(path, a[..., :12]) for path, a in zip(paths, scan(), strict=True)],
}


@pytest.mark.parametrize("name", SHRINKS)
def test_input_that_has_shrunk_replaces_nothing(source, out, name):
    paths = add_case(source, "a")
    for seed in (1, 2):
        add_case(source, f"b{seed}", seed=seed)
    prepare(source, out)
    good = contents(out)
    SHRINKS[name](*paths)
    for _ in range(2):
        cohort = prepare(source, out)
        assert (cohort.exit_code, len(cohort), contents(out), retired(out)) == (3, 3, good, [])
    add_case(source, "a")
    cohort = prepare(source, out)
    assert (cohort.exit_code, redone(cohort), [o.review for o in cohort.outcomes]) == (0, [], [[]] * 3)


def test_a_liver_case_keeps_its_scan(source, out):
    Liver().add(source, "a")
    image = save(source / "a/ct.nii.gz", livers.scan(livers.phantom()), livers.AFFINE)
    Liver().run(source, out)
    image.unlink()
    cohort = Liver().run(source, out)
    assert (cohort.exit_code, cohort["a"].image is not None) == (3, True)


def test_a_corrected_label_map_is_used(source, out):
    add_case(source, "a")
    prepare(source, out)
    add_case(source, "a", labels=scan()[1].clip(0, 1))
    assert (list(prepare(source, out)["a"].classes), retired(out)) == ([1], ["a"])


@pytest.mark.parametrize("lost", ["its end", "all", "its pixels"])
def test_a_half_copied_series_gives_way_to_no_other(source, out, lost):
    dicoms.write(source / "long", dicoms.series(steps=(2.5,) * 19))
    if lost != "its end":
        dicoms.write(source / "short", dicoms.series(SeriesNumber=3))
    prepare(source, out, **dicoms.NATIVE)
    good, files = (
        contents(out),
        sorted((source / "long").iterdir(), key=lambda file: pydicom.dcmread(file).InstanceNumber),
    )
    for file in files if lost == "all" else files[-4:]:
        file.write_bytes(file.read_bytes()[:-100]) if lost == "its pixels" else file.unlink()
    cohort = prepare(source, out, **dicoms.NATIVE)
    assert (cohort.exit_code, len(cohort), contents(out)) == (3, 1, good)


def test_a_damaged_result_is_not_kept_as_complete(source, out):
    _, labels = add_case(source, "a")
    prepare(source, out)
    (out / "cases/a.ome.zarr/0/c/0/0/0").write_bytes(b"")
    labels.unlink()
    assert len(prepare(source, out)) == 0


def test_without_sources_csv_the_input_must_hold_one_of_the_cases(source, out, tmp_path):
    add_case(source, "a")
    add_case(tmp_path / "other", "a", seed=1)
    prepare(source, out, **PLAIN)
    (out / "sources.csv").unlink()
    with pytest.raises(UsageError, match="none of its cases"):
        prepare(tmp_path / "other", out, **PLAIN)
    assert redone(prepare(source, out, **PLAIN)) == []


def test_the_same_rules_hold_on_slurm(source, out, tmp_path, monkeypatch):
    """Slurm's commands are stood in for, and each step is run here."""
    (tools := tmp_path / "bin").mkdir()
    for name, answer in {"sbatch": "$$", "scontrol": "", "squeue": ""}.items():
        (tools / name).write_text(f'#!/bin/sh\nprintf "{answer}"\n')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")

    def submit(input=source, **options):
        for step in jobs.submit(jobs.specify("prepare", input, out, device="cpu", **options), nodes=2).jobs:
            for task in "01" if step in ("profile", "partitions") else "0":
                monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
                run_step(step, out)
                assert step == "finalise" or all(name in jobs.open_cohort(out) for name in protected)
        return jobs.open_cohort(out)

    protected, (_, labels) = "", add_case(source / "A", "a")
    add_case(source / "A", "b", seed=1)
    first, protected, before = submit(), "ab", snapshot(out)
    add_case(tmp_path / "other", "a", seed=5)
    for options in ({"spacing": 3}, {"input": tmp_path / "other"}):
        with pytest.raises(UsageError, match="--overwrite"):
            submit(**options)
        assert snapshot(out) == before
    labels.unlink()
    add_case(source / "B", "b", seed=2)
    add_case(source / "B", "t", seed=2, split="Ts")
    second = submit()
    assert (second.recipe, second.exit_code, second["a"].labels is not None) == (first.recipe, 3, True)
    assert sorted(second[name].split for name in redone(second)) == ["test", "test"]
    protected = ""
    assert (submit(spacing=3, overwrite=True).exit_code, len(retired(out))) == (0, 4)
    assert jobs.verify(out, progress=False) == {}


@contextmanager
def crashing(name):
    def read(file, *args, real=ImageFile.read):
        if file.path.name.startswith(name):
            raise MemoryError
        return real(file, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageFile, "read", read)
        yield


def test_a_recipe_that_lacks_a_failed_survey_is_fitted_again_once_the_case_is_read(source, out, tmp_path):
    for seed, name in enumerate("abc"):
        add_case(source, name, seed=seed)
    with crashing("b"):
        first = prepare(source, out)
        assert (first.exit_code, first.recipe["calibration"]["cases"]) == (1, 2)
        add_case(source, "d", seed=3)
        again = prepare(source, out)
    assert (again.recipe, redone(again), retired(out)) == (first.recipe, ["b", "d"], [])
    assert "without 1 case whose survey failed" in again.notes[0]
    mended, clean = prepare(source, out), prepare(source, tmp_path / "clean")
    assert (mended.recipe, contents(out), retired(out)) == (clean.recipe, contents(clean.path), ["a", "c", "d"])
    add_case(source, "e", seed=4)
    assert redone(prepare(source, out)) == ["e"]


@pytest.mark.parametrize(("first", "then"), [({}, {"recipe": True}), ({"intensity": "hu"}, {})])
def test_a_provisional_recipe_stays_if_it_is_asked_for_or_comes_out_the_same(source, out, first, then):
    for seed, name in enumerate("ab"):
        add_case(source, name, seed=seed)
    with crashing("b"):
        recipe = prepare(source, out, **first).recipe
    cohort = prepare(source, out, **first, **dict.fromkeys(then, out))
    assert (cohort.recipe, redone(cohort), cohort.notes, retired(out)) == (recipe, ["b"], [], [])
    assert redone(prepare(source, out, **first)) == []
