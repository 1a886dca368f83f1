"""The records that the index keeps of each file. They hold no pixels, no free text and no identifier."""

import os
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from ..errors import Category

_SIGNED_BYTES = 4096


class Encoding(NamedTuple):
    """How a file stores its pixels."""

    syntax: str
    rows: int
    columns: int
    bits: int
    stored_bits: int
    signed: bool
    frames: int
    padding: tuple[int, ...]
    """The lowest and highest stored value that mean "outside the field of view", or nothing."""


class Region(NamedTuple):
    """A segment of a SEG or a region of an RTSTRUCT, and what it was drawn on."""

    at: int
    """Its place in the file's list of segments or of contour sets."""
    number: int
    space: str
    """The frame of reference."""
    series: tuple[str, ...]
    instances: tuple[int, ...]
    problem: str = ""
    """Why it cannot be drawn on any image."""
    facing: tuple[float, ...] = (0, 0, 0)
    """The normal of its contours. The vector's length is their greatest width."""
    warp: float = 0.0
    """How far its contours reach along that normal, in mm."""


class LabelFile(NamedTuple):
    """A SEG or an RTSTRUCT. The names of its regions may name the patient, so they are read when it is matched."""

    modality: str
    regions: tuple[Region, ...]
    instances: tuple[int, ...]
    """The images that the file as a whole refers to."""


class Part(NamedTuple):
    """The header values that a run of frames in one series have in common. UIDs are hashed."""

    study: str
    series: str
    space: str = ""
    """The frame of reference."""
    number: int | None = None
    objection: tuple[str, Category] | None = None
    """Why these frames cannot be part of a CT volume."""
    encoding: Encoding | None = None
    orientation: tuple[float, ...] = ()
    spacing: tuple[float, ...] = ()
    thickness: float = 0.0
    original: bool = False
    lossy: bool = False
    variant: str = ""
    """Differs between reconstructions of one acquisition: by kernel, energy or moment in the heartbeat."""
    phase: str | None = None
    """What the description says: a phase, or "multi"."""
    injection: float | None = None
    filter: str | None = None
    regions: tuple[str, ...] = ()
    kev: float | None = None
    """The energy of a monoenergetic image, or 0 for another image that was computed from spectral data."""
    maker: str = ""
    kvp: float | None = None
    kernel: str = ""
    links: tuple[str, ...] = ()
    """Keys that the pieces of one series still share if its UIDs were split, the surest first."""
    concatenation: tuple[str, int, int] | None = None
    """For a part of a multi-frame image in several files: their UID, its number, and their count or else 0."""
    labels: LabelFile | None = None

    @staticmethod
    def from_json(values: list[Any]) -> "Part":
        part = Part(*_frozen(values))
        if labels := part.labels and LabelFile(*part.labels):
            part = part._replace(labels=labels._replace(regions=tuple(Region(*own) for own in labels.regions)))
        return part._replace(encoding=part.encoding and Encoding(*part.encoding))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


FRAME = np.dtype(
    [
        ("file", "i4"),
        ("part", "i4"),
        ("frame", "i4"),
        ("offset", "i8"),  # of the file's pixel data
        ("position", "f8", 3),
        ("slope", "f8"),  # NaN if absent, like the next five
        ("intercept", "f8"),
        ("acquisition", "f8"),
        ("instance", "f8"),
        ("place", "f8"),  # InstanceNumber or, in a multi-frame image, InStackPositionNumber
        ("time", "f8"),
        ("uid", "i8"),
        ("sample", "i8"),  # a digest of some of the pixel data
        ("signature", "i8"),  # of the file
        ("bare", "?"),  # the pixels are a mask's
        ("damaged", "?"),
    ]
)

NO_OUTLINE = "it has only points or open lines"
"""The problem of a region that was never meant to enclose anything, such as an isocentre."""
UNKNOWN_SERIES = ""
"""The series of a file that breaks off before it names one."""


Entry = tuple[Part, tuple[Any, ...]]
"""A frame: what it shares with others, and its own fields of `FRAME` from "frame" on."""


def plain_entry(part: Part, uid: int = 0, signed: int = 0, damaged: bool = False) -> Entry:
    """The entry of a file that has no CT frames."""
    return part, (0, 0, (np.nan,) * 3, 1.0, *(np.nan,) * 5, uid, 0, signed, False, damaged)


def instance_key(uid: str) -> int:
    """A SOP instance UID as the number in a frame's "uid" field."""
    return xxhash.xxh3_64_intdigest(uid.encode(errors="replace")) >> 1 if uid else 0


def signature(file: BinaryIO, offset: int) -> int:
    """A digest of a file's size, header and middle pixels. With a pixel `offset` of 0, it is of the whole file."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    known = xxhash.xxh3_64(file.read(offset or size), seed=size)
    file.seek((offset + size) // 2)
    known.update(file.read(_SIGNED_BYTES))
    return known.intdigest() >> 1
