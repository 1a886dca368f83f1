"""Masks that are stored as a folder of DICOM slices, as in 3D-IRCADb."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from ...cases import MaskVolume, show_of
from ...errors import CaseError
from ...files import Digests, digest
from ...grid import Array, Grid
from ...volume import Collector, Volume
from ..series import blaming

_OFF_VOXELS = 0.25
_SIDE_FILES = (".txt", ".json", ".xml", ".csv", ".db", ".ini", ".jpg", ".png", ".zip", "dicomdir")


def mask_folders(files: Sequence[str], is_named: Callable[[str], bool]) -> tuple[dict[str, None], list[str]]:
    """The folders that are named as masks and hold slices of labels, and the files of all other folders."""
    folders = defaultdict(list)
    for file in files:
        folders[os.path.dirname(file)].append(file)
    masks = {folder: None for folder, own in folders.items() if is_named(folder) and _holds_labels(_slices(own))}
    return masks, [file for file in files if os.path.dirname(file) not in masks]


def _slices(files: Sequence[str]) -> list[str]:
    return [file for file in files if not file.casefold().endswith(_SIDE_FILES) and os.path.isfile(file)]


def _holds_labels(files: Sequence[str]) -> bool:
    """By the middle slice. A SEG is not meant: it names its series and its structures itself."""
    with suppress(Exception):  # the index will meet the same fault, and report it
        tags, values = _decode(Path(files[len(files) // 2]).read_bytes())
        return len(files) > 2 and tags.get("Modality") != "SEG" and show_of([values]) in ("labels", "blank")
    return False


def _decode(data: bytes) -> tuple[Any, Array]:
    import pydicom

    tags = pydicom.dcmread(BytesIO(data))
    return tags, tags.pixel_array * float(tags.get("RescaleSlope") or 1) + float(tags.get("RescaleIntercept") or 0)


@dataclass(frozen=True)
class MaskFolder:
    """One slice a file, at the positions of its series' slices."""

    path: Path
    subject: str
    structure: str | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(map(Path, _slices([str(file) for file in sorted(self.path.glob("[!.]*"))])))

    @property
    def structures(self) -> tuple[str, ...]:
        return () if self.structure is None else (self.structure,)

    def read(self, image: Grid, digests: Digests) -> Iterator[MaskVolume]:
        import pydicom

        places: list[tuple[int, str]] = []
        for file in map(str, self.files):
            with blaming(file, self.subject):
                places.append((_slice_of(pydicom.dcmread(file, stop_before_pixels=True), image), file))
        if [place for place, _ in sorted(places)] != list(range(image.shape[0])):
            cause = f"its {len(places)} slices are not those of its series ({image.describe()})"
            raise CaseError(self.subject, cause, "Check that the two belong together, and that no slice is missing.")
        collector = Collector(image.shape, "labels", self.subject)
        for _, file in sorted(places):
            with blaming(file, self.subject):
                digests[Path(file)] = digest(data := Path(file).read_bytes())
                collector.add(_decode(data)[1])
        yield MaskVolume(self.subject, self.structure, Volume(collector.array, image))


def _slice_of(tags: Any, image: Grid) -> int:
    """The slice of the image that has the same pixels as a file, or -1."""
    across, down = np.reshape(np.array(tags.ImageOrientationPatient, float), (2, 3))
    rows, columns = int(tags.Rows) - 1, int(tags.Columns) - 1
    reach = [np.zeros(3), down * float(tags.PixelSpacing[0]) * rows, across * float(tags.PixelSpacing[1]) * columns]
    found = image.index(np.array(tags.ImagePositionPatient, float) + reach)
    number = round(found[0, 0])
    is_there = np.abs(found - [[number, 0, 0], [number, rows, 0], [number, 0, columns]]).max() < _OFF_VOXELS
    return number if is_there and (rows + 1, columns + 1) == image.shape[1:] else -1
