"""`submit`, and the `step` that its scripts run."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ...storage.errors import UsageError
from .common import show

PASS_THROUGH = {"allow_interspersed_args": False}
Words = Annotated[list[str], Argument(metavar="COMMAND...", help="A batch command, such as: prepare scans out.")]


def _caller(context: typer.Context, words: list[str]) -> Callable[[], object]:
    root: Any = context.find_root()
    command = root.command.get_command(root, words[0])
    if command is None or "scheduler" not in {parameter.name for parameter in command.params}:
        raise UsageError(f"{words[0]!r} is not a batch command. Put Slurm's options first, and then the command.")
    return lambda: command.invoke(command.make_context(words[0], words[1:], root))


def submit(
    context: typer.Context,
    words: Words,
    nodes: Annotated[int, Option(metavar="N", help="Share the cases among this many tasks, each on one node.")] = 1,
    partition: Annotated[str | None, Option(metavar="NAME")] = None,
    account: Annotated[str | None, Option(metavar="NAME")] = None,
    time: Annotated[str | None, Option(metavar="HH:MM:SS", help="For each task, in any form that Slurm takes.")] = None,
    gpus: Annotated[int, Option(metavar="N", help="For each task.")] = 0,
    cpus: Annotated[int | None, Option(metavar="N", help="For each task. By default 8 a GPU, or a whole node.")] = None,
    mem: Annotated[str | None, Option(metavar="SIZE", help="For each task. By default 2G a CPU.")] = None,
    sbatch: Annotated[list[str] | None, Option(metavar="--NAME=VALUE", help="Any other option; repeat it.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the scripts. Write and submit nothing.")] = False,
) -> None:
    """Run a batch command on Slurm. Submit it again to resume."""
    from ..slurm.submitting import Allocation, draft

    allocation = Allocation(nodes, partition, account, time, gpus, cpus, mem, sbatch or ())
    submission = draft(words, _caller(context, words), allocation)
    if dry_run:
        show(submission.describe())
        return
    jobs = ", ".join(f"{step} {job}" for step, job in submission.send().items())
    show([f"Submitted {jobs}.", f"Follow it with 'ctprep status'. Results and logs: {submission.root}"])


def step(context: typer.Context, name: str, words: Words) -> None:
    from ..slurm.steps import run_step

    run_step(name, _caller(context, words))
