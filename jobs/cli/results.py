"""`status` and `export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import jobs
from .common import Out, show


def status(out: Out) -> None:
    """Show how far a run has got, what it chose and what it set aside."""
    from ..summary import summarise

    show(summarise(jobs.open_cohort(out)))


def export(
    out: Out,
    dest: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder, or an earlier export.")],
    format: Annotated[str, Option(metavar="nifti", help="The format to write.")] = "nifti",
) -> None:
    """Write the complete cases in another format."""
    problems = jobs.export(out, dest, format)
    cohort = jobs.open_cohort(out)
    done = f"Exported {len(cohort) - len(problems)} of {len(cohort.outcomes)} cases to {dest}."
    show([done, *(f"  {case}: {problem}" for case, problem in problems.items())])
    raise typer.Exit(1 if problems else 0)
