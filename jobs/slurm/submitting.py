"""`submit`: write a script for each phase of a job, and hand them to Slurm."""

import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...engine.options import by_name, checked, takes
from ...storage.errors import UsageError
from ...storage.output_folder import claim
from ..arguments import SubmitArguments
from ..batch import Batch
from ..driver import start_afresh
from ..job import Job
from ..results.cohort import RUN_FILE, write_run
from ..results.slurm_state import ARRAYS, STEPS, Chain, ask_slurm
from ..spec import JobSpec, find_job

_CPUS_PER_GPU = 8
_MEMORY_PER_CPU = "2G"
_MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")


@dataclass(frozen=True)
class Submission:
    """A job that was handed to Slurm. `open_cohort(submission.out)` shows how far it has got."""

    out: Path
    """The output folder."""
    scripts: dict[str, str]
    """The text of each step's script."""
    jobs: dict[str, str] = field(default_factory=dict)
    """Each step's Slurm job ID. Empty after a dry run."""
    cluster: str = ""
    """Where Slurm placed the jobs, if it was given --clusters."""


@takes(SubmitArguments)
def submit(*spec: Any, **options: Any) -> Submission:
    """Queue a job on Slurm, as one Slurm job or array for each phase, and return at once. Submit it again to resume.

    >>> from ctprep.jobs import specify
    >>> submission = submit(specify("prepare", "scans", "prepared", task="abdomen"), nodes=16, gpus=4, dry_run=True)
    >>> list(submission.scripts)
    ['index', 'profile', 'freeze', 'partitions', 'finalise']
    """
    asked = checked(SubmitArguments, by_name(SubmitArguments, spec, options))
    if not isinstance(asked.spec, JobSpec):
        raise UsageError('submit takes a JobSpec, such as specify("prepare", "scans", "prepared").')
    if asked.gpus:  # they would stand idle under --device auto
        asked = replace(asked, spec=replace(asked.spec, arguments={"device": "cuda", **asked.spec.arguments}))
    job = find_job(asked.spec.job)(asked.spec)
    if job.resources.scheduler:
        raise UsageError("On Slurm each task starts its own workers. Drop --scheduler.")
    if job.resources.device == "cuda" and not asked.gpus and not any("gpu" in o.casefold() for o in asked.sbatch):
        raise UsageError("--device cuda needs GPUs from Slurm. Add --gpus.")
    if "\\" in str(job.out):
        raise UsageError(f"Slurm cannot write logs under {job.out}, which has a backslash. Choose another folder.")
    if missing := [path for path in job.inputs.values() if not os.path.exists(path)]:
        raise UsageError(f"{missing[0]} does not exist. Check the path.")
    if type(job).__module__ == "__main__" or "<locals>" in type(job).__qualname__:
        raise UsageError(f"Slurm's nodes cannot import {type(job).__name__}. Define it at the top of a module.")
    facts = {"spec": asked.spec.to_json(), "class": f"{type(job).__module__}:{type(job).__qualname__}"}
    steps = [step for step in STEPS if job.surveys or step not in ("profile", "freeze")]
    draft = Submission(job.out, {step: _script(step, job.out, asked) for step in steps})
    return draft if asked.dry_run else _send(draft, job, asked, facts)


def describe(submission: Submission) -> Iterator[str]:
    """Each step's sbatch command and script."""
    previous = None
    for step, script in submission.scripts.items():
        yield f"# sbatch {shlex.join(_sbatch_words(submission.out, step, previous))}"
        yield from (*script.splitlines(), "")
        previous = f"<{step}>"


