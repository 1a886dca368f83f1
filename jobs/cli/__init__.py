"""The command line. It parses, calls and prints; everything heavy is imported on use."""

import gc
import io
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup
from typer.main import get_command

from ...storage.errors import UsageError
from ..executors.heap import keep_freed_memory
from ..spec import BUILT_IN, plug_ins
from . import plan, prepare, results, slurm
from .generated import job_command

_COMMANDS = {
    "demo": prepare.demo,
    "inspect": prepare.inspect,
    **dict.fromkeys([*BUILT_IN, "replay"]),  # made by `job_command`
    **{command.__name__: command for command in (plan.edit, plan.confirm, plan.sequence, results.status)},
    **{command.__name__: command for command in (results.verify, results.report, results.export, results.restore)},
    **{command.__name__: command for command in (prepare.bench, slurm.submit, slurm.step)},
}


class _Commands(TyperGroup):
    """Builds a command only when it is asked for. Installed plug-ins' jobs are commands too."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS | plug_ins())

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS and cmd_name not in plug_ins():
            return None
        single = typer.Typer(add_completion=False, rich_markup_mode=None)
        settings = {"allow_interspersed_args": cmd_name != "submit"}  # what follows its options is another command
        function = _COMMANDS.get(cmd_name) or job_command(cmd_name)
        single.command(cmd_name, context_settings=settings, hidden=cmd_name == "step")(function)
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
