"""The stores in an output folder, and the commit that puts one there.

A new store is written under `.staging`, synced to the disk, and only then renamed into `cases/`. The store that it
replaces passes through `.replaced` to `retired/`. So after a kill or a power cut at any instant a case is its old
result or its new one, and nothing that was ever committed lies where a later run would delete it.
"""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

from ..storage.files import digest, exchange, sync, vacant
from ..storage.zarr.store import Store
from .records import BrokenRecords, CaseRecords

_SUFFIX = ".ome.zarr"
_SYNC_THREADS = 32
"""Syncs that wait together share one journal commit, which makes a store's about three times quicker."""


@cache
def _syncing(process: int) -> ThreadPoolExecutor:
    """One pool a process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_SYNC_THREADS)


@dataclass(frozen=True)
class ResultsFolder:
    root: Path
    lane: str = ""
    """The name of one of several Slurm tasks that share the folder. Each clears only its own scratch space."""
    defers: bool = False
    """Whether a finished store is left for another process on this machine to commit, so that no worker waits."""

    @property
    def scratch(self) -> Path:
        return self.root / ".staging" / self.lane

    @property
    def cache(self) -> Path:
        return self.root / ".cache"

    @property
    def _replaced(self) -> Path:
        return self.root / ".replaced"

    def store(self, case: str) -> Store:
        return Store(self.root / "cases" / f"{case}{_SUFFIX}")

    def stored_cases(self) -> list[str]:
        paths = chain((self.root / "cases").glob(f"*{_SUFFIX}"), self._replaced.glob(f"*{_SUFFIX}"))
        return list(dict.fromkeys(path.name.removesuffix(_SUFFIX) for path in paths))

    def reader(self) -> Callable[[str], Store]:
        """Like `store`, but it also finds an old result that a killed commit left in `.replaced`."""
        waiting = {path.name.removesuffix(_SUFFIX): Store(path) for path in self._replaced.glob("*")}
        stranded = {case: store for case, store in waiting.items() if not self.store(case).path.exists()}
        return lambda case: stranded.get(case) or self.store(case)

    @contextmanager
    def staging(self, case: str) -> Iterator[Store]:
        """A temporary store. If the block succeeds it is committed or, with `defers`, left for `commit_deferred`."""
        scratch = self.scratch / uuid.uuid4().hex
        try:
            yield Store(scratch / "new")
            if self.defers:
                with suppress(FileNotFoundError):  # left by a worker that died before it answered
                    self._deferred(case).rename(scratch / "stale")
                (scratch / "new").rename(self._deferred(case))
            else:
                self._commit(scratch / "new", case)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def commit_deferred(self, case: str) -> None:
        """Commit the store that a worker left for this case."""
        private = self._deferred(case).rename(self.scratch / uuid.uuid4().hex)
        try:
            self._commit(private, case)
        finally:
            shutil.rmtree(private, ignore_errors=True)

    def _deferred(self, case: str) -> Path:
        return self.scratch / f"verified-{digest(case)}"

    def _commit(self, new: Path, case: str) -> None:
        target = self.store(case).path
        paths = [os.path.join(folder, name) for folder, _, names in os.walk(new) for name in (*names, "")]
        list(_syncing(os.getpid()).map(sync, paths))
        target.parent.mkdir(exist_ok=True)
        self._settle(aside := self._replaced / target.name)
        if not target.exists():
            new.rename(target)
        else:
            aside.parent.mkdir(exist_ok=True)
            new.rename(aside)
            if not exchange(aside, target):
                aside.rename(new)
                try:
                    target.rename(aside)
                    new.rename(target)
                except OSError:
                    self._settle(aside)
                    raise
        sync(target.parent)
        with suppress(OSError):  # on a full disk the old result stays in .replaced until the next sweep
            self._settle(aside)

    def _settle(self, aside: Path) -> None:
        """Put a store from `.replaced` back if its case has no other, and else retire it."""
        if aside.exists():
            target = self.root / "cases" / aside.name
            aside.rename(self.retired_path(aside.name) if target.exists() else target)

    def retire(self, case: str) -> bool:
        """Move a case's store to `retired/`. Returns False if it has none."""
        if found := (path := self.store(case).path).exists():
            path.rename(self.retired_path(path.name))
        return found

    def retired_path(self, name: str) -> Path:
        """An unused path in `retired/`, where nothing is ever overwritten."""
        return vacant(self.root / "retired", name)

    def sweep(self) -> None:
        """Remove what an interrupted run left half written. The folder's only writer also finishes its commits."""
        if not self.lane:
            self._rescue_format_1()
        # The rename stops any straggler from committing a store that is half deleted.
        shutil.rmtree(swept := self.scratch.with_name(f"{self.scratch.name}.swept"), ignore_errors=True)
        with suppress(OSError):
            self.scratch.rename(swept)
        for folder in (swept, self.scratch):
            shutil.rmtree(folder, ignore_errors=True)
        if not self.lane:
            with suppress(OSError):
                for aside in list(self._replaced.iterdir()):
                    self._settle(aside)
                self._replaced.rmdir()

    def _rescue_format_1(self) -> None:
        """The first release kept the store that it was replacing in its scratch space, as `old`."""
        for old in list(chain(self.scratch.glob("*/old"), self.scratch.glob("*/*/old"))):
            with suppress(OSError, BrokenRecords):
                if not (target := self.store(CaseRecords.read(Store(old))[0].run.case).path).exists():
                    old.rename(target)
