"""`demo`, `inspect`, `prepare` and `bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ... import jobs
from ...storage.errors import UsageError
from .common import Device, Input, MemoryLimit, NewOut, Phase, Scheduler, TimeLimit, Workers, conclude, show, warm_up

Task = Annotated[str | None, Option(metavar="NAME", help="abdomen, lung, bone or mediastinum.")]
Policy = Annotated[
    str, Option(metavar="NAME", help="auto, fixed, expert, statistical, llm, or your own as module:name.")
]
LlmUrl = Annotated[str | None, Option(metavar="URL", help="For --policy llm: an OpenAI-compatible endpoint.")]
LlmModel = Annotated[str | None, Option(metavar="NAME", help="For --policy llm. Any key goes in CTPREP_LLM_KEY.")]
Spacing = Annotated[str | None, Option(metavar="MM|native", help="By default the policy chooses.")]
Intensity = Annotated[
    str | None,
    Option(
        metavar="PROFILE|hu",
        help="abdomen_soft_tissue, abdomen_organ, lung, bone, mediastinum, global_zscore, or hu for plain HU. "
        "By default the policy chooses.",
    ),
]
Interpolation = Annotated[str, Option(metavar="linear|cubic", help="For the image; labels are always one-hot linear.")]
AllSeries = Annotated[
    bool, Option("--all-series", help="Make a case of every eligible DICOM series, not just the best.")
]
Crop = Annotated[bool, Option(help="Crop to the body and the labels.")]
Calibration = Annotated[bool, Option(help="Standardise by the training foreground's mean and SD.")]


def demo(
    out: Annotated[Path, Argument(metavar="[OUT]", help="A new or empty folder.")] = Path("ctprep-demo"),
    device: Device = "auto",
    workers: Workers = None,
) -> None:
    """Generate a small phantom cohort and prepare it."""
    from ...storage.output_folder import claim
    from ..demo_scans import write_cohort

    with claim(out, "prepare"):
        if (out / "cases.csv").exists() and not (out / "phantoms").exists():
            raise UsageError(f"{out} holds a real cohort. Choose another folder for the demo.")
        write_cohort(out / "phantoms")
    conclude(jobs.prepare(out / "phantoms", out, task="abdomen", device=device, workers=workers))


def inspect(
    context: typer.Context,
    input: Input,
    task: Task = None,
    policy: Policy = "auto",
    llm_url: LlmUrl = None,
    llm_model: LlmModel = None,
    spacing: Spacing = None,
    intensity: Intensity = None,
    interpolation: Interpolation = "linear",
    crop: Crop = True,
    calibration: Calibration = True,
    phase: Phase = None,
    all_series: AllSeries = False,
    device: Device = "auto",
    workers: Workers = None,
    paths: Annotated[bool, Option("--paths", help="Show where each DICOM series is. Paths may name patients.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print every case, as JSON.")] = False,
) -> None:
    """Show what is there, what prepare would choose and what it would need. Writes nothing."""
    from ..results.summary import describe

    forecast = jobs.inspect(**{name: value for name, value in context.params.items() if name != "as_json"})
    show(json.dumps(asdict(forecast), indent=1).splitlines() if as_json else describe(forecast))


def prepare(
    context: typer.Context,
    input: Input,
    out: NewOut,
    task: Task = None,
    policy: Policy = "auto",
    llm_url: LlmUrl = None,
    llm_model: LlmModel = None,
    spacing: Spacing = None,
    intensity: Intensity = None,
    interpolation: Interpolation = "linear",
    crop: Crop = True,
    calibration: Calibration = True,
    phase: Phase = None,
    all_series: AllSeries = False,
    distances: Annotated[str | None, Option(metavar="CLASS,...", help="Also store signed distance maps.")] = None,
    instances: Annotated[str | None, Option(metavar="CLASS,...", help="Also store numbered connected pieces.")] = None,
    recipe: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Keep the spacing and calibration of an earlier OUT, which may be this one."),
    ] = None,
    device: Device = "auto",
    workers: Workers = None,
    memory_limit: MemoryLimit = None,
    time_limit: TimeLimit = None,
    scheduler: Scheduler = None,
) -> None:
    """Reorient, crop, resample, normalise, store and verify every scan. Run it again to resume."""
    warm_up(input, device, scheduler)
    conclude(jobs.prepare(**context.params))


def bench(
    context: typer.Context,
    input: Annotated[Path | None, Argument(metavar="[INPUT]", help="Your scans. By default, generated ones.")] = None,
    cases: Annotated[int | None, Option(metavar="N", help="How many to take. By default six a worker.")] = None,
    scratch: Annotated[Path | None, Option(metavar="FOLDER", help="On the disk that results would go to.")] = None,
    task: Task = None,
    spacing: Spacing = None,
    intensity: Intensity = None,
    interpolation: Interpolation = "linear",
    crop: Crop = True,
    calibration: Calibration = True,
    device: Device = "auto",
    workers: Workers = None,
    memory_limit: MemoryLimit = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure how fast this machine prepares scans, and what holds it back. Keeps nothing."""
    from ..results.summary import tabulate

    speed = jobs.bench(**{name: value for name, value in context.params.items() if name != "as_json"})
    show(json.dumps(asdict(speed), indent=1).splitlines() if as_json else tabulate(speed))
