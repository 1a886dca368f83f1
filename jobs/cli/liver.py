"""`liver`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import jobs
from .common import Device, MemoryLimit, NewOut, Scheduler, TimeLimit, Workers, conclude, warm_up

Masks = Annotated[
    Path,
    Argument(
        metavar="INPUT", help="A folder of masks for each case, label maps, DICOM with SEG, or a prepared cohort."
    ),
]
Labels = Annotated[
    str | None,
    Option(
        metavar="liver=1,tumor=2,...",
        help="The label values, or your own mask names, of liver, tumor, portal, hepatic and an unclassed vessel.",
    ),
]
Segmenter = Annotated[
    str | None,
    Option(
        metavar="NAME|FOLDER",
        help="For scans without masks: vista3d or totalsegmentator, whose weights are downloaded, or a MONAI bundle.",
    ),
]


def liver(
    context: typer.Context,
    input: Masks,
    out: NewOut,
    labels: Labels = None,
    segmenter: Segmenter = None,
    min_lesion_voxels: Annotated[int, Option(metavar="N", help="Smaller pieces of tumour are not lesions.")] = 10,
    bridging: Annotated[bool, Option(help="Also store each vessel with its short gaps mended.")] = True,
    review: Annotated[bool, Option(help="Also store key slices, meshes and a 3-D scene.")] = True,
    device: Device = "auto",
    workers: Workers = None,
    memory_limit: MemoryLimit = None,
    time_limit: TimeLimit = None,
    scheduler: Scheduler = None,
) -> None:
    """Mend vessels, measure the liver and its lesions, and make slices, meshes and a scene to review."""
    warm_up(input, device, scheduler)
    conclude(jobs.liver(**context.params))
