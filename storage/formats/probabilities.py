"""Softmax maps: a 4-D NIfTI file, or the .npz that nnU-Net saves. They are read one class at a time."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import CaseError
from ..grid import Array
from . import nifti, streams
from .volume_files import reader_of

ARRAYS = ".npz"
MAX_CLASSES = 1024
_KEYS = ("probabilities.npy", "softmax.npy")
"""As nnU-Net 2 and nnU-Net 1 call the array."""
_REMEDY = "Save one array called 'probabilities', with the axes class, z, y, x."


def is_npz(path: Path) -> bool:
    return path.suffix.casefold() == ARRAYS


def softmax_shape(path: Path, subject: str) -> tuple[int, ...] | None:
    """The number of classes and then the volume's shape, or None if the file is a plain volume."""
    if is_npz(path):
        with _open_array(path, subject) as (_, shape, _, _):
            pass
    elif reader_of(path) is not nifti or (shape := nifti.channels_shape(path, subject))[0] == 1:
        return None
    if not 2 <= shape[0] <= MAX_CLASSES:
        cause = f"it has {shape[0]} channels, and a softmax map has 2 to {MAX_CLASSES}"
        raise CaseError(subject, cause, "Save a channel for the background and one for each class.")
    return shape


def read_channels(path: Path, subject: str) -> Iterator[Array]:
    """Each class's volume in turn. Check `softmax_shape` first: this allocates what the header asks for."""
    if not is_npz(path):
        yield from nifti.read_channels(path, subject)
        return
    with _open_array(path, subject) as (stream, shape, is_fortran, dtype):
        if is_fortran:  # the classes are interleaved
            whole = streams.fill(stream, np.empty(prod(shape), dtype)).reshape(shape, order="F")
            yield from (np.ascontiguousarray(channel, np.float32) for channel in whole)
        else:
            for _ in range(shape[0]):
                yield streams.fill(stream, np.empty(shape[1:], dtype)).astype(np.float32, copy=False)


@contextmanager
def _open_array(path: Path, subject: str) -> Iterator[tuple[Any, tuple[int, ...], bool, np.dtype]]:
    """A stream that stands at the array's first value, its shape, whether it is in Fortran's order, and its type."""
    try:
        with zipfile.ZipFile(path) as archive:
            if not (key := next((key for key in _KEYS if key in archive.namelist()), None)):
                raise CaseError(subject, "it holds no probabilities", _REMEDY)
            with archive.open(key) as stream:
                shape, is_fortran, dtype = _read_header(stream)
                if len(shape) != 4 or dtype.kind not in "biuf":
                    raise CaseError(subject, f"its array is {dtype.name} of the shape {shape}", _REMEDY)
                yield stream, shape, is_fortran, dtype
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise streams.damaged(subject, f"it cannot be read ({str(error) or 'it is truncated'})") from None


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    return (npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0)(stream)
