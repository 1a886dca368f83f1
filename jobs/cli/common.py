"""The arguments and the printing that commands share."""

import os
from collections.abc import Iterable
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ..executors.quick_imports import import_lean

if TYPE_CHECKING:
    from ..results.cohort import Cohort

Input = Annotated[Path, Argument(metavar="INPUT", help="A folder of scans, one scan, or a CSV manifest.")]
NewOut = Annotated[Path, Argument(metavar="OUT", help="A new or empty folder, or one to resume.")]
Out = Annotated[Path, Argument(metavar="OUT", help="The output folder of an earlier command.")]
Phase = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Take only DICOM series of this phase: non_contrast, arterial, late_arterial, portal_venous, delayed, "
        "or the number of a pass within a series.",
    ),
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="auto uses GPUs where it can; cuda insists.")]
Workers = Annotated[int | None, Option(metavar="N", help="By default one a core, or one a GPU.")]
MemoryLimit = Annotated[str | None, Option(metavar="SIZE", help="For each worker, such as 4GB.")]
TimeLimit = Annotated[str | None, Option(metavar="TIME", help="For each case, such as 20m. By default 1h.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask cluster, not a local one.")]


def warm_up(source: Path, device: str, scheduler: str | None) -> None:
    """If there may be several cases, load the workers' libraries on another core while this process loads its own."""
    files = (name for _, _, names in os.walk(source) for name in names)
    if source.suffix.casefold() != ".csv" and len(list(islice(files, 3))) < 3:  # at most a scan and its labels
        import_lean("numba.np.arraymath")
    elif not scheduler and device.casefold() != "cuda":
        import_module("..executors.fork_server", __package__).start_fork_server()
    import_lean("nibabel")


def show(lines: Iterable[str]) -> None:
    from ..results.summary import as_text

    typer.echo(as_text(lines))


def conclude(cohort: "Cohort") -> None:
    from ..results.summary import summarise

    show(summarise(cohort))
    raise typer.Exit(cohort.exit_code)
