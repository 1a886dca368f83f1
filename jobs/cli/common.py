"""The arguments and the printing that commands share."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from ..executors.quick_imports import import_lean

if TYPE_CHECKING:
    from ..results.cohort import Cohort

Out = Annotated[Path, Argument(metavar="OUT", help="The output folder of an earlier command.")]


def warm_up(source: str, device: str, scheduler: str | None) -> None:
    """If there may be several cases, load the workers' libraries on another core while this process loads its own."""
    on_gpu = device.casefold() == "cuda"
    files = (name for _, _, names in os.walk(source) for name in names)
    if not source.casefold().endswith(".csv") and len(list(islice(files, 3))) < 3:  # at most a scan and its labels
        if not on_gpu:
            import_lean("numba.np.arraymath")
    elif not scheduler:
        from ..executors.fork_server import start_fork_server

        start_fork_server("cuda" if on_gpu else "cpu")
    import_lean("nibabel")


def show(lines: Iterable[str]) -> None:
    from ..results.summary import as_text

    typer.echo(as_text(lines))


def conclude(cohort: "Cohort") -> None:
    from ..results.summary import summarise

    show(summarise(cohort))
    raise typer.Exit(cohort.exit_code)
