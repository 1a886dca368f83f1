"""Decode pixel data to stored values, and rescale stored values to HU."""

import zlib
from collections.abc import Callable
from io import BytesIO
from typing import Any

import imagecodecs
import numpy as np

from ..grid import Array
from ..volume import AIR_HU, rescale
from . import jpeg
from .parts import Encoding

_ROOT = "1.2.840.10008.1.2"
IMPLICIT, EXPLICIT, DEFLATED, BIG_ENDIAN = (_ROOT + end for end in ("", ".1", ".1.99", ".2"))
IN_PLACE = (IMPLICIT, EXPLICIT, BIG_ENDIAN)
"""The syntaxes whose pixels are stored uncompressed."""
LOSSY = tuple(f"{_ROOT}.4.{n}" for n in (50, 51, 81))
_CODECS = {
    **{f"{_ROOT}.4.{n}": "jpeg8" for n in (50, 51, 57, 70)},
    **{f"{_ROOT}.4.{n}": "jpegls" for n in (80, 81)},
    **{f"{_ROOT}.4.{n}": "jpeg2k" for n in (90, 91, 92, 93, 201, 202, 203)},
    **{f"{_ROOT}.4.{n}": "jpegxl" for n in (110, 111, 112)},
    f"{_ROOT}.5": "dicomrle",
    f"{_ROOT}.8.1": "deflate",
    f"{_ROOT}.1.98": "none",
}
_END_OF_FRAGMENTS = b"\xfe\xff\xdd\xe0\0\0\0\0"
_BELOW_AIR_HU = -1200
_TISSUE_HU = (-900, 3071)


class Damaged(Exception):
    """A frame's data is plainly damaged. The argument is the cause."""


class NoDecoder(Exception):
    """A transfer syntax cannot be decoded here. The arguments are the cause and the remedy."""


def codec_of(encoding: Encoding) -> str | None:
    """The name of the codec in imagecodecs, or None if the frames are not encapsulated."""
    return _CODECS.get(encoding.syntax)


def check_decoder(encoding: Encoding) -> None:
    if encoding.syntax in (*IN_PLACE, DEFLATED):
        return
    if (codec := _CODECS.get(encoding.syntax)) is None:
        remedy = "Export the series uncompressed or as lossless JPEG, or convert it with 'gdcmconv --raw'."
        raise NoDecoder(f"there is no decoder for its transfer syntax {encoding.syntax[:64]}", remedy)
    if not getattr(imagecodecs, codec.upper()).available:
        raise NoDecoder(f"the {codec} decoder is not installed", "Run: pip install --force-reinstall imagecodecs")


