"""What the text headers of NRRD and MetaImage files have in common."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal

import numpy as np

from ..grid import Array

Encoding = Literal["raw", "gzip", "zlib", "bzip2", "text", "hex"]

_MAX_HEADER_BYTES = 1 << 24
_MAX_FILES = 100_000
_PATTERN = re.compile(r"([^%]*%\d{0,2}(?:\.\d)?[di][^%]*?)((?: +-?\d+){0,4})")


@dataclass(frozen=True)
class Description:
    """What a header says, before it is checked."""

    size: tuple[int, ...]
    """Voxels along each spatial axis, the fastest first."""
    layers: int
    """Values in each voxel."""
    dtype: np.dtype
    steps: Array | None
    """The step along each axis, as columns, in the file's unit. LPS if `is_oriented`."""
    origin: Array
    is_oriented: bool
    encoding: Encoding
    files: tuple[str, ...]
    """The data files, which hold equal shares of the voxels. Empty if the voxels follow the header."""
    unit_mm: float = 1.0
    skipped_lines: int = 0
    header_bytes: int = 0
    """Where in a data file its data starts. -1 means that the data is the file's last bytes."""
    skipped_bytes: int = 0
    """As `header_bytes`, but counted after decompression."""


def lines_of(file: BinaryIO) -> Iterator[str]:
    """The header's lines. After each, the file stands at the start of the next."""
    left = _MAX_HEADER_BYTES
    while line := file.readline(left):
        left -= len(line)
        if b"\0" in line or not left:
            raise ValueError("it runs into binary data")
        yield line.decode(errors="surrogateescape").rstrip("\r\n")


def numbers(text: str, count: int) -> Array:
    values = np.array([float(word) for word in re.findall(r"[^\s(),]+", text)])
    if len(values) != count or not count:
        raise ValueError(f"{text[:40]!r} is not {count} numbers")
    return values


def whole_numbers(text: str, count: int) -> tuple[int, ...]:
    if not all(map(float.is_integer, values := numbers(text, count).tolist())):
        raise ValueError(f"{text[:40]!r} is not {count} whole numbers")
    return tuple(map(int, values))


def data_files(field: str, listed: Iterable[str], slices: int = 0) -> tuple[str, ...]:
    """The names that a data file field stands for: a list, a pattern with its first, last and step, or itself."""
    if field.split()[:1] == ["LIST"]:
        names = tuple(name.strip() for name in listed)
    elif found := _PATTERN.fullmatch(field):
        given = [int(word) for word in found[2].split()]
        first = given[0] if given else 1
        last = given[1] if len(given) > 1 else first + slices - 1
        step = given[2] if len(given) > 2 else 1
        names = tuple(found[1] % n for n in range(first, last + (1 if step > 0 else -1), step)[: _MAX_FILES + 1])
    else:
        names = (field,) * bool(field)
    if not 0 < len(names) <= _MAX_FILES:
        raise ValueError(f"it must name from 1 to {_MAX_FILES:,} data files")
    return names
