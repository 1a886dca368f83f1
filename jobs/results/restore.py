"""`restore`: predictions back onto each source scan's own grid."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from ...engine.prepare.plan import Plan
from ...engine.register.plan import Plan as RegisterPlan
from ...engine.restore import SLICES_ENDING, Numbering, cohort_values, prepared_plan, restore_file
from ...engine.stored.case import StoredCase, check_records
from ...storage.cases import volume_stem
from ...storage.destination import open_destination
from ...storage.errors import CaseError, UsageError
from ..executors.resources import usable_cores
from ..progress import Display
from .cohort import Cohort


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
    out: str | Path, predictions: str | Path, dest: str | Path, *, numbering: Numbering = "auto", progress: bool = True
) -> Restored:
    """Put each `predictions/<case>.nii.gz` on its source scan's grid, as `dest/<case>.nii.gz`.

    The source scans are not read. A prediction of whole numbers is a label map; any other is interpolated linearly.

    Args:
        out: The output folder of `prepare`; or that of `register`, whose source is the moving scan.
        predictions: A folder of files called `<case>.nii.gz`, on the prepared grids.
        dest: A new or empty folder, or an earlier restore.
        numbering: Whether labels hold the cohort's class values, or the consecutive numbers of an nnU-Net export.
            "auto" raises `UsageError` where that matters and cannot be told.
        progress: Whether to show progress on standard error.

    >>> restore("prepared", "predicted", "restored").problems
    {}
    """
    cohort, given, root = Cohort(out), Path(os.path.abspath(predictions)), Path(os.path.abspath(dest))
    if cohort.job not in ("prepare", "register"):
        raise UsageError(f"restore undoes prepare and register, and {cohort.path} is the output of {cohort.job}.")
    files = [file for file in (sorted(given.iterdir()) if given.is_dir() else [given]) if volume_stem(file.name)]
    if not given.exists() or not files:
        raise UsageError(f"{given} holds no predictions. Name a folder of files called <case>.nii.gz.")
    if root.resolve() == files[0].parent.resolve():
        raise UsageError("The results would replace the predictions. Choose another DEST.")
    if (numbering := numbering.strip().casefold().replace("-", "")) not in get_args(Numbering):  # type: ignore
        raise UsageError(f"{numbering!r} is not a numbering. Choose {', '.join(get_args(Numbering))}.")
    names = {case.name.casefold(): case for case in cohort}
    owners = {file: case for file in files if (case := names.get((volume_stem(file.name) or "").casefold()))}
    uses = Counter(case.name for case in owners.values())
    readable = ((file, prepared_plan(_plan(case))) for file, case in owners.items() if not check_records(case))
    values = cohort_values(numbering, cohort.classes, files[0], readable)

    def one(file: Path) -> str | None:
        try:
            if (case := owners.get(file)) is None:
                raise CaseError(file.name, "no complete case has this name", "Name it <case>.nii.gz, as in cases.csv.")
            if uses[case.name] > 1:
                raise CaseError(file.name, f"there are several predictions for {case.name}", "Keep one.")
            if finding := check_records(case):
                raise CaseError(file.name, f"its case cannot be used: {finding}", f"Run {cohort.job} again.")
            with folder.writing([f"{case.name}.nii.gz", case.name + SLICES_ENDING]) as path:
                restore_file(file, _plan(case), values, path(f"{case.name}.nii.gz"), max(1, cores // len(files)))
        except CaseError as error:
            is_kept = file in owners and error.subject == file.name and (root / f"{owners[file].name}.nii.gz").exists()
            return f"{error}{' The file restored earlier was left in place.' * is_kept}"
        finally:
            advance()
        return None

    with (
        open_destination(root, "restore") as folder,
        Display(progress).progress("Restoring", len(files)) as advance,
        ThreadPoolExecutor(cores := usable_cores()) as pool,
    ):
        problems = {file.name: problem for file, problem in zip(files, pool.map(one, files), strict=True) if problem}
    done = {case.name: root / f"{case.name}.nii.gz" for file, case in owners.items() if file.name not in problems}
    uneven = "its slices are unevenly spaced, which NIfTI cannot say; their true positions are in"
    notes = [f"{name}: {uneven} {name}{SLICES_ENDING}" for name in done if (root / f"{name}{SLICES_ENDING}").exists()]
    notes += ["Labels were numbered back from nnU-Net's to the cohort's."] * (values is not None)
    return Restored(done, problems, notes)


def _plan(case: StoredCase) -> Plan | RegisterPlan:
    plan = case.records["decision"]["plan"]
    return (RegisterPlan if "pose" in plan else Plan).model_validate(plan)