def native_bytes(encoding: Encoding) -> int:
    return -(-encoding.frames * encoding.rows * encoding.columns * encoding.bits // 8)


def open_frames(data: bytes, offset: int, encoding: Encoding) -> Callable[[int], Array]:
    """Given a whole file, a function from a frame's number to its stored values. A short file raises EOFError."""
    from pydicom import dcmread

    if encoding.syntax == DEFLATED:
        data, offset = dcmread(BytesIO(data), force=True).PixelData, 0
    if encoding.syntax not in _CODECS:
        if offset + native_bytes(encoding) > len(data):
            raise EOFError
        return lambda frame: _significant(_unpack(memoryview(data)[offset:], frame, encoding), encoding)
    frames = compressed_frames(data, offset, encoding)
    return lambda frame: decode_frame(frames[frame], encoding)


def compressed_frames(data: bytes, offset: int, encoding: Encoding) -> list[bytes]:
    """The bytes of each frame of a file with encapsulated pixel data."""
    from pydicom.encaps import generate_frames

    if data.rfind(_END_OF_FRAGMENTS) < offset:
        raise EOFError
    stream = BytesIO(data)
    stream.seek(offset)
    return list(generate_frames(stream, number_of_frames=encoding.frames))


def read_frame(path: str, offset: int, encoding: Encoding, frame: int) -> Array:
    """Read one uncompressed frame of 8 bits or more, and not the rest of its file."""
    single = encoding._replace(frames=1)
    with open(path, "rb") as file:
        file.seek(offset + frame * native_bytes(single))
        return open_frames(file.read(native_bytes(single)), 0, single)(0)


def _type(encoding: Encoding, order: str = "<") -> np.dtype[Any]:
    return np.dtype(f"{order}{'i' if encoding.signed else 'u'}{max(encoding.bits // 8, 1)}")


def _unpack(data: Any, frame: int, encoding: Encoding) -> Array:
    count = encoding.rows * encoding.columns
    if encoding.bits == 1:
        start, skip = divmod(frame * count, 8)
        values = np.unpackbits(np.frombuffer(data, np.uint8, -(-(skip + count) // 8), start), bitorder="little")[skip:]
    else:
        dtype = _type(encoding, ">" if encoding.syntax == BIG_ENDIAN else "<")
        values = np.frombuffer(data, dtype, count, frame * count * dtype.itemsize).astype(_type(encoding), copy=False)
    return values[:count].reshape(encoding.rows, encoding.columns)


def decode_frame(data: bytes, encoding: Encoding) -> Array:
    """The stored values of one of `compressed_frames`."""
    codec = _CODECS[encoding.syntax]
    if codec in ("none", "deflate"):
        return _significant(_unpack(data if codec == "none" else zlib.decompress(data, -15), 0, encoding), encoding)
    decode = getattr(imagecodecs, f"{codec}_decode")
    if codec == "dicomrle":
        return _significant(_unpack(decode(data, _type(encoding)), 0, encoding), encoding)
    if codec == "jpeg8" and b"\xff\xd9" not in data[-16:]:  # libjpeg would fill the rest with grey
        raise EOFError
    values = decode(data)
    if values.shape != (encoding.rows, encoding.columns):
        raise Damaged("its compressed image has another size than its header says")
    if (codec == "jpeg8" and not jpeg.is_whole(data, values)) or (codec == "jpeg2k" and jpeg.has_blank(data)):
        raise Damaged("its JPEG data has bytes missing or overwritten")
    return stored_values(values, data, encoding)


def stored_values(values: Array, data: bytes, encoding: Encoding) -> Array:
    """Give what a codec made of `data` the sign that the header states. Many codestreams have none of their own."""
    if values.dtype.kind == "i":
        return values
    if codec_of(encoding) == "jpeg2k" and encoding.signed and (siz := data.find(b"\xff\x4f\xff\x51")) >= 0:
        encoding = encoding._replace(stored_bits=min((data[siz + 42] & 0x7F) + 1, encoding.bits))
    return _significant(values.astype(_type(encoding), copy=False), encoding)


def _significant(values: Array, encoding: Encoding) -> Array:
    """Keep the stored bits alone, and extend the sign. The spare high bits may hold anything."""
    spare = encoding.bits - encoding.stored_bits
    return (values << spare) >> spare if spare > 0 else values


def to_hu(stored: Array, slope: float, intercept: float, padding: tuple[int, ...]) -> Array:
    """Rescale one frame or a stack of them, and make padding air. It need not be declared, nor declared rightly."""
    hu = rescale(stored, slope, intercept)
    lowest = _corners(hu).min(axis=(-2, -1), keepdims=True)
    if (is_padded := lowest <= _BELOW_AIR_HU).any():
        np.copyto(hu, AIR_HU, where=hu == np.where(is_padded, lowest, AIR_HU))
    if not padding:
        return hu
    low, high = sorted(value * slope + intercept for value in padding)
    if (low == high <= _BELOW_AIR_HU and (lowest == low).all()) or (low > _BELOW_AIR_HU and high < _TISSUE_HU[0]):
        return hu
    marked = stored == padding[0] if low == high else (stored >= padding[0]) & (stored <= padding[1])
    if high >= _TISSUE_HU[0] and low <= _TISSUE_HU[1]:  # tissue has this value too, so only the rim is padding
        if not (has_rim := _corners(marked).all(axis=(-2, -1), keepdims=True)).any():
            return hu
        before = np.cumsum(~marked, axis=-1, dtype=np.uint16)
        marked = marked & has_rim & ((before == 0) | (before == before[..., -1:]))
    np.copyto(hu, AIR_HU, where=marked)
    return hu


def _corners(frames: Array) -> Array:
    return frames[..., :: max(frames.shape[-2] - 1, 1), :: max(frames.shape[-1] - 1, 1)]
