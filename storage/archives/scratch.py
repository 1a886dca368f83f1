"""The private folder that archives are unpacked into, and the way between paths in the input and paths there.

Each archive, and each view, has a slot in that folder. A *view* stands for an input folder that holds archives: it
links to all that the folder has, and to the unpacked folder in place of each archive. So discovery needs no rules for
archives. A path in the input, as sources.csv and manifests give it, goes on through an archive: `a/b.zip/1.dcm`.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from ..dicom.privacy import file_tag
from ..errors import CaseError
from ..files import UNPACKED, digest
from .unpack import Allowance, BadArchive, archive_stem, is_unpacked, unpack

MAX_NESTING = 3
_DELETING_THREADS = 8
_ORIGIN = ".origin"
"""In a slot: the path that its folder stands for."""

Progress = Callable[[Iterable[object], int], Iterable[object]]
"""Wraps an iterable of known length, to show how far it has got."""


@dataclass
class View:
    """A folder as it would be with its archives unpacked."""

    root: Path
    problems: dict[Path, CaseError] = field(default_factory=dict)
    """The archives that cannot be used."""
    skipped: int = 0
    """The number of archives that had been unpacked in the input already."""


@dataclass
class _Scratch:
    home: Callable[[], Path]
    threads: Callable[[], int]
    progress: Progress
    unpacked: dict[Path, Path | CaseError] = field(default_factory=dict)
    views: dict[Path, View] = field(default_factory=dict)
    limits: dict[str, tuple[Allowance, int]] = field(default_factory=dict)
    """By the name of an archive's slot: what is left for the archives inside it, and how deep it lies."""

    def slot(self, origin: Path, name: str) -> Path:
        """The path for a folder that stands for `origin`. It is the same on every run, and so are its files' tags."""
        (slot := self.home() / digest(str(origin))[:16]).mkdir(exist_ok=True)
        (slot / _ORIGIN).write_bytes(os.fsencode(origin))
        return slot / (name or "input")

    def unpack(self, archives: Iterable[Path]) -> None:
        if new := [archive for archive in dict.fromkeys(archives) if archive not in self.unpacked]:
            self.home()
            pool = ThreadPoolExecutor(self.threads())
            try:
                list(self.progress(pool.map(self._unpack, new), len(new)))
            finally:
                pool.shutdown(cancel_futures=True)

    def _unpack(self, archive: Path) -> None:
        folder = self.slot(archive, archive_stem(archive.name) or "")
        outer = next((self.limits[part] for part in archive.parts if part in self.limits), None)
        try:
            allowance, depth = outer or (Allowance.of(archive), 0)
            if depth == MAX_NESTING:
                raise BadArchive(f"it lies inside {depth} other archives", "Unpack the outer ones yourself.")
            unpack(archive, folder, allowance)
            self.limits[folder.parent.name], self.unpacked[archive] = (allowance, depth + 1), folder
        except BadArchive as error:
            self.unpacked[archive] = CaseError(f"archive {file_tag(archive)} in sources.csv", *error.args)


_current: ContextVar[_Scratch | None] = ContextVar("archives", default=None)


@contextmanager
def unpacking(
    out: Path | None = None, threads: Callable[[], int] = lambda: 1, progress: Progress = lambda items, _: items
) -> Iterator[None]:
    """Within this block, `opened` and `view_of` unpack archives. Nothing is written until one is met.

    With `out`, the files go to a folder in it and stay until `remove_unpacked`. Without, they go to the system's
    temporary folder, and are deleted when the block ends. Only the user can read them.
    """
    with ExitStack() as stack:

        @cache
        def home() -> Path:
            parent = out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ctprep-")))
            remove_unpacked(parent)
            (parent / UNPACKED).mkdir(0o700)
            return parent / UNPACKED

        stack.callback(_current.reset, _current.set(_Scratch(home, threads, progress)))
        yield


def remove_unpacked(out: Path) -> None:
    """Deleting mostly waits for the disk, so several slots go at a time."""
    if not (home := out / UNPACKED).is_symlink():
        with ThreadPoolExecutor(_DELETING_THREADS) as pool:
            list(pool.map(partial(shutil.rmtree, ignore_errors=True), home.glob("*")))
        shutil.rmtree(home, ignore_errors=True)


