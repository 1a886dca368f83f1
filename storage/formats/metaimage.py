"""The header of a MetaImage file."""

from typing import BinaryIO

import numpy as np

from .text_header import Description, data_files, lines_of, numbers, whole_numbers

_DTYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}


def describe(file: BinaryIO) -> Description:
    """Raises KeyError or ValueError if the header is damaged."""
    lines, fields = lines_of(file), {}
    for line in lines:
        name, _, value = line.partition("=")
        fields[name.strip()] = value.strip()
        if "ElementDataFile" in fields:
            break

    def first(*names: str) -> str:
        return next((fields[name] for name in names if fields.get(name)), "")

    def is_true(*names: str) -> bool:
        return first(*names)[:1] in ("T", "t", "1")

    size = whole_numbers(fields["DimSize"], int(fields["NDims"]))
    spacing, matrix = first("ElementSpacing", "ElementSize"), first("TransformMatrix", "Rotation", "Orientation")
    steps, origin = None, np.zeros(3)
    if len(size) == 3 and spacing:
        steps = (numbers(matrix, 9).reshape(3, 3).T if matrix else np.eye(3)) * numbers(spacing, 3)
        origin = numbers(first("Origin", "Offset", "Position") or "0 0 0", 3)
    data, is_text = fields["ElementDataFile"], "BinaryData" in fields and not is_true("BinaryData")
    order = ">" if is_true("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
    return Description(
        size=size,
        layers=int(fields.get("ElementNumberOfChannels", 1)),
        dtype=np.dtype(order + _DTYPES[fields["ElementType"].removesuffix("_ARRAY")]),
        steps=steps,
        origin=origin,
        # The letters name where each axis starts, so RAI is the identity. ITK ignores them: others need a matrix.
        is_oriented=bool(matrix) or fields.get("AnatomicalOrientation") == "RAI",
        encoding="text" if is_text else "zlib" if is_true("CompressedData") else "raw",
        files=() if data.upper() == "LOCAL" else data_files(data, filter(None, lines), size[-1]),
        header_bytes=int(fields.get("HeaderSize", 0)),
    )
