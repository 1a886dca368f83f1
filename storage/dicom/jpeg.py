"""Find damage that the JPEG and JPEG 2000 decoders pass over in silence."""

import re

import numpy as np

from ..grid import Array

_LOSSLESS, _HUFFMAN_TABLES, _RESTART_INTERVAL, _SCAN = 0xC3, 0xC4, 0xDD, 0xDA
_RESTART = re.compile(rb"\xff+[\xd0-\xd7]")
_NO_CODE = 255
_FILLER_BYTES = 16
_BLANK = bytes(384)
_RUNS = [1, *(2**n for n in range(15)), 1, *(2**n for n in range(14, -1, -1))]
_CATEGORIES = [*range(17), *range(15, 0, -1)]
"""Differences from 0 to 65535 fall, in runs of the lengths above, into these magnitude categories."""


def has_blank(data: bytes) -> bool:
    """Whether a JPEG 2000 stream has a run of zeros, as a lost disk sector leaves and its arithmetic coder does not.

    The high-throughput coder stores plain bits, which may be zeros, so its streams are not checked.
    """
    start = data.find(b"\xff\x4f\xff\x51")
    return not data[start + 6] & 0x40 and data.find(_BLANK, data.find(b"\xff\x93", start), data.rfind(b"\xff\xd9")) >= 0


def is_whole(data: bytes, image: Array) -> bool:
    """Whether `data` has exactly the bits that its decoded `image` needs. A lossy stream is not checked.

    libjpeg decodes a stream that has lost bytes without an error, and every later pixel is then wrong. But an image and
    a Huffman table fix the number of bits that encode it, so a stream of another length did not hold that image.
    """
    tables, marker, segment, at, precision, rows = {}, 0, b"", 2, 0, len(image)
    while marker != _SCAN:
        at = data.index(b"\xff", at)
        while (marker := data[at + 1]) == 0xFF:
            at += 1
        stop = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        segment, at = data[at + 4 : stop], stop
        if marker == _HUFFMAN_TABLES:
            tables |= _costs(segment)
        elif marker == _RESTART_INTERVAL:
            rows = int.from_bytes(segment) // image.shape[1] or len(image)
        elif marker == _LOSSLESS:
            precision = segment[0]
    if not precision:
        return True
    (costs, first_category), predictor, shift = tables[segment[2] >> 4], segment[3], segment[5] & 15
    stream, values = data[at : data.rindex(b"\xff\xd9")], image.astype(np.uint16, copy=False)
    if first_category and _BLANK in stream:  # a run of zeros is then a steep ramp, and not a flat region
        return False
    values = values >> shift if shift else values
    intervals, starts = [stream] if rows >= len(image) else _RESTART.split(stream), range(0, len(image), rows)
    blocks = (_differences(values[start : start + rows], predictor, 1 << (precision - shift - 1)) for start in starts)
    bits = [int(costs.take(block).sum(dtype=np.uint32 if block.size < 2**24 else np.uint64)) for block in blocks]
    return len(intervals) >= len(bits) and all(map(_holds, intervals, bits))


def _costs(segment: bytes) -> dict[int, tuple[Array, int]]:
    """For each table in a segment: the bits that each difference takes, and the category whose code is all zeros."""
    tables = {}
    while len(segment) > 16:
        counts, bits = list(segment[1:17]), np.full(256, _NO_CODE, np.uint8)
        symbols = np.frombuffer(segment, np.uint8, sum(counts), 17)
        bits[symbols] = np.repeat(np.arange(1, 17), counts) + symbols % 16
        tables[segment[0]] = np.repeat(bits[_CATEGORIES], _RUNS), segment[17]
        segment = segment[17 + sum(counts) :]
    return tables


def _differences(values: Array, predictor: int, first: int) -> Array:
    """What the encoder wrote for each pixel: its difference from the prediction, modulo 65536."""
    out = np.empty(values.shape, np.uint16)
    np.subtract(values.ravel()[1:], values.ravel()[:-1], out=out.ravel()[1:])
    out[0, 0], out[1:, 0] = (int(values[0, 0]) - first) % 65536, np.diff(values[:, 0])
    if predictor > 1:
        wide = values.astype(np.int32)
        left, above, corner = wide[1:, :-1], wide[:-1, 1:], wide[:-1, :-1]
        predictions = {
            2: lambda: above,
            3: lambda: corner,
            4: lambda: left + above - corner,
            5: lambda: left + (above - corner >> 1),
            6: lambda: above + (left - corner >> 1),
            7: lambda: left + above >> 1,
        }
        out[1:, 1:] = wide[1:, 1:] - predictions[predictor]()
    return out


def _holds(stream: bytes, bits: int) -> bool:
    """Whether a stream ends after so many bits. Its last byte is padded, and some encoders add filler bytes."""
    stream = stream.rstrip(b"\xff")
    spare = len(stream) - int(np.count_nonzero(np.frombuffer(stream, np.uint8) == 0xFF)) - -(-bits // 8)
    if spare < 0:
        return False
    end, ones = stream[-2 * spare - 2 :].replace(b"\xff\0", b"\xff")[-spare - 1 :], (1 << -bits % 8) - 1
    if not spare:
        return end[0] & ones in (0, ones)
    is_blanked = end[0] == 0 and spare > _FILLER_BYTES  # zeros that began inside the data
    return end[0] & ones == ones and len(set(end[1:])) == 1 and not is_blanked
