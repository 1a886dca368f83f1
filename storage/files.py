"""Digests, fingerprints and safe writes of plain files."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

Digests = dict[Path, str]
"""Filled in by readers and writers as bytes pass, so that no file is read again just to hash it."""


def digest(data: bytes | memoryview | str) -> str:
    """XXH3-128: it detects change, at memory speed. It is no defence against a forger."""
    return xxhash.xxh3_128_hexdigest(data.encode(errors="surrogateescape") if isinstance(data, str) else data)


def digest_json(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True))


class DigestReader(io.FileIO):
    """A file that hashes what is read from it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._hash = xxhash.xxh3_128()

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._hash.update(memoryview(buffer).cast("B")[:count])
        return count

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._hash.update(data)
        return data

    def finish(self) -> str:
        """The whole file's digest."""
        while self.read(1 << 20):
            pass
        return self._hash.hexdigest()


def digest_file(path: Path) -> str:
    with DigestReader(path) as file:
        return file.finish()


def stamp(paths: Iterable[Path | str]) -> str:
    """Changes whenever one of the files is written or replaced, and costs no read."""
    return digest(repr([(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in map(os.stat, paths)]))


@dataclass(frozen=True)
class Fingerprint:
    """The identity of a list of files, without their names."""

    stamp: str
    digest: str

    @staticmethod
    def of(paths: Sequence[Path], stamped: str, known: Digests) -> "Fingerprint":
        """`stamped` is the files' stamp from before they were read."""
        return Fingerprint(stamped, digest("".join(known.get(path) or digest_file(path) for path in paths)))

    def is_untouched(self, paths: Sequence[Path]) -> bool:
        try:
            return stamp(paths) == self.stamp
        except OSError:
            return False

    def matches(self, paths: Sequence[Path]) -> bool:
        """Whether the files hold the same bytes. They are read only if their stamp has changed."""
        try:
            return self.is_untouched(paths) or Fingerprint.of(paths, "", {}).digest == self.digest
        except OSError:
            return False


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1), "utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
