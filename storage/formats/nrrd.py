"""The header of an NRRD file."""

import re
from typing import BinaryIO

import numpy as np

from .text_header import Description, Encoding, data_files, lines_of, numbers, whole_numbers

_TYPES = {
    "i1": ("signed char", "int8"),
    "u1": ("uchar", "unsigned char", "uint8"),
    "i2": ("short", "short int", "signed short", "signed short int", "int16"),
    "u2": ("ushort", "unsigned short", "unsigned short int", "uint16"),
    "i4": ("int", "signed int", "int32"),
    "u4": ("uint", "unsigned int", "uint32"),
    "i8": ("longlong", "long long", "long long int", "signed long long", "signed long long int", "int64"),
    "u8": ("ulonglong", "unsigned long long", "unsigned long long int", "uint64"),
    "f4": ("float",),
    "f8": ("double",),
}
_DTYPES = {name: code for code, names in _TYPES.items() for name in names}
_ENCODINGS: dict[str, Encoding] = {
    "raw": "raw",
    "hex": "hex",
    **dict.fromkeys(("gzip", "gz"), "gzip"),
    **dict.fromkeys(("bzip2", "bz2"), "bzip2"),
    **dict.fromkeys(("ascii", "text", "txt"), "text"),
}
_SIGNS_TO_LPS = {"lps": (1, 1, 1), "ras": (-1, -1, 1), "las": (1, -1, 1)}
_MM_PER_UNIT = {
    **dict.fromkeys(("", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("um", "μm", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("in", "inch", "inche"), 25.4),
}
_LONGEST_FIELD = 500
"""ITK overflows a buffer when it reports an error in a much longer one."""
_SPATIAL_KINDS = ("domain", "space", "???", "none")


def read_fields(file: BinaryIO) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """The format's own fields, the writer's key-value pairs, and the file names that follow `data file: LIST`."""
    lines, fields, pairs = lines_of(file), {}, {}
    if not re.fullmatch(r"NRRD000\d|NRRD00\.01", next(lines, "")):
        raise ValueError("it does not begin as NRRD does")
    for line in lines:
        if not line:
            break
        if line.startswith("#"):
            continue
        if not (found := re.fullmatch(r"(.+?)(:=|: |:$)(.*)", line)):
            raise ValueError("one of its lines is not a field")
        name, separator, value = found.groups()
        if separator == ":=":
            pairs[name] = value.strip()
            continue
        if len(line) > _LONGEST_FIELD and name != "content":
            raise ValueError("one of its fields is too long")
        fields[name := name.replace(" ", "").casefold()] = value.strip()
        if name == "datafile" and value.split()[:1] == ["LIST"]:
            return fields, pairs, [line for line in lines if line]
    return fields, pairs, []


def describe(file: BinaryIO) -> Description:
    """Raises KeyError or ValueError if the header is damaged."""
    fields, _, listed = read_fields(file)
    rank = int(fields["dimension"])
    size = list(whole_numbers(fields["sizes"], rank))
    vectors = re.findall(r"\([^)]*\)|none", fields.get("spacedirections", "").casefold())
    is_layered = rank == 4 and (vectors[:1] == ["none"] or fields.get("kinds", "none").split()[0] not in _SPATIAL_KINDS)
    layers, size = (size[0], size[1:]) if is_layered else (1, size)
    steps, origin = None, np.zeros(3)
    if len(size) == 3 and vectors:
        steps = np.column_stack([numbers(vector, 3) for vector in vectors[is_layered:]]).reshape(3, 3)
        origin = numbers(fields.get("spaceorigin", "0 0 0"), 3)
    elif len(size) == 3 and "spacings" in fields:
        steps = np.diag(numbers(fields["spacings"], rank)[is_layered:])
    space = fields.get("space", "").casefold()
    signs = _SIGNS_TO_LPS.get("".join(word[:1] for word in space.split("-")) if "-" in space else space)
    to_lps = np.array(signs or (1, 1, 1))
    code, encoding = _DTYPES[fields["type"].casefold().removesuffix("_t")], _ENCODINGS[fields["encoding"].casefold()]
    endian = "little" if code[1] == "1" or encoding == "text" else fields["endian"].casefold()
    return Description(
        size=tuple(size),
        layers=layers,
        dtype=np.dtype({"little": "<", "big": ">"}[endian] + code),
        steps=None if steps is None else steps * to_lps[:, None],
        origin=origin * to_lps,
        is_oriented=bool(signs and vectors),
        unit_mm=_unit_mm(fields.get("spaceunits" if vectors else "units", "")),
        encoding=encoding,
        files=data_files(fields["datafile"], listed) if "datafile" in fields else (),
        skipped_lines=int(fields.get("lineskip", 0)),
        skipped_bytes=int(fields.get("byteskip", 0)),
    )


def _unit_mm(text: str) -> float:
    names = {name.casefold().removesuffix("s") for name in re.findall(r"[^\s\",]+", text)}
    if len(units := {_MM_PER_UNIT.get(name) for name in names}) > 1 or None in units:
        raise ValueError(f"its space units, {text[:40]}, are not one known unit of length")
    return next(iter(units), None) or 1.0
