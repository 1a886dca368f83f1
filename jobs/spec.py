"""A job as a value that can be saved and sent, and the registry that says which class carries it out."""

import json
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from ..storage.errors import UsageError
from .arguments import (
    EvaluateArguments,
    LiverArguments,
    PlanArguments,
    PrepareArguments,
    RegisterArguments,
    ReplayArguments,
)

if TYPE_CHECKING:
    from .job import Job

ENTRY_POINTS = "ctprep.jobs"
BUILT_IN: dict[str, tuple[type, str]] = {
    "prepare": (PrepareArguments, "ctprep.jobs.kinds.prepare:PrepareJob"),
    "liver": (LiverArguments, "ctprep.jobs.kinds.liver:LiverJob"),
    "plan": (PlanArguments, "ctprep.jobs.kinds.plan:PlanJob"),
    "register": (RegisterArguments, "ctprep.jobs.kinds.register:RegisterJob"),
    "evaluate": (EvaluateArguments, "ctprep.jobs.kinds.evaluate:EvaluateJob"),
}
"""Each job's arguments, and its class. The class is imported only when it is needed, since that is slow."""
_added: "dict[str, type[Job[Any]]]" = {}


@dataclass(frozen=True)
class JobSpec:
    """Everything that says what a job does. Make one with `specify`, and give it to `run` or `submit`."""

    job: str
    """The name of its kind, such as "prepare"."""
    arguments: Mapping[str, Any]
    """Those that were given, by their Python names, with absolute paths. The others take their defaults."""
    replay_of: str | None = None
    """The output folder whose frozen decisions are to be carried out again."""

    def to_json(self) -> str:
        """As JSON text. It holds the paths of the input, which may name patients."""

        def refuse(value: object) -> None:
            raise UsageError(f"{value!r} exists only in this process. Put it in a module, and give it as module:name.")

        return json.dumps(vars(self), default=refuse)

    @staticmethod
    def from_json(text: str) -> "JobSpec":
        """Read what `to_json` wrote. The arguments are checked when the job is run or submitted.

        Args:
            text: The JSON text.
        """
        from pydantic import TypeAdapter, ValidationError

        try:
            return TypeAdapter(JobSpec).validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(
                f"This is no job specification: {' '.join([*map(str, first['loc']), first['msg']])}."
            ) from None


def add_job(name: str, job: "type[Job[Any]]") -> None:
    """Register a kind of job in this process. An installed plug-in uses the entry point group `ctprep.jobs` instead.

    Args:
        name: What `specify` and the output folder will call it.
        job: A subclass of `Job`.
    """
    if name in BUILT_IN or name == "replay":
        raise UsageError(f"{name!r} is one of ctprep's own jobs. Choose another name.")
    _added[name] = job


@cache
def plug_ins() -> dict[str, str]:
    """The class of each installed job, as module:name. Nothing is imported."""
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}


def job_names() -> list[str]:
    return [*BUILT_IN, "replay", *_added, *plug_ins()]


def find_job(name: str) -> "type[Job[Any]]":
    if name in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name][1])
    if name in _added:
        return _added[name]
    if name not in plug_ins():
        known = ", ".join(job_names())
        raise UsageError(f"{name!r} is not a batch command. Choose from {known}, or install the plug-in that has it.")
    try:
        return pkgutil.resolve_name(plug_ins()[name])
    except Exception as error:
        raise UsageError(f"The plug-in job {name!r} cannot be loaded ({error}). Install it again.") from None


def arguments_of(name: str) -> type:
    """The class that declares the arguments of a job, or of replay."""
    if name == "replay":
        return ReplayArguments
    return BUILT_IN[name][0] if name in BUILT_IN else find_job(name).Arguments
