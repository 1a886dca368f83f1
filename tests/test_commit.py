"""After a kill or a power cut at any instant, a case is its old result or its new one."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from ctprep import jobs
from ctprep.engine import results_folder
from ctprep.engine.results_folder import ResultsFolder
from helpers import PLAIN, add_case, prepare


def commit(folder, text):
    with folder.staging("a") as store:
        (store.path / "0").mkdir(parents=True)
        (store.path / "0/voxels").write_text(text)
    if folder.defers:
        folder.commit_deferred("a")


def texts(folder):
    return sorted(path.read_text() for path in folder.glob("**/voxels"))


@pytest.fixture(params=["exchange", "two renames"])
def swaps(request, monkeypatch):
    """NFS and Lustre cannot exchange two folders in one step."""
    if request.param == "two renames":
        monkeypatch.setattr(results_folder, "exchange", lambda *_: False)


@pytest.mark.parametrize("defers", [False, True])
def test_a_kill_before_or_after_any_rename_loses_nothing(swaps, tmp_path, monkeypatch, defers):
    commit(ResultsFolder(tmp_path / "out"), "old")
    numbers = count()

    def watched(real):
        def call(*paths):
            shutil.copytree(tmp_path / "out", tmp_path / f"killed{next(numbers)}")
            return real(*paths), shutil.copytree(tmp_path / "out", tmp_path / f"killed{next(numbers)}")

        return lambda *paths: call(*paths)[0]

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", watched(os.rename))
        patch.setattr(results_folder, "exchange", watched(results_folder.exchange))
        commit(ResultsFolder(tmp_path / "out", defers=defers), "new")
    seen = set()
    for root in tmp_path.glob("killed*"):
        (before,) = texts((folder := ResultsFolder(root)).reader()("a").path)
        folder.sweep()
        assert texts(root / "cases") == [before]
        assert "old" in texts(root / "cases") + texts(root / "retired")
        assert {path.name for path in root.iterdir()} <= {"cases", "retired"}
        seen.add(before)
    assert seen == {"old", "new"}


def test_a_rename_that_fails_leaves_the_old_result_in_the_cohort_or_retired(swaps, tmp_path, monkeypatch):
    for failing in range(5):
        commit(folder := ResultsFolder(tmp_path / str(failing)), "old")

        def rename(*paths, real=os.rename, calls=count(), failing=failing):  # noqa: B008
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", rename)
            try:
                commit(folder, "new")
                expected = ["new"], ["old"]
            except OSError:
                expected = ["old"], []
        folder.sweep()
        assert texts(folder.root / "cases") == expected[0]
        assert set(texts(folder.root / "retired")) >= set(expected[1])


def test_nothing_in_retired_is_overwritten(swaps, out):
    folder = ResultsFolder(out)
    for text in "123":
        commit(folder, text)
    folder.retire("a")
    assert (texts(out / "cases"), texts(out / "retired")) == ([], list("123"))


def test_whatever_is_renamed_into_view_is_on_the_disk_first(inline, source, out, monkeypatch):
    """A power cut keeps only what was synced. A case's rename must also be synced before run.json lists it."""
    synced, unsynced_cases, real_sync = set(), set(), os.fsync

    def identity(status):
        return status.st_ino, status.st_mtime_ns, status.st_size

    def fsync(descriptor):
        synced.add(identity(status := os.fstat(descriptor)))
        if (out / "cases").exists() and os.path.samestat(status, (out / "cases").stat()):
            unsynced_cases.clear()
        real_sync(descriptor)

    def checked(real):
        def rename(old, new):
            if Path(new).parent in (out, out / "cases") and not Path(new).name.startswith("."):
                assert {identity(path.stat()) for path in (Path(old), *Path(old).rglob("*"))} <= synced
                shown.append(Path(new).name)
            if Path(new).parent == out / "cases":
                unsynced_cases.add(new)
            assert not (Path(new).name == "run.json" and unsynced_cases)
            return real(old, new)

        return rename

    shown = []
    monkeypatch.setattr(os, "fsync", fsync)
    for module, name in ((os, "rename"), (os, "replace"), (results_folder, "exchange")):
        monkeypatch.setattr(module, name, checked(getattr(module, name)))
    for seed in range(2):
        add_case(source, "a", seed=seed)
        assert prepare(source, out, **PLAIN).exit_code == 0
    assert (shown.count("a.ome.zarr"), {"run.json", "roster.json", "cases.csv"} <= set(shown)) == (2, True)


def test_a_case_that_cannot_be_synced_is_not_complete(inline, source, out, monkeypatch):
    def sync(path, real=results_folder.sync):
        if ".staging" in str(path):
            raise OSError(errno.EIO, "Input/output error")
        real(path)

    add_case(source, "a")
    monkeypatch.setattr(results_folder, "sync", sync)
    (outcome,) = prepare(source, out, **PLAIN).outcomes
    assert (outcome.state, list(out.rglob("*.zarr"))) == ("failed_system", [])


def test_a_result_that_the_first_release_left_in_scratch_is_rescued(inline, source, out):
    add_case(source, "a")
    (case,) = prepare(source, out, **PLAIN)
    (out / ".staging/0123").mkdir(parents=True)
    case.path.rename(out / ".staging/0123/old")
    assert prepare(source, out, **PLAIN).outcomes[0].resumed
    assert jobs.verify(out, progress=False) == {}