def is_archive(path: Path | str) -> bool:
    return bool(archive_stem(os.path.basename(path))) and os.path.lexists(path) and not os.path.isdir(path)


def _outermost(path: Path) -> Path | None:
    places = (Path(*path.parts[:n]) for n, part in enumerate(path.parts, 1) if archive_stem(part))
    return next(filter(is_archive, places), None)


def prefetch(paths: Iterable[Path]) -> None:
    """Unpack the archives that `opened` will need for these paths, several at a time."""
    if scratch := _current.get():
        scratch.unpack(filter(None, map(_outermost, paths)))


def opened(path: Path) -> Path:
    """Where a path can be read that is an archive or leads through some. Raises CaseError if one cannot be used."""
    if not (scratch := _current.get()) or not (archive := _outermost(path)):
        return path
    scratch.unpack([archive])
    if isinstance(folder := scratch.unpacked[archive], CaseError):
        raise CaseError(folder.subject, folder.cause, folder.remedy)
    return _unwrapped(folder) if path == archive else opened(folder / path.relative_to(archive))


def _unwrapped(folder: Path) -> Path:
    """liver.zip often holds only a folder liver/, and then stands for that."""
    inner = list(folder.iterdir())
    is_wrapper = len(inner) == 1 and inner[0].is_dir() and inner[0].name.casefold() == folder.name.casefold()
    return inner[0] if is_wrapper else folder


def view_of(folder: Path, files: Sequence[str], walk: Callable[[Path], Iterable[str]]) -> View:
    """The view of a folder that has these files. Without archives among them, its root is the folder itself."""
    if not (scratch := _current.get()) or not (found := [Path(file) for file in files if is_archive(file)]):
        return View(folder)
    if folder in scratch.views:
        return scratch.views[folder]
    scratch.unpack(archives := [archive for archive in found if not is_unpacked(archive)])
    view, targets = View(folder, skipped=len(found) - len(archives)), {}
    for archive in archives:
        try:
            inner = view_of(content := opened(archive), list(walk(content)), walk)
            view.problems |= inner.problems
            targets[archive], view.skipped = inner.root, view.skipped + inner.skipped
        except CaseError as problem:
            view.problems[archive] = problem
    if targets:
        view.root = scratch.slot(folder, folder.name)
        _link(folder, view.root, targets)
    return scratch.views.setdefault(folder, view)


def _link(folder: Path, root: Path, targets: dict[Path, Path]) -> None:
    """Only the folders above an archive are made anew. An archive's link has its stem, unless that name is taken."""
    above = {parent for archive in targets for parent in archive.parents if parent.is_relative_to(folder)}
    for parent in sorted(above):
        (copy := root / parent.relative_to(folder)).mkdir()
        for entry in sorted(parent.iterdir(), key=lambda entry: (entry in targets, entry.name)):
            if entry in targets:
                short = parent / (archive_stem(entry.name) or "")
                is_taken = os.path.lexists(short) or os.path.lexists(copy / short.name)
                (copy / (entry if is_taken else short).name).symlink_to(targets[entry])
            elif entry not in above:
                (copy / entry.name).symlink_to(entry)


def origins() -> Callable[[Path | str], Path]:
    """A function from the path of a file that discovery found to its path in the input."""

    @cache
    def of_folder(folder: Path) -> Path:
        if UNPACKED not in folder.parts[:-2]:
            return folder
        if folder.parents[1].name == UNPACKED:
            return origin(os.fsdecode((folder.parent / _ORIGIN).read_bytes()))
        return of_folder(folder.parent) / folder.name if not is_our_link(folder) else of_folder(folder.readlink())

    def is_our_link(path: Path) -> bool:
        return path.is_symlink() and UNPACKED in path.readlink().parts

    def origin(file: Path | str) -> Path:
        path = Path(file)
        if UNPACKED not in path.parts:
            return path
        return of_folder(path) if path.is_dir() else of_folder(path.parent) / path.name

    return origin
