"""Whatever stops a run, no partial case shows, nothing is left behind, and a rerun gives a clean run's result."""

import os
import random
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from ctprep import jobs
from ctprep.engine.records import unlink
from ctprep.storage.files import Fingerprint
from ctprep.storage.zarr.store import Store
from helpers import add_case, contents, ctprep, family, faulty, prepare, scan, start, table, wait_for

KILLS = int(os.environ.get("CTPREP_KILLS", 6))
"""Of the whole run; workers are killed fifty times. Each costs a start-up, so the full fifty are asked for."""
CASES = 16
OPTIONS = ("--task", "abdomen", "--workers", 2, "--device", "cpu")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chaos")
    for n in range(CASES):
        add_case(folder / "in", f"c{n}", *scan(n, (120, 100, 60)))
    prepare(folder / "in", folder / "clean", task="abdomen")
    return folder / "in", folder / "clean"


@pytest.fixture
def temporary():
    with tempfile.TemporaryDirectory() as folder:  # short, as sockets go in it
        yield Path(folder)


def assert_nothing_partial(out):
    for path in out.glob("cases/*"):
        store = Store(path)
        assert Fingerprint.of(store.files, "", {}).digest == unlink(store.records)["execution"]["output"]["digest"]
    if (out / "run.json").exists():
        assert all(case.path.exists() for case in jobs.open_cohort(out))


def preparing(cohort, out, temporary, environment=os.environ):
    return start("prepare", cohort[0], out, *OPTIONS, env=environment | {"TMPDIR": str(temporary)})


def assert_all_end(process):
    wait_for(lambda: not family(process), 30)


def assert_rerun_is_clean(cohort, out, temporary, may_retire=False):
    with preparing(cohort, out, temporary) as process:
        assert process.wait(240) == 0, process.stdout.read()
        assert_all_end(process)
    clean = cohort[1]
    assert (contents(out), table(out / "cases.csv")) == (contents(clean), table(clean / "cases.csv"))
    assert set(os.listdir(out)) - ({"retired"} if may_retire else set()) == set(os.listdir(clean))
    assert not list(temporary.iterdir())


def workers(process):
    with suppress(psutil.Error):
        return [member for member in family(process) if member.pid != process.pid and member.ppid() != process.pid]
    return []


def staged(out):
    with suppress(FileNotFoundError):
        return set(os.listdir(out / ".staging"))
    return set()


def test_the_whole_run_is_killed(cohort, out, temporary):
    rng = random.Random(0)
    for kill in range(KILLS):
        for path in sorted(out.glob("cases/*"))[2:]:
            shutil.rmtree(path)
            (out / "run.json").unlink(missing_ok=True)
        stale = staged(out)
        with preparing(cohort, out, temporary) as process:
            if kill % 3:
                wait_for(lambda: staged(out) - stale or process.poll() is not None)  # noqa: B023
            time.sleep(rng.uniform(0, 0.25 if kill % 3 else 2))
            with suppress(ProcessLookupError):
                (os.killpg if kill % 2 else os.kill)(process.pid, signal.SIGKILL)
            process.wait()
            assert_all_end(process)
        assert_nothing_partial(out)
    assert_rerun_is_clean(cohort, out, temporary)


def test_workers_are_killed(cohort, tmp_path, temporary):
    rng, kills, runs = random.Random(0), 0, 0
    while kills < 50:
        out, runs = tmp_path / f"out{runs}", runs + 1
        with preparing(cohort, out, temporary) as process:
            wait_for(lambda: len(workers(process)) == 2 or process.poll() is not None)
            time.sleep(0.5)
            while process.poll() is None and kills < 50:
                time.sleep(rng.uniform(0, 0.4))
                with suppress(IndexError, psutil.Error):
                    rng.choice(workers(process)).kill()
                    kills += 1
            assert process.wait(240) in (0, 1)
            assert "Traceback" not in process.stdout.read()
        assert_nothing_partial(out)
        is_provisional = "unsurveyed" in jobs.open_cohort(out).records.get("decision", {})
        assert_rerun_is_clean(cohort, out, temporary, may_retire=is_provisional)


def test_crashing_and_hanging_cases_fail_alone(source, out, tmp_path):
    for name in ("a", "b", "crash", "d", "e", "hang", "spin", "z"):
        add_case(source, name)
    options = ("--spacing", 2, "--intensity", "hu", "--workers", 2)
    assert ctprep("prepare", source, tmp_path / "warm", *options).returncode == 0  # no compiling within the limit
    with start("prepare", source, out, *options, "--time-limit", "5s", env=faulty(tmp_path)) as process:
        assert process.wait(240) == 1
        assert_all_end(process)
    reasons = {row["case"]: row["reason"] for row in table(out / "cases.csv") if row["state"] != "complete_agent"}
    assert set(reasons) == {"crash", "hang", "spin"}
    assert "crashes its worker" in reasons["crash"]
    assert "time limit of 5 s" in reasons["hang"]
    assert not (out / ".staging").exists()
    assert ctprep("prepare", source, out, *options).returncode == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_it_at_once_and_a_second_run_is_refused(cohort, out, tmp_path, temporary, stop):
    with preparing(cohort, out, temporary, faulty(tmp_path, READ_SECONDS=1000)) as process:
        wait_for((tmp_path / "faults/reading").exists)
        second = ctprep("prepare", cohort[0], out, *OPTIONS)
        assert (second.returncode, "Another run is writing" in second.stderr) == (2, True)
        os.killpg(process.pid, stop)
        assert process.wait(15) == 130
        assert_all_end(process)
        assert "Traceback" not in process.stdout.read()
    assert not list(temporary.iterdir())
    assert jobs.open_cohort(out).counts == {"pending": CASES}
    assert_rerun_is_clean(cohort, out, temporary)


def test_files_cannot_grow(cohort, out, temporary):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))  # noqa: E731
    result = ctprep("prepare", cohort[0], out, *OPTIONS, preexec_fn=limit)
    assert (result.returncode, "I/O error: File too large" in result.stdout) == (1, True)
    assert not list(out.glob("cases/*"))
    assert_rerun_is_clean(cohort, out, temporary)


def test_the_disk_fills_up(cohort, tmp_path, temporary):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    try:
        result = ctprep("prepare", cohort[0], disk / "out", *OPTIONS)
        assert (result.returncode, "No space left" in result.stdout + result.stderr) == (1, True)
        assert "Traceback" not in result.stderr
        assert_nothing_partial(disk / "out")
        subprocess.run(["mount", "-o", "remount,size=200m", disk], check=True)
        assert_rerun_is_clean(cohort, disk / "out", temporary)
    finally:
        subprocess.run(["umount", disk], check=True)
