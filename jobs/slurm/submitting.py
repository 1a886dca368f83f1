"""`submit`: write the scripts for a batch command, and hand them to Slurm."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ...engine.policy.custom import forget_failures
from ...engine.results_folder import ResultsFolder
from ...storage.errors import UsageError
from ...storage.output_folder import claim
from ..driver import Request
from ..executors.resources import Resources
from ..results.cohort import RUN_FILE, write_run
from ..results.slurm_state import ARRAYS, STEPS, Chain
from .steps import intercepting

MAX_NODES = 10_000
_CPUS_PER_GPU = 8
_MEMORY_PER_CPU = "2G"


@dataclass(frozen=True)
class Allocation:
    """What each task asks of Slurm."""

    nodes: int = 1
    partition: str | None = None
    account: str | None = None
    time: str | None = None
    gpus: int = 0
    cpus: int | None = None
    mem: str | None = None
    sbatch: Sequence[str] = ()

    def directives(self, step: str) -> Iterator[str]:
        if not 1 <= self.nodes <= MAX_NODES or self.gpus < 0 or (self.cpus is not None and self.cpus < 1):
            raise UsageError(f"--nodes must be 1 to {MAX_NODES:,}, --cpus at least 1, and --gpus at least 0.")
        cpus = self.cpus or self.gpus * _CPUS_PER_GPU
        memory = self.mem and re.sub(r"(?i)(?<=[KMGT])i?B$", "", self.mem.replace(" ", ""))
        named = {"partition": self.partition, "account": self.account, "time": self.time, "cpus-per-task": cpus}
        named |= {"mem": memory or (None if cpus else "0"), "mem-per-cpu": cpus and not memory and _MEMORY_PER_CPU}
        if step in ARRAYS:
            named |= {"array": f"0-{self.nodes - 1}", "gres": self.gpus and f"gpu:{self.gpus}"}
        yield from (f"--job-name=ctprep-{step}", "--nodes=1", "--ntasks=1", "--requeue", "--open-mode=append")
        yield from () if cpus else ("--exclusive",)
        for option in (*(f"--{name}={value}" for name, value in named.items() if value), *self.sbatch):
            if not re.fullmatch(r"--[\w-]+(=[^\s\"'\\#]+)?", option):
                raise UsageError(f"{option!r} cannot go into a script. Write it as --name=value, without spaces.")
            yield option


@dataclass(frozen=True)
class Submission:
    job: str
    root: Path
    partitions: int
    scripts: dict[str, str]

    def command(self, step: str, after: str | None) -> list[str]:
        """A single step follows its array however that ended, and reports what is missing."""
        logs = self.root / "slurm"
        log = f"{str(logs).replace('%', '%%')}/{step}{'-%a' if step in ARRAYS else ''}.log"
        order = [f"--dependency=after{'ok' if step in ARRAYS else 'any'}:{after}", "--kill-on-invalid-dep=yes"]
        return ["sbatch", "--parsable", f"--output={log}", *(order if after else ()), str(logs / f"{step}.sh")]

    def describe(self) -> Iterator[str]:
        previous = None
        for step, script in self.scripts.items():
            yield f"# {shlex.join(self.command(step, previous))}"
            yield from (*script.splitlines(), "")
            previous = f"<{step}>"

    def send(self) -> dict[str, str]:
        """Submit every step or none, and return their job IDs."""
        if not shutil.which("sbatch"):
            raise UsageError("sbatch is not on the PATH. Submit from a Slurm login node, or give --dry-run.")
        chain, jobs = Chain(self.root), {}
        chain.refuse_if_alive()
        with claim(self.root, self.job):
            chain.forget()
            forget_failures(ResultsFolder(self.root))
            chain.remember(submitted=time.time(), partitions=self.partitions)
            if not (self.root / RUN_FILE).exists():
                write_run(self.root, {"job": self.job, "options": {}, "notes": [], "records": {}, "seconds": 0}, ())
            (self.root / "slurm").mkdir(exist_ok=True)
            try:
                for step, script in self.scripts.items():
                    (self.root / "slurm" / f"{step}.sh").write_bytes(os.fsencode(script))
                    command = self.command(step, next(reversed(jobs.values()), None))
                    jobs[step] = _ask(command if jobs else [command[0], "--hold", *command[1:]]).partition(";")[0]
                chain.remember(jobs=jobs)
            except BaseException:
                subprocess.run(["scancel", *jobs.values()], capture_output=True) if jobs else None
                chain.forget()
                raise
        _ask(["scontrol", "release", next(iter(jobs.values()))])
        return jobs


class _Found(BaseException):
    pass


def draft(words: Sequence[str], call: Callable[[], object], allocation: Allocation) -> Submission:
    """`call` runs the command line `words`. It is stopped once its options have been checked."""

    def stop(request: Request, root: Path, resources: Resources, _: object) -> NoReturn:
        raise _Found(request, root, resources)

    request, root, resources = _intercept(stop, call)
    if resources.scheduler:
        raise UsageError("On Slurm each task starts its own workers. Drop --scheduler.")
    if resources.device == "cuda" and not allocation.gpus and not any("gpu" in o.casefold() for o in allocation.sbatch):
        raise UsageError("--device cuda needs GPUs from Slurm. Add --gpus.")
    if "\\" in str(root):
        raise UsageError(f"Slurm cannot write logs under {root}, which has a backslash. Choose another folder.")
    for path in filter(None, request.inputs.values()):
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist. Check the path.")
    steps = [step for step in STEPS if request.surveys or step not in ("profile", "freeze")]
    return Submission(request.job, root, allocation.nodes, {s: _script(s, words, allocation) for s in steps})


def _intercept(stop: Callable[..., NoReturn], call: Callable[[], object]) -> tuple[Request, Path, Resources]:
    with intercepting(stop, elsewhere=True):
        try:
            call()
        except _Found as found:
            return found.args
    raise UsageError("Only a batch command can be submitted.")


def _script(step: str, words: Sequence[str], allocation: Allocation) -> str:
    command = [sys.executable, "-m", "ctprep.jobs.cli", "step", step, *words]
    directives = (f"#SBATCH {option}" for option in allocation.directives(step))
    lines = ["#!/bin/sh", *directives, f"cd {shlex.quote(os.getcwd())} || exit 1", f"exec {shlex.join(command)}"]
    return "\n".join(lines) + "\n"


def _ask(command: list[str]) -> str:
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise UsageError(f"Slurm refused the job. {answer.stderr.strip()}")
    return answer.stdout.strip()
