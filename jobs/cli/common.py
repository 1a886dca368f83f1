"""The arguments and the printing that commands share."""

import os
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from ..executors.quick_imports import import_without_extras

if TYPE_CHECKING:
    from ..results.cohort import Cohort

_MAY_HOLD_MANY = (".csv", ".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz")
_LIKE_DICOM = re.compile(r"[^.]+|.*\.(dcm|ima|\d+)")

Out = Annotated[Path, Argument(metavar="OUT", help="The output folder of an earlier command.")]


def warm_up(source: str, device: str, scheduler: str | None) -> None:
    """If there may be several cases, load the workers' libraries on another core while this process loads its own."""
    names = list(islice((name for _, _, files in os.walk(source) for name in files), 3))  # two: a scan and its labels
    names = [name.casefold() for name in names or [source]]
    has_workers = not scheduler and (len(names) > 2 or any(name.endswith(_MAY_HOLD_MANY) for name in names))
    is_dicom = any(map(_LIKE_DICOM.fullmatch, names))
    if has_workers:
        from ..executors.fork_server import start_fork_server

        start_fork_server("cuda" if device.casefold() == "cuda" else "cpu", is_dicom)
    for module in ("nibabel", *["pydicom"] * is_dicom, *["dask"] * has_workers):
        import_without_extras(module)


def show(lines: Iterable[str]) -> None:
    from ..results.summary import as_text

    typer.echo(as_text(lines))


def conclude(cohort: "Cohort") -> None:
    from ..results.summary import summarise

    show(summarise(cohort))
    raise typer.Exit(cohort.exit_code)
