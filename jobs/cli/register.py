"""`register`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import jobs
from .common import Device, MemoryLimit, Scheduler, TimeLimit, Workers, conclude
from .prepare import Interpolation

Paths = Annotated[
    list[Path],
    Argument(
        metavar="FIXED MOVING OUT",
        help="Each of FIXED and MOVING is a scan, a DICOM study, a prepared case, or a folder of those. "
        "With --pairs, give only OUT.",
    ),
]
Pairs = Annotated[
    Path | None,
    Option(
        metavar="CSV", help="A pair a row: case, fixed, moving and, if you like, labels, fixed_phase, moving_phase."
    ),
]
Labels = Annotated[Path | None, Option(metavar="PATH", help="The moving scan's label map, or a folder of its masks.")]
Metric = Annotated[str, Option(metavar="mi|correlation", help="Mutual information also holds across contrast phases.")]
Patients = Annotated[
    str,
    Option(
        metavar="auto|same|different",
        help="Scans of different patients may be aligned by their outlines. auto allows that when one FIXED scan is "
        "the template for a MOVING cohort.",
    ),
]
Phase = Annotated[
    str | None,
    Option(metavar="NAME", help="The DICOM series to take: a phase such as arterial, or the number of a pass."),
]
Spacing = Annotated[str, Option(metavar="MM|native", help="Of the moved image; native is the fixed scan's own grid.")]


def register(
    context: typer.Context,
    paths: Paths,
    pairs: Pairs = None,
    labels: Labels = None,
    metric: Metric = "mi",
    patients: Patients = "auto",
    fixed_phase: Phase = None,
    moving_phase: Phase = None,
    spacing: Spacing = "native",
    interpolation: Interpolation = "linear",
    device: Device = "auto",
    workers: Workers = None,
    memory_limit: MemoryLimit = None,
    time_limit: TimeLimit = None,
    scheduler: Scheduler = None,
) -> None:
    """Align scans rigidly: contrast phases, follow-ups, or a cohort to a template. Run it again to resume."""
    conclude(jobs.register(*paths, **{name: value for name, value in context.params.items() if name != "paths"}))
