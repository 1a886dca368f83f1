"""From whatever the user names as input to a list of cases."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .cases import Case, Dataset, ImageFile, safe_name, volume_stem
from .errors import CaseError, UsageError
from .layouts import arrange
from .manifest import read_manifest
from .owned import is_ours


def discover(source: Path) -> Dataset:
    """Find the cases in a folder, a CSV manifest or a single volume file."""
    source = Path(os.path.abspath(source))
    if not source.exists():
        raise UsageError(f"{source} does not exist. Check the path.")
    if source.is_dir():
        dataset = _from_folder(source)
    elif stem := volume_stem(source.name):
        dataset = Dataset([Case(safe_name(stem), (ImageFile(source, source.name),))])
    elif source.suffix.casefold() in (".csv", ".tsv", ".txt"):
        dataset = read_manifest(source)
    else:
        raise UsageError(f"{source} is not a NIfTI file or a CSV manifest. Name one of those, or a folder.")
    if not dataset.cases:
        raise UsageError(f"{source} holds no scans. ctprep looks for .nii and .nii.gz files.")
    return dataset


def _from_folder(root: Path) -> Dataset:
    closed: list[OSError] = []
    dataset = arrange(root, [file for file in _walk(root, closed) if volume_stem(file.name)])
    unread = []
    for number, error in enumerate(closed, 1):
        cause = f"this folder cannot be listed ({error.strerror})"
        problem = CaseError(os.path.relpath(error.filename, root), cause, "Check its permissions.")
        unread.append(Case(f"unreadable-folder-{number}", (), problem=problem))
    return replace(dataset, cases=[*dataset.cases, *unread])


def _walk(root: Path, closed: list[OSError]) -> Iterator[Path]:
    """Every visible file. Links are followed, each folder once; our own output folders are passed over."""
    seen = set()
    for folder, folders, files in os.walk(root, onerror=closed.append, followlinks=True):
        here, status = Path(folder), os.stat(folder)
        if (status.st_dev, status.st_ino) in seen or (here != root and is_ours(here)):
            folders.clear()
            continue
        seen.add((status.st_dev, status.st_ino))
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield from (here / name for name in sorted(files) if not name.startswith("."))
