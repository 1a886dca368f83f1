"""`export`, and its plain NIfTI format."""

import os
from pathlib import Path

from ...storage.destination import Destination, open_destination
from ...storage.errors import UsageError
from ...storage.zarr.store import MAIN_LAYER
from ..progress import Display
from ..results.cohort import Cohort, StoredCase
from . import nnunet
from .folder import Files, Writer, write_cases


def export(out: str | Path, dest: str | Path, format: str = "nifti", *, progress: bool = True) -> dict[str, str]:
    """Write the complete cases of `out` into `dest`. Returns the reason for each case that could not be.

    Args:
        out: The output folder of any job.
        dest: A new or empty folder, or an earlier export in the same format.
        format: "nifti"; "nnunet-raw" for nnU-Net's raw folder; or "nnunet" for its preprocessed one.
        progress: Whether to show progress on standard error.

    >>> export("prepared", "prepared-nifti")
    {}
    """
    formats = {"nifti": _nifti, "nnunet-raw": nnunet.write_raw, "nnunet": nnunet.write_preprocessed}
    if (name := format.strip().casefold().replace("_", "-")) not in formats:
        raise UsageError(f"{format!r} is not an export format. Choose {', '.join(formats)}.")
    cohort, root = Cohort(out), Path(os.path.abspath(dest))
    if not len(cohort):
        raise UsageError(f"{cohort.path} has no complete case to export. See its cases.csv.")
    if name != "nifti":
        nnunet.check(cohort, root, is_raw=name == "nnunet-raw")
    with open_destination(root, f"export {name}") as folder:
        return formats[name](cohort, folder, Display(progress))


def _nifti(cohort: Cohort, folder: Destination, display: Display) -> dict[str, str]:
    def files(case: StoredCase) -> Files:
        layers = [*[None] * case.store.has_image, *case.store.layers, *case.store.derived]
        plain = {None: "images", MAIN_LAYER: "labels"}
        return {f"{plain.get(k) or str(k).rpartition('/')[2]}/{case.name}.nii.gz": k for k in layers}

    problems = write_cases(folder, cohort, files, Writer.niftis, display, ["dataset.json"])
    written = [case for case in cohort if case.name not in problems]
    classes = {value: name for case in written for value, name in case.classes.items()}
    labels, splits = {0: "background", **dict(sorted(classes.items()))}, {case.name: case.split for case in written}
    folder.write_json("dataset.json", {"labels": labels, "splits": splits})
    return problems
