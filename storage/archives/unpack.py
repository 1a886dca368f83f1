"""Unpack one zip or tar archive into a folder, as plain files only and within limits on its expansion."""

import bz2
import errno
import io
import lzma
import os
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

from isal import igzip, isal_zlib

from ..files import stamp

MAX_EXPANSION = 100
"""An archive may unpack to this many times its size, or to `ALWAYS_ALLOWED_BYTES` if that is more."""
ALWAYS_ALLOWED_BYTES = 4 * 2**30
MAX_FILES = 2_000_000

_ENDING = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_NEEDS_ITS_NAME = re.compile(r"\.(nii|gz|nrrd|nhdr|mha|mhd|z?raw|json|zip|tar)$", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": igzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_BLOCK_BYTES = 4096
"""What a file or folder takes on the disk, at least."""
_PIECE_BYTES = 1 << 20
_YOURSELF = "Unpack it yourself, and put the folder in its place."
_AGAIN = "Download or export it again."


class BadArchive(Exception):
    """An archive cannot be used. The arguments are the cause and the remedy, which name none of its files."""


@dataclass
class Allowance:
    """What is left of an archive's limits. The archives inside it draw on the same."""

    size: int
    files: int

    @staticmethod
    def of(archive: Path) -> "Allowance":
        with _blaming_the_archive():
            return Allowance(max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.stat().st_size), MAX_FILES)

    def take(self, size: int, files: int = 1) -> None:
        if size > self.size:
            limit = f"{MAX_EXPANSION} times its size and over {ALWAYS_ALLOWED_BYTES >> 30} GB"
            raise BadArchive(f"it would unpack to over {limit}", f"If you trust it: {_YOURSELF}")
        if files > self.files:
            raise BadArchive(f"it holds more than {MAX_FILES:,} files", _YOURSELF)
        self.size, self.files = self.size - size, self.files - files


class _Member(NamedTuple):
    name: str
    """A relative path that stays inside the archive."""
    open: Callable[[], Any]
    link: str | None = None
    """The name of the member that it is a link to."""


def archive_stem(name: str) -> str | None:
    """A file name without its ending, if that is an archive's."""
    stem, found = _ENDING.subn("", name)
    return stem if found and not name.startswith(".") else None


def unpack(archive: Path, folder: Path, allowance: Allowance) -> None:
    """Write all of an archive's files under a new folder, or none and raise BadArchive. A full disk is an OSError.

    Their modification time is a digest of the archive's stamp, so it is the same each time that they are unpacked.
    """
    try:
        with _blaming_the_archive(), closing(_members(archive, allowance)) as members:
            folder.mkdir()
            before, folders, links = stamp([archive]), {""}, []
            time_ns = int(before[:14], 16)
            for member in members:
                if (parent := posixpath.dirname(member.name)) not in folders:
                    allowance.take(_BLOCK_BYTES * len(parent.split("/")), 0)
                    os.makedirs(folder / parent, exist_ok=True)
                    folders.add(parent)
                if member.link is not None:
                    links.append(member)
                    continue
                with member.open() as source, _create(folder / member.name) as target:
                    shutil.copyfileobj(source, target, _PIECE_BYTES)
                os.utime(target.name, ns=(time_ns, time_ns))
            for member in links:
                if not (source := folder / _inside(member.link or "")).is_file():
                    raise BadArchive("it holds a link to something other than one of its own files", _YOURSELF)
                os.link(source, folder / member.name)
            if stamp([archive]) != before:
                raise BadArchive("it changed during the run", "Wait until it is complete, and run the command again.")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def is_unpacked(archive: Path) -> bool:
    """Whether all of an archive's files already lie beside it, or in a folder of its name there.

    Names such as IM0001 recur in every study, so the largest of the first few must have the same bytes too.
    """
    homes = [archive.parent, archive.with_name(archive_stem(archive.name) or "")]
    largest, is_same = 0, False
    try:
        with _blaming_the_archive(), closing(_members(archive, Allowance.of(archive))) as members:
            for number, member in enumerate(members):
                if not (homes := [home for home in homes if os.path.isfile(home / member.name)]):
                    return False
                copy = homes[-1] / member.name
                if number < 8 and member.link is None and (size := copy.stat().st_size) > largest:
                    with member.open() as ours, copy.open("rb") as theirs:
                        largest, is_same = size, ours.read(_PIECE_BYTES) == theirs.read(_PIECE_BYTES)
    except BadArchive:
        return False
    return is_same


