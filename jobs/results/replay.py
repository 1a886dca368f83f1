"""Recover from an output folder the job that made it, in order to replay or repeat it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...engine.roster import SOURCES_FILE, recorded_inputs
from ...storage.errors import UsageError
from ..spec import JobSpec
from .cohort import Cohort


def replay_spec(given: Mapping[str, Any]) -> JobSpec:
    """The job that `replay` with these arguments stands for."""
    rest = dict(given)
    original, new_out, input = Cohort(rest.pop("out")), rest.pop("new_out"), rest.pop("input", None)
    if Path(new_out).resolve() == original.path.resolve():
        raise UsageError("A replay needs a folder of its own. Choose another NEW_OUT.")
    if not len(original):
        raise UsageError(f"{original.path} has no complete case to replay. See its cases.csv.")
    inputs = recorded_inputs(original.path)
    if input is not None:
        if len(inputs) > 1:
            raise UsageError(f"This run had several inputs. Correct the first rows of {original.path / SOURCES_FILE}.")
        inputs = {next(iter(inputs), "input"): input}
    elif not inputs:
        raise UsageError(f"{original.path / SOURCES_FILE} is missing, so the input is unknown. Name it with --input.")
    return JobSpec(original.job, {**original.options, **inputs, "out": new_out, **rest}, str(original.path))
