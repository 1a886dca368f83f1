"""Check that a lossless JPEG stream is whole.

libjpeg decodes a stream that has lost bytes without an error, and every later pixel is then wrong. But an image and a
Huffman table fix the number of bits that encode it, so a stream of another length did not hold the decoded image.
"""

import re

import numpy as np

from ..grid import Array

_LOSSLESS, _HUFFMAN_TABLES, _RESTART_INTERVAL, _SCAN = 0xC3, 0xC4, 0xDD, 0xDA
_RESTART = re.compile(rb"\xff+[\xd0-\xd7]")
_NO_CODE = 255
_RUNS = [1, *(2**n for n in range(15)), 1, *(2**n for n in range(14, -1, -1))]
_CATEGORIES = [*range(17), *range(15, 0, -1)]
"""Differences from 0 to 65535 fall, in runs of the lengths above, into these magnitude categories."""


def is_whole(data: bytes, image: Array) -> bool:
    """Whether `data` has exactly the bits that its decoded `image` needs. A lossy stream is not checked."""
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
    costs, predictor, shift = tables[segment[2] >> 4], segment[3], segment[5] & 15
    stream, values = data[at : data.rindex(b"\xff\xd9")], image.astype(np.uint16, copy=False)
    values = values >> shift if shift else values
    intervals, starts = [stream] if rows >= len(image) else _RESTART.split(stream), range(0, len(image), rows)
    blocks = (_differences(values[start : start + rows], predictor, 1 << (precision - shift - 1)) for start in starts)
    bits = [int(costs.take(block).sum(dtype=np.uint32 if block.size < 2**24 else np.uint64)) for block in blocks]
    return len(intervals) >= len(bits) and all(map(_holds, intervals, bits))


def _costs(segment: bytes) -> dict[int, Array]:
    """For each table in a segment: the bits that each difference takes, its code and its extra bits together."""
    tables = {}
    while len(segment) > 16:
        counts, bits = list(segment[1:17]), np.full(256, _NO_CODE, np.uint8)
        symbols = np.frombuffer(segment, np.uint8, sum(counts), 17)
        bits[symbols] = np.repeat(np.arange(1, 17), counts) + symbols % 16
        tables[segment[0]], segment = np.repeat(bits[_CATEGORIES], _RUNS), segment[17 + sum(counts) :]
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
    """Whether a stream ends after so many bits. Some encoders add filler bytes, after a last byte padded with ones."""
    stream = stream.rstrip(b"\xff")
    spare = len(stream) - int(np.count_nonzero(np.frombuffer(stream, np.uint8) == 0xFF)) - -(-bits // 8)
    if spare <= 0:
        return spare == 0
    plain, padding = stream.replace(b"\xff\0", b"\xff"), (1 << -bits % 8) - 1
    return plain[-spare - 1] & padding == padding and set(plain[-spare:]) in ({0}, {0xFF})
