"""Commit finished cases in the background, so that workers go on to their next case while the disk catches up."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from threading import Lock

from ..storage.cases import Case
from .flow import Outcome, failed
from .results_folder import ResultsFolder

_CASES_AT_ONCE = 4


def commit_each(
    folder: ResultsFolder, results: Iterable[tuple[Case, Outcome]], report: Callable[[Outcome], None]
) -> None:
    """Call `report` with each outcome, once its store is safely on the disk. Calls never overlap.

    A case whose commit fails is reported as failed. If `results` raises, the cases so far are still committed.
    """
    lock, errors = Lock(), list[Exception]()

    def commit(case: Case, outcome: Outcome) -> None:
        try:
            try:
                if folder.defers and outcome.is_complete and not outcome.resumed:
                    folder.commit_deferred(case.name)
            except OSError as error:
                outcome = failed(case, error)
            with lock:
                report(outcome)
        except Exception as error:
            errors.append(error)

    with ThreadPoolExecutor(_CASES_AT_ONCE) as pool:
        for case, outcome in results:
            pool.submit(copy_context().run, commit, case, outcome)
            if errors:
                break
    if errors:
        raise errors[0]
