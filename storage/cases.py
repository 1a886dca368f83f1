"""What discovery finds: cases, each with its candidate scans and their masks."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Literal, NoReturn, Protocol

import numpy as np

from .errors import CaseError
from .files import Digests, digest
from .formats import itk
from .formats.volume_files import VolumeFile, reader_of
from .grid import Array, Grid
from .volume import Volume

Split = Literal["train", "val", "test"]
ChannelKind = Literal["ct", "other", "plain"]
"""A CT; an image that has no fixed scale, such as PET; or one whose values must stay as they are."""
Shown = Literal["ct", "labels", "blank", "other"]

SPLIT_ORDER: tuple[Split, ...] = ("train", "val", "test")
SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "va"), "val"),
    **dict.fromkeys(("test", "testing", "ts"), "test"),
}
_VOLUME_SUFFIX = re.compile(r"\.(nii\.gz|nii|nrrd|nhdr|mha|mhd)$", re.IGNORECASE)
_MAX_NAME_BYTES = 160
_FAT_BELOW_HU = -20
_BLOCKS_TO_SEE = 4
_MOST_LABELS = 128


@dataclass(frozen=True)
class MaskVolume:
    subject: str
    structure: str | None
    """The name of a binary mask; None for a map of numbered classes."""
    volume: Volume
    notes: tuple[str, ...] = ()
    is_from_map: bool = False
    """Whether it is one class of a map, where the others cover it."""


@dataclass(frozen=True)
class Traits:
    """What a DICOM series says of itself, in numbers and fixed words. A volume file says nothing."""

    key: str = ""
    """Tells it from the other scans of its study, the same on every run."""
    content: str = ""
    """Equal for two exports of the same images."""
    order: int | None = None
    """Its place among the passes of its series, if there are several."""
    original: bool = True
    thickness: float | None = None
    phase: str | None = None
    phase_from: str | None = None
    filter: str | None = None
    regions: tuple[str, ...] = ()
    kev: float | None = None
    """The energy of a monoenergetic image, or 0 for another image that was computed from spectral data."""
    maker: str = ""
    kvp: float | None = None
    kernel: str = ""
    enhancement: tuple[float | None, ...] = ()
    """The HU of its aorta, liver and liver veins, if they were measured to tell its phase."""
    held_bytes: int = 0
    """For each voxel: what its reader must hold at once, besides the result."""
    modality: str = "CT"
    """Another only where a channel asked for it."""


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

    @property
    def traits(self) -> Traits: ...

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        """Its grid, and remarks on how that was found. Reads no voxels."""
        ...

    def read(self, digests: Digests, threads: int = 1) -> Volume:
        """Its voxels, rescaled, as int16 or float32."""
        ...


def voxels_show(path: Path) -> Shown | None:
    """What the first slices of a volume file look like. None if they cannot be read."""
    with suppress(CaseError, OSError):
        return show_of(reader_of(path).blocks(path, path.name))
    return None


def show_of(blocks: Iterable[Array]) -> Shown:
    """A CT has air or fat, and a mask has a few whole numbers. So has a volume that is even for a long way."""
    for n, block in enumerate(blocks, 1):
        if (low := block.min()) < _FAT_BELOW_HU:
            return "ct"
        if low != block.max() or n == _BLOCKS_TO_SEE:
            values = np.unique(block.reshape(-1)[::7])
            return "labels" if len(values) <= _MOST_LABELS and np.abs(values - values.round()).max() < 0.05 else "other"
    return "blank"


def is_binary(path: Path) -> bool:
    """Whether a volume file holds nothing but 0 and one higher value. A scan soon shows that it does not."""
    value = 0
    with suppress(CaseError, OSError):
        for block in reader_of(path).blocks(path, path.name):
            value = value or block.max()
            if value < 0 or ((block != 0) & (block != value)).any():
                return False
        return True
    return False


@dataclass(frozen=True)
class MaskFile(VolumeFile):
    structure: str | None = None
    segments: tuple[itk.Segment, ...] = ()
    """If it names its own structures."""

    @property
    def is_one_layer(self) -> bool:
        return len(self.segments) > 1 and not any(segment.layer for segment in self.segments)

    @property
    def structures(self) -> tuple[str, ...]:
        return tuple(s.name for s in self.segments) or (() if self.structure is None else (self.structure,))

    def values(self) -> set[int]:
        """The labels that it holds, as far as it can be read."""
        found: set[int] = set()
        with suppress(CaseError, OSError, ValueError, OverflowError):
            for block in reader_of(self.path).blocks(self.path, self.subject):
                found.update(map(round, np.unique(block[block > 0]).tolist()))
        return found - {0}

    def read(self, image: Grid, digests: Digests) -> Iterator[MaskVolume]:
        if self.segments:
            volumes = itk.read_segments(self.path, self.subject, self.segments, self.orientation)
            for segment, volume in zip(self.segments, volumes, strict=True):
                self.check_unchanged()
                yield MaskVolume(self.subject, segment.name, volume, is_from_map=self.is_one_layer)
        else:
            yield MaskVolume(self.subject, self.structure, self.read_as("labels", digests))


@dataclass(frozen=True)
class ImageFile(VolumeFile):
    masks: tuple[Mask, ...] = ()
    phase: str | None = None
    """As a manifest declares it."""

    @property
    def traits(self) -> Traits:
        return Traits(phase=self.phase, phase_from=self.phase and "manifest")

    def read(self, digests: Digests, threads: int = 1) -> Volume:
        return self.read_as("image", digests)


@dataclass(frozen=True)
class SetAside:
    """Files that cannot be used, listed so that their owner learns why."""

    problem: CaseError
    files: tuple[Path, ...]
    masks = ()
    traits = Traits()

    @property
    def subject(self) -> str:
        return self.problem.subject

    def header(self) -> NoReturn:
        raise replace(self.problem)

    def read(self, digests: Digests, threads: int = 1) -> NoReturn:
        self.header()


@dataclass(frozen=True)
class Case:
    name: str
    scans: tuple[Scan, ...]
    split: Split = "train"
    problem: CaseError | None = None
    """Set when the way its files are arranged already rules the case out."""
    notes: tuple[str, ...] = ()
    patient: str = ""
    """The same for the cases of one patient, where that is known. It may name them, so it is never stored."""
    is_named: bool = False
    """Whether its name was stated, as in a manifest or by a study's UID, and not taken from a path."""
    description: Path | None = None
    """The dataset.json that speaks for it."""
    channels: Mapping[str, tuple[Scan, ...]] = field(default_factory=dict, hash=False)
    """The scans that the input names for a channel. One that is not listed may be among `scans`, as a phase."""
    aligned: tuple[str, ...] = ()
    """The channels that the input's format promises to be aligned already."""
    columns: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Its cells in a manifest's other columns. They may hold patient details, so no store or policy gets them."""

    @property
    def files(self) -> list[Path]:
        parts = [part for scan in self.scans for part in (scan, *scan.masks)]
        parts += [scan for scans in self.channels.values() for scan in scans]
        return list(dict.fromkeys(file for part in parts for file in part.files))