def _directives(step: str, asked: SubmitArguments) -> list[str]:
    """The sbatch options of one step. The user's own come last, and replace ours where Slurm allows only one."""
    own = {option.partition("=")[0]: option for option in asked.sbatch}
    if sum(name in own for name in _MEMORY_OPTIONS) + bool(asked.mem) > 1:
        raise UsageError(f"Slurm takes only one of {', '.join(_MEMORY_OPTIONS)}. Drop the others.")
    dropped = [name for name in own if name.endswith("-per-gpu") and asked.gpus and step not in ARRAYS]
    names = own.keys() - dropped  # only the arrays get GPUs
    cpus = asked.cpus or asked.gpus * _CPUS_PER_GPU
    ours: dict[str, Any] = {"job-name": f"ctprep-{step}", "nodes": 1, "ntasks": 1, "open-mode": "append"}
    ours |= {"partition": asked.partition, "account": asked.account, "time": asked.time}
    ours |= {} if "--cpus-per-gpu" in names else {"cpus-per-task": cpus}
    if asked.mem:
        ours["mem"] = re.sub(r"(?i)(?<=[KMGT])i?B$", "", asked.mem.replace(" ", ""))
    elif names.isdisjoint(_MEMORY_OPTIONS):
        ours |= {"mem-per-cpu": _MEMORY_PER_CPU} if cpus else {"mem": "0"}
    if step in ARRAYS:
        ours |= {"array": f"0-{asked.nodes - 1}", "gres": asked.gpus and f"gpu:{asked.gpus}"}
    options = [f"--{name}={value}" for name, value in ours.items() if value and f"--{name}" not in names]
    options += ["--requeue", *["--exclusive"] * (not cpus), *(o for o in asked.sbatch if o.partition("=")[0] in names)]
    if wrong := [option for option in options if not re.fullmatch(r"--[\w-]+(=[^\s\"'\\#]+)?", option)]:
        raise UsageError(f"{wrong[0]!r} cannot go into a script. Write it as --name=value, without spaces.")
    return options


def _script(step: str, out: Path, asked: SubmitArguments) -> str:
    command = [sys.executable, "-m", "ctprep.jobs.cli", "step", step, str(out)]
    directives = (f"#SBATCH {option}" for option in _directives(step, asked))
    lines = ["#!/bin/sh", *directives, f"cd {shlex.quote(os.getcwd())} || exit 1", f"exec {shlex.join(command)}"]
    return "\n".join(lines) + "\n"


def _sbatch_words(out: Path, step: str, after: str | None) -> list[str]:
    """A single step follows its array however that ended, and reports what is missing."""
    log = f"{str(out / 'slurm').replace('%', '%%')}/{step}{'-%a' if step in ARRAYS else ''}.log"
    order = [f"--dependency=after{'ok' if step in ARRAYS else 'any'}:{after}", "--kill-on-invalid-dep=yes"]
    return ["--parsable", f"--output={log}", *(order if after else ["--hold"]), str(out / "slurm" / f"{step}.sh")]


def _send(draft: Submission, job: Job[Any], asked: SubmitArguments, facts: dict[str, str]) -> Submission:
    """Submit every step or none. The first is held until all are queued."""
    if not shutil.which("sbatch"):
        raise UsageError("sbatch is not on the PATH. Submit from a Slurm login node, or give --dry-run.")
    chain, jobs, cluster = Chain(job.out), {}, ""
    chain.refuse_if_alive()
    try:
        with claim(job.out, job.spec.job):
            start_afresh(Batch(job, is_remote=True))
            if not (job.out / RUN_FILE).exists():
                write_run(job.out, {"job": job.spec.job, "options": {}, "notes": [], "records": {}, "seconds": 0}, ())
            (job.out / "slurm").mkdir(exist_ok=True)
            for step, script in draft.scripts.items():
                (job.out / "slurm" / f"{step}.sh").write_bytes(os.fsencode(script))
                # On the command line too, where they win over SBATCH_* variables. All steps go to the first's cluster.
                words = [*_directives(step, asked), *[f"--clusters={cluster}"] * bool(cluster)]
                words += _sbatch_words(job.out, step, next(reversed(jobs.values()), None))
                jobs[step], _, cluster = _require("sbatch", *words).partition(";")
            chain.remember(**facts, submitted=time.time(), partitions=asked.nodes, jobs=jobs, cluster=cluster)
        _require("scontrol", "release", jobs["index"], cluster=cluster)
    except BaseException:
        if jobs:
            ask_slurm("scancel", *jobs.values(), cluster=cluster)
            chain.forget()
        raise
    return replace(draft, jobs=jobs, cluster=cluster)


def _require(program: str, *words: str, cluster: str = "") -> str:
    answer = ask_slurm(program, *words, cluster=cluster)
    if "Invalid job array specification" in answer.stderr:
        remedy = "Lower --nodes to at most the MaxArraySize that 'scontrol show config' gives; all cases are still run."
        raise UsageError(f"Slurm refused an array of this many tasks. {remedy}")
    if answer.returncode:
        raise UsageError(f"Slurm refused the job. {answer.stderr.strip()}")
    return answer.stdout.strip().rpartition("\n")[2]
