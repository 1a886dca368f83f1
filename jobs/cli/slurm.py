"""`submit`, and the `step` that its scripts run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ... import jobs
from ..arguments import SubmitArguments
from ..spec import arguments_of
from .common import conclude, show
from .generated import Given, command, given

Words = Annotated[list[str], typer.Argument(metavar="COMMAND...", help="A batch command, such as: prepare scans out.")]


@command(SubmitArguments)
def submit(slurm: Given, context: typer.Context, words: Words) -> None:
    from ..slurm.submitting import describe

    name, arguments = words[0], arguments_of(words[0])
    root: Any = context.find_root()
    paths, options = given(root.command.get_command(root, name).make_context(name, words[1:], root), arguments)
    submission = jobs.submit(jobs.specify(name, *paths, **options), **slurm.options)
    steps = ", ".join(f"{step} {job}" for step, job in submission.jobs.items())
    done = [f"Submitted {steps}.", f"Follow it with 'ctprep status'. Results and logs: {submission.out}"]
    show(done if submission.jobs else describe(submission))


def step(name: str, out: Path) -> None:
    from ..slurm.steps import run_step

    if (cohort := run_step(name, out)) is not None:
        conclude(cohort)
