"""`restore`: predictions back onto each source scan's own grid."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from ...engine import restore as restoring
from ...engine.prepare.plan import Plan
from ...engine.register.plan import Plan as RegisterPlan
from ...engine.restore import SLICES_ENDING, Numbering
from ...engine.stored.case import StoredCase, check_records
from ...engine.stored.dicom_output import ENDING, NAMES_PATIENTS, dicom_output
from ...engine.stored.predictions import find_predictions, match_cases
from ...storage.destination import open_destination
from ...storage.errors import CaseError, UsageError
from ..executors.resources import usable_cores
from ..progress import Display
from .cohort import Cohort

Format = Literal["nifti", "dicom-seg", "rtstruct"]


@dataclass(frozen=True)
class Restored:
    """What `restore` did."""

    files: dict[str, Path]
    """The file written for each case."""
    problems: dict[str, str]
    """Why a prediction was skipped, by its file name."""
    notes: list[str]
    """Remarks for the user."""


def restore(
    out: str | Path,
    predictions: str | Path,
    dest: str | Path,
    *,
    format: Format = "nifti",
    numbering: Numbering = "auto",
    progress: bool = True,
) -> Restored:
    """Put each `predictions/<case>.nii.gz` on its source scan's grid, as `dest/<case>.nii.gz` or `dest/<case>.dcm`.

    A prediction of whole numbers is a label map, and a softmax map becomes one. Any other is interpolated linearly.

    Args:
        out: The output folder of `prepare`; or that of `register`, whose source is the moving scan.
        predictions: A folder of files called `<case>.nii.gz` on the prepared grids, or one that MONAI's `SaveImage` or
            nnU-Net wrote.
        dest: A new or empty folder, or an earlier restore in the same format.
        format: "nifti", for which the source scans are not read; or "dicom-seg" or "rtstruct", which refer to the
            source series and name the patient.
        numbering: Whether labels hold the cohort's class values, or the consecutive numbers of an nnU-Net export.
            "auto" raises `UsageError` where that matters and cannot be told.
        progress: Whether to show progress on standard error.

    >>> restore("prepared", "predicted", "restored").problems
    {}
    """
    cohort, given, root = Cohort(out), Path(os.path.abspath(predictions)), Path(os.path.abspath(dest))
    if cohort.job not in ("prepare", "register"):
        raise UsageError(f"restore undoes prepare and register, and {cohort.path} is the output of {cohort.job}.")
    if not (files := find_predictions(given)):
        raise UsageError(f"{given} holds no predictions. Name a folder of files called <case>.nii.gz.")
    if root.resolve() in {file.parent.resolve() for file in files}:
        raise UsageError("The results would replace the predictions. Choose another DEST.")
    if (numbering := numbering.strip().casefold().replace("-", "")) not in get_args(Numbering):  # type: ignore
        raise UsageError(f"{numbering!r} is not a numbering. Choose {', '.join(get_args(Numbering))}.")
    if (format := format.strip().casefold().replace("_", "-")) not in get_args(Format):  # type: ignore
        raise UsageError(f"{format!r} is not a format for restore. Choose {', '.join(get_args(Format))}.")
    owners = {file: cohort[name] for file, name in match_cases(files, [case.name for case in cohort]).items()}
    uses, ending = Counter(case.name for case in owners.values()), ".nii.gz" if format == "nifti" else ENDING
    readable = ((f, restoring.prepared_plan(_plan(case))) for f, case in owners.items() if not check_records(case))
    values = restoring.cohort_values(numbering, classes := cohort.classes, files[0], readable)
    names, notes = restoring.class_names(numbering, classes, files[0]), list[str]()

    def write(file: Path, case: StoredCase, target: Path) -> None:
        made, series = _plan(case), dicom and dicom.series(case, "moving")
        grid = series.grid if series else restoring.source_grid(made)
        slabs = restoring.restore_file(file, made, values, grid, notes)
        if dicom and series:
            dicom.write_prediction(target, series, slabs, names, file.name)
        else:
            restoring.write_nifti(target, grid, slabs, max(1, cores // len(files)))

    def one(file: Path) -> str | None:
        try:
            if (case := owners.get(file)) is None:
                raise CaseError(file.name, "no complete case has this name", "Name it <case>.nii.gz, as in cases.csv.")
            if uses[case.name] > 1:
                raise CaseError(file.name, f"there are several predictions for {case.name}", "Keep one.")
            if finding := check_records(case):
                raise CaseError(file.name, f"its case cannot be used: {finding}", f"Run {cohort.job} again.")
            with folder.writing([case.name + ending, case.name + SLICES_ENDING]) as path:
                write(file, case, path(case.name + ending))
        except CaseError as error:
            earlier = file in owners and root / (owners[file].name + ending)
            is_kept = earlier and earlier.exists() and error.subject != str(earlier)
            return f"{error}{' The file restored earlier was left in place.' * bool(is_kept)}"
        finally:
            advance()
        return None

    with (
        open_destination(root, "restore" if format == "nifti" else f"restore {format}") as folder,
        nullcontext() if format == "nifti" else dicom_output(format, cohort.path, uses, folder.scratch) as dicom,
        Display(progress).progress("Restoring", len(files)) as advance,
        ThreadPoolExecutor(cores := usable_cores()) as pool,
    ):
        problems = {file.name: problem for file, problem in zip(files, pool.map(one, files), strict=True) if problem}
        if names and not dicom:
            with suppress(UsageError):  # the user's own description stays
                folder.write_json("dataset.json", {"labels": {0: "background", **names}})
    done = {case.name: root / (case.name + ending) for file, case in owners.items() if file.name not in problems}
    uneven = "its slices are unevenly spaced, which NIfTI cannot say; their true positions are in"
    notes += [f"{name}: {uneven} {name}{SLICES_ENDING}" for name in done if (root / f"{name}{SLICES_ENDING}").exists()]
    notes = sorted(notes) + ["Labels were numbered back from nnU-Net's to the cohort's."] * (values is not None)
    return Restored(done, problems, notes + [NAMES_PATIENTS] * bool(dicom and done))


def _plan(case: StoredCase) -> Plan | RegisterPlan:
    plan = case.records["decision"]["plan"]
    return (RegisterPlan if "pose" in plan else Plan).model_validate(plan)
