"""NRRD and MetaImage files, the formats of ITK and 3D Slicer.

They are streamed here, because ITK ignores the checksums of compressed data and crashes on some damaged headers.
SimpleITK is the second reader, and sees only headers that have passed our checks.
"""

import bz2
import io
import math
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import igzip, igzip_lib

from ..errors import CaseError
from ..files import Digests
from ..grid import Array, Grid, whole
from ..volume import Content, Spots, Volume, check_grid
from ..zarr.spill import allocate, split
from . import metaimage, nrrd, streams
from .streams import Header, Probe, damaged
from .text_header import Description, Encoding

ENDINGS = (".nrrd", ".nhdr", ".mha", ".mhd")
_CHUNK_BYTES = 1 << 18
_MAX_RATIO: dict[Encoding, float] = {"raw": 1, "hex": 1, "text": 8, "bzip2": math.inf}
_HEADER_ERRORS = (KeyError, IndexError, ValueError, OverflowError)


class Segment(NamedTuple):
    name: str
    layer: int
    value: int


@dataclass(frozen=True)
class _File:
    path: Path
    subject: str
    description: Description
    header: Header
    header_end: int
    given: Array | None
    """The directions of its axes, if they are the user's."""

    @property
    def data_bytes(self) -> int:
        return self.header.grid.voxels * self.description.layers * self.header.dtype.itemsize


def _is_nrrd(path: Path) -> bool:
    return path.suffix.casefold() in ENDINGS[:2]


def segments(path: Path) -> list[Segment]:
    """Those of a 3D Slicer segmentation. A mere label map has none: it has one layer, and no chosen name."""
    entries: dict[int, dict[str, str]] = defaultdict(dict)
    with suppress(CaseError, OSError, ValueError):
        if _is_nrrd(path):
            with streams.open_hashed(path, path.name) as file:
                for key, value in nrrd.read_fields(file)[1].items():
                    if match := re.fullmatch(r"Segment(\d{1,5})_(Name|Layer|LabelValue)", key):
                        entries[int(match[1])][match[2]] = value
        found = []
        for n, own in sorted(entries.items()):
            layer = own.get("Layer", 0 if "LabelValue" in own else n)  # older files have a layer for each
            name = own.get("Name", "").encode(errors="surrogateescape").decode(errors="replace") or f"Segment_{n + 1}"
            found.append(Segment(name, int(layer), int(own.get("LabelValue", 1))))
        return found if any(s.layer or not re.fullmatch(r"Segment(_\d+)+", s.name) for s in found) else []
    return []


def files_of(path: Path) -> tuple[Path, ...]:
    """The header, and the data files that it names."""
    with suppress(CaseError, OSError):
        return (path, *(path.parent / name for name in _describe(path, path.name)[0].files))
    return (path,)


def read_header(path: Path, subject: str, orientation: str | None = None) -> tuple[Grid, tuple[str, ...]]:
    """As `nifti.read_header`."""
    file = _checked(path, subject, orientation, bool(segments(path)))
    notes = () if file.given is None else (f"it states no orientation; {orientation} was used, as given",)
    return file.header.grid, (*notes, *file.header.doubts)


def blocks(path: Path, subject: str) -> Iterator[Array]:
    """The voxels, a few at a time, whether or not the file states an orientation."""
    file = _checked(path, subject, "LPS")
    with _voxel_stream(file, None) as stream:
        yield from streams.read_blocks(stream, file.header)


def read_volume(path: Path, subject: str, content: Content, digests: Digests, orientation: str | None = None) -> Volume:
    file = _checked(path, subject, orientation)
    probe, world = _second_reading(file)
    with _voxel_stream(file, digests) as stream:
        array = streams.read_voxels(stream, file.header, content, subject, probe)
    return Volume(array, file.header.grid, Spots("SimpleITK", world, probe.values.astype(float)))


