"""What the steps of one submission share, through the output folder."""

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


@dataclass(frozen=True)
class Chain:
    root: Path

    @property
    def folder(self) -> Path:
        """Private to its owner, and gone when the last step ends: it holds the paths of the input."""
        return self.root / ".steps"

    @property
    def facts(self) -> dict[str, Any]:
        """The time of submission, the number of partitions and each step's job ID; empty if nothing is submitted."""
        try:
            return read_json(self.folder / "chain.json")
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return {}

    def remember(self, **facts: Any) -> None:
        self.folder.mkdir(0o700, exist_ok=True)
        write_json(self.folder / "chain.json", self.facts | facts)

    def fail(self, error: str) -> None:
        """Keep only the reason, for `status`."""
        facts = self.facts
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
        command = ["squeue", "--noheader", "--array", "--format=%F %T", f"--jobs={','.join(steps)}"]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            raise UsageError("Slurm does not answer, and may still be working on this folder. Try again.") from None
        if answer.returncode and "Invalid job id" not in answer.stderr:
            raise UsageError(f"Slurm may still be working on this folder, and squeue says: {answer.stderr.strip()}")
        states: dict[str, list[str]] = {}
        for job, state in map(str.split, answer.stdout.splitlines()):
            states.setdefault(steps[job], []).append(state.casefold())
        return {step: states[step] for step in STEPS if step in states}

    def refuse_if_alive(self) -> None:
        if self.queue():
            jobs = " ".join(self.facts["jobs"].values())
            raise UsageError(f"Slurm is still working on {self.root}. Wait for it, or stop it with: scancel {jobs}")
