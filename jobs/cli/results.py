"""The commands that start from an output folder."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from ... import jobs
from .common import Out, show


def status(out: Out) -> None:
    from ..results.summary import on_slurm, summarise

    cohort = jobs.open_cohort(out)
    show([*on_slurm(cohort), *summarise(cohort)])


def verify(out: Out) -> None:
    findings, count = jobs.verify(out), len(jobs.open_cohort(out))
    if not findings:
        show([f"All {count:,} complete cases are as they were verified."])
        return
    remedy = "Delete these from the folder cases/, and run the command that made them again."
    show([*(f"{case}: {finding}" for case, finding in findings.items()), remedy])
    raise typer.Exit(1)


def export(
    out: Out,
    dest: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder, or an earlier export.")],
    format: Annotated[str, Option(help="nifti, nnunet-raw, nnunet, zarr, dicom-seg or rtstruct.")] = "nifti",
) -> None:
    from ...engine.stored.dicom_output import ENDING, NAMES_PATIENTS

    problems = jobs.export(out, dest, cast(Any, format))
    cohort = jobs.open_cohort(out)
    done = f"Exported {len(cohort.without_rejected()) - len(problems)} of {len(cohort.outcomes)} cases to {dest}."
    reasons = [f"  {case}: {problem.removeprefix(f'{case}: ')}" for case, problem in problems.items()]
    show([done, *[NAMES_PATIENTS] * any(dest.glob(f"*{ENDING}")), *reasons])
    raise typer.Exit(1 if problems else 0)


def restore(
    out: Out,
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help="A folder of files called <case>.nii.gz.")],
    dest: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder, or an earlier restore.")],
    format: Annotated[str, Option(metavar="nifti|dicom-seg|rtstruct", help="The format to write.")] = "nifti",
    numbering: Annotated[
        str, Option(metavar="auto|cohort|nnunet", help="Whose class numbers the predictions hold.")
    ] = "auto",
) -> None:
    result = jobs.restore(out, predictions, dest, format=cast(Any, format), numbering=cast(Any, numbering))
    done = f"Restored {len(result.files)} of {len(result.files) + len(result.problems)} predictions to {dest}."
    show([done, *result.notes, *(f"  {problem}" for problem in result.problems.values())])
    raise typer.Exit(3 if result.problems else 0)


def report(out: Out) -> None:
    show([str(jobs.report(out))])
