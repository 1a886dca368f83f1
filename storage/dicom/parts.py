"""What the index keeps of a file: no pixels, no free text and no identifier."""

from typing import Any, NamedTuple

import numpy as np

from ..errors import Category


class Encoding(NamedTuple):
    syntax: str
    rows: int
    columns: int
    bits: int
    stored_bits: int
    signed: bool
    frames: int
    padding: tuple[int, ...]
    """The lowest and highest stored value that mean "outside the field of view", or nothing."""


class Part(NamedTuple):
    """What a run of frames in one series has in common."""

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
    labels: tuple[str, tuple[str, ...], tuple[str, ...], tuple[int, ...]] | None = None
    """For a SEG or RTSTRUCT: that word, its structures, and the series and instances that it refers to."""

    @staticmethod
    def from_json(values: list[Any]) -> "Part":
        part = Part(*_frozen(values))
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
        ("slope", "f8"),  # NaN if absent, like the next four
        ("intercept", "f8"),
        ("acquisition", "f8"),
        ("instance", "f8"),
        ("time", "f8"),
        ("uid", "i8"),
        ("sample", "i8"),  # a digest of some of the pixel data
        ("bare", "?"),  # the pixels are a mask's
        ("damaged", "?"),
    ]
)

UNKNOWN_SERIES = ""
"""The series of a file that breaks off before it names one."""
