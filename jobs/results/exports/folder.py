"""What every format needs: writing cases in parallel, from stores that are checked as they are read."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any

from ....storage.cache import DiskCache
from ....storage.errors import CaseError, UsageError
from ....storage.files import Digests, digest, digest_file, write_json
from ....storage.formats import nifti
from ....storage.grid import Array
from ....storage.zarr.shards import DamagedStore, Shards, read_array
from ...executors.resources import usable_cores
from ...progress import Display
from ..cohort import StoredCase

_LEDGER = ".exported"
"""The digest of each file, as it was written."""


@dataclass
class Writer:
    """One case on its way out."""

    case: StoredCase
    threads: int
    files: list[Path] = field(default_factory=list)
    digests: Digests = field(default_factory=dict)

    def target(self, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.files.append(path)
        return path

    def array(self, layer: str | None) -> Array:
        return read_array(self.case.store.array_path(layer), self.digests)

    def nifti(self, path: Path, layer: str | None, table: Array | None = None) -> None:
        """With a `table`, each label is looked up in it."""
        shards = Shards(self.case.store.array_path(layer))
        slabs = (shards.read(slab, self.digests) for slab in shards.layout.slabs)
        slabs = slabs if table is None else (table[slab] for slab in slabs)
        nifti.write_slabs(self.target(path), self.case.store.grid(layer), slabs, self.threads)


def write_cases(
    root: Path, cases: Sequence[StoredCase], write: Callable[[Writer], None], display: Display, patterns: Sequence[str]
) -> dict[str, str]:
    """Returns the reason for each case that could not be written.

    Files that match `patterns` and are of no case written now are moved to `.retired`.
    """
    cores, lock, cache = usable_cores(), Lock(), DiskCache(root / _LEDGER)
    _refuse_edits(root, cache)

    def remember(case: StoredCase, files: Sequence[Path]) -> None:
        written = {file.relative_to(root).as_posix(): digest_file(file) for file in files}
        with lock:
            cache.put(digest(case.name), [case.name, written])

    def one(case: StoredCase) -> tuple[list[Path], str]:
        writer = Writer(case, max(1, cores // len(cases)))
        try:
            remember(case, ())
            write(writer)
            if not writer.case.is_intact(writer.digests):
                raise DamagedStore(f"{writer.case.path} has changed since it was verified")
        except (DamagedStore, FileNotFoundError, ValueError, CaseError) as error:
            for file in writer.files:
                file.unlink(missing_ok=True)
            return [], str(error) if isinstance(error, CaseError) else f"{error}. Run the command that made it again."
        finally:
            advance()
        remember(case, writer.files)
        return writer.files, ""

    with display.progress("Exporting", len(cases)) as advance, ThreadPoolExecutor(cores) as pool:
        results = list(pool.map(one, cases))
    current = {file for files, _ in results for file in files}
    for stale in {file for pattern in patterns for file in root.glob(pattern)} - current:
        (root / ".retired" / stale.parent.name).mkdir(parents=True, exist_ok=True)
        stale.replace(root / ".retired" / stale.parent.name / stale.name)
    return {case.name: problem for case, (_, problem) in zip(cases, results, strict=True) if problem}


def describe(root: Path, name: str, value: Any) -> None:
    """Write a JSON file about all cases."""
    write_json(root / name, value)
    DiskCache(root / _LEDGER).put(name, [f"/{name}", {name: digest_file(root / name)}])


def _refuse_edits(root: Path, cache: DiskCache) -> None:
    """People correct masks in an export, and the next one must not undo that."""
    written = {name: known for files in dict(cache.values()).values() for name, known in files.items()}
    if edited := [
        name for name, known in written.items() if (root / name).is_file() and digest_file(root / name) != known
    ]:
        cause = f"Files in {root} were changed after they were exported ({len(edited)}, such as {edited[0]})"
        raise UsageError(f"{cause}, and would be replaced. Move them away, or export to another folder.")