def read_segments(
    path: Path, subject: str, wanted: Sequence[Segment], orientation: str | None = None
) -> Iterator[Volume]:
    file = _checked(path, subject, orientation, layered=True)
    grid, count = file.header.grid, file.description.layers
    if not all(0 <= segment.layer < count for segment in wanted):
        raise damaged(subject, "a segment is in a layer that the file lacks")
    probe, world = _second_reading(file)
    layers = {segment.layer: allocate(grid.shape, file.header.dtype.newbyteorder("=")) for segment in wanted}
    plane = np.empty((1, *grid.shape[1:], count), file.header.dtype)
    with _voxel_stream(file, {}) as stream:
        for z in range(grid.shape[0]):
            streams.fill(stream, plane, probe, z * plane.nbytes)
            for number, layer in layers.items():
                layer[z : z + 1] = plane[..., number]
    seen = probe.values.view(file.header.dtype).reshape(-1, count)
    for segment in wanted:
        mask = allocate(grid.shape, np.uint8)
        for slab in split(whole(grid.shape)):
            mask[slab] = layers[segment.layer][slab] == segment.value
        yield Volume(mask, grid, Spots("SimpleITK", world, (seen[:, segment.layer] == segment.value).astype(float)))


def _describe(path: Path, subject: str) -> tuple[Description, int]:
    """What the header says, and where it ends."""
    with streams.reporting_damage(subject), streams.open_hashed(path, subject) as file:
        try:
            with np.errstate(invalid="ignore", over="ignore"):  # `check_grid` refuses what is not finite
                return (nrrd if _is_nrrd(path) else metaimage).describe(file), file.tell()
        except _HEADER_ERRORS as error:
            detail = f"{str(error)[:40]} is missing or unknown" if isinstance(error, KeyError) else str(error)[:100]
            raise damaged(subject, f"its header is damaged ({detail})") from None


def _checked(path: Path, subject: str, orientation: str | None, layered: bool = False) -> _File:
    told, header_end = _describe(path, subject)
    if len(told.size) != 3 or min(told.size) < 2 or not (told.layers == 1 or (layered and told.layers > 1)):
        cause = "it is not one 3-D volume of single values"
        raise CaseError(subject, cause, "Save each volume or layer, of two slices or more, as a file of its own.")
    if told.steps is None:
        remedy = "Write the true geometry into the header, or convert the scan again."
        raise CaseError(subject, "its header lacks the spacing", remedy, "missing_metadata")
    if max(told.size) >= 2**31 or min(told.header_bytes, told.skipped_bytes, told.skipped_lines - 1) < -1:
        raise damaged(subject, "its header is damaged (a size or an offset is impossible)")
    given = None if told.is_oriented else streams.given_directions(orientation, subject, "it states no orientation")
    steps = told.steps if given is None else given * np.linalg.norm(told.steps, axis=0)
    grid = check_grid(Grid.of(told.size[::-1], steps[:, ::-1] * told.unit_mm, told.origin * told.unit_mm), subject)
    file = _File(path, subject, told, Header(grid, told.dtype), header_end, given)
    if told.size[2] % (len(told.files) or 1):
        raise damaged(subject, f"it names {len(told.files)} data files for {told.size[2]} slices")
    with streams.reporting_damage(subject, "its data file"):
        size = sum((path.parent / name).stat().st_size for name in told.files or [path.name])
    if file.data_bytes > size * _MAX_RATIO.get(told.encoding, streams.MAX_DEFLATE_RATIO):
        raise damaged(subject, "the file is truncated")
    return file


def _second_reading(file: _File) -> tuple[Probe, Array]:
    """A probe for the voxels as SimpleITK lays them out, and where it puts those that are probed."""
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    try:
        reader.SetImageIO("NrrdImageIO" if _is_nrrd(file.path) else "MetaImageIO")
        reader.SetFileName(str(file.path))
        reader.ReadImageInformation()
        steps, origin = np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing(), reader.GetOrigin()
    except (RuntimeError, TypeError, ValueError):
        raise damaged(file.subject, "its header is damaged (SimpleITK cannot read it)") from None
    layers, stored = reader.GetNumberOfComponents(), file.header.dtype
    dtype = SimpleITK.GetArrayViewFromImage(SimpleITK.Image([1, 1], reader.GetPixelID())).dtype
    dtype = (dtype if dtype.itemsize == stored.itemsize else stored).newbyteorder(stored.byteorder)  # it widens longs
    probe = Probe(reader.GetSize(), dtype if layers == 1 else np.dtype(f"V{layers * dtype.itemsize}"))
    if file.given is not None:
        steps, origin = file.given * np.abs(reader.GetSpacing()), file.description.origin
    return probe, (probe.index @ steps.T + origin) * file.description.unit_mm


