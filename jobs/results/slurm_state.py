"""A Slurm submission in progress: what its steps keep in the output folder, and what Slurm says of them."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...storage.cache import DiskCache
from ...storage.errors import UsageError
from ...storage.files import read_json, write_json

ARRAYS = ("profile", "partitions")
STEPS = ("index", "profile", "freeze", "partitions", "finalise")
_ANSWER_SECONDS = 60
_OVERRIDES = ("SLURM_", "SQUEUE_", "SCANCEL_", "SCONTROL_", "SBATCH_ARRAY_INX", "SBATCH_WAIT")
_WAYS_TO_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")


def ask_slurm(program: str, *words: str, cluster: str = "") -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands, without the inherited variables that would change it or the jobs it starts."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_OVERRIDES) or k in _WAYS_TO_SLURM}
    command = [program, *[f"--clusters={cluster}"] * bool(cluster), *words]
    seconds = _ANSWER_SECONDS if program == "squeue" else None
    return subprocess.run(command, capture_output=True, text=True, env=kept, timeout=seconds)


@dataclass(frozen=True)
class Chain:
    """The Slurm jobs that work on one output folder, one after another."""

    root: Path

    @property
    def folder(self) -> Path:
        """Private to its owner, and gone when the last step ends: it holds the paths of the input."""
        return self.root / ".steps"

    @property
    def facts(self) -> dict[str, Any]:
        """The job, the time of submission, the cluster and each step's job ID. Empty if nothing is submitted."""
        try:
            return read_json(self.folder / "chain.json")
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return {}

    def remember(self, **facts: Any) -> None:
        self.folder.mkdir(0o700, exist_ok=True)
        write_json(self.folder / "chain.json", self.facts | facts)

    def fail(self, error: str) -> None:
        """Keep only the reason, for `status`."""
        facts = {name: fact for name, fact in self.facts.items() if name != "spec"}
        self.forget()
        self.remember(**facts, error=error)

    def forget(self) -> None:
        for folder in (self.root / ".progress", self.folder):
            shutil.rmtree(folder, ignore_errors=True)

    def journal(self, step: str, number: int) -> DiskCache:
        """Each partition appends its outcomes to a file of its own."""
        return DiskCache(self.root / ".progress" / f"{step}-{number}")

    def outcomes(self, step: str) -> Iterator[dict[str, Any]]:
        for path in sorted((self.root / ".progress").glob(f"{step}-*")):
            yield from DiskCache(path).values()

    def queue(self) -> dict[str, list[str]]:
        """For each step that Slurm still holds, the state of each of its tasks."""
        steps = {job: step for step, job in self.facts.get("jobs", {}).items()}
        if not steps or not shutil.which("squeue"):
            return {}
        words = ["--noheader", "--array", "--all", "--format=%F %T", f"--jobs={','.join(steps)}"]
        try:
            answer = ask_slurm("squeue", *words, cluster=self.facts.get("cluster", ""))
        except subprocess.TimeoutExpired:
            raise UsageError("Slurm does not answer, and may still be working on this folder. Try again.") from None
        if answer.returncode and "Invalid job id" not in answer.stderr:
            raise UsageError(f"Slurm may still be working on this folder, and squeue says: {answer.stderr.strip()}")
        states: dict[str, list[str]] = {}
        for job, _, state in (line.strip().partition(" ") for line in answer.stdout.splitlines()):
            if job in steps:  # another cluster's answer starts with its name
                states.setdefault(steps[job], []).append(state.casefold())
        return {step: states[step] for step in STEPS if step in states}

    def refuse_if_alive(self) -> None:
        if self.queue():
            cluster = self.facts.get("cluster")
            jobs = " ".join([*[f"--clusters={cluster}"] * bool(cluster), *self.facts["jobs"].values()])
            raise UsageError(f"Slurm is still working on {self.root}. Wait for it, or stop it with: scancel {jobs}")
