"""`replay`: carry out a finished run's frozen decisions again, in another folder."""

import csv
from itertools import takewhile
from pathlib import Path
from typing import Any

from ... import jobs
from ...storage.errors import UsageError
from ..driver import ORIGINAL
from .cohort import SOURCES_FILE, Cohort


def replay(out: str | Path, new_out: str | Path, *, input: str | Path | None = None, **resources: Any) -> Cohort:
    """Make the complete cases of `out` again in `new_out`, asking no policy.

    A case whose input or plan has changed is quarantined before it is executed, and one whose result means
    something else, after. `input` says where the input has moved. The other keywords are those of every batch job:
    `device`, `workers`, `memory_limit`, `time_limit`, `scheduler` and `progress`.

    >>> again = replay("prepared", "replayed")
    """
    original = Cohort(out)
    if Path(new_out).resolve() == original.path.resolve():
        raise UsageError("A replay needs a folder of its own. Choose another NEW_OUT.")
    if not len(original):
        raise UsageError(f"{original.path} has no complete case to replay. See its cases.csv.")
    inputs = recorded_inputs(original.path)
    if input is not None:
        if len(inputs) > 1:
            raise UsageError(f"This run had several inputs. Correct the first rows of {original.path / SOURCES_FILE}.")
        inputs = {next(iter(inputs), "input"): input}
    elif not inputs:
        raise UsageError(f"{original.path / SOURCES_FILE} is missing, so the input is unknown. Name it with --input.")
    token = ORIGINAL.set(original)
    try:
        return getattr(jobs, original.job)(**inputs, out=new_out, **original.options, **resources)
    finally:
        ORIGINAL.reset(token)


def recorded_inputs(root: Path) -> dict[str, Any]:
    """The rows before the first case's."""
    try:
        with (root / SOURCES_FILE).open(newline="", encoding="utf-8-sig") as file:
            return {row["scan"]: row["file"] for row in takewhile(lambda row: not row["case"], csv.DictReader(file))}
    except FileNotFoundError:
        return {}
    except (KeyError, UnicodeError, csv.Error):
        raise UsageError(f"{root / SOURCES_FILE} is not as ctprep wrote it. Remove it, and give --input.") from None
