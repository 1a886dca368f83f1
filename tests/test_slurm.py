"""`submit`, on a real Slurm that these tests start on loopback with a key of its own."""

import getpass
import importlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import plug_in
import pytest
from ctprep import jobs
from ctprep.jobs.results.summary import on_slurm
from ctprep.jobs.slurm import submitting
from ctprep.jobs.slurm.steps import run_step
from helpers import add_case, contents, ctprep, faulty, prepare, reserved_port, scan, session, table, wait_for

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
MaxArraySize=5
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


def test_a_refused_job_leaves_nothing_queued_and_a_plug_in_runs_and_replays(slurm, source, out, tmp_path, monkeypatch):
    """All of it with variables that would hide the jobs from squeue, or limit their memory and cores."""
    add_case(source, "c")
    monkeypatch.setenv("PYTHONPATH", plug_in.install(tmp_path / "site")["PYTHONPATH"])
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr("ctprep.jobs.spec._added", {})
    jobs.add_job("threshold", importlib.import_module("threshold_job").ThresholdJob)
    spec = jobs.specify("threshold", source, out, above=300)
    with pytest.raises(jobs.UsageError, match="Slurm refused the job"):
        jobs.submit(spec, gpus=9, cpus=2)
    with pytest.raises(jobs.UsageError, match="MaxArraySize"):
        jobs.submit(spec, nodes=6, cpus=2)
    drained()
    with monkeypatch.context() as patch:
        for name, value in {"SQUEUE_STATES": "failed", "SLURM_MEM_PER_NODE": "1", "SBATCH_PARTITION": "none"}.items():
            patch.setenv(name, value)
        submission = jobs.submit(spec, cpus=2, partition="main", sbatch=["--mem=1500M"])
        assert list(submission.jobs) == ["index", "partitions", "finalise"]
        with pytest.raises(jobs.UsageError, match="Slurm is still working"):
            jobs.submit(spec)
    drained()
    assert jobs.open_cohort(out)["c"].mask("dense").sum() == (scan()[0] > 300).sum()
    words = (
        "--gpus",
        1,
        "--cpus",
        2,
        "--sbatch=--mem-per-gpu=1500M",
        "replay",
        out,
        tmp_path / "again",
        "--device",
        "cpu",
    )
    assert ctprep("submit", *words).returncode == 0
    drained()
    assert contents(tmp_path / "again") == contents(out)
    assert "voxels are dense" in (tmp_path / "again/slurm/finalise.log").read_text()


def test_every_command_goes_to_the_cluster_that_took_the_first_job(source, out, tmp_path, monkeypatch):
    """Several clusters need Slurm's database, so its commands are stood in for."""
    (tools := tmp_path / "bin").mkdir()
    answers = {"sbatch": "$$;east", "scontrol": "", "squeue": "CLUSTER: east\n$(cat $0.job) PENDING"}
    for name, answer in answers.items():
        (tools / name).write_text(f'#!/bin/sh\necho "{name} $SLURM_CLUSTERS $*" >> {tools}/calls\necho "{answer}"\n')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_CLUSTERS", "inherited")
    submission = jobs.submit(jobs.specify("liver", source, out), sbatch=["--clusters=west,east"])
    (tools / "squeue.job").write_text(submission.jobs["index"])
    with pytest.raises(jobs.UsageError, match=f"scancel --clusters=east {submission.jobs['index']} "):
        jobs.liver(source, out)
    calls = (tools / "calls").read_text()
    last = [(line.split()[0], line.rpartition("--clusters=")[2].split()[0]) for line in calls.splitlines()]
    assert last == [("sbatch", "west,east"), *[("sbatch", "east")] * 2, ("scontrol", "east"), ("squeue", "east")]
    assert "inherited" not in calls


@pytest.mark.parametrize("cpus", [None, 4])
@pytest.mark.parametrize("own", ["--mem=8G", "--mem-per-cpu=1G", "--mem-per-gpu=8G"])
def test_a_users_own_memory_option_replaces_ours(source, out, cpus, own):
    scripts = jobs.submit(jobs.specify("liver", source, out), cpus=cpus, sbatch=[own], dry_run=True).scripts
    assert [re.findall(r"--mem\S*", script) for script in scripts.values()] == [[own]] * 3


@pytest.mark.parametrize("kind", ["prepare", "liver", "plan", "register", "evaluate"])
def test_the_steps_of_every_kind_give_the_local_result(inline, source, tmp_path, monkeypatch, kind):
    """Each step runs in this process, from nothing but the files that the one before it left."""
    monkeypatch.setattr(submitting, "_require", lambda *_, **__: "1")
    monkeypatch.setattr(shutil, "which", lambda name: name == "sbatch")
    for n in range(2):
        add_case(source, f"c{n}", seed=n)
    paths, options = [source], {"labels": "liver=1,tumor=3", "review": False} if kind in ("liver", "plan") else {}
    if kind == "plan":
        paths, options = [jobs.liver(source, tmp_path / "measured", progress=False, **options).path], {}
    if kind == "register":
        paths = [source / "imagesTr/c0.nii.gz", source / "imagesTr"]
    if kind == "evaluate":
        paths = [source, source / "labelsTr"]
    local = jobs.run(jobs.specify(kind, *paths, tmp_path / "local", device="cpu", **options), progress=False)
    submission = jobs.submit(jobs.specify(kind, *paths, tmp_path / "out", device="cpu", **options), nodes=3)
    for step in submission.scripts:
        for number in range(3 if step in ("profile", "partitions") else 1):
            monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(number))
            run_step(step, submission.out)
    assert len(local) and contents(submission.out) == contents(local.path)
    for file in {*local.path.glob("*.csv"), *local.path.glob("transforms/*")}:
        assert (submission.out / file.relative_to(local.path)).read_bytes() == file.read_bytes()


@pytest.mark.parametrize(("lost", "message"), [("index", "did not finish"), ("profile", "1 cases were not surveyed")])
def test_a_step_that_was_killed_is_reported_by_the_next(inline, source, out, monkeypatch, lost, message):
    monkeypatch.setattr(submitting, "_require", lambda *_, **__: "1")
    monkeypatch.setattr(shutil, "which", lambda name: name == "sbatch")
    add_case(source, "c")
    jobs.submit(jobs.specify("prepare", source, out))
    if lost != "index":
        run_step("index", out)
    with pytest.raises(InterruptedError, match=message):
        run_step("freeze", out)
    assert message in "".join(on_slurm(jobs.open_cohort(out)))
    assert str(source) not in "".join(file.read_text() for file in out.glob(".steps/*"))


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
        (("--mem", "4G", "--sbatch=--mem-per-cpu=1G", "prepare", "in", "out"), "only one of"),
        (("--account", "a\nrm x", "prepare", "in", "out"), "cannot go into a script"),
    ],
)
def test_mistakes_show_before_anything_is_queued(source, out, words, message):
    result = ctprep("submit", *words, cwd=source.parent)
    assert (result.returncode, message in result.stderr, out.exists()) == (2, True, False)
