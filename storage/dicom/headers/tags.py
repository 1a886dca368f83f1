"""Header values by keyword. pydicom parses the file, and values come from its raw bytes: quicker, and more lenient."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_VR
from pydicom.filereader import read_partial
from pydicom.tag import Tag

PIXEL_DATA = 0x7FE00010
_BINARY = {"US": "u2", "US or SS": "u2", "SS": "i2", "UL": "u4", "FL": "f4", "FD": "f8"}
_tag = cache(Tag)
_UNDEFINED = 0xFFFFFFFF
_MACROS = tuple(
    f"{name}Sequence"
    for name in """
    PlanePosition PlaneOrientation PixelMeasures PixelValueTransformation FrameContent CTImageFrameType CTReconstruction
    CardiacSynchronization SegmentIdentification MultienergyCTCharacteristics UnassignedSharedConvertedAttributes
    UnassignedPerFrameConvertedAttributes CTXRayDetails
    """.split()  # noqa: SIM905
)

Extent = tuple[int, int]


@contextmanager
def quietly() -> Iterator[None]:
    """Hide pydicom's warnings. They quote the values that they object to, which may name a patient."""
    with warnings.catch_warnings(action="ignore"):
        yield


@cache
def _binary_type(keyword: str) -> str | None:
    return _BINARY.get(dictionary_VR(keyword))


@cache
def _number(keyword: str) -> int:
    return int(Tag(keyword))


@cache
def numbers_of(keywords: tuple[str, ...]) -> list[Any]:
    return list(map(_number, keywords))


class Tags:
    """Data sets searched in turn: a frame's own values, then those that it shares."""

    def __init__(self, *datasets: Any) -> None:
        self.datasets = datasets
        self._elements = {int(tag): (d, element) for d in reversed(datasets) for tag, element in d.items()}

    def over(self, *inner: "Tags") -> "Tags":
        """These values, overridden by those of `inner`; its first has the last word."""
        merged = Tags()
        merged.datasets, merged._elements = self.datasets, dict(self._elements)
        for tags in reversed(inner):
            merged._elements |= tags._elements
        return merged

    def with_elements(self, elements: Mapping[int, Any]) -> "Tags":
        """A copy with pydicom's elements in the place of those that have the same tags."""
        changed, known = self.over(), self._elements
        changed._elements |= {tag: (known[tag][0], element) for tag, element in elements.items() if tag in known}
        return changed

    def _element(self, keyword: str) -> Any:
        return self._elements.get(_number(keyword), (None, None))[1]

    def has(self, keyword: str) -> bool:
        return self._element(keyword) is not None

    @property
    def is_cut_short(self) -> bool:
        """Whether the file ends inside the value of an element."""
        raw = (element for _, element in self._elements.values() if element.is_raw and element.length != _UNDEFINED)
        return any(len(element.value or b"") < element.length for element in raw)

    def text(self, keyword: str) -> str:
        """In the character set of its data set, which an item of a sequence inherits."""
        dataset, element = self._elements.get(_number(keyword), (None, None))
        value = getattr(element, "value", None) or ""
        if dataset is None or not isinstance(value, bytes):
            return str(value)
        if value.isascii() and b"\x1b" not in value:
            return value.decode().strip("\0 ")
        encodings = convert_encodings(dataset.original_character_set)
        return decode_bytes(value, encodings, {ord("^"), ord("=")}).strip("\0 ")

    def numbers(self, keyword: str) -> list[float]:
        """Empty if the value is absent, or is not a list of finite numbers."""
        element = self._element(keyword)
        if element is None or not element.value:
            return []
        try:
            if binary := _binary_type(keyword):
                return np.frombuffer(element.value, "><"[element.is_little_endian] + binary).tolist()
            values = [float(part) for part in element.value.strip(b"\0 ").replace(b",", b".").split(b"\\")]
        except ValueError:
            return []
        return values if math.isfinite(sum(values)) else []

    def number(self, keyword: str, default: float = math.nan) -> float:
        return next(iter(self.numbers(keyword)), default)

    def seconds(self, keyword: str) -> float:
        """The time of day in a time or date-time value."""
        text = self.text(keyword).replace(":", "")[8 if keyword.endswith("DateTime") else 0 :]
        match = re.match(r"(\d\d)(\d\d)(\d\d(?:\.\d+)?)?", text)
        return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3] or 0) if match else math.nan

    def items(self, keyword: str) -> list["Tags"]:
        dataset, _ = self._elements.get(_number(keyword), (None, None))
        return [] if dataset is None else [Tags(item) for item in dataset[_tag(keyword)].value or ()]

    def inside(self, *path: str) -> list["Tags"]:
        """The items at the end of a path of nested sequences."""
        level: list[Tags] = [self]
        for keyword in path:
            level = [item for tags in level for item in tags.items(keyword)]
        return level

    def frames(self) -> list["Tags"]:
        """The values that hold for each frame, whether they are its own, shared, or at the top level."""
        shared = self.over(*(g for item in self.items("SharedFunctionalGroupsSequence") for g in item._groups()))
        return [shared.over(*item._groups()) for item in self.items("PerFrameFunctionalGroupsSequence")] or [shared]

    def _groups(self) -> list["Tags"]:
        return [item for macro in _MACROS for item in self.items(macro)[:1]]


def read_start(path: Path | str, keywords: tuple[str, ...]) -> Tags:
    """Some values of a header. The file is read only as far as the last of them."""
    wanted = numbers_of(keywords)
    last = max(wanted)
    with open(path, "rb") as file:
        return Tags(read_partial(file, lambda tag, _vr, _length: tag > last, force=True, specific_tags=wanted))


def read_tags(file: BinaryIO, keywords: tuple[str, ...] | None = None) -> tuple[Tags, Extent | None]:
    """A file's header, and the offset and declared length of its pixel data if it has any."""
    found: list[tuple[str | None, int]] = []

    def is_at_pixels(tag: Any, vr: str | None, length: int) -> bool:
        if is_there := tag.real == PIXEL_DATA:
            found.append((vr, length))
        return is_there

    dataset = read_partial(file, is_at_pixels, force=True, specific_tags=keywords and numbers_of(keywords))  # type: ignore
    extent = (file.tell() + (12 if found[-1][0] else 8), found[-1][1]) if found else None
    return Tags(dataset, dataset.file_meta), extent
