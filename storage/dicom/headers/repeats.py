"""Read the headers of files that are much alike, as the slices of a series are.

Of a slice's hundred or more elements, all but a dozen have the bytes of the slice before. Those are only compared, and
pydicom parses the others. A header that differs in any other way is parsed whole.
"""

from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from io import BytesIO
from itertools import pairwise
from typing import Any, BinaryIO

from pydicom.filereader import data_element_generator

from .tags import PIXEL_DATA, Extent, Tags, numbers_of, read_tags

_HEAD_BYTES = 1 << 15
_PREAMBLE, _FIRST_ELEMENT = 128, 132
_META_END = 0x00030000
_PATTERNS = 8
_SPARE_LESSONS = 16
"""Learning a pattern costs as much as parsing a header. It stops when this many more were learnt than were used."""
_FIXED = ("MediaStorageSOPClassUID", "TransferSyntaxUID", "SpecificCharacterSet")


class _Parser:
    """pydicom's parser, for single elements at known places."""

    def __init__(self, head: bytes, is_implicit: bool, is_little: bool) -> None:
        self._file = BytesIO(head)
        self._meta = data_element_generator(self._file, False, True)
        self._rest = data_element_generator(self._file, is_implicit, is_little)

    def element(self, start: int, is_meta: bool) -> tuple[Any, int]:
        """The element, and where it ends."""
        self._file.seek(start)
        return next(self._meta if is_meta else self._rest), self._file.tell()


class _Pattern:
    """A header that was parsed whole, and which of its elements have been seen to vary."""

    def __init__(self, head: bytes, tags: Tags, extent: Extent) -> None:
        self._tags, self._declared, self._encoding = tags, extent[1], tags.datasets[0].original_encoding
        self._head, self._stop = head, extent[0]
        self._places = dict(self._find_places())
        """Where each element lies, by its tag."""
        self._vary(set())

    def _find_places(self) -> Iterator[tuple[int, slice]]:
        parser, start, last = _Parser(self._head, *self._encoding), _FIRST_ELEMENT, 0
        pixels = self._stop - (8 if self._encoding[0] else 12)
        while start < pixels:
            element, stop = parser.element(start, self._head.startswith(b"\2\0", start))
            if not last < (tag := int(element.tag)) < PIXEL_DATA or stop > pixels:
                raise ValueError("the elements are out of order")
            yield tag, slice(start, stop)
            start, last = stop, tag

    def learn_from(self, other: "_Pattern", fixed: set[int]) -> bool:
        """Let vary whatever differs in a header with the same elements, unless one of these is `fixed`."""
        if self._places.keys() != other._places.keys():
            return False
        differing = {tag for tag, place in self._places.items() if self._head[place] != other._head[other._places[tag]]}
        if is_alike := not differing & fixed:
            self._vary(differing.union(other._varying))
        return is_alike

    def _vary(self, tags: set[int]) -> None:
        self._varying = sorted(tags)
        places = [slice(0, _PREAMBLE), *map(self._places.__getitem__, self._varying), slice(self._stop, 0)]
        self._between = [self._head[before.stop : after.start] for before, after in pairwise(places)]

    def match(self, head: bytes) -> tuple[Tags, Extent, dict[int, Any]] | None:
        """If a header follows the pattern: what `read_tags` would give, and the varying elements."""
        if not head.startswith(self._between[0], _PREAMBLE):
            return None
        parser, at, found = _Parser(head, *self._encoding), _PREAMBLE + len(self._between[0]), {}
        for tag, same in zip(self._varying, self._between[1:], strict=True):
            found[tag], at = parser.element(at, tag < _META_END)
            if found[tag].tag.real != tag or not head.startswith(same, at):
                return None
            at += len(same)
        return self._tags.with_elements(found), (at, self._declared), found


class HeaderReader:
    """Gives the same `keywords` of file after file. `own` are those of them that each slice has its own value for."""

    def __init__(self, keywords: tuple[str, ...], own: tuple[str, ...]) -> None:
        self._keywords, self._shared = keywords, {*numbers_of(keywords)} - {*numbers_of(own)}
        self._fixed = {*numbers_of((*_FIXED, *(keyword for keyword in keywords if keyword.endswith("Sequence"))))}
        self._patterns, self._lessons = deque[_Pattern](maxlen=_PATTERNS), _SPARE_LESSONS

    def read(self, file: BinaryIO) -> tuple[Tags, Extent | None, Hashable]:
        """As `read_tags`, with a key. Headers that have the same key, unless it is None, differ only in `own`."""
        head = file.read(_HEAD_BYTES)
        for pattern in self._patterns:
            with suppress(Exception):  # pydicom raises all kinds on bytes that are no element
                if found := pattern.match(head):
                    self._lessons += 1
                    shared = (element.value for tag, element in found[2].items() if tag in self._shared)
                    hash(key := (pattern, *shared))
                    return found[0], found[1], key
        with suppress(Exception):  # a header longer than this, or a damaged one, is read from the file
            tags, extent = read_tags(BytesIO(head), self._keywords)
            if extent:
                self._learn(head, tags, extent)
                return tags, extent, None
        file.seek(0)
        return *read_tags(file, self._keywords), None

    def _learn(self, head: bytes, tags: Tags, extent: Extent) -> None:
        if self._lessons and head.startswith(b"DICM", _PREAMBLE):
            self._lessons -= 1
            with suppress(Exception):
                new = _Pattern(head, tags, extent)
                if old := next((old for old in self._patterns if new.learn_from(old, self._fixed)), None):
                    self._patterns.remove(old)
                self._patterns.appendleft(new)
