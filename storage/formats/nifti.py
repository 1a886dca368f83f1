"""NIfTI-1 and NIfTI-2 files. nibabel parses the header; the voxels are streamed and hashed in one pass."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from isal import igzip, igzip_threaded
from nibabel.affines import apply_affine
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError

from ..decoder import Decoder, current_decoder
from ..errors import CaseError, Doubt
from ..files import Digests, digest, replacing
from ..grid import LPS_TO_RAS, Array, Grid
from ..volume import NARROWEST, Collector, Content, Spots, Volume, check_grid
from ..zarr.spill import SLAB_VOXELS, is_spilling
from . import streams
from .streams import Header, Probe, damaged

FORM_TOLERANCE_MM = 0.1
_LONGEST_HEADER = 1 << 20
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}


@dataclass(frozen=True)
class _Opened:
    file: io.BufferedReader
    stream: io.BufferedIOBase
    """The file's bytes, inflated. It stands at the first voxel."""
    fields: Nifti1Header
    header: Header
    notes: tuple[str, ...]


def files_of(path: Path) -> tuple[Path, ...]:
    return (path,)


def read_header(path: Path, subject: str, orientation: str | None = None) -> tuple[Grid, tuple[str, ...]]:
    """The grid, and remarks on how it was read.

    `subject` names the file in errors. `orientation`, such as "RAS", is used only if the file states none.
    """
    with _open(path, subject, orientation) as opened:
        return opened.header.grid, (*opened.notes, *opened.header.doubts)


def read_volume(path: Path, subject: str, content: Content, digests: Digests, orientation: str | None = None) -> Volume:
    with _open(path, subject, orientation) as opened:
        probe, decoder = _probe(opened.fields), current_decoder()
        array = _inflate_on_gpu(decoder, path, opened, content, subject, probe, digests) if decoder else None
        if array is None and (array := _inflate_at_once(path, opened, content, probe, digests)) is None:
            array = streams.read_voxels(opened.stream, opened.header, content, subject, probe, opened.stream.tell())
            streams.drain(opened.stream)
            digests[path] = streams.digest_of(opened.file)
        return Volume(array, opened.header.grid, _spots(opened.fields, probe))


def _extent(opened: _Opened) -> tuple[int, int, int] | None:
    """If a file can be inflated whole: where its voxels start and end once it is, and its size."""
    dtype, start = opened.header.dtype, opened.stream.tell()
    end, size = start + opened.header.grid.voxels * dtype.itemsize, os.fstat(opened.file.fileno()).st_size
    if opened.stream is opened.file or not dtype.isnative or dtype.itemsize > 8 or start % dtype.itemsize:
        return None
    return (start, end, size) if size <= end + end // 8 + 1024 else None  # no honest file grows more than that


def _inflate_at_once(path: Path, opened: _Opened, content: Content, probe: Probe, digests: Digests) -> Array | None:
    """The voxels of a file that stores them as they are to be held, by libdeflate, which cannot stream but is quicker.

    None for any other file, or a damaged one. `probe` and `digests` are filled in.
    """
    header = opened.header
    if header.dtype != NARROWEST[content] or header.is_scaled or is_spilling() or not (extent := _extent(opened)):
        return None
    start, end, size = extent
    data = os.pread(opened.file.fileno(), size, 0)
    if len(data) != size or int.from_bytes(data[-4:], "little") != end % 2**32 or start > _LONGEST_HEADER:
        return None
    file = np.empty(end, np.uint8)
    try:
        if len(imagecodecs.gzip_decode(data, out=file.data)) != end:
            return None
    except RuntimeError:
        return None
    probe.see(0, file)
    digests[path] = digest(data)
    return file[start:].view(header.dtype).reshape(header.grid.shape)