class _Chunks(io.RawIOBase):
    """A stream of the bytes that an iterator gives."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count


@contextmanager
def _voxel_stream(file: _File, digests: Digests | None) -> Iterator[io.BufferedReader]:
    """The stored voxels of all the data files. Unless `digests` is None, every checksum is checked at the end."""
    with streams.reporting_damage(file.subject, "its data file"), closing(_data(file, digests)) as chunks:
        yield (stream := io.BufferedReader(_Chunks(chunks)))
        if digests is not None:
            streams.drain(stream)


def _data(file: _File, digests: Digests | None) -> Generator[bytes, None, None]:
    told = file.description
    share = file.data_bytes // (len(told.files) or 1)
    for path in [file.path.parent / name for name in told.files] or [file.path]:
        with streams.open_hashed(path, file.subject) as raw:
            streams.skip(raw, 0 if told.files else file.header_end)
            for _ in range(told.skipped_lines):
                if not raw.readline():
                    raise EOFError
            start = path.stat().st_size - share if told.header_bytes == -1 else told.header_bytes
            streams.skip(raw, start - raw.tell())
            stream = _decoded(raw, file, path.stat().st_size - raw.tell() - share)
            for done in range(0, share, _CHUNK_BYTES):
                yield _exactly(stream, min(_CHUNK_BYTES, share - done))
            if told.encoding in ("gzip", "zlib", "bzip2") and streams.drain(stream):
                raise damaged(file.subject, "its compressed data is damaged (it is longer than the header says)")
            is_part_of_file = told.header_bytes or told.skipped_bytes or told.skipped_lines
            if told.encoding == "raw" and not is_part_of_file and raw.read(_CHUNK_BYTES).strip(b"\0\r\n"):
                raise damaged(file.subject, "it holds more voxels than its header says")
            if digests is not None:
                digests[path] = streams.digest_of(raw)


def _exactly(stream: io.BufferedIOBase, count: int) -> bytes:
    if len(data := stream.read(count)) < count:
        raise EOFError
    return data


def _decoded(raw: io.BufferedReader, file: _File, surplus: int) -> io.BufferedIOBase:
    """A data file as a stream that stands at its first voxel. `surplus` is what it holds besides them, if it is raw."""
    encoding, skipped = file.description.encoding, file.description.skipped_bytes
    if skipped == -1 and encoding != "raw":
        raise CaseError(file.subject, "its byte skip is -1, and its data is not raw", "Save it with no byte skip.")
    if encoding in ("text", "hex"):
        streams.skip(raw, skipped)
        try:
            text = raw.read().decode("ascii").replace(",", " ")
            data = bytes.fromhex(text) if encoding == "hex" else np.fromstring(text, file.header.dtype.name, sep=" ")
        except ValueError:
            raise damaged(file.subject, "its voxels are not numbers") from None
        return io.BytesIO(data if isinstance(data, bytes) else data.astype(file.header.dtype).tobytes())
    stream: Any = raw
    if encoding == "bzip2":
        stream = bz2.BZ2File(raw)
    elif encoding != "raw":  # MetaImage takes either wrapping of deflate
        is_gzip = raw.peek(1)[:1] == b"\x1f"
        stream = igzip.IGzipFile(fileobj=raw) if is_gzip else io.BufferedReader(_Chunks(_inflated(raw)))
    streams.skip(stream, surplus if skipped == -1 else skipped)
    return stream


def _inflated(raw: io.BufferedReader) -> Iterator[bytes]:
    inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB)
    while not inflater.eof:
        data = raw.read(_CHUNK_BYTES) if inflater.needs_input else b""
        if inflater.needs_input and not data:
            raise EOFError
        yield inflater.decompress(data, _CHUNK_BYTES)
