"""Write the files of every case in parallel, from stores that are checked as they are read."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...storage.destination import Destination
from ...storage.errors import CaseError
from ...storage.files import Digests
from ...storage.formats import nifti
from ...storage.grid import Array
from ...storage.zarr.shards import DamagedStore, Shards, read_array
from ..executors.resources import usable_cores
from ..progress import Display
from ..results.cohort import Cohort, StoredCase

Files = Mapping[str, str | None]
"""A case's files, relative to DEST, each with the layer that it holds. None is the image."""
_UNUSABLE = (DamagedStore, FileNotFoundError, ValueError, CaseError)


@dataclass
class Writer:
    """Writes the files of one case."""

    case: StoredCase
    files: Files
    path: Callable[[str], Path]
    """Where to write one of `files`. They are moved into DEST together once the case has been checked."""
    threads: int
    digests: Digests = field(default_factory=dict)

    def array(self, layer: str | None) -> Array:
        return read_array(self.case.store.array_path(layer), self.digests)

    def niftis(self, table: Array | None = None) -> None:
        """Write each of `files` that is a NIfTI file. With a `table`, labels are looked up in it."""
        for name, layer in self.files.items():
            if name.endswith(".nii.gz"):
                shards = Shards(self.case.store.array_path(layer))
                slabs = (shards.read(slab, self.digests) for slab in shards.layout.slabs)
                slabs = slabs if table is None or layer is None else (table[slab] for slab in slabs)
                nifti.write_slabs(self.path(name), self.case.store.grid(layer), slabs, self.threads)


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

    def one(case: StoredCase) -> str:
        try:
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
