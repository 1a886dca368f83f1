"""Several workers on one GPU, and what an error on it costs."""

import errno
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from ctprep import jobs, kernels
from ctprep.engine.gpu.memory import Reservation
from ctprep.engine.hardware import Hardware
from ctprep.engine.task import InProcess, TaskSettings
from ctprep.jobs.executors.local_cluster import local_cluster
from ctprep.jobs.executors.resources import Resources
from ctprep.kernels.backend.device import get_device, is_gpu_error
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
    assert devices(cohort).count("cpu") == 1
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


def test_a_forked_child_does_not_keep_its_parents_part():
    first, second, (reader, writer) = Reservation(1), Reservation(1), os.pipe()
    first.take(first.budget)
    with subprocess.Popen(["cat"], stdin=reader, pass_fds=[first._file]):
        first.give_back()
        waiter = threading.Thread(target=second.take, args=[second.budget])
        waiter.start()
        waiter.join(20)
        is_stuck = waiter.is_alive()
        os.close(writer)
    waiter.join()
    second.give_back()
    os.close(reader)
    assert not is_stuck


def run_on_gpu(peak_bytes):
    def work(hardware):
        hardware.admit(peak_bytes, "it")
        return hardware.uses_gpu

    task = InProcess(TaskSettings(workers_per_gpu=1), lambda _: None)
    return task.run(work, Hardware("cuda")), task.had_context


def test_a_case_that_is_too_large_for_the_card_runs_on_the_cpu():
    assert (run_on_gpu(10**9), run_on_gpu(10**13)) == ((True, True), (False, True))


def test_a_temporary_folder_without_locks_does_not_stop_a_case(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.fcntl", refuse)
    assert run_on_gpu(10**9) == (True, True)


def test_a_worker_that_the_card_turns_away_uses_the_cpu_and_is_not_replaced(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in.cuda, "is_taken", True)
    monkeypatch.setattr("ctprep.engine.task._own", threading.local())
    assert run_on_gpu(10**9) == (False, False)


def test_no_more_workers_start_than_the_card_has_room_for(monkeypatch):
    monkeypatch.setattr("ctprep.jobs.executors.resources.count_gpus", lambda: 1)
    monkeypatch.setattr("ctprep.jobs.executors.resources.card_bytes", lambda: 16 * 10**9)
    assert [Resources("cuda", workers=n).team(100).processes for n in (4, 64)] == [4, 10]


def test_errors_met_while_compiling_for_a_broken_or_full_card_are_the_gpus():
    from ctprep.kernels.backend import ptx

    assert is_gpu_error(ptx.cuda.cudadrv.driver.CudaAPIError(2, "out of memory"))
    assert not is_gpu_error(RuntimeError())


def test_a_kernel_runs_on_the_card_that_holds_its_array(stand_in):
    with stand_in.cuda.Device(1):
        image = stand_in.asarray(np.ones((2, 2, 2), np.int16))
    assert kernels.map_intensity(image, [(0, 0), (2, 1)]).device.id == 1


def test_a_launch_refuses_an_array_with_strides():
    from ctprep.kernels.backend.cuda import flatten

    with pytest.raises(ValueError, match="contiguous"):
        flatten(get_device("cuda").xp.zeros((4, 4))[:, ::2], [])