def _inflate_on_gpu(
    decoder: Decoder, path: Path, opened: _Opened, content: Content, subject: str, probe: Probe, digests: Digests
) -> Array | None:
    """The voxels on the GPU, or None if the host must read them. `probe` and `digests` are filled in."""
    if not (extent := _extent(opened)):
        return None
    header, descriptor, (start, end, size) = opened.header, opened.file.fileno(), extent
    data = decoder.buffer(size)
    if os.preadv(descriptor, [data.data], 0) != size or (file := decoder.inflate(data, end)) is None or len(file) < end:
        return None
    sampled = decoder.to_host(file[probe.offsets[:, None] + np.arange(probe.values.itemsize)])
    probe.values[:], digests[path] = sampled.view(probe.values.dtype).ravel(), digest(data.data)
    stored, collector = file[start:].view(header.dtype), Collector(header.grid.shape, content, subject, like=file)
    for done in range(0, len(stored), SLAB_VOXELS):
        collector.add(stored[done : done + SLAB_VOXELS], header.slope, header.intercept)
    return collector.array


def blocks(path: Path, subject: str) -> Iterator[Array]:
    """The voxels, a few at a time, whether or not the file states an orientation."""
    with _open(path, subject, "LPS") as opened:
        yield from streams.read_blocks(opened.stream, opened.header)


def channels_shape(path: Path, subject: str) -> tuple[int, ...]:
    """The number of volumes in a file that may have several, and then their shape."""
    with _open(path, subject, None, has_channels=True) as opened:
        return prod(opened.fields.get_data_shape()[3:]), *opened.header.grid.shape


def channels_grid(path: Path, subject: str) -> Grid:
    with _open(path, subject, None, has_channels=True) as opened:
        return opened.header.grid


def read_channels(path: Path, subject: str) -> Iterator[Array]:
    """Each volume of a 4-D file in turn."""
    with _open(path, subject, None, has_channels=True) as opened:
        for _ in range(prod(opened.fields.get_data_shape()[3:])):
            yield streams.read_voxels(opened.stream, opened.header, "image", subject, _probe(opened.fields))
        streams.drain(opened.stream)


def _probe(fields: Nifti1Header) -> Probe:
    return Probe(fields.get_data_shape()[:3], fields.get_data_dtype(), fields.get_data_offset())


def _spots(fields: Nifti1Header, probe: Probe) -> Spots:
    """The probed voxels, placed and scaled as nibabel would."""
    slope, intercept = fields.get_slope_inter()
    world = apply_affine(fields.get_best_affine(), probe.index) * [-1, -1, 1] * _unit_mm(fields)
    return Spots("nibabel", world, probe.values.astype(float) * (slope or 1) + (intercept or 0), intercept or 0)


@contextmanager
def _open(path: Path, subject: str, orientation: str | None, has_channels: bool = False) -> Iterator[_Opened]:
    with streams.reporting_damage(subject), streams.open_hashed(path, subject) as file:
        compressed = file.peek(2)[:2] == b"\x1f\x8b"
        stream: Any = igzip.IGzipFile(fileobj=file) if compressed else file
        start = stream.read(348)
        is_second = start[4:7] == b"n+2"
        start += stream.read(192 if is_second else 0)
        if len(start) < (540 if is_second else 348) or (not is_second and start[344:347] != b"n+1"):
            raise damaged(subject, "it is not a NIfTI file")
        fields = (Nifti2Header if is_second else Nifti1Header)(start, check=False)
        try:
            header, notes = _interpret(fields, subject, orientation, has_channels)
            offset = int(fields["vox_offset"])
        except (KeyError, ValueError, OverflowError, HeaderDataError) as error:
            raise damaged(subject, f"its header is damaged ({error})") from None
        claimed, size = offset + header.grid.voxels * header.dtype.itemsize, path.stat().st_size
        if claimed > size * (streams.MAX_DEFLATE_RATIO if compressed else 1):
            raise damaged(subject, f"it is truncated: the header claims {claimed:,} bytes, and the file has {size:,}")
        streams.skip(stream, offset - len(start))
        yield _Opened(file, stream, fields, header, notes)


