"""The saved versions of a user's edits to one case, in `OUT/edits/<case>/versions/`.

They lie outside the case's store, so a rerun cannot touch them. A version is never changed once it is saved.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ..errors import UsageError
from ..files import Fingerprint, read_json, sync, write_json
from .store import FORMAT_VERSION, Store, check_format

EDITS = "edits"
"""The folder in OUT that belongs to the user."""
_RECORD = "version.json"


def copy_edits(original: Path, out: Path) -> None:
    """Give a replay copies of the edits in `original`. What it has of its own stays, and so do all its versions."""
    source = original / EDITS
    for path in [*source.glob("*"), *source.glob("*/*")]:
        is_whole = path.is_file() or path.parent != source
        if is_whole and not (copy := out / path.relative_to(original)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(partial := copy.with_name(f".{copy.name}.partial"), ignore_errors=True)
            shutil.copytree(path, partial) if path.is_dir() else shutil.copyfile(path, partial)
            partial.rename(copy)


class VersionRecord(BaseModel):
    """The content of a version's `version.json`."""

    model_config = ConfigDict(frozen=True)

    format_version: int
    base: str
    """The digest of what was edited, by which a job can tell that the edit no longer fits its case."""
    time: str
    note: str
    digest: str
    """Of the version's other files."""


@dataclass(frozen=True)
class Version:
    """One save. It holds only what changed: whole label layers in `masks`, and plain files beside that."""

    path: Path

    @property
    def number(self) -> int:
        return int(self.path.name)

    @property
    def masks(self) -> Store:
        """A case without an image, on the grid of the edited one. It has no layers if no mask was changed."""
        return Store(self.path / "masks.ome.zarr")

    @property
    def record(self) -> VersionRecord:
        stored = read_json(self.path / _RECORD)
        check_format(stored["format_version"], self.path)
        return VersionRecord.model_validate(stored)

    @property
    def files(self) -> list[Path]:
        """Every file but the record."""
        return sorted(file for file in self.path.rglob("*") if file.is_file() and file != self.path / _RECORD)

    def is_intact(self) -> bool:
        """Whether its files hold the bytes that were saved."""
        return Fingerprint("", self.record.digest).matches(self.files)


@dataclass(frozen=True)
class EditHistory:
    """Every version of one case's edits, numbered from 1."""

    root: Path
    """The output folder."""
    case: str

    @property
    def folder(self) -> Path:
        return self.root / EDITS / self.case / "versions"

    @property
    def versions(self) -> list[Version]:
        """Oldest first."""
        found = [Version(path) for path in self.folder.glob("*") if path.name.isdecimal()]
        return sorted(found, key=lambda version: version.number)

    @property
    def number(self) -> int:
        """That of the newest version, or 0."""
        return max((version.number for version in self.versions), default=0)

    def latest(self, name: str) -> Version | None:
        """The newest version that has a label layer or a plain file of this name."""
        holding = (v for v in reversed(self.versions) if name in v.masks.layers or name in os.listdir(v.path))
        return next(holding, None)

    @contextmanager
    def saving(self, after: int, base: str, note: str = "") -> Iterator[Version]:
        """Yield an empty draft to fill. If the block succeeds it becomes version `after` + 1, by one rename.

        `after` is the number of the newest version that the editor has seen, or 0. If another has been saved since,
        nothing is saved and UsageError is raised, so two editors cannot overwrite each other.
        """
        outdated = UsageError(f"The edits of {self.case} have changed since they were opened. Open them again.")
        if after != self.number:
            raise outdated
        draft, target = Version(self.folder / f".{uuid.uuid4().hex}"), self.folder / str(after + 1)
        draft.path.mkdir(parents=True)
        try:
            yield draft
            time, digest = datetime.now(UTC).isoformat(timespec="seconds"), Fingerprint.of(draft.files, "", {}).digest
            record = VersionRecord(format_version=FORMAT_VERSION, base=base, time=time, note=note, digest=digest)
            write_json(draft.path / _RECORD, record.model_dump())
            for path in (*draft.path.rglob("*"), draft.path):
                sync(path)
            try:
                draft.path.rename(target)  # fails if the target holds anything
            except OSError:
                if target.exists():
                    raise outdated from None
                raise
            for folder in target.parents[:4]:  # up to OUT, since each may be new
                sync(folder)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
