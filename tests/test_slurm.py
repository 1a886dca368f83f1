"""`submit`, on a real Slurm that these tests start on loopback with a key of its own."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from ctprep import jobs
from helpers import add_case, contents, ctprep, faulty, prepare, reserved_port, session, table, wait_for

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000 Gres=gpu:1
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def slurm_says(*command):
    """None if it gave no answer, which is not the same as an empty one."""
    result = subprocess.run(command, capture_output=True, text=True)
    return None if result.returncode else result.stdout.strip()


def drained():
    wait_for(lambda: slurm_says("squeue", "-h") == "", 300)


@pytest.fixture
def slurm(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    if not os.environ.get("CI") and not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "sbatch"))):
        pytest.skip("Slurm is not installed")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, ExitStack() as stack:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        for part in ("state", "spool"):
            (folder / part).mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        ports = [stack.enter_context(reserved_port()) for _ in range(2)]
        facts = {"host": host, "ports": ports, "user": getpass.getuser(), "folder": folder}
        (folder / "slurm.conf").write_text(CONFIG.format(**facts))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munged = ["munged", "-F", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())]
        stack.enter_context(session(munged))
        wait_for((folder / "munge.socket").exists)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(session([daemon, "-D"]))
        wait_for(lambda: slurm_says("sinfo", "-h", "-o", "%t") == "idle", 120)
        yield
        slurm_says("scancel", "--partition=main")
        drained()  # jobs are not of the daemons' sessions, and would outlive them


def test_a_pre_empted_chain_gives_the_local_result_under_awkward_paths(slurm, tmp_path):
    source, out = tmp_path / """it's "in" $(touch x); `y`""", tmp_path / """o'ut "%j" #1 ü"""
    for n in range(8):
        add_case(source, f"c{n}", seed=n)
    add_case(source, "bad")[0].write_bytes(b"")
    local = prepare(source, tmp_path / "local", task="abdomen")
    words = ("submit", "--nodes", 2, "--cpus", 1, "--mem", "1500MB", "--time", "0:10:00", "--partition", "main")
    words += ("--account", "lab", "prepare", source.name, out, "--task", "abdomen")
    result = ctprep(*words, cwd=tmp_path, env=faulty(tmp_path, STALLED_STEP="ctprep-partitions"))
    assert result.returncode == 0, result.stderr
    for rival in (words, ("prepare", source, out)):
        assert "Slurm is still working" in ctprep(*rival, cwd=tmp_path).stderr
    assert "Slurm step finalise: 1 pending" in ctprep("status", out).stdout

    wait_for(lambda: list(out.glob(".progress/partitions-0")), 300)
    task = wait_for(lambda: slurm_says("squeue", "-h", "-r", "-n", "ctprep-partitions", "-o", "%F")).split()[0] + "_0"
    subprocess.run(["scontrol", "requeue", task], check=True)
    assert 0 < len(jobs.open_cohort(out)) < 8
    wait_for(lambda: slurm_says("squeue", "-h", "-j", task, "-o", "%T") == "PENDING")
    time.sleep(2)  # Slurm kills a job that starts again within the second of its requeue
    subprocess.run(["scontrol", "update", f"JobId={task}", "StartTime=now"], check=True)
    drained()

    logs = {log.name: log.read_text() for log in out.glob("slurm/*.log")}
    assert table(out / "cases.csv") == table(local.path / "cases.csv"), logs
    assert contents(out) == contents(local.path)
    assert "REQUEUE" in logs["partitions-0.log"]
    assert "8 complete, 1 quarantined." in logs["finalise.log"]
    assert {path.name for path in out.iterdir()} == {"slurm", *(path.name for path in local.path.iterdir())}
    assert not (tmp_path / "x").exists()


def test_a_refused_job_leaves_nothing_queued_and_a_replay_runs_with_a_gpu_granted(slurm, source, out, tmp_path):
    add_case(source, "c")
    prepare(source, out)
    words = ("--cpus", 2, "replay", out, tmp_path / "again")
    refused = ctprep("submit", "--gpus", 9, *words)
    assert (refused.returncode, "Slurm refused" in refused.stderr) == (2, True)
    drained()
    assert ctprep("submit", "--gpus", 1, *words).returncode == 0
    drained()
    assert contents(tmp_path / "again") == contents(out)


def test_a_dry_run_prints_the_chain_and_writes_nothing(source, out):
    add_case(source, "c")
    words = ("--nodes", 16, "--gpus", 4, "--sbatch", "--qos=long", "prepare", source, out, "--device", "cuda")
    scripts = ctprep("submit", "--dry-run", *words).stdout.split("#!/bin/sh")[1:]
    assert ["--gres=gpu:4" in script and "--array=0-15" in script for script in scripts] == [0, 1, 0, 1, 0]
    assert all("#SBATCH --qos=long" in script and "--cpus-per-task=32" in script for script in scripts)
    assert not out.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("status", "out"), "not a batch command"),
        (("prepare", "in", "out", "--task", "knee"), "not a valid task"),
        (("prepare", "nowhere", "out"), "does not exist"),
        (("prepare", "in", "out", "--device", "cuda"), "Add --gpus"),
        (("--account", "a\nrm x", "prepare", "in", "out"), "cannot go into a script"),
    ],
)
def test_mistakes_show_before_anything_is_queued(source, out, words, message):
    result = ctprep("submit", *words, cwd=source.parent)
    assert (result.returncode, message in result.stderr, out.exists()) == (2, True, False)
