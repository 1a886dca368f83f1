"""pydicom parses a file; values are taken from its raw bytes, which is quicker and forgives sloppy writers."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO

import numpy as np
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_VR
from pydicom.filereader import read_partial
from pydicom.tag import Tag

_PIXEL_DATA = 0x7FE00010
_BINARY = {"US": "u2", "US or SS": "u2", "SS": "i2", "UL": "u4", "FL": "f4", "FD": "f8"}
_tag = cache(Tag)


@contextmanager
def quietly() -> Iterator[None]:
    """pydicom's warnings quote the values that they object to, which may name a patient."""
    with warnings.catch_warnings(action="ignore"):
        yield


@cache
def _binary_type(keyword: str) -> str | None:
    return _BINARY.get(dictionary_VR(keyword))


@cache
def _tags(keywords: tuple[str, ...]) -> list[Any]:
    return [int(Tag(keyword)) for keyword in keywords]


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

    def _element(self, keyword: str) -> Any:
        return self._elements.get(_tags((keyword,))[0], (None, None))[1]

    def text(self, keyword: str) -> str:
        value = getattr(self._element(keyword), "value", None) or ""
        if not isinstance(value, bytes):
            return str(value)
        if value.isascii() and b"\x1b" not in value:
            return value.decode().strip("\0 ")
        encodings = convert_encodings(self.datasets[0].get("SpecificCharacterSet"))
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
        dataset, _ = self._elements.get(_tags((keyword,))[0], (None, None))
        return [] if dataset is None else [Tags(item) for item in dataset[_tag(keyword)].value or ()]

    def inside(self, *path: str) -> list["Tags"]:
        """The items at the end of a path of nested sequences."""
        level: list[Tags] = [self]
        for keyword in path:
            level = [item for tags in level for item in tags.items(keyword)]
        return level

    def groups(self, macros: Sequence[str]) -> list["Tags"]:
        return [item for macro in macros for item in self.items(macro)[:1]]


def read_tags(file: BinaryIO, keywords: tuple[str, ...] | None = None) -> tuple[Tags, tuple[int, int] | None]:
    """A file's header, and the offset and declared length of its pixel data if it has any."""
    found: list[tuple[str | None, int]] = []

    def is_pixels(tag: Any, vr: str | None, length: int) -> bool:
        if tag.real == _PIXEL_DATA:
            found.append((vr, length))
        return tag.real == _PIXEL_DATA

    dataset = read_partial(file, is_pixels, force=True, specific_tags=keywords and _tags(keywords))  # type: ignore
    pixels = (file.tell() + (12 if found[-1][0] else 8), found[-1][1]) if found else None
    return Tags(dataset, dataset.file_meta), pixels
