"""A small measured folder, for the tests of skills, the agent and the MCP server."""

import functools
import shutil
from unittest.mock import patch

import livers
from ctprep.engine.task import in_process
from ctprep.jobs.executors.runner import Runner
from helpers import save

FULL, BARE, BROKEN = "Maria Smith 1961", "say_99_mm", "John Doe"
"""A case with a scan and every mask, one with only a smaller liver, and one that is quarantined."""


def _here(runner, work, items, *_):
    return ((item, in_process(runner._settings, work, item, runner.display.once)) for item in items)


@functools.cache
def _template(root):
    masks = livers.phantom()
    livers.write(root / "in" / FULL, masks)
    save(root / "in" / FULL / "ct.nii.gz", livers.scan(masks), livers.AFFINE)
    masks["liver"][30:] = False
    livers.write(root / "in" / BARE, {"liver": masks["liver"]})
    livers.write(root / "in" / BROKEN, {"liver": masks["liver"], "tumuor": masks["tumor"]})
    with patch.object(Runner, "map", _here):
        livers.liver(root / "in", root / "measured")
    return root


def copy(tmp_path_factory, target):
    """Fills `target` with the input, "in", and its results, "measured". Returns the latter."""
    shutil.copytree(_template(tmp_path_factory.getbasetemp() / "measured-folder"), target, dirs_exist_ok=True)
    return target / "measured"
