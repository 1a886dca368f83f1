"""How one case ended, and the stages that it went through on the way."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..storage.cases import Case
from ..storage.errors import CaseError
from .policy.guard import Choice
from .records import RunRecord, State


@dataclass(frozen=True)
class Outcome:
    """How one case ended: its row of cases.csv, and its entry in run.json."""

    case: str
    """The case's name."""
    state: State
    """One of "complete_agent", "complete_fallback", "quarantined", "failed_system" and "pending"."""
    reason: str = ""
    """What went wrong, if anything did."""
    remedy: str = ""
    """What to do about it."""
    split: str = "train"
    """Whether it is for "train", "val" or "test"."""
    notes: list[str] = field(default_factory=list)
    """Every remark made while the case ran, routine or not."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The job's own cells in cases.csv."""
    run: dict[str, Any] = field(default_factory=dict)
    """State changes, policy calls and seconds for each stage."""
    resumed: bool = False
    """Whether the result was kept from an earlier run."""
    seal: str = ""
    """The digest of a complete case's last record."""
    patient: str = ""
    """The name of the first case of the same patient, if there are several."""
    review: list[str] = field(default_factory=list)
    """What a person should check in a complete case."""
    attempt: State | None = None
    """If this is an earlier result that a newer attempt did not replace: how that attempt ended. `reason` says why."""
    voxels: str = ""
    """A digest of the source scan's voxels, where the job takes one."""
    same_scan: str = ""
    """The first case of an earlier patient who has a copy of one of this patient's scans. They share a fold."""

    @staticmethod
    def of(record: RunRecord, seal: str, resumed: bool = False) -> "Outcome":
        """The outcome of a complete case, from its run record.

        Args:
            record: The last of its records.
            seal: That record's digest.
            resumed: Whether the result was kept from an earlier run.
        """
        return Outcome(**record.model_dump(exclude=set(record.details)), resumed=resumed, seal=seal)

    @property
    def routine_notes(self) -> list[str]:
        """The notes that need no action: those that are not in `review`."""
        return [note for note in self.notes if note not in self.review]

    @property
    def findings(self) -> list[str]:
        """Everything for the `review` column: the doubts on the input, then what the job itself found."""
        return [*self.review, *filter(None, [self.columns.get("review")])]

    @property
    def is_complete(self) -> bool:
        """Whether a verified result is stored."""
        return self.state.startswith("complete")

    @property
    def latest(self) -> State:
        """How the latest attempt at the case ended, even if an earlier result was kept."""
        return self.attempt or self.state


@dataclass
class Trail:
    """The stages, choices and failures of one case so far."""

    transitions: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    tried: list[Choice] = field(default_factory=list)
    failures: list[CaseError] = field(default_factory=list)
    audit: dict[str, str] = field(default_factory=dict)
    fell_back: bool = False

    @property
    def state(self) -> State:
        return "complete_fallback" if self.fell_back else "complete_agent"

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Record that a stage began, and add the block's time to it."""
        self.transitions.append(name)
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start, 4)

    def record(self, state: State) -> dict[str, Any]:
        calls = self.transitions.count("policy")
        return {"transitions": [*self.transitions, state], "policy_calls": calls, "seconds": self.seconds}


def quarantined(case: Case, error: CaseError, trail: Trail | None = None) -> Outcome:
    """The outcome of a case whose input cannot be used."""
    run = {**(trail or Trail()).record("quarantined"), "category": error.category}
    return Outcome(case.name, "quarantined", error.reason, error.remedy, case.split, run=run)


def crashed(case: Case, error: Exception, trail: Trail) -> Outcome:
    """The outcome of an unexpected exception, with the stages reached and the traceback."""
    return failed(case, error, {**trail.record("failed_system"), "traceback": traceback.format_tb(error.__traceback__)})


def failed(case: Case, error: BaseException, run: dict[str, Any] | None = None) -> Outcome:
    """The outcome of a software or I/O failure. A path in the error is left out: it may name a patient."""
    reason = f"{type(error).__name__}: {error}"
    remedy = "Run the same command again. If the failure repeats, report it with this case's entry in run.json."
    if isinstance(error, MemoryError):
        reason, remedy = "out of memory", "Set a --memory-limit or use fewer --workers, and run the command again."
    elif isinstance(error, OSError) and error.strerror:
        reason, remedy = f"I/O error: {error.strerror}", "Check the disk and its free space, and run the command again."
    elif isinstance(error, TimeoutError):
        reason, remedy = str(error), "Check that its files can be read, or raise --time-limit; then run it again."
    return Outcome(case.name, "failed_system", reason, remedy, case.split, run=run or {})
