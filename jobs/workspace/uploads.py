"""Cases that are uploaded to a workspace. Each gets a folder in `uploads/`, and a row in its manifest.

No uploaded file's own name is kept, since it may name a patient.
"""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from ...engine.liver.options import Options
from ...engine.liver.structures import VALUES
from ...engine.options import checked
from ...storage.errors import UsageError
from ...storage.files import sync, vacant
from ...storage.formats import nifti
from ...storage.formats.tables import write_table
from ...storage.grid import Array, Grid
from ...storage.volume import Volume
from .folders import UPLOADS, Workspace

MOST_BYTES = 4 * 2**30
"""For one file."""
MANIFEST = "cases.csv"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")

Role = Literal["scan", "labels", "liver", "tumor", "portal", "hepatic", "vessel"]
Ending = Literal[".nii", ".nii.gz", ".zip"]


class Uploads:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self.folder = workspace, workspace.root / UPLOADS

    @property
    def manifest(self) -> Path:
        return self.folder / MANIFEST

    def _incoming(self, name: str) -> Path:
        """Where a case's files wait until all have arrived."""
        if not self._workspace.takes_uploads:
            raise UsageError("This folder has results of other input. To upload cases, serve an empty folder.")
        if not _NAME.fullmatch(name):
            raise UsageError(
                "A case's name is up to 64 letters, digits, - and _, and starts with neither of those two."
            )
        cohort = self._workspace.cohort
        taken = {path.name for path in self._cases()} - {name} | ({name} if cohort and name in cohort else set())
        if clash := next((other for other in taken if other.casefold() == name.casefold()), None):
            raise UsageError(f"There is a case named {clash} already, and it is never replaced. Choose another name.")
        return self.folder / ".incoming" / name

    def begin(self, name: str) -> None:
        """Start a case. What an earlier try left under this name is dropped."""
        shutil.rmtree(folder := self._incoming(name), ignore_errors=True)
        self.folder.mkdir(0o700, exist_ok=True)
        (folder / "masks").mkdir(parents=True)

    def place(self, name: str, role: Role, ending: Ending) -> Path:
        """Where to write one of a case's files."""
        if not (folder := self._incoming(name)).exists():
            raise UsageError(f"No upload of {name} has been begun. Start again.")
        if ending == ".zip" and role != "scan":
            raise UsageError("A mask must be a NIfTI file. A SEG or RTSTRUCT goes into the zip with its scan.")
        return folder / ("masks" if role in VALUES else "") / f"{role}{ending}"

    def finish(self, name: str, labels: str) -> None:
        """Add the case to the manifest. `labels` says which value of its label map is which structure.

        An earlier upload of this name that gave no result moves to `uploads/.replaced`.
        """
        if len(list((folder := self._incoming(name)).glob("scan.*"))) != 1:
            raise UsageError(f"{name} needs one scan: a NIfTI file, or a zip of DICOM files. Upload it again.")
        for file in folder.glob("labels.*"):
            _split(file, labels, folder / "masks")
        for path in (*folder.rglob("*"), folder):
            sync(path)
        if (target := self.folder / name).exists():
            target.rename(vacant(self.folder / ".replaced", name))
        folder.rename(target)
        self.write_manifest()

    def add(self, name: str, scan: Volume, masks: Mapping[str, Array]) -> None:
        """Add a case from arrays."""
        self.begin(name)
        nifti.write_volume(self.place(name, "scan", ".nii.gz"), scan)
        _write_masks(self._incoming(name) / "masks", scan.grid, masks)
        self.finish(name, "")

    def _cases(self) -> list[Path]:
        return sorted(scan.parent for scan in self.folder.glob("[!.]*/scan.*"))

    def write_manifest(self) -> None:
        rows = (
            {"case": case.name, "image": f"{case.name}/{next(case.glob('scan.*')).name}"}
            | ({"label": f"{case.name}/masks"} if any(case.glob("masks/*")) else {})
            for case in self._cases()
        )
        write_table(self.manifest, ["case", "image", "label"], rows)


def _split(file: Path, labels: str, folder: Path) -> None:
    """Make a mask of each structure of a label map, where the liver includes its tumours and vessels."""
    if any(folder.iterdir()):
        raise UsageError("A case has either a label map or a mask for each structure. Upload it again with one kind.")
    numbers = checked(Options, {"labels": labels}).numbers if labels.strip() else {}
    volume, values = nifti.read_volume(file, "the label map", "labels", {}), dict[str, list[int]]()
    if unnamed := [
        value for value in np.flatnonzero(np.bincount(volume.array.ravel())).tolist() if value and value not in numbers
    ]:
        remedy = f"Name each, as in liver=1,tumor=2, or leave it out, as in ignore={unnamed[0]}."
        raise UsageError(f"The label map has values that were not named ({', '.join(map(str, unnamed[:9]))}). {remedy}")
    for value, structure in numbers.items():
        values.setdefault(structure, []).append(value)
    values = {name: own for name, own in values.items() if name in VALUES}
    values |= {"liver": [value for own in values.values() for value in own]} if "liver" in values else {}
    _write_masks(folder, volume.grid, {name: np.isin(volume.array, own) for name, own in values.items()})


def _write_masks(folder: Path, grid: Grid, masks: Mapping[str, Array]) -> None:
    for name, mask in masks.items():
        nifti.write_volume(folder / f"{name}.nii.gz", Volume(mask.view(np.uint8), grid))
