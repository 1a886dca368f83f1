"""What the readers of volume files share: streaming voxels, sampling their bytes, and reporting damage."""

import errno
import io
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from isal import igzip, igzip_lib

from ..errors import CaseError, Doubt
from ..files import DigestReader
from ..grid import Array, Grid
from ..volume import Collector, Content, rescale

AGAIN = "Copy or export the file again."
MAX_DEFLATE_RATIO = 1032
SPOTS = 1024
"""The number of voxels that the second reader checks in each file."""

_BLOCK_VOXELS = 1 << 18
_BLOCK_BYTES = 1 << 18
_INFLATE_ERRORS: Any = (igzip.BadGzipFile, igzip_lib.IsalError, zlib.error)
_BAD_PATH = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Stream(Protocol):
    def readinto(self, buffer: memoryview, /) -> int | None: ...


@dataclass(frozen=True)
class Header:
    """Where a file's voxels lie in the patient, and how they are stored."""

    grid: Grid
    dtype: np.dtype
    slope: float = 1.0
    intercept: float = 0.0

    @property
    def is_scaled(self) -> bool:
        return (self.slope, self.intercept) != (1, 0)

    @property
    def doubts(self) -> tuple[str, ...]:
        """Software that has lost a scan's geometry writes 1 mm steps, often from the origin."""
        grid = self.grid
        is_unit = np.isin(grid.steps, (-1, 0, 1)).all() and (grid.spacing == 1).all()
        if is_unit and (np.abs(grid.origin).max() <= 1 or grid.shape[1:] == (512, 512)):
            return (Doubt("its geometry looks like a placeholder (exactly 1 mm on every axis), so sizes may be false"),)
        return ()


class Probe:
    """Keeps the bytes of a few voxels as a stream passes, so that a second reader need not inflate it again."""

    def __init__(self, size: tuple[int, ...], dtype: np.dtype, start: int = 0) -> None:
        """`size` lists the fastest axis first, and `start` is the offset of the first voxel."""
        flat = np.sort(np.random.default_rng(0).integers(np.prod(size, dtype=np.int64), size=SPOTS))
        self.index = np.column_stack(np.unravel_index(flat, size, order="F"))
        self.offsets = start + flat * dtype.itemsize
        self.values = np.zeros(SPOTS, dtype)
        self._offsets: list[int] = self.offsets.tolist()

    def see(self, position: int, data: Array) -> None:
        """Take those of the voxels that lie in `data`, the stream's bytes from `position` on."""
        size = self.values.itemsize
        first = bisect_left(self._offsets, position)
        last = bisect_left(self._offsets, position + data.size - size + 1)
        if first < last:
            overlapping = np.ndarray((data.size - size + 1,), self.values.dtype, data.data, strides=(1,))
            self.values[first:last] = overlapping[self.offsets[first:last] - position]


def read_voxels(stream: Stream, header: Header, content: Content, subject: str, probe: Probe, start: int = 0) -> Array:
    """The rescaled voxels of a stream that stands at the first of them, which is `start` bytes in."""
    collector, voxels = Collector(header.grid.shape, content, subject), header.grid.voxels
    if header.dtype == collector.array.dtype and not header.is_scaled and isinstance(collector.array, np.ndarray):
        return fill(stream, collector.array, probe, start)
    buffer = np.empty(_BLOCK_VOXELS, header.dtype)
    for done in range(0, voxels, _BLOCK_VOXELS):
        block = fill(stream, buffer[: voxels - done], probe, start + done * buffer.itemsize)
        collector.add(block, header.slope, header.intercept)
    return collector.array


def read_blocks(stream: Stream, header: Header) -> Iterator[Array]:
    """The rescaled voxels, a few at a time."""
    for done in range(0, header.grid.voxels, _BLOCK_VOXELS):
        block = fill(stream, np.empty(min(_BLOCK_VOXELS, header.grid.voxels - done), header.dtype))
        yield rescale(block, header.slope, header.intercept) if header.is_scaled else block


def fill(stream: Stream, array: Array, probe: Probe | None = None, position: int = 0) -> Array:
    """Read into an array. This goes in blocks, since gzip makes a copy of whatever is asked for."""
    data = array.reshape(-1).view(np.uint8)
    for done in range(0, data.size, _BLOCK_BYTES):
        block = data[done : done + _BLOCK_BYTES]
        if stream.readinto(block.data) != block.size:
            raise EOFError
        if probe:
            probe.see(position + done, block)
    return array


def skip(stream: Stream, count: int) -> None:
    """Pass over bytes without holding them, however many a damaged header asks for."""
    for done in range(0, count, _BLOCK_BYTES):
        fill(stream, np.empty(min(_BLOCK_BYTES, count - done), np.uint8))


def drain(stream: Stream) -> int:
    """Read to the end, where a compressed stream checks its checksum. Return the number of bytes that were left."""
    buffer = memoryview(bytearray(1 << 16))
    return sum(iter(lambda: stream.readinto(buffer) or 0, 0))


@contextmanager
def open_hashed(path: Path, subject: str) -> Iterator[io.BufferedReader]:
    """A file whose `raw` attribute is a `DigestReader`."""
    if path.is_fifo():  # opening it would wait for ever
        raise CaseError(subject, "it is a pipe, not a file", "Save the scan as a file.", "conversion_failure")
    file: Any = DigestReader(path)
    with file, io.BufferedReader(file) as buffered:
        yield buffered


def digest_of(file: io.BufferedReader) -> str:
    assert isinstance(file.raw, DigestReader)
    return file.raw.finish()


@contextmanager
def reporting_damage(subject: str, what: str = "it") -> Iterator[None]:
    """Turn the errors of a missing, short or corrupt file into a reason that names it."""
    try:
        yield
    except EOFError:
        raise damaged(subject, "the file is truncated") from None
    except _INFLATE_ERRORS as error:
        raise damaged(subject, f"its compressed data is damaged ({error})") from None
    except OSError as error:
        if error.errno is None:  # as bzip2 raises it
            raise damaged(subject, f"its compressed data is damaged ({error})") from None
        if error.errno not in _BAD_PATH:
            raise
        remedy = "Check the path, its permissions and any link that it goes through."
        raise CaseError(subject, f"{what} cannot be opened ({error.strerror})", remedy, "conversion_failure") from None


def damaged(subject: str, cause: str) -> CaseError:
    return CaseError(subject, cause, AGAIN, "conversion_failure")


def given_directions(orientation: str | None, subject: str, lack: str) -> Array:
    """For a file that states no orientation: the LPS direction of each axis, as columns, from the user's code."""
    if orientation is None:
        remedy = "Convert the scan again or, if you know how its axes run, give --orientation (such as LPS or RAS)."
        raise CaseError(subject, f"{lack}, so left cannot be told from right", remedy, "missing_metadata")
    return np.array([[(letter == to) - (letter == fro) for letter in orientation] for to, fro in ("LR", "PA", "SI")])
