"""`export`, and its plain NIfTI format."""

import os
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from ...engine.stored.dicom_output import DicomFormat, dicom_files, dicom_output
from ...engine.stored.writer import Writer, nifti_files
from ...storage.destination import Destination, open_destination
from ...storage.errors import UsageError
from ..progress import Display
from ..results.cohort import Cohort
from . import nnunet, shared_copy
from .folder import write_cases

Format = Literal["nifti", "nnunet-raw", "nnunet", "zarr", "dicom-seg", "rtstruct"]


def export(out: str | Path, dest: str | Path, format: Format = "nifti", *, progress: bool = True) -> dict[str, str]:
    """Write the complete cases of `out` into `dest`. Returns the reason for each case that could not be.

    Cases that a reviewer has rejected are left out.

    Args:
        out: The output folder of any job.
        dest: A new or empty folder, or an earlier export in the same format.
        format: "nifti"; "nnunet-raw" for nnU-Net's raw folder; "nnunet" for its preprocessed one; "zarr" for a copy
            to share, with neutral case names; or "dicom-seg" or "rtstruct" for the labels on their source series, in
            files that name the patient.
        progress: Whether to show progress on standard error.

    >>> export("prepared", "prepared-nifti")
    {}
    """
    formats = {"nifti": _nifti, "nnunet-raw": nnunet.write_raw, "nnunet": nnunet.write_preprocessed}
    formats["zarr"] = shared_copy.write_shared_copy
    formats |= {own: partial(_dicom, own) for own in get_args(DicomFormat)}
    if (name := format.strip().casefold().replace("_", "-")) not in formats:
        raise UsageError(f"{format!r} is not an export format. Choose {', '.join(formats)}.")
    cohort, root = (everything := Cohort(out)).without_rejected(), Path(os.path.abspath(dest))
    if not len(cohort):
        remedy = "A reviewer has rejected them all." if len(everything) else "See its cases.csv."
        raise UsageError(f"{cohort.path} has no complete case to export. {remedy}")
    if name == "zarr" and cohort.job not in shared_copy.TABLES:
        raise UsageError(f"The zarr format is for the results of {', '.join(shared_copy.TABLES)}, not of {cohort.job}.")
    if name.startswith("nnunet"):
        nnunet.check(cohort, root, is_raw=name == "nnunet-raw")
    with open_destination(root, f"export {name}") as folder:
        display = Display(progress)
        if rejected := len(everything) - len(cohort):
            display.once(f"Cases that a reviewer has rejected are left out: {rejected:,}.")
        return formats[name](cohort, folder, display)


def _dicom(format: DicomFormat, cohort: Cohort, folder: Destination, display: Display) -> dict[str, str]:
    with dicom_output(
        format, cohort.path, {case.name for case in cohort if case.store.layers}, folder.scratch
    ) as dicom:
        return write_cases(folder, cohort, dicom_files, dicom.write_stored, display, [])


def _nifti(cohort: Cohort, folder: Destination, display: Display) -> dict[str, str]:
    problems = write_cases(folder, cohort, nifti_files, Writer.niftis, display, ["dataset.json"])
    written = [case for case in cohort if case.name not in problems]
    classes = {value: name for case in written for value, name in case.classes.items()}
    labels, splits = {0: "background", **dict(sorted(classes.items()))}, {case.name: case.split for case in written}
    channels = {"channel_names": dict(enumerate(names))} if written and (names := written[0].channels)[1:] else {}
    folder.write_json("dataset.json", {"labels": labels, "splits": splits, **channels})
    return problems
