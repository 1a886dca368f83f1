"""NIfTI-1 and NIfTI-2 files. nibabel parses the header; the voxels are streamed and hashed in one pass."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip, igzip_lib, igzip_threaded
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError

from ..errors import CaseError
from ..files import DigestReader, Digests, replacing
from ..grid import LPS_TO_RAS, Array, Grid
from ..volume import Collector, Content, Volume, check_grid, rescale

FORM_TOLERANCE_MM = 0.1
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_MAX_DEFLATE_RATIO = 1032
_BLOCK_VOXELS = 1 << 18
_BLOCK_BYTES = 1 << 18
_INFLATE_ERRORS: Any = (igzip.BadGzipFile, igzip_lib.IsalError)
_AGAIN = "Copy or export the file again."


@dataclass(frozen=True)
class _Header:
    grid: Grid
    dtype: np.dtype[Any]
    slope: float
    intercept: float
    offset: int
    notes: tuple[str, ...]


def files_of(path: Path) -> tuple[Path, ...]:
    return (path,)


def read_header(path: Path, subject: str) -> tuple[Grid, tuple[str, ...]]:
    """The grid, and remarks on how it was read. `subject` names the file in errors."""
    with _opened(path, subject) as (_, _, header):
        return header.grid, header.notes


def read_volume(path: Path, subject: str, content: Content, digests: Digests) -> Volume:
    with _opened(path, subject) as (file, stream, header):
        collector = Collector(header.grid.shape, content, subject)
        is_as_stored = header.dtype == collector.array.dtype and (header.slope, header.intercept) == (1, 0)
        if is_as_stored and isinstance(collector.array, np.ndarray):
            _fill(stream, collector.array)
        else:
            buffer = np.empty(_BLOCK_VOXELS, header.dtype)
            for start in range(0, header.grid.voxels, _BLOCK_VOXELS):
                block = _fill(stream, buffer[: header.grid.voxels - start])
                collector.add(block, header.slope, header.intercept)
        while stream.read(1 << 20):  # gzip checks its CRC at the end
            pass
        digests[path] = file.finish()
        return Volume(collector.array, header.grid)


def blocks(path: Path, subject: str) -> Iterator[Array]:
    """The voxels, a few at a time."""
    with _opened(path, subject) as (_, stream, header):
        for start in range(0, header.grid.voxels, _BLOCK_VOXELS):
            block = _fill(stream, np.empty(min(_BLOCK_VOXELS, header.grid.voxels - start), header.dtype))
            yield (
                block if (header.slope, header.intercept) == (1, 0) else rescale(block, header.slope, header.intercept)
            )


def _fill(stream: Any, array: Array) -> Array:
    """In blocks, since gzip makes a copy of whatever is asked for."""
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, data.size, _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES]
        if stream.readinto(block) < block.size:
            raise EOFError
    return array


@contextmanager
def _opened(path: Path, subject: str) -> Iterator[tuple[DigestReader, Any, _Header]]:
    """The file, its uncompressed stream at the first voxel, and its header."""
    if path.is_fifo():  # opening it would wait for ever
        raise CaseError(subject, "it is a pipe, not a file", "Save the scan as a file.", "conversion_failure")
    try:
        with DigestReader(path) as file, io.BufferedReader(file) as buffered:
            compressed = buffered.peek(2)[:2] == b"\x1f\x8b"
            stream: Any = igzip.IGzipFile(fileobj=buffered) if compressed else buffered
            start = stream.read(348)
            is_second = start[4:7] == b"n+2"
            start += stream.read(192 if is_second else 0)
            if not is_second and start[344:347] != b"n+1":
                raise CaseError(subject, "it is not a NIfTI file", _AGAIN, "conversion_failure")
            header = _interpret((Nifti2Header if is_second else Nifti1Header)(start, check=False), subject)
            claimed, size = header.offset + header.grid.voxels * header.dtype.itemsize, path.stat().st_size
            if claimed > size * (_MAX_DEFLATE_RATIO if compressed else 1):
                cause = f"it is truncated: the header claims {claimed:,} bytes, and the file has {size:,}"
                raise CaseError(subject, cause, _AGAIN, "conversion_failure")
            stream.read(header.offset - len(start))
            yield file, stream, header
    except EOFError:
        raise CaseError(subject, "the file is truncated", _AGAIN, "conversion_failure") from None
    except _INFLATE_ERRORS as error:
        raise CaseError(subject, f"its compressed data is damaged ({error})", _AGAIN, "conversion_failure") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        remedy = "Check the path, its permissions and any link that it goes through."
        raise CaseError(subject, f"it cannot be opened ({error.strerror})", remedy, "conversion_failure") from None


def _interpret(header: Any, subject: str) -> _Header:
    rank = int(header["dim"][0])
    dims = header["dim"][1 : rank + 1].tolist()
    if not 3 <= rank <= 7 or min(dims[:3]) < 2 or any(n != 1 for n in dims[3:]):
        cause = f"it is not one 3-D volume (its size is {'×'.join(map(str, dims))})"
        raise CaseError(subject, cause, "Save each volume, of two slices or more, as a file of its own.")
    pixdim = header["pixdim"][1:4]
    if not (np.isfinite(pixdim).all() and pixdim.all()):
        cause = f"its voxel spacing is zero or missing (pixdim {'×'.join(f'{s:g}' for s in pixdim)})"
        raise CaseError(subject, cause, "Write the true spacing into the header, or convert the scan again.")
    try:
        dtype, offset = header.get_data_dtype(), max(int(header["vox_offset"]), header.single_vox_offset)
        slope, intercept = header.get_slope_inter()
        grid, notes = _geometry(header, dims[2::-1], subject)
    except (KeyError, ValueError, OverflowError, HeaderDataError) as error:
        raise CaseError(subject, f"its header is damaged ({error})", _AGAIN, "conversion_failure") from None
    if dtype.kind not in "iuf":
        raise CaseError(subject, "its voxels are colours or complex numbers", "Supply the scalar CT volume.")
    return _Header(grid, dtype, slope or 1.0, intercept or 0.0, offset, notes)


def _geometry(header: Any, shape: list[int], subject: str) -> tuple[Grid, tuple[str, ...]]:
    """The sform if the file has one, or else the qform."""

    def to_grid(ras: Array) -> Grid:
        lps = (LPS_TO_RAS @ ras)[:3] * _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
        return Grid.of(shape, lps[:, 2::-1], lps[:, 3])

    def qform() -> Grid:
        header["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *np.abs(header["pixdim"][1:4])]
        return to_grid(header.get_qform())

    if header["sform_code"] <= 0:
        if header["qform_code"] <= 0:
            cause = "it has neither an sform nor a qform, so left cannot be told from right"
            remedy = "Write the true orientation into the header, or convert the scan again."
            raise CaseError(subject, cause, remedy, "missing_metadata")
        return check_grid(qform(), subject), ()
    grid = check_grid(to_grid(header.get_sform()), subject)
    try:
        agree = header["qform_code"] <= 0 or np.abs(qform().corners() - grid.corners()).max() < FORM_TOLERANCE_MM
    except ValueError:
        agree = False
    return grid, () if agree else ("the qform and sform disagree; the sform was used",)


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
