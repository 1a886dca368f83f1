"""Read from a header how its file stores pixels."""

import re

from .. import pixels
from ..parts import Encoding
from .tags import Tags


def encoding_of(tags: Tags) -> Encoding:
    bits, signed = int(tags.number("BitsAllocated", 0)), tags.number("PixelRepresentation") == 1
    ends = [int(v) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit") for v in tags.numbers(keyword)[:1]]
    ends = [end - 65536 if signed and end > 32767 else end for end in ends]
    is_implicit, is_little = tags.datasets[0].original_encoding
    guessed = pixels.IMPLICIT if is_implicit else pixels.EXPLICIT if is_little else pixels.BIG_ENDIAN
    return Encoding(
        re.sub(r"[^\d.]", "", tags.text("TransferSyntaxUID")) or guessed,
        int(tags.number("Rows", 0)),
        int(tags.number("Columns", 0)),
        bits,
        int(tags.number("BitsStored", 0)) or bits,
        signed,
        max(int(tags.number("NumberOfFrames", 1)), 1),
        (min(ends), max(ends)) if ends else (),
    )
