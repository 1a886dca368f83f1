"""Digests, fingerprints and safe writes of plain files."""

import ctypes
import errno
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

Digests = dict[Path, str]
"""Filled in by readers and writers as bytes pass, so that no file is read again just to hash it."""

UNPACKED = ".ctprep-unpacked"
"""The name of the folder that archives are unpacked into."""

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def digest(data: bytes | memoryview | str) -> str:
    """The XXH3-128 hash in hexadecimal. It detects accidental change at memory speed, but is not cryptographic."""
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
        """Read what is left, and return the whole file's digest."""
        while self.read(1 << 20):
            pass
        return self._hash.hexdigest()


def digest_file(path: Path) -> str:
    with DigestReader(path) as file:
        return file.finish()


def stamp(paths: Iterable[Path | str]) -> str:
    """A digest of the files' sizes, times and inodes. It changes when one is written or replaced, and reads none."""
    return digest(repr(list(map(_stamp, paths))))


def _stamp(path: Path | str) -> tuple[int, ...]:
    """An unpacked file is made anew on every run. Its modification time stands for its archive's stamp."""
    status = os.stat(path)
    is_unpacked = UNPACKED in str(path) and UNPACKED in os.path.realpath(path)
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)[: 2 if is_unpacked else 4]


@dataclass(frozen=True)
class Fingerprint:
    """The stamp and the content digest of a list of files. It holds none of their names."""

    stamp: str
    digest: str

    @staticmethod
    def of(paths: Sequence[Path], stamped: str, known: Digests) -> "Fingerprint":
        """`stamped` is the files' stamp from before they were read. Only files that are not `known` are hashed."""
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


def sync(path: Path | str) -> None:
    """Wait until a file's bytes, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one atomic step. Returns False where that is impossible, as on NFS, Lustre and macOS."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return swap is not None and not swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)


def vacant(folder: Path, name: str | Path) -> Path:
    """An unused path for `name`: in `folder`, or else in its subfolder 2, 3 and so on. Its parent is created."""
    places = (folder / (str(n) if n > 1 else "") / name for n in count(1))
    place = next(place for place in places if not os.path.lexists(place))
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


@contextmanager
def replacing(path: Path, durable: bool = True, private: bool = False) -> Iterator[Path]:
    """Give a temporary path that takes the place of `path` if the block succeeds.

    If `durable`, a power cut too leaves either the old file or the whole new one. If `private`, only its owner can
    read it, from its first byte on.
    """
    temporary = path.with_name(f".{path.name}.partial")
    try:
        if private:
            temporary.unlink(missing_ok=True)
            temporary.touch(0o600, exist_ok=False)
        yield temporary
        if durable:
            sync(temporary)
        temporary.replace(path)
        if durable:
            sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any, durable: bool = False) -> None:
    """Write a JSON file atomically. A store's files need not be `durable`, since its commit syncs them together."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, durable) as temporary:
        temporary.write_text(json.dumps(value, indent=1), "utf-8")


def read_json(path: Path) -> Any:
    with io.FileIO(path) as file:
        return json.loads(file.readall())
