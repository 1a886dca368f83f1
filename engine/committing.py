"""Commit finished cases in the background, so that workers go on to their next case while the disk catches up."""

import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from ..storage.cases import Case
from .outcome import Outcome, failed
from .results_folder import ResultsFolder

Timed = tuple[Outcome, float]
"""An outcome, and the seconds that a worker spent on it."""

_CASES_AT_ONCE = 4


def committed(folder: ResultsFolder, results: Iterable[tuple[Case, Timed | Exception]]) -> Generator[Timed, None, None]:
    """Yield each worker's result once its store is safely on the disk. A case whose commit fails has failed.

    If the iteration ends early, the cases that were received are still committed.
    """

    def commit(case: Case, result: Timed | Exception) -> Timed:
        if isinstance(result, Exception):
            return failed(case, result), 0.0
        try:
            if folder.defers and result[0].is_complete and not result[0].resumed:
                folder.commit_deferred(case.name)
        except OSError as error:
            return failed(case, error), result[1]
        return result

    commits, asked = deque[Future[Timed]](), time.monotonic()
    with ThreadPoolExecutor(_CASES_AT_ONCE) as pool:
        for case, result in results:
            commits.append(pool.submit(commit, case, result))
            # Waiting no longer than the workers just kept us waiting reports cases promptly, and starves no worker.
            wait([commits[-1]], time.monotonic() - asked)
            while commits and commits[0].done():
                yield commits.popleft().result()
            asked = time.monotonic()
        yield from (future.result() for future in commits)
