"""Masks that the user names for a scan, and the names of their structures."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cases import Case, Dataset, Mask, MaskFile, Scan, volume_stem
from ..dicom.privacy import name_file, scrub_each
from ..dicom.series import Series
from ..formats import itk
from .naming import role_of, without


def masks_at(path: Path, image: Path | None = None) -> list[MaskFile]:
    """A label map, or a folder with a mask for each structure. Their names lose a case's name that they all carry."""
    if not path.is_dir():
        return [MaskFile(path, path.name)] if volume_stem(path.name) else []
    files = [file for file in sorted(path.iterdir()) if volume_stem(file.name)]
    names = [volume_stem(file.name) or "" for file in files]
    home = path.parent if role_of(path.name)[0] else path
    for case in (home.name, image and volume_stem(image.name)):
        if case and all(bare := [without(name, case) or "" for name in names]):
            names = bare
    return [MaskFile(file, file.name, name) for file, name in zip(files, names, strict=True)]


def labelled(scan: Any, masks: Sequence[MaskFile]) -> Scan:
    """Beside DICOM, the names of files and structures may be the patient's."""
    if isinstance(scan, Series):
        names = scrub_each([mask.structure or "" for mask in masks], scan.scrub)
        masks = [MaskFile(m.path, name_file(m.path), m.structure and n) for m, n in zip(masks, names, strict=True)]
    return replace(scan, masks=tuple(masks))


def with_masks(case: Case, change: Callable[[Any], Sequence[Mask]]) -> Case:
    """`change` gives the new masks of each scan that has any."""
    scans: Any = case.scans
    return replace(case, scans=tuple(replace(s, masks=tuple(change(s))) if s.masks else s for s in scans))


def with_segments(dataset: Dataset) -> Dataset:
    """3D Slicer numbers segments in the order of drawing, so only their names mean the same in every case."""

    def named(scan: Scan, mask: Mask) -> Mask:
        if not (isinstance(mask, MaskFile) and (found := itk.segments(mask.path))):
            return mask
        if len(found) == 1 and mask.structure:  # the file's name says it
            return replace(mask, segments=())
        names = scrub_each([segment.name for segment in found], scan.scrub if isinstance(scan, Series) else str)
        return replace(mask, segments=tuple(s._replace(name=name) for s, name in zip(found, names, strict=True)))

    return replace(
        dataset, cases=[with_masks(case, lambda s: [named(s, m) for m in s.masks]) for case in dataset.cases]
    )