def _interpret(
    fields: Any, subject: str, orientation: str | None, has_channels: bool
) -> tuple[Header, tuple[str, ...]]:
    rank = int(fields["dim"][0])
    dims = fields["dim"][1 : rank + 1].tolist()
    if not 3 <= rank <= 7 or min(dims[:3]) < 2 or any(n < 1 or (n > 1 and not has_channels) for n in dims[3:]):
        cause = f"it is not one 3-D volume (its size is {'×'.join(map(str, dims))})"
        raise CaseError(subject, cause, "Save each volume, of two slices or more, as a file of its own.")
    pixdim = fields["pixdim"][1:4]
    if not (np.isfinite(pixdim).all() and pixdim.all()):
        cause = f"its voxel spacing is zero or missing (pixdim {'×'.join(f'{s:g}' for s in pixdim)})"
        raise CaseError(subject, cause, "Write the true spacing into the header, or convert the scan again.")
    if (dtype := fields.get_data_dtype()).kind not in "iuf":
        raise CaseError(subject, "its voxels are colours or complex numbers", "Supply the scalar CT volume.")
    _mend(fields)
    notes = ()
    if not (fields["sform_code"] or fields["qform_code"]):
        directions = streams.given_directions(orientation, subject, "it has neither an sform nor a qform")
        fields.set_sform(LPS_TO_RAS @ Grid.of(dims[:3], directions * fields["pixdim"][1:4], np.zeros(3)).matrix, 1)
        notes = (f"it states no orientation; {orientation} was used, as given",)
    grid = check_grid(_grid(fields, fields.get_sform() if fields["sform_code"] else fields.get_qform()), subject)
    if fields["sform_code"] and fields["qform_code"] and not _qform_agrees(fields, grid):
        notes = (Doubt("the qform and sform disagree; the sform was used"),)
    slope, intercept = float(fields["scl_slope"]), float(fields["scl_inter"])
    return Header(grid, dtype, slope, intercept) if slope and np.isfinite(slope) else Header(grid, dtype), notes


def _mend(fields: Any) -> None:
    """Give the fields that writers leave unset the values that the format implies."""
    fields["vox_offset"] = max(fields["vox_offset"], fields.single_vox_offset)
    fields["pixdim"][:4] = [-1 if fields["pixdim"][0] < 0 else 1, *np.abs(fields["pixdim"][1:4])]
    fields["sform_code"], fields["qform_code"] = max(fields["sform_code"], 0), max(fields["qform_code"], 0)
    if not np.isfinite(fields["scl_inter"]):
        fields["scl_inter"] = 0


def _unit_mm(fields: Any) -> float:
    return _MM_PER_UNIT.get(int(fields["xyzt_units"]) & 7, 1.0)


def _grid(fields: Any, ras: Array) -> Grid:
    lps = (LPS_TO_RAS @ ras)[:3] * _unit_mm(fields)
    return Grid.of(fields["dim"][3:0:-1], lps[:, 2::-1], lps[:, 3])


def _qform_agrees(fields: Any, grid: Grid) -> bool:
    try:
        return bool(np.abs(_grid(fields, fields.get_qform()).corners() - grid.corners()).max() < FORM_TOLERANCE_MM)
    except ValueError:
        return False


def write_volume(path: Path, volume: Volume, threads: int = 1) -> None:
    write_slabs(path, volume.grid, [volume.array], threads)


def write_slabs(path: Path, grid: Grid, slabs: Iterable[Array], threads: int = 1) -> None:
    """Write an evenly spaced volume as .nii.gz. A qform cannot hold a shear, so then only the sform is valid."""
    header, ras = Nifti1Header(), LPS_TO_RAS @ grid.matrix[:, [2, 1, 0, 3]]
    header.set_data_shape(grid.shape[::-1])
    header.set_xyzt_units("mm")
    header.set_sform(ras, "scanner")
    header.set_qform(ras, "scanner" if grid.is_regular else "unknown")
    header["vox_offset"] = header.single_vox_offset
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        file: Any = igzip_threaded.open(temporary, "wb", compresslevel=1, threads=threads if threads > 1 else 0)
        with file:
            for n, plane in enumerate(chain.from_iterable(slabs)):
                if n == 0:
                    header.set_data_dtype(plane.dtype)
                    file.write(header.binaryblock + bytes(4))
                file.write(np.ascontiguousarray(plane).data.cast("B"))
