"""Run jobs over many cases, and open their results. Each function mirrors a command."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..storage.errors import UsageError
    from .benchmark import bench
    from .edit_and_confirm import confirm, edit, sequence
    from .inspection import inspect
    from .kinds.liver import liver
    from .kinds.plan import plan
    from .kinds.prepare import prepare
    from .kinds.register import register
    from .results.cohort import Cohort, StoredCase, open_cohort
    from .results.exports.exporting import export
    from .results.replay import replay
    from .results.report.page import report
    from .results.restore import restore
    from .results.verify import verify
    from .training.datasets import CaseDataset as CaseDataset
    from .training.datasets import PatchDataset as PatchDataset

# Without the datasets, so that `import *` needs no PyTorch.
__all__ = [
    "Cohort",
    "StoredCase",
    "UsageError",
    "bench",
    "confirm",
    "edit",
    "export",
    "inspect",
    "liver",
    "open_cohort",
    "plan",
    "prepare",
    "register",
    "replay",
    "report",
    "restore",
    "sequence",
    "verify",
]

_HOMES = {
    "CaseDataset": ".training.datasets",
    "Cohort": ".results.cohort",
    "PatchDataset": ".training.datasets",
    "StoredCase": ".results.cohort",
    "UsageError": "..storage.errors",
    "confirm": ".edit_and_confirm",
    "edit": ".edit_and_confirm",
    "bench": ".benchmark",
    "export": ".results.exports.exporting",
    "inspect": ".inspection",
    "liver": ".kinds.liver",
    "open_cohort": ".results.cohort",
    "plan": ".kinds.plan",
    "prepare": ".kinds.prepare",
    "register": ".kinds.register",
    "replay": ".results.replay",
    "report": ".results.report.page",
    "restore": ".results.restore",
    "sequence": ".edit_and_confirm",
    "verify": ".results.verify",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
