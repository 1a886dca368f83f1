"""Sample a series with pydicom's own parsing, geometry and rescale, for the verifier to check our reader against.

Nothing here comes from the index or from `pixels`, except which files and frames make up the series.
"""

import zlib
from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import pydicom
from pydicom.encaps import get_frame
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import get_j2k_parameters
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, ExplicitVRLittleEndian

from ..grid import Array
from .headers.tags import quietly

_PIXELS = 300
_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
}
_CONVERTED = ("UnassignedSharedConvertedAttributesSequence", "UnassignedPerFrameConvertedAttributesSequence")


def sample(path: str, frames: Sequence[int], codec: str | None) -> Iterator[tuple[Array, Array, float]]:
    """For each of these frames of a file: the LPS positions of random pixels, their values, and the intercept.

    pydicom has no quick decoders of its own, so compressed frames go to the imagecodecs `codec`.
    """
    with open(path, "rb") as file, quietly():
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        start = file.tell() + (8 if header.original_encoding[0] else 12)
        for frame in frames:
            file.seek(start)
            stored = _decoded(header, file, frame, codec) if codec else _native(header, file, frame)
            rng = np.random.default_rng(frame)
            rows, columns = (rng.integers(size, size=_PIXELS) for size in stored.shape)
            position, orientation, spacing, slope, intercept = (_numbers(header, frame, key) for key in _GROUPS)
            across, down = (axis / np.linalg.norm(axis) for axis in np.reshape(orientation, (2, 3)))
            world = position + np.outer(rows * spacing[0], down) + np.outer(columns * spacing[1], across)
            values, zero = stored[rows, columns], intercept[0] if intercept else 0.0
            kept = ~_is_padding(header, values)
            yield world[kept], values[kept] * (slope[0] if slope else 1.0) + zero, zero


def _numbers(header: Any, frame: int, keyword: str) -> list[float]:
    """A value from the frame's functional groups, else from the shared ones, else from the file's top level."""
    items = [
        *(header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1],
        *(header.get("SharedFunctionalGroupsSequence") or []),
    ]
    groups = [group for item in items for name in (_GROUPS[keyword], *_CONVERTED) for group in item.get(name) or []]
    element = next((dataset[keyword] for dataset in (*groups, header) if keyword in dataset), None)
    values = [] if element is None or not element.VM else element.value if element.VM > 1 else [element.value]
    try:
        return [float(str(value).replace(",", ".")) for value in values]
    except ValueError:
        return []


def _native(header: Any, file: BinaryIO, frame: int) -> Array:
    if header.file_meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
        file.seek(0)
        file = BytesIO(pydicom.dcmread(file, force=True).PixelData)
    return _unpacked(
        header, file, frame, ExplicitVRLittleEndian if header.original_encoding[1] else ExplicitVRBigEndian
    )


def _unpacked(header: Any, file: BinaryIO, frame: int, syntax: UID) -> Array:
    layout = {
        "rows": header.Rows,
        "columns": header.Columns,
        "number_of_frames": frame + 1,
        "bits_allocated": header.BitsAllocated,
        "bits_stored": min(header.get("BitsStored") or header.BitsAllocated, header.BitsAllocated),
        "pixel_representation": int(header.get("PixelRepresentation") == 1),
        "samples_per_pixel": 1,
        "photometric_interpretation": "MONOCHROME2",
        "pixel_keyword": "PixelData",
        "pixel_vr": "OB",
    }
    return get_decoder(syntax).as_array(file, index=frame, validate=False, **layout)[0]


def _decoded(header: Any, file: BinaryIO, frame: int, codec: str) -> Array:
    data = get_frame(file, frame, number_of_frames=max(int(header.get("NumberOfFrames") or 1), 1))
    if codec in ("none", "deflate", "dicomrle"):
        if codec != "none":
            dtype = f"<u{header.BitsAllocated // 8}"
            data = imagecodecs.dicomrle_decode(data, dtype) if codec == "dicomrle" else zlib.decompress(data, -15)
        return _unpacked(header, BytesIO(data), 0, ExplicitVRLittleEndian)
    values, bits = getattr(imagecodecs, f"{codec}_decode")(data), header.get("BitsStored") or header.BitsAllocated
    if values.dtype.kind == "i":
        return values
    if header.get("PixelRepresentation") != 1:
        return values.astype(np.int64) % 2**bits
    if codec == "jpeg2k":
        bits = get_j2k_parameters(data).get("precision", bits)
    half = 2 ** (min(bits, header.BitsAllocated) - 1)
    return (values.astype(np.int64) + half) % (2 * half) - half


def _is_padding(header: Any, values: Array) -> Array:
    """Padding is often declared as unsigned where the pixels are signed, so its bytes are read as the pixels' type."""
    dtype = "><"[header.original_encoding[1]] + ("i2" if header.get("PixelRepresentation") == 1 else "u2")
    elements = (header.get_item(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"))
    ends = [np.frombuffer(e.value, dtype, 1)[0] for e in elements if e is not None and len(e.value or b"") > 1]
    return (values >= min(ends)) & (values <= max(ends)) if ends else np.zeros(len(values), bool)
