"""Several workers on one GPU, and what an error on it costs."""

import subprocess
import sys
import threading
import time

import pytest
from ctprep import jobs
from ctprep.engine.gpu.memory import Reservation
from ctprep.jobs.executors.local_cluster import local_cluster
from ctprep.jobs.executors.resources import Resources
from helpers import add_case, prepare


def devices(cohort):
    return [case.records["execution"]["device"] for case in cohort]


def test_a_cohort_runs_on_several_workers_with_no_numba_in_their_fork_server(source, out):
    for seed in range(6):
        add_case(source, f"c{seed}", seed=seed)
    assert devices(prepare(source, out, device="cuda", workers=3)) == ["cuda"] * 6
    code = "import sys, ctprep.jobs.executors.preload.cuda; assert 'cupy' in sys.modules and 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_workers_are_dealt_out_over_the_gpus(stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setattr("ctprep.jobs.executors.local_cluster.count_gpus", lambda: 2)
    monkeypatch.setattr("ctprep.jobs.executors.resources.count_gpus", lambda: 2)
    team = (resources := Resources("cuda", workers=5)).team(100)
    with local_cluster(resources, team) as cluster:
        first = sorted(nanny.env["CUDA_VISIBLE_DEVICES"][0] for nanny in cluster.workers.values())
    assert (first, team.workers_per_gpu) == (["4", "4", "4", "7", "7"], 3)


@pytest.mark.parametrize("fault", ["full", "illegal"])
def test_an_error_on_the_gpu_costs_a_retry(stand_in, source, out, fault):
    """The fault is planted once the first case is done. After a broken context, a new worker takes the GPU again."""
    for seed in range(8):
        add_case(source, f"c{seed}", seed=seed)
    events = []

    def listen(event):
        events.append(event)
        if isinstance(event, jobs.CaseFinished) and sum(isinstance(e, jobs.CaseFinished) for e in events) == 1:
            stand_in.cuda.plant(fault)

    cohort = prepare(source, out, device="cuda", workers=1, spacing=2, intensity="hu", progress=listen)
    assert len(cohort) == 8
    assert 1 <= devices(cohort).count("cpu") <= (1 if fault == "full" else 2)
    assert any("done again on the CPU" in getattr(event, "text", "") for event in events)


def test_processes_share_the_budget_and_a_dead_one_frees_its_part():
    code = "from ctprep.engine.gpu.memory import *; r = Reservation(4); r.take(r.budget * 2 // 3)"
    code += "; print(flush=True); input()"
    small, large, order = Reservation(4), Reservation(4), []
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        small.take(small.budget // 4)
        waiter = threading.Thread(target=lambda: (large.take(large.budget // 2), order.append("taken")))
        waiter.start()
        time.sleep(0.3)
        order.append("killed")
        other.kill()
    waiter.join(60)
    for reservation in (small, large):
        reservation.give_back()
    assert order == ["killed", "taken"]
