"""Admission, order and a cluster of the user's own."""

import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import distributed
import numpy as np
import pytest
from ctprep.engine.hardware import PROCESS_BYTES, Hardware
from ctprep.jobs import UsageError
from ctprep.jobs.executors import resources
from ctprep.jobs.executors.resources import Resources
from ctprep.jobs.executors.runner import Runner
from ctprep.jobs.progress import Display
from helpers import add_case, contents, prepare, save, scan, session, wait_for

MB = 10**6


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """A scheduler and two workers of three threads and 750 MB, each a process started as a user would."""
    folder, dask = tmp_path_factory.mktemp("dask"), Path(sys.executable).with_name("dask")
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", folder / "scheduler.json"]
    workers = ["--nworkers", "2", "--nthreads", "3", "--memory-limit", "750MB"]
    quiet = {"stderr": subprocess.DEVNULL, "cwd": folder}
    with (
        session([dask, "scheduler", "--port", "0", *common], **quiet),
        session([dask, "worker", *workers, *common], **quiet),
    ):
        wait_for(lambda: (folder / "scheduler.json").exists() and (folder / "scheduler.json").read_text().endswith("}"))
        address = json.loads((folder / "scheduler.json").read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield address


def holder(folder, small, company):
    """Tasks of the `small` size wait until `company` of them are in, so that no overlap depends on a quick start."""
    folder.mkdir(exist_ok=True)
    deadline = time.time() + 90

    def hold(megabytes):
        Hardware().admit(PROCESS_BYTES + megabytes * MB, "case")
        began = time.time()
        if megabytes == small:
            (folder / uuid.uuid4().hex).touch()
            while len(os.listdir(folder)) < company and time.time() < deadline:
                time.sleep(0.02)
        time.sleep(0.4)
        return os.getpid(), began, time.time()

    return hold


def most_at_once(spans):
    return max(sum(size for size, start, stop in spans if start <= moment < stop) for _, moment, _ in spans)


def test_a_users_worker_is_never_oversubscribed(scheduler, tmp_path):
    with Runner(Resources(scheduler=scheduler), Display(False)) as runner:
        results = list(runner.map(holder(tmp_path, 100, 3), [451, 400, 300, 300, 200, 200, 150, *[100] * 12]))
    refused = [result for size, result in results if size == 451]
    assert "the limit is 750 MB" in str(refused[0])
    done = [(size, *result) for size, result in results if size != 451]
    for worker in {pid for _, pid, _, _ in done}:
        assert most_at_once([(size, start, stop) for size, pid, start, stop in done if pid == worker]) <= 450
    assert most_at_once([(1, start, stop) for _, _, start, stop in done]) > 2


def test_this_machine_is_never_oversubscribed(monkeypatch, tmp_path):
    monkeypatch.setattr("ctprep.jobs.executors.runner.usable_memory", lambda: 2 * PROCESS_BYTES + 1000 * MB)
    sizes = [900, 800, 600, 300, 300, 300, 300, 300]
    with Runner(Resources(workers=2), Display(False)) as runner:
        list(runner.map(holder(tmp_path / "warm", 1, 2), [1] * 4))  # a late worker would hide an overlap
        results = list(
            runner.map(holder(tmp_path / "held", 300, 2), sizes, [PROCESS_BYTES + size * MB for size in sizes])
        )
    assert most_at_once([(size, start, stop) for size, (_, start, stop) in results]) <= 1000
    assert most_at_once([(1, start, stop) for _, (_, start, stop) in results]) == 2


def test_a_users_cluster_gives_the_local_result_and_spills_to_its_own_limit(scheduler, source, tmp_path):
    for n in range(4):
        add_case(source, f"c{n}", seed=n)
    save(source / "imagesTr/tall.nii", np.tile(scan(shape=(512, 512, 20))[0], (1, 1, 11)))
    remote = prepare(source, tmp_path / "remote", spacing=2, scheduler=scheduler)
    assert [case.records["execution"]["in_slabs"] for case in remote] == [False] * 4 + [True]
    assert contents(remote.path) == contents(prepare(source, tmp_path / "local", spacing=2).path)


def test_large_cases_start_first(source, out, monkeypatch):
    for name, depth in (("a", 16), ("b", 48), ("c", 32)):
        add_case(source, name, *scan(shape=(36, 30, depth)))
    order = []
    monkeypatch.setattr(Runner, "map", lambda _, work, cases, *rest: order.extend(c.name for c in cases) or ())
    prepare(source, out, spacing=2, intensity="hu")
    assert order == ["b", "c", "a"]


def test_slurms_grant_is_honoured(monkeypatch):
    monkeypatch.setattr("dask.system.CPU_COUNT", 64)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert Resources().team(100).processes == 4
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1500")
    assert (resources.usable_memory() < 1500 * 2**20, Resources().team(100)) == (True, resources.WorkerCounts(2, 2, 0))


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("20m", 1200), ("20 min", 1200), ("2h", 7200), (0.5, 0.5)])
def test_time_limits(text, seconds):
    assert Resources.parse("cpu", None, None, None, text).time_limit == seconds


@pytest.mark.parametrize("text", ["", "soon", "0", "-3s", "1:30", "nan"])
def test_bad_time_limits(text):
    with pytest.raises(UsageError, match="--time-limit"):
        Resources.parse("cpu", None, None, None, text)


def test_quick_items_go_in_groups_and_one_that_fails_takes_no_other_with_it():
    def work(number):
        if number == 40:
            os.kill(os.getpid(), 9)
        return 1 / (number - 70), distributed.get_worker().get_current_task()

    with Runner(Resources(workers=2), Display(False)) as runner:
        results = list(runner.map(work, range(100)))
    assert sorted(number for number, _ in results) == list(range(100))
    assert {n: type(r).__name__ for n, r in results if type(r) is not tuple} == {
        40: "WorkerDied",
        70: "ZeroDivisionError",
    }
    assert all(r[0] == 1 / (n - 70) for n, r in results if type(r) is tuple)
    assert len({r[1] for _, r in results if type(r) is tuple}) < 90
