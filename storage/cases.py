"""What discovery finds: cases, each with its candidate scans and their masks."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol

from . import nifti
from .errors import CaseError
from .files import Digests, digest
from .grid import Grid
from .volume import Volume

Split = Literal["train", "val", "test"]

SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "va"), "val"),
    **dict.fromkeys(("test", "testing", "ts"), "test"),
}
_VOLUME_SUFFIX = re.compile(r"\.(nii\.gz|nii)$", re.IGNORECASE)
_MAX_NAME_BYTES = 160


@dataclass(frozen=True)
class MaskVolume:
    subject: str
    structure: str | None
    """The name of a binary mask; None for a map of numbered classes."""
    volume: Volume


class Mask(Protocol):
    @property
    def files(self) -> tuple[Path, ...]: ...

    @property
    def structures(self) -> tuple[str, ...]: ...

    def read(self, image: Grid, digests: Digests) -> Iterator[MaskVolume]: ...


class Scan(Protocol):
    """One volume that a case could be made from."""

    @property
    def subject(self) -> str:
        """How messages name it."""
        ...

    @property
    def files(self) -> tuple[Path, ...]: ...

    @property
    def masks(self) -> tuple[Mask, ...]: ...

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        """Its grid, and remarks on how that was found. Reads no voxels."""
        ...

    def read(self, digests: Digests) -> Volume:
        """Its voxels, rescaled, as int16 or float32."""
        ...


@dataclass(frozen=True)
class MaskFile:
    path: Path
    subject: str
    structure: str | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    @property
    def structures(self) -> tuple[str, ...]:
        return () if self.structure is None else (self.structure,)

    def read(self, image: Grid, digests: Digests) -> Iterator[MaskVolume]:
        yield MaskVolume(self.subject, self.structure, nifti.read_volume(self.path, self.subject, "labels", digests))


@dataclass(frozen=True)
class ImageFile:
    path: Path
    subject: str
    masks: tuple[Mask, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        return nifti.read_header(self.path, self.subject)

    def read(self, digests: Digests) -> Volume:
        return nifti.read_volume(self.path, self.subject, "image", digests)


@dataclass(frozen=True)
class Case:
    name: str
    scans: tuple[Scan, ...]
    split: Split = "train"
    problem: CaseError | None = None
    """Set when the way its files are arranged already rules the case out."""
    notes: tuple[str, ...] = ()

    @property
    def files(self) -> list[Path]:
        parts = [part for scan in self.scans for part in (scan, *scan.masks)]
        return list(dict.fromkeys(file for part in parts for file in part.files))


@dataclass(frozen=True)
class Dataset:
    cases: Sequence[Case]
    classes: Mapping[int, str] = field(default_factory=dict)
    """The names of the values in label maps, where the data set gives them."""
    notes: tuple[str, ...] = ()

    def structure_values(self) -> dict[str, int]:
        """A label value for each separately stored structure, the same in every case."""
        names = {name for case in self.cases for s in case.scans for mask in s.masks for name in mask.structures}
        return {name: value for value, name in enumerate(sorted(names), max(self.classes, default=0) + 1)}


def volume_stem(name: str) -> str | None:
    """A file name without its ending, if that is a volume format's."""
    stem, count = _VOLUME_SUFFIX.subn("", name)
    return stem if count and stem and not name.startswith(".") else None


def safe_name(text: str) -> str:
    """A case name that is one visible path component."""
    name = re.sub(r"^\.|[/\\\x00-\x1f\x7f\ud800-\udfff]", "_", text.strip()) or "_"
    if len(name.encode()) > _MAX_NAME_BYTES:
        return name.encode()[: _MAX_NAME_BYTES - 9].decode(errors="ignore") + "-" + digest(text)[:8]
    return name


def with_unique_names(cases: Sequence[Case], longer: Sequence[str]) -> list[Case]:
    """Sort cases by name. Those that share a name, whatever its letter case, take their `longer` one."""
    names = [safe_name(case.name) for case in cases]
    counts = Counter(name.casefold() for name in names)
    taken = {name for name, count in counts.items() if count == 1}
    named = []
    for case, name, long in zip(cases, names, longer, strict=True):
        if counts[name.casefold()] > 1:
            name, number = safe_name(long), 1
            while name.casefold() in taken:
                number += 1
                name = f"{safe_name(long)}-{number}"
            taken.add(name.casefold())
        named.append(replace(case, name=name))
    return sorted(named, key=lambda case: case.name)
