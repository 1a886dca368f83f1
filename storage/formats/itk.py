"""NRRD and MetaImage files, through SimpleITK."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import CaseError
from ..files import Digests
from ..grid import Array, Grid, whole
from ..volume import Collector, Content, Volume, check_grid
from ..zarr.spill import allocate, split

ENDINGS = (".nrrd", ".nhdr", ".mha", ".mhd")
_HEADER_BYTES = 1 << 18
_MAX_RATIO = 1032
_AGAIN = "Copy or export the file again."


class Segment(NamedTuple):
    name: str
    layer: int
    value: int


def _fields(path: Path, name: bytes) -> list[Any]:
    with suppress(OSError), path.open("rb") as file:
        return re.findall(rb"^(?:%b) *(?::=|:|=) *(.*?)\s*$" % name, file.read(_HEADER_BYTES), re.MULTILINE)
    return []


def _field(path: Path, name: bytes) -> str | None:
    return next((value.decode(errors="surrogateescape") for value in _fields(path, name)), None)


def segments(path: Path) -> list[Segment]:
    """Those of a 3D Slicer segmentation. A mere label map has none: it has one layer, and no chosen name."""
    entries: dict[int, dict[bytes, bytes]] = defaultdict(dict)
    if path.suffix.casefold() in ENDINGS[:2]:
        for number, key, value in _fields(path, rb"Segment(\d{1,5})_(Name|Layer|LabelValue)"):
            entries[int(number)][key] = value
    found = []
    with suppress(ValueError):
        for n, own in sorted(entries.items()):
            layer = own.get(b"Layer", 0 if b"LabelValue" in own else n)  # older files have a layer for each
            name = own.get(b"Name", b"").decode(errors="replace") or f"Segment_{n + 1}"
            found.append(Segment(name, int(layer), int(own.get(b"LabelValue", 1))))
        return found if any(s.layer or not re.fullmatch(r"Segment(_\d+)+", s.name) for s in found) else []
    return []


def files_of(path: Path) -> tuple[Path, ...]:
    """The header, and the data file that it names."""
    data = _field(path, b"ElementDataFile|data ?file")
    return (path,) if data is None or data.upper() == "LOCAL" else (path, path.parent / data)


@contextmanager
def _opened(path: Path, subject: str, layered: bool = False) -> Iterator[tuple[Any, Grid]]:
    try:
        size = sum(file.stat().st_size for file in files_of(path))
        reader, is_nrrd = import_module("SimpleITK").ImageFileReader(), path.suffix.casefold() in ENDINGS[:2]
        reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        dims = reader.GetSize()
        if len(dims) != 3 or min(dims) < 2 or not (layered or reader.GetNumberOfComponents() == 1):
            cause = "it is not one 3-D volume of single values"
            raise CaseError(subject, cause, "Save each volume or layer, of two slices or more, as a file of its own.")
        needed = (b"space", b"space directions") if is_nrrd else (b"ElementSpacing|ElementSize",)
        if not all(_field(path, name) for name in needed):
            remedy = "Write the true geometry into the header, or convert the scan again."
            raise CaseError(subject, "its header lacks the spacing or the orientation", remedy, "missing_metadata")
        steps = np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()
        grid = check_grid(Grid.of(dims[::-1], steps[:, ::-1], reader.GetOrigin()), subject)
        if grid.voxels > size * _MAX_RATIO:
            raise CaseError(subject, "the file is truncated", _AGAIN, "conversion_failure")
        yield reader, grid
    except (RuntimeError, TypeError, UnicodeError):
        raise CaseError(subject, "the file is truncated or damaged", _AGAIN, "conversion_failure") from None
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        cause = f"it or its data file cannot be opened ({error.strerror})"
        raise CaseError(subject, cause, "Check the path and its permissions.", "conversion_failure") from None


def read_header(path: Path, subject: str) -> tuple[Grid, tuple[str, ...]]:
    with _opened(path, subject, bool(segments(path))) as (_, grid):
        return grid, ()


def blocks(path: Path, subject: str) -> Iterator[Array]:
    with _opened(path, subject) as (reader, _):
        image = reader.Execute()
        yield from map(np.array, import_module("SimpleITK").GetArrayViewFromImage(image))


def read_segments(path: Path, subject: str, wanted: Sequence[Segment]) -> Iterator[Volume]:
    with _opened(path, subject, layered=True) as (reader, grid):
        image = reader.Execute()
        layers = import_module("SimpleITK").GetArrayViewFromImage(image).reshape(*grid.shape, -1)
        for segment in wanted:
            mask = allocate(grid.shape, np.uint8)
            if not 0 <= segment.layer < layers.shape[3]:
                raise CaseError(subject, "a segment is in a layer that the file lacks", _AGAIN, "conversion_failure")
            for slab in split(whole(grid.shape)):
                mask[slab] = layers[(*slab, segment.layer)] == segment.value
            yield Volume(mask, grid)


def read_volume(path: Path, subject: str, content: Content, digests: Digests) -> Volume:
    with _opened(path, subject) as (reader, grid):
        image, collector = reader.Execute(), Collector(grid.shape, content, subject)
        for plane in import_module("SimpleITK").GetArrayViewFromImage(image):
            collector.add(plane)
        return Volume(collector.array, grid)
