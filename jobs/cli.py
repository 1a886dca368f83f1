"""The command line. It parses, calls and prints; everything heavy is imported on use."""

import json
import os
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from .. import jobs
from ..storage.errors import UsageError

if TYPE_CHECKING:
    from .cohort import Cohort

app = typer.Typer(
    help="Turn CT scans into a verified, training-ready Zarr cohort.",
    epilog="Exit status: 0 all complete, 1 a system failure, 2 bad usage, 3 some cases quarantined.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Input = Annotated[Path, Argument(metavar="INPUT", help="A folder of scans, one scan, or a CSV manifest.")]
NewOut = Annotated[Path, Argument(metavar="OUT", help="A new or empty folder, or one to resume.")]
Out = Annotated[Path, Argument(metavar="OUT", help="The output folder of an earlier command.")]
Task = Annotated[str | None, Option(metavar="NAME", help="abdomen, lung, bone or mediastinum.")]
Policy = Annotated[str, Option(metavar="NAME", help="auto, fixed, expert or statistical.")]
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
Crop = Annotated[bool, Option(help="Crop to the body and the labels.")]
Calibration = Annotated[bool, Option(help="Standardise by the training foreground's mean and SD.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="auto uses GPUs where it can; cuda insists.")]
Workers = Annotated[int | None, Option(metavar="N", help="By default one a core, or one a GPU.")]
MemoryLimit = Annotated[str | None, Option(metavar="SIZE", help="For each worker, such as 4GB.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask cluster, not a local one.")]


def _print(lines: Iterable[str]) -> None:
    from .summary import as_text

    typer.echo(as_text(lines))


def _conclude(cohort: "Cohort") -> None:
    from .summary import summarise

    _print(summarise(cohort))
    raise typer.Exit(cohort.exit_code)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"ctprep {version('ctprep')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, Argument(metavar="[OUT]", help="A new or empty folder.")] = Path("ctprep-demo"),
    device: Device = "auto",
    workers: Workers = None,
) -> None:
    """Generate a small phantom cohort and prepare it."""
    from ..storage.owned import claim
    from .phantoms import write_cohort

    with claim(out, "prepare"):
        if (out / "cases.csv").exists() and not (out / "phantoms").exists():
            raise UsageError(f"{out} holds a real cohort. Choose another folder for the demo.")
        write_cohort(out / "phantoms")
    _conclude(jobs.prepare(out / "phantoms", out, task="abdomen", device=device, workers=workers))


@app.command()
def inspect(
    context: typer.Context,
    input: Input,
    task: Task = None,
    policy: Policy = "auto",
    spacing: Spacing = None,
    intensity: Intensity = None,
    interpolation: Interpolation = "linear",
    crop: Crop = True,
    calibration: Calibration = True,
    device: Device = "auto",
    workers: Workers = None,
    as_json: Annotated[bool, Option("--json", help="Print every case, as JSON.")] = False,
) -> None:
    """Show what is there, what prepare would choose and what it would need. Writes nothing."""
    from .summary import describe

    forecast = jobs.inspect(**{name: value for name, value in context.params.items() if name != "as_json"})
    _print(json.dumps(asdict(forecast), indent=1).splitlines() if as_json else describe(forecast))


@app.command()
def prepare(
    context: typer.Context,
    input: Input,
    out: NewOut,
    task: Task = None,
    policy: Policy = "auto",
    spacing: Spacing = None,
    intensity: Intensity = None,
    interpolation: Interpolation = "linear",
    crop: Crop = True,
    calibration: Calibration = True,
    device: Device = "auto",
    workers: Workers = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
) -> None:
    """Reorient, crop, resample, normalise, store and verify every scan. Run it again to resume."""
    _conclude(jobs.prepare(**context.params))


@app.command()
def status(out: Out) -> None:
    """Show how far a run has got, what it chose and what it set aside."""
    from .summary import summarise

    _print(summarise(jobs.open_cohort(out)))


@app.command()
def export(
    out: Out,
    dest: Annotated[Path, Argument(metavar="DEST", help="A new or empty folder, or an earlier export.")],
    format: Annotated[str, Option(metavar="nifti", help="The format to write.")] = "nifti",
) -> None:
    """Write the complete cases in another format."""
    problems = jobs.export(out, dest, format)
    cohort = jobs.open_cohort(out)
    done = f"Exported {len(cohort) - len(problems)} of {len(cohort.outcomes)} cases to {dest}."
    _print([done, *(f"  {case}: {problem}" for case, problem in problems.items())])
    raise typer.Exit(1 if problems else 0)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin beside ours
    try:
        app()
    except UsageError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
    except OSError as error:
        typer.echo(f"Error: {error}. Put that right and run the command again; it resumes.", err=True)
        sys.exit(1)
