"""A reviewer's verdicts on whole cases, in `OUT/edits/verdicts.jsonl`. Lines are only added; the last counts."""

import fcntl
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ...storage.errors import UsageError
from ...storage.files import sync
from ...storage.zarr.versions import EDITS
from ..outcome import Outcome

VERDICTS_FILE = f"{EDITS}/verdicts.jsonl"

Verdict = Literal["accepted", "rejected"]


class VerdictRecord(BaseModel):
    case: str
    verdict: Verdict | None
    """None withdraws the earlier one."""
    seal: str = ""
    """Of the result that was reviewed."""
    time: str = ""

    def holds_for(self, outcome: Outcome) -> bool:
        """A rejection stands until it is withdrawn. An acceptance is only for the result that was seen.

        A result has no seal while a run may replace it, and is then not known to be that one.
        """
        is_known = bool(outcome.seal) or not outcome.is_complete
        return self.verdict != "accepted" or (is_known and outcome.seal == self.seal)


def read_verdicts(root: Path) -> dict[str, VerdictRecord]:
    """The standing verdict on each case that has one."""
    try:
        *lines, _ = (root / VERDICTS_FILE).read_bytes().split(b"\n")  # a crash may have cut the last one short
    except (FileNotFoundError, NotADirectoryError):
        return {}
    records = {}
    for number, line in enumerate(lines, 1):
        try:
            records |= {(record := VerdictRecord.model_validate_json(line)).case: record} if line.strip() else {}
        except ValidationError:
            raise UsageError(f"Line {number} of {root / VERDICTS_FILE} is no verdict. Mend or remove it.") from None
    return {case: record for case, record in records.items() if record.verdict}


def add_verdict(root: Path, case: str, verdict: Verdict | None, seal: str) -> None:
    """Record a verdict so that it survives a power cut."""
    record = VerdictRecord(case=case, verdict=verdict, seal=seal, time=datetime.now(UTC).isoformat(timespec="seconds"))
    (path := root / VERDICTS_FILE).parent.mkdir(exist_ok=True)
    with path.open("a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)
        file.write(record.model_dump_json().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    sync(path.parent)
    sync(root)
