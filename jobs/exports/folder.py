"""Write the files of every case in parallel, from stores that are checked as they are read."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ...engine.stored.case import StoredCase
from ...engine.stored.writer import Files, Writer
from ...storage.destination import Destination
from ...storage.errors import CaseError
from ...storage.zarr.shards import DamagedStore
from ..executors.resources import usable_cores
from ..progress import Display
from ..results.cohort import Cohort
from ..results.summary import unapplied

_UNUSABLE = (DamagedStore, FileNotFoundError, ValueError, CaseError)


def write_cases(
    folder: Destination,
    cohort: Cohort,
    files: Callable[[StoredCase], Files],
    write: Callable[[Writer], None],
    display: Display,
    descriptions: Sequence[str],
) -> dict[str, str]:
    """Export every case, withdraw the files of all others, and return the reason for each that was left out.

    Nothing is written if a user's file is in the way of a case's `files`, or of the `descriptions` that follow.
    """
    cores, planned = usable_cores(), dict[str, Files]()
    for case in cohort:
        with suppress(*_UNUSABLE):
            planned[case.name] = files(case)
    folder.refuse_overwriting([*descriptions, *(name for own in planned.values() for name in own)])

    stale = unapplied(cohort)

    def one(case: StoredCase) -> str:
        try:
            if case.name in stale:
                return f"{stale[case.name]}."
            with folder.writing(own := files(case)) as path:
                write(writer := Writer(case, own, path, max(1, cores // len(cohort))))
                if not writer.case.is_intact(writer.digests):
                    raise DamagedStore(f"{writer.case.path} has changed since it was verified")
        except _UNUSABLE as error:
            return str(error) if isinstance(error, CaseError) else f"{error}. Run the command that made it again."
        finally:
            advance()
        return ""

    with display.progress("Exporting", len(cohort)) as advance, ThreadPoolExecutor(cores) as pool:
        problems = {case.name: problem for case, problem in zip(cohort, pool.map(one, cohort), strict=True) if problem}
    current = {name for case, own in planned.items() if case not in problems for name in own}
    folder.withdraw(folder.written - current - set(descriptions))
    return problems