@dataclass(frozen=True)
class Dataset:
    cases: Sequence[Case]
    classes: Mapping[int, str] = field(default_factory=dict)
    """The names of the values in label maps, where the data set gives them."""
    notes: tuple[str, ...] = ()
    channels: Mapping[str, ChannelKind] = field(default_factory=dict)
    """In order, if the search was for channels."""
    is_partial: bool = False
    """Whether a folder, a link or an archive could not be read, so that cases may only seem to be gone."""

    @property
    def map_values(self) -> int:
        """The highest value that belongs to label maps: the last named one or, if they name none, 255."""
        masks = (mask for case in self.cases for scan in case.scans for mask in scan.masks)
        return max(self.classes, default=255 * any(not mask.structures for mask in masks))

    def structure_values(self) -> dict[str, int]:
        """A label value for each separately stored structure, the same in every case."""
        names = {name for case in self.cases for scan in case.scans for mask in scan.masks for name in mask.structures}
        return number_structures(names, self.classes, self.map_values)


def number_structures(names: Iterable[str], classes: Mapping[int, str], taken: int) -> dict[str, int]:
    """A name that is known, in any letter case, keeps its value. Others follow `taken` in alphabetical order."""
    values = {name.casefold(): value for value, name in classes.items()}
    free = count(max([taken, *classes]) + 1)
    for key in sorted({name.casefold() for name in names} - set(values)):
        values[key] = next(free)
    return {name: values[name.casefold()] for name in sorted(names)}


def volume_stem(name: str) -> str | None:
    """A file name without its ending, if that is a volume format's."""
    stem, found = _VOLUME_SUFFIX.subn("", name)
    return stem if found and stem and not name.startswith(".") else None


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
    taken = {name for name, uses in counts.items() if uses == 1}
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
