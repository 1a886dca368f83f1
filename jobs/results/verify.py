"""`verify`: check stored cases against their records. Nothing is written."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...engine.records import seal_of, unlink
from ...engine.results_folder import ResultsFolder
from ...storage.errors import UsageError
from ..executors.resources import usable_cores
from ..progress import Display
from .cohort import Cohort, StoredCase
from .summary import kind_of

if TYPE_CHECKING:
    from ..job import Job


def verify(out: str | Path, *, progress: bool = True) -> dict[str, str]:
    """Read every stored byte of `out`. Returns what is wrong with each case that is not as it was verified.

    Args:
        out: The output folder of any job.
        progress: Whether to show progress on standard error.

    >>> assert not verify("prepared")
    """
    cohort = Cohort(out)
    findings = {}
    with Display(progress).progress("Verifying", len(cohort)) as advance, ThreadPoolExecutor(usable_cores()) as pool:
        for case, finding in zip(cohort, pool.map(partial(_check, kind_of(cohort)), cohort), strict=True):
            findings |= {case.name: finding} if finding else {}
            advance()
    known = {outcome.case for outcome in cohort.outcomes if outcome.is_complete or outcome.state == "pending"}
    strangers = sorted(set(ResultsFolder(cohort.path).stored_cases()) - known)
    return findings | dict.fromkeys(strangers, "it is stored, but is not a complete case of this run")


def check_records(case: StoredCase) -> str | None:
    try:
        records = case.store.records
    except (OSError, ValueError, LookupError, TypeError):
        return "its records are missing or unreadable" if case.path.exists() else "its store is missing"
    try:
        unlink(records)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return str(error) if isinstance(error, ValueError) else "its records have been changed"
    return None if case.seal in ("", seal_of(records)) else "its records are not the ones that this run wrote"


def _check(job: "type[Job[Any]] | None", case: StoredCase) -> str | None:
    if finding := check_records(case):
        return finding
    try:
        if not case.is_intact({}):
            return "its files have changed since it was verified"
        case.store.grid()
        return job.check(case) if job and case.seal else None  # it has no seal while a run may replace it
    except (OSError, UsageError, ValueError) as error:
        return f"it cannot be read ({getattr(error, 'strerror', None) or error})"
