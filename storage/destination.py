"""The DEST folder of `export` and `restore`, in which people also keep and correct files of their own.

A ledger holds the digest of every file that ctprep wrote there. Only a file that still has such a digest is ever
replaced or moved.
"""

import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

from .cache import DiskCache
from .errors import CaseError, UsageError
from .files import digest, digest_file, stamp, sync, vacant, write_json
from .output_folder import claim

_LEDGER = ".exported"
_REMEDY = "Move it away, or choose another DEST."


class Destination:
    """A locked DEST folder. Files are named by their path relative to it, with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root, self.scratch = root, root / ".staging"
        self._ledger, self._lock = DiskCache(root / _LEDGER), Lock()
        self._digests = _read_ledger(root)
        self._checked: dict[str, str] = {}
        """The stamp of each file that was found to be ctprep's, so that it is not read twice."""

    @property
    def written(self) -> set[str]:
        """Every file that ctprep has written here. Some may be gone or changed."""
        return set(self._digests)

    def refuse_overwriting(self, names: Iterable[str]) -> None:
        """Raise UsageError if any of these files exists, and is not as ctprep wrote it."""
        if theirs := [name for name in names if self._is_theirs(name)]:
            cause = f"Files in {self.root} were added or changed since the last export ({len(theirs)}, such as"
            raise UsageError(f"{cause} {theirs[0]}), and would be replaced. Move them away, or choose another DEST.")

    @contextmanager
    def writing(self, names: Collection[str]) -> Iterator[Callable[[str], Path]]:
        """Write files that belong together. The block gets a function that gives a temporary path for each name.

        If it succeeds they are moved into place, and any of `names` that it did not write is withdrawn.
        If a user's file is in the way, nothing changes and CaseError is raised.
        """
        staged = self.scratch / uuid.uuid4().hex

        def path(name: str) -> Path:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            return staged / name

        try:
            yield path
            new = {name: digest_file(staged / name) for name in names if (staged / name).exists()}
            self._place(staged, new)
            self.withdraw(name for name in names if name not in new)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _place(self, staged: Path, new: dict[str, str]) -> None:
        for name in new:
            if self._is_theirs(name):
                cause = "it has changed since ctprep wrote it" if name in self._digests else "ctprep did not write it"
                raise CaseError(str(self.root / name), f"{cause}, so it was not replaced", _REMEDY)
            sync(staged / name)
        with self._lock:  # the ledger goes first, so that no kill or power cut leaves a file that it does not know
            self._ledger.put(digest(repr(list(new))), ["", new])
            for name, written in new.items():
                self._digests[name].add(written)
        sync(self.root / _LEDGER)
        for name in new:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(self.root / name)

    def write_json(self, name: str, value: Any) -> None:
        """Write a JSON file, or raise UsageError if a user's file is in the way."""
        try:
            with self.writing([name]) as path:
                write_json(path(name), value)
        except CaseError as error:
            raise UsageError(str(error)) from None

    def withdraw(self, names: Iterable[str]) -> None:
        """Move files that ctprep wrote to `.retired`, where nothing is overwritten. Users' files stay."""
        for name in names:
            if (self.root / name).is_file() and not self._is_theirs(name):
                (self.root / name).rename(vacant(self.root / ".retired", name))
                with suppress(OSError):  # an empty store would still count as a case
                    os.removedirs((self.root / name).parent)

    def _is_theirs(self, name: str) -> bool:
        """Whether a file exists, and holds something other than what ctprep once wrote there."""
        if not os.path.lexists(path := self.root / name):
            return False
        if not path.is_file():
            return True
        if self._checked.get(name) != (now := stamp([path])):
            if digest_file(path) not in self._digests.get(name, ()):
                return True
            self._checked[name] = now
        return False


@contextmanager
def open_destination(root: Path, purpose: str) -> Iterator[Destination]:
    """Lock DEST for the command `purpose`, and clear its scratch space before and after."""
    with claim(root, purpose):
        folder = Destination(root)
        shutil.rmtree(folder.scratch, ignore_errors=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder.scratch, ignore_errors=True)


def is_as_exported(file: Path) -> bool:
    """Whether `file` lies in a subfolder of an export, and holds what was last written there."""
    root = file.parent.parent
    try:
        return digest_file(file) == _latest(root, stamp([root / _LEDGER])).get(f"{file.parent.name}/{file.name}")
    except OSError:
        return False


@lru_cache(4)
def _latest(root: Path, _stamp: str) -> dict[str, str]:
    return dict(_entries(root))


def _read_ledger(root: Path) -> defaultdict[str, set[str]]:
    digests = defaultdict(set)
    for name, written in _entries(root):
        digests[name].add(written)
    return digests


def _entries(root: Path) -> Iterator[tuple[str, str]]:
    return (entry for _, files in DiskCache(root / _LEDGER).values() for entry in files.items())
