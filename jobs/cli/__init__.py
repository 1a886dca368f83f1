"""The command line. It parses, calls and prints; everything heavy is imported on use."""

import gc
import io
import os
import pkgutil
import signal
import sys
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand, TyperGroup
from typer.main import get_command

from ...storage.errors import UsageError
from ..executors.heap import keep_freed_memory

_COMMANDS = {
    "demo": ("prepare", "Generate a small phantom cohort and prepare it."),
    "inspect": ("prepare", "Show what is there, what prepare would choose and what it would need. Writes nothing."),
    "prepare": (None, "Reorient, crop, resample, normalise, store and verify every scan. Run it again to resume."),
    "liver": (None, "Mend vessels, measure the liver and its lesions, and make slices, meshes and a scene to review."),
    "plan": (None, "Propose resection surfaces, check the edited ones, and sequence the confirmed ones."),
    "edit": ("plan", "Copy a planned surface's control points to a file for you to change."),
    "confirm": ("plan", "Release a planned surface for sequencing."),
    "sequence": ("plan", "Order the cuts of a confirmed surface, or say why not."),
    "serve": ("serve", "Review, correct, plan and ask in the browser."),
    "register": (None, "Align scans: contrast phases, follow-ups, or a cohort to a template."),
    "evaluate": (None, "Score predictions against true labels: Dice, HD95, surface Dice, volumes and lesions."),
    "status": ("results", "Show how far a run has got, what it chose and what it set aside."),
    "verify": ("results", "Check every stored byte against the records. Writes nothing."),
    "replay": (None, "Carry out a run's frozen decisions again, asking no policy, and compare the results."),
    "report": ("results", "Write OUT/report.html again. Every run writes it at its end."),
    "export": ("results", "Write the complete cases in another format."),
    "restore": ("results", "Put predictions on the prepared grid back onto each source scan's own grid."),
    "ask": ("ask", "Answer a question in words. A language model chooses the skills, and they give every figure."),
    "mcp": ("ask", "Serve the skills to another agent, by the Model Context Protocol on standard input and output."),
    "bench": ("prepare", "Measure how fast this machine prepares scans, and what holds it back. Keeps nothing."),
    "submit": ("slurm", "Run a batch command on Slurm. Submit it again to resume."),
    "step": ("slurm", None),
}
"""The module here that has a function of the command's name, or None for a job; and its help, or None to hide it."""


class _Commands(TyperGroup):
    """Imports and builds only the command that is asked for. Installed plug-ins' jobs are commands too."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = {name: TyperCommand(name) for name, (_, help) in _COMMANDS.items() if help}  # for typos

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, help) for name, (_, help) in _COMMANDS.items() if help])

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        from ..spec import plug_ins
        from .generated import job_command

        if cmd_name not in _COMMANDS and cmd_name not in plug_ins():
            return None
        module, help = _COMMANDS.get(cmd_name, (None, None))
        function = pkgutil.resolve_name(f"{__name__}.{module}:{cmd_name}") if module else job_command(cmd_name)
        single = typer.Typer(add_completion=False, rich_markup_mode=None)
        settings = {"allow_interspersed_args": cmd_name != "submit"}  # what follows its options is another command
        single.command(cmd_name, help=help, context_settings=settings)(function)
        return get_command(single)


app = typer.Typer(
    cls=_Commands,
    help="Turn CT scans into a verified, training-ready Zarr cohort.",
    epilog="Exit status: 0 all complete, 1 a system failure, 2 bad usage, 3 some cases quarantined.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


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
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them opens every installed package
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