@contextmanager
def _blaming_the_archive() -> Iterator[None]:
    """The libraries raise all kinds of error on a damaged archive, and their messages quote its files' names."""
    try:
        yield
    except (BadArchive, MemoryError):
        raise
    except NotImplementedError:
        raise BadArchive("it is compressed by a method that ctprep lacks, such as Deflate64", _YOURSELF) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(error.errno, f"{error.strerror}, while unpacking the input's archives") from None
        if isinstance(error, OSError) and error.strerror and error.errno != errno.EINVAL:
            remedy = f"Check its permissions. If they are right: {_YOURSELF}"
            raise BadArchive(f"it cannot be unpacked ({error.strerror})", remedy) from None
        raise BadArchive("it is truncated or damaged, or is not a zip or tar archive", _AGAIN) from None


def _create(path: Path) -> IO[bytes]:
    """Some PACS give the slices of several series one name. DICOM is found under any name, so those are numbered."""
    for number in count(1):
        try:
            return (path if number == 1 else path.with_name(f"{number}-{path.name}")).open("xb")
        except FileExistsError:
            if _NEEDS_ITS_NAME.search(path.name) or number == 1000:
                break
    raise BadArchive("it holds several files under one name", _YOURSELF)


def _inside(name: str) -> str:
    parts = [part for part in re.sub(r"^[A-Za-z]:(?=[\\/])", "", name).replace("\\", "/").split("/") if part]
    if ".." in parts:
        raise BadArchive("it holds a path or a link that leads out of it", _AGAIN)
    return "/".join(part for part in parts if part != ".")


def _is_wanted(name: str) -> bool:
    """Discovery skips hidden files, but for the one that marks ctprep's own output."""
    hidden = (part for part in name.split("/") if part.startswith(".") or part == "__MACOSX")
    return bool(name) and all(part == ".ctprep" for part in hidden)


def _members(archive: Path, allowance: Allowance) -> Any:
    """A generator of its files and links. Its first bytes tell the format, since downloads are often misnamed."""
    if not stat.S_ISREG(archive.stat().st_mode):  # opening a pipe would wait for ever
        raise EOFError
    with archive.open("rb") as file:
        start = file.read(8)
        file.seek(0)
        if start.startswith((b"PK\3\4", b"PK\5\6", b"PK00")):
            yield from _zip_members(file, allowance)
        else:
            decompress = next((f for magic, f in _DECOMPRESSORS.items() if start.startswith(magic)), lambda f: f)
            with decompress(file) as stream:
                yield from _tar_members(stream, allowance)


def _zip_members(file: IO[bytes], allowance: Allowance) -> Iterator[_Member]:
    """`zipfile` gives no more bytes than a member declares, and checks their CRC."""

    def read(info: zipfile.ZipInfo) -> IO[bytes]:
        stream = archive.open(info)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            stream._decompressor = isal_zlib.decompressobj(-15)  # type: ignore  # twice as fast as zlib's
        return stream

    with zipfile.ZipFile(file) as archive:
        infos = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
        allowance.take(sum(info.file_size + _BLOCK_BYTES for info in infos), len(infos))
        if any(info.flag_bits & 1 for info in infos):
            raise BadArchive("it is protected by a password", _YOURSELF)
        for info in infos:
            if _is_wanted(name := _inside(info.filename)):
                link = None
                if stat.S_ISLNK(info.external_attr >> 16):
                    link = _target(name, read(info).read(_BLOCK_BYTES).decode())
                yield _Member(name, partial(read, info), link)


class _TarHeader(tarfile.TarInfo):
    """`tarfile` takes a missing or damaged header for the archive's end, which would silently lose slices."""

    @classmethod
    def fromtarfile(cls, tarfile: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tarfile)
        except _TAR_HEADER_FAULTS:
            raise EOFError from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (not self.isreg() and self.size > _PIECE_BYTES):  # it would be read into memory
            raise EOFError
        return super()._proc_member(archive)  # type: ignore


_TAR_HEADER_FAULTS = tuple(getattr(tarfile, f"{fault}HeaderError") for fault in ("Empty", "Truncated", "Invalid"))


def _tar_members(stream: io.BufferedIOBase, allowance: Allowance) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_TarHeader) as archive:
        for info in archive:
            allowance.take(info.size + _BLOCK_BYTES)
            if (info.isreg() or info.issym() or info.islnk()) and _is_wanted(name := _inside(info.name)):
                link = _target(name, info.linkname) if info.issym() else info.linkname if info.islnk() else None
                yield _Member(name, partial(archive.extractfile, info), link)
    while rest := stream.read(_PIECE_BYTES):  # the checksum comes last
        allowance.take(len(rest), 0)
        if rest.strip(b"\0"):  # what looked like the end was a zeroed header
            raise EOFError


def _target(name: str, link: str) -> str:
    return ".." if link.startswith("/") else posixpath.normpath(posixpath.join(posixpath.dirname(name), link))
