"""`verify`: check stored cases against their records. Nothing is written."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...engine.results_folder import ResultsFolder
from ...engine.stored.case import StoredCase, check_store
from ..executors.resources import usable_cores
from ..progress import Display
from .cohort import Cohort
from .summary import kind_of, unapplied


def verify(out: str | Path, *, progress: bool = True) -> dict[str, str]:
    """Read every stored byte of `out`. Returns what is wrong with each case that is not as it was verified.

    Args:
        out: The output folder of any job.
        progress: Whether to show progress on standard error.

    >>> assert not verify("prepared")
    """
    cohort = Cohort(out)
    findings, job = unapplied(cohort), kind_of(cohort)

    def check(case: StoredCase) -> str | None:  # a case has no seal while a run may replace it
        return check_store(case) or (job.check(case) if job and case.seal else None)

    with Display(progress).progress("Verifying", len(cohort)) as advance, ThreadPoolExecutor(usable_cores()) as pool:
        for case, finding in zip(cohort, pool.map(check, cohort), strict=True):
            findings |= {case.name: finding} if finding else {}
            advance()
    known = {outcome.case for outcome in cohort.outcomes if outcome.is_complete or outcome.state == "pending"}
    strangers = sorted(set(ResultsFolder(cohort.path).stored_cases()) - known)
    return findings | dict.fromkeys(strangers, "it is stored, but is not a complete case of this run")
