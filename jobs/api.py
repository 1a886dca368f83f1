"""The functions that run jobs. Their arguments are declared in `arguments.py`."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..engine.options import checked, json_schema, parameters, standardised, takes
from ..storage.errors import UsageError
from . import driver
from .arguments import (
    EvaluateArguments,
    LiverArguments,
    PlanArguments,
    PrepareArguments,
    RegisterArguments,
    ReplayArguments,
)
from .config import configured
from .progress import Display, Listener
from .results.cohort import Cohort
from .results.replay import replay_spec
from .spec import JobSpec, arguments_of, find_job


def specify(job: str, /, *paths: str | Path, **options: Any) -> JobSpec:
    """Describe a job without running it. A bad option raises `UsageError`.

    Args:
        job: "prepare", "liver", "plan", "register", "evaluate", "replay", or the name of a plug-in's job.
        *paths: Its input and output, as its own function takes them.
        **options: Its keywords, but for `progress` and `cancel`, which go to `run`.

    >>> spec = specify("prepare", "scans", "prepared", task="abdomen")
    >>> JobSpec.from_json(spec.to_json()) == spec
    True
    """
    declared = arguments_of(job)
    given = standardised(declared, configured(job, declared, paths, options))
    if live := [name for name in given if parameters(declared)[name].option.role == "python"]:
        raise UsageError(f"{live[0]} is not part of a job's specification. Give it to run().")
    checked(declared, given)
    given = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}  # as in JSON
    return replay_spec(given) if job == "replay" else JobSpec(job, given)


def run(spec: JobSpec, *, progress: bool | Listener = True, cancel: threading.Event | None = None) -> Cohort:
    """Carry out a job on this machine, or on the Dask cluster that it names, and wait for the results.

    Args:
        spec: What `specify` returned.
        progress: Whether to show progress on standard error; or a function to call with each `PhaseStarted`,
            `Advanced`, `CaseFinished` and `Message`. A `Message` may come from another thread.
        cancel: Set it from any thread to stop the job, which raises `Cancelled`. The workers stop within a second,
            but a job of one case finishes that case first.

    >>> events = []
    >>> cohort = run(specify("prepare", "scans", "prepared", task="abdomen"), progress=events.append)
    """
    return driver.run(find_job(spec.job)(spec), Display(progress, cancel))


def schema(job: str) -> dict[str, Any]:
    """The JSON Schema of a job's arguments, for forms and config files.

    Args:
        job: Its name, as for `specify`.

    >>> schema("plan")["properties"]["margin"]["default"]
    5.0
    """
    return json_schema(arguments_of(job))


def _run(
    job: str, paths: Sequence[str | Path], progress: bool | Listener = True, cancel: Any = None, **options: Any
) -> Cohort:
    return run(specify(job, *paths, **options), progress=progress, cancel=cancel)


@takes(PrepareArguments)
def prepare(*paths: str | Path, **options: Any) -> Cohort:
    """Prepare the scans at `input` into the folder `out`, or resume doing so.

    A bad case is quarantined in the result. Only a request that cannot be carried out at all raises `UsageError`.

    >>> cohort = prepare("scans", "prepared", task="abdomen")
    """
    return _run("prepare", paths, **options)


@takes(LiverArguments)
def liver(*paths: str | Path, **options: Any) -> Cohort:
    """Mend the vessels and measure the lesions of the masks at `input`, into the folder `out`, or resume doing so.

    A bad case is quarantined in the result. Only a request that cannot be carried out at all raises `UsageError`.

    >>> cohort = liver("labelsTr", "lesions", labels={"liver": 1, "tumor": 2})
    >>> lesions = cohort[0].records["execution"]["lesions"]
    """
    return _run("liver", paths, **options)


@takes(PlanArguments)
def plan(*paths: str | Path, **options: Any) -> Cohort:
    """Plan resection surfaces for the results of `liver` at `input`, into the folder `out`, or bring it up to date.

    A bad case is quarantined in the result. Only a request that cannot be carried out at all raises `UsageError`.

    >>> cohort = plan("measured", "wider", margin=10)
    >>> surfaces = cohort[0].records["execution"]["surfaces"]
    """
    return _run("plan", paths, **options)


@takes(RegisterArguments)
def register(*paths: str | Path, **options: Any) -> Cohort:
    """Align moving scans to fixed ones, into the folder `out`, or resume doing so.

    Give `fixed`, `moving` and `out`, or `out` and `pairs`. A pair that cannot be aligned is quarantined in the result.
    Only a request that cannot be carried out at all raises `UsageError`.

    >>> cohort = register("baseline.nii.gz", "later.nii.gz", "aligned")
    >>> cohort = register("aligned-pairs", pairs="pairs.csv")
    """
    return _run("register", paths, **options)


@takes(EvaluateArguments)
def evaluate(*paths: str | Path, **options: Any) -> Cohort:
    """Score the label maps at `predictions` against those at `truth`, into the folder `out`, or resume doing so.

    A case that cannot be scored is quarantined in the result. Only a request that cannot be carried out at all raises
    `UsageError`.

    >>> cohort = evaluate("prepared", "predicted", "scores", tolerance=1.5)
    >>> dice = {row["class"]: row["dice"] for row in cohort[0].records["execution"]["scores"]}
    """
    return _run("evaluate", paths, **options)


@takes(ReplayArguments)
def replay(*paths: str | Path, **options: Any) -> Cohort:
    """Make the complete cases of `out` again in `new_out`, from their frozen decisions, asking no policy.

    A case whose input or plan has changed is quarantined before it is executed. One whose result differs in meaning
    is quarantined after.

    >>> again = replay("prepared", "replayed")
    """
    return _run("replay", paths, **options)
