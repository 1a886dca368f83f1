"""A NIfTI, NRRD or MetaImage file as discovery found it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType

from ..errors import CaseError
from ..files import Digests, digest
from ..grid import Grid
from ..volume import Content, Volume
from . import itk, nifti

_orientation: ContextVar[str | None] = ContextVar("orientation", default=None)


@contextmanager
def assuming_orientation(code: str | None) -> Iterator[None]:
    """Volume files that are found within this block, and state no orientation, get this one."""
    token = _orientation.set(code)
    try:
        yield
    finally:
        _orientation.reset(token)


def reader_of(path: Path) -> ModuleType:
    return itk if path.suffix.casefold() in itk.ENDINGS else nifti


@dataclass(frozen=True)
class VolumeFile:
    path: Path
    subject: str
    _: KW_ONLY
    orientation: str | None = field(default_factory=_orientation.get)
    """Used only if the file states none."""
    stamp: str = field(default="", compare=False, repr=False)
    """The sizes and times of its files when it was found."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stamp", self.stamp or self._stamp_now())

    @property
    def files(self) -> tuple[Path, ...]:
        return reader_of(self.path).files_of(self.path)

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        return self._header

    @cached_property
    def _header(self) -> tuple[Grid, tuple[str, ...]]:
        """Read once. If the file changes afterwards, reading its voxels fails."""
        return reader_of(self.path).read_header(self.path, self.subject, self.orientation)

    def read_as(self, content: Content, digests: Digests) -> Volume:
        volume = reader_of(self.path).read_volume(self.path, self.subject, content, digests, self.orientation)
        self.check_unchanged()
        return volume

    def check_unchanged(self) -> None:
        if self._stamp_now() != self.stamp:
            cause = "it has changed since the run began"
            raise CaseError(self.subject, cause, "Run the command again once the input is at rest.", "changed_input")

    def _stamp_now(self) -> str:
        with suppress(OSError, ValueError):
            return digest(repr([(status.st_size, status.st_mtime_ns) for status in map(Path.stat, self.files)]))
        return "absent"
