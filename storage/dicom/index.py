"""Read the headers of many files, in batches that workers can share and a rerun can skip."""

import base64
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.metadata import version
from typing import Any, BinaryIO

import numpy as np

from ..cache import DiskCache
from ..files import digest, stamp
from ..grid import Array
from .parts import FRAME, UNKNOWN_SERIES, Entry, Part, plain_entry

_BATCH_FILES = 128
_FORMAT = 3
"""Of the cache. Raise it when the records change, or what is read into them."""
_OTHER_ENDINGS = tuple(
    f".{ending}"
    for ending in "csv tsv txt json xml html md pdf png jpg jpeg npy npz py exe dll".split()  # noqa: SIM905
)
_UNREADABLE = Part(UNKNOWN_SERIES, UNKNOWN_SERIES)

Batch = Sequence[str]
Spread = Callable[[Callable[[Batch], Any], Sequence[Batch]], Iterable[tuple[Batch, Any]]]
"""Yields each batch with the function's result for it, in any order."""


@dataclass
class Listing:
    """The frames in a list of files."""

    files: Sequence[str]
    parts: list[Part]
    frames: Array
    """Of type `FRAME`, in the order of the files."""
    cache: DiskCache

    def remembered(self, key: str, compute: Callable[[], Any]) -> Any:
        """A JSON value from the index's cache, computed and stored if it is not there."""
        if (value := self.cache.get(key := cache_key(key))) is None:
            self.cache.put(key, value := compute())
        return value

    def path(self, file: Any) -> str:
        return self.files[int(file)]

    def part(self, frame: Any) -> Part:
        return self.parts[int(frame["part"])]


def _in_turn(work: Callable[[Batch], Any], batches: Sequence[Batch]) -> Iterator[tuple[Batch, Any]]:
    return ((batch, work(batch)) for batch in batches)


@dataclass(frozen=True)
class Index:
    """Reads headers through a cache, so that a rerun reads only those of changed files."""

    cache: DiskCache = field(default_factory=lambda: DiskCache(None))
    spread: Spread = _in_turn
    modality: str = "CT"
    """Images of any other are listed without their frames."""

    def read(self, groups: Sequence[Sequence[str]]) -> list[Listing]:
        """A listing for each group of files. Files that are not DICOM have no frames in it."""
        groups = [[file for file in files if not file.casefold().endswith(_OTHER_ENDINGS)] for files in groups]
        batched = [list(_batches(files)) for files in groups]
        keys = {batch: _key(batch, self.modality) for batches in batched for batch in batches}
        known = {batch: _unpack(found) for batch, key in keys.items() if (found := self.cache.get(key))}
        for batch, found in self.spread(
            partial(_read_batch, modality=self.modality), [batch for batch in keys if batch not in known]
        ):
            known[tuple(batch)] = _unpack(found)
            if found["lasting"]:
                self.cache.put(keys[tuple(batch)], found)
        return [
            _join(files, [(len(b), *known[b]) for b in batches], self.cache)
            for files, batches in zip(groups, batched, strict=True)
        ]


def _batches(files: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Names decide where batches end, so one new file changes one batch."""
    start = 0
    for stop, file in enumerate(files, 1):
        if zlib.crc32(os.fsencode(file)) % _BATCH_FILES == 0 or stop - start == 3 * _BATCH_FILES or stop == len(files):
            yield tuple(files[start:stop])
            start = stop


@cache
def _release() -> str:
    return f"{version('ctprep')} {_FORMAT}"


def cache_key(name: str) -> str:
    """The key of a value in the index's cache. Another release does not find it."""
    return digest(f"{_release()} {name}")


def _key(batch: Batch, modality: str) -> str:
    with suppress(OSError):
        return digest("\0".join([_release(), modality, stamp(batch), *batch]))
    return "unreadable"


def _read_batch(batch: Batch, modality: str) -> dict[str, Any]:
    parts: dict[Part, int] = defaultdict(lambda: len(parts))
    rows, lasting, reader = [], True, cache(partial(_entry_reader, modality))
    for number, path in enumerate(batch):
        try:
            entries = _read_file(path, reader)
        except OSError:
            entries, lasting = [plain_entry(_UNREADABLE, damaged=True)], False
        rows += [(number, parts[part], *own) for part, own in entries]
    frames = base64.b64encode(zlib.compress(np.array(rows, FRAME).tobytes(), 1)).decode()
    return {"parts": list(parts), "frames": frames, "lasting": lasting}


def _entry_reader(modality: str) -> Callable[[BinaryIO, str], list[Entry]]:
    from .headers.entries import EntryReader  # pydicom is loaded only where there is DICOM

    return EntryReader(modality).read


def _read_file(path: str, reader: Callable[[], Callable[[BinaryIO, str], list[Entry]]]) -> list[Entry]:
    if not os.path.isfile(path) and os.path.exists(path):  # opening a pipe would wait for ever
        return []
    with open(path, "rb") as file:
        start = file.read(132)
        is_marked = start[128:] == b"DICM"
        if not is_marked and start[:2] not in (b"\x02\0", b"\x08\0", b"\0\x08"):
            return []
        file.seek(0)
        from .headers.tags import quietly

        read = reader()
        try:
            with quietly():
                return read(file, os.path.dirname(path))
        except Exception:  # pydicom raises all kinds on a damaged file
            return [plain_entry(_UNREADABLE, damaged=True)] if is_marked else []


def _unpack(found: dict[str, Any]) -> tuple[list[Part], Array]:
    frames = np.frombuffer(zlib.decompress(base64.b64decode(found["frames"])), FRAME)
    return [Part.from_json(part) for part in found["parts"]], frames


def _join(files: Sequence[str], batches: list[tuple[int, list[Part], Array]], store: DiskCache) -> Listing:
    numbers: dict[Part, int] = defaultdict(lambda: len(numbers))
    frames, first, at = np.empty(sum(len(frames) for _, _, frames in batches), FRAME), 0, 0
    for count, parts, found in batches:
        block = frames[at : at + len(found)]
        block[:] = found
        block["file"] += first
        block["part"] = np.array([numbers[part] for part in parts], int)[found["part"]]
        first, at = first + count, at + len(found)
    return Listing(files, list(numbers), frames, store)
