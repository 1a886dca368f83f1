"""Which JPEG 2000 frames a GPU may decode: those that every correct decoder turns into the same values."""

from collections.abc import Sequence

import numpy as np

from ..decoder import Decoder
from ..grid import Array
from .parts import Encoding
from .pixels import Damaged, decode_frame, stored_values

LOSSLESS = tuple(f"1.2.840.10008.1.2.4.{n}" for n in (90, 201, 202))
"""The transfer syntaxes, HTJ2K among them, that allow no loss."""

_START, _TILE, _END = b"\xff\x4f\xff\x51", b"\xff\x90", b"\xff\xd9"
_CODING_STYLE, _COMPONENT_STYLE = b"\xff\x52", b"\xff\x53"
_SIZE_BYTES = 45
"""The start of a greyscale codestream, which gives its size, its sign and its bits."""


def decode_on_gpu(decoder: Decoder, streams: Sequence[bytes], encoding: Encoding, checked: set[bytes]) -> Array | None:
    """The stored values of frames, on the GPU; or None if the host must decode them.

    The host also decodes one frame of each size, sign and bit depth, and both must agree. `checked` collects those.
    """
    kind = streams[0][:_SIZE_BYTES]
    if not all(stream.startswith(kind) and _is_exact(stream) for stream in streams):
        return None
    values = decoder.decode_jpeg2000(streams)
    if values is None or values.shape[1:] != (encoding.rows, encoding.columns) or values.dtype.kind not in "iu":
        return None
    values = stored_values(values, streams[0], encoding)
    if kind in checked:
        return values
    checked.add(kind)
    fullest = max(range(len(streams)), key=lambda n: len(streams[n]))  # a blank frame would agree however it was scaled
    try:
        expected = decode_frame(streams[fullest], encoding)
    except (RuntimeError, Damaged):
        return None
    return values if np.array_equal(decoder.to_host(values[fullest]), expected) else None


def _is_exact(stream: bytes) -> bool:
    """Whether a codestream uses the reversible wavelet, and the lengths of its parts add up to its own."""
    at, is_reversible = 2, False
    while stream.startswith(_START) and (marker := stream[at : at + 2]) not in (_END, _COMPONENT_STYLE):
        is_reversible = stream[at + 13 : at + 14] == b"\1" if marker == _CODING_STYLE else is_reversible
        if marker == _TILE:
            length = int.from_bytes(stream[at + 6 : at + 10], "big")
        else:
            length = 2 + int.from_bytes(stream[at + 2 : at + 4], "big")
        if not marker.startswith(b"\xff") or length < 4:
            return False
        at += length
    return is_reversible and stream[at:].rstrip(b"\0") == _END
