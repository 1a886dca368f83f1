"""The command line. It parses, calls and prints; everything heavy is imported on use."""

import gc
import io
import os
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from ...storage.errors import UsageError
from ..executors.heap import keep_freed_memory
from . import liver, plan, prepare, register, results, slurm

app = typer.Typer(
    help="Turn CT scans into a verified, training-ready Zarr cohort.",
    epilog="Exit status: 0 all complete, 1 a system failure, 2 bad usage, 3 some cases quarantined.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    prepare.demo,
    prepare.inspect,
    prepare.prepare,
    liver.liver,
    plan.plan,
    plan.edit,
    plan.confirm,
    plan.sequence,
    register.register,
    results.status,
    results.verify,
    results.replay,
    results.report,
    results.export,
    results.restore,
    prepare.bench,
):
    app.command()(command)
app.command(context_settings=slurm.PASS_THROUGH)(slurm.submit)
app.command(context_settings=slurm.PASS_THROUGH, hidden=True)(slurm.step)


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


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin beside ours
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as on pre-emption: stop as Ctrl-C would
    keep_freed_memory()
    gc.set_threshold(50_000)  # importing makes many objects, and little garbage
    try:
        app()
    except UsageError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
    except OSError as error:
        typer.echo(f"Error: {error}. Put that right and run the command again; it resumes.", err=True)
        sys.exit(1)
    finally:
        gc.freeze()  # spares the collection at exit
