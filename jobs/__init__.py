"""Run jobs over many cases, and open their results. Each command has a function of the same name."""

# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..engine.options import Option
    from ..engine.stored.case import StoredCase
    from ..storage.errors import UsageError
    from .api import evaluate, liver, plan, prepare, register, replay, run, schema, specify
    from .arguments import JobArguments
    from .benchmark import Throughput, bench
    from .edit_and_confirm import confirm, edit, sequence
    from .exports.exporting import export
    from .inspection import Forecast, inspect
    from .job import Job, Plot
    from .progress import Advanced, Cancelled, CaseFinished, Message, PhaseStarted
    from .results.cohort import Cohort, open_cohort
    from .results.report.page import report
    from .results.restore import restore
    from .results.verify import verify
    from .slurm.submitting import Submission, submit
    from .spec import JobSpec, add_job
    from .training.datasets import CaseDataset, PatchDataset
    from .training.transforms import Distanced, LargestComponentd, Spacingd
    from .workspace.agent.ask import Agent
    from .workspace.folders import Workspace
    from .workspace.serving import serve
    from .workspace.skills.declaring import skill
    from .workspace.skills.registry import Skills
    from .workspace.skills.subjects import SavedCase, SavedCohort

_MODULES = {
    "..engine.options": "Option",
    "..engine.stored.case": "StoredCase",
    "..storage.errors": "UsageError",
    ".api": "evaluate liver plan prepare register replay run schema specify",
    ".arguments": "JobArguments",
    ".benchmark": "Throughput bench",
    ".edit_and_confirm": "confirm edit sequence",
    ".inspection": "Forecast inspect",
    ".job": "Job Plot",
    ".progress": "Advanced Cancelled CaseFinished Message PhaseStarted",
    ".results.cohort": "Cohort open_cohort",
    ".exports.exporting": "export",
    ".results.report.page": "report",
    ".results.restore": "restore",
    ".results.verify": "verify",
    ".slurm.submitting": "Submission submit",
    ".spec": "JobSpec add_job",
    ".training.datasets": "CaseDataset PatchDataset",
    ".training.transforms": "Distanced LargestComponentd Spacingd",
    ".workspace.agent.ask": "Agent",
    ".workspace.folders": "Workspace",
    ".workspace.serving": "serve",
    ".workspace.skills.declaring": "skill",
    ".workspace.skills.registry": "Skills",
    ".workspace.skills.subjects": "SavedCase SavedCohort",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

# Without the datasets and transforms, so that `import *` needs no PyTorch.
__all__ = sorted(name for name, module in _HOMES.items() if not module.startswith(".training"))  # type: ignore


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
