"""Run jobs over many cases, and open their results. Each function mirrors a command."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..storage.errors import UsageError
    from .auditing import verify
    from .benchmarking import bench
    from .cohort import Cohort, StoredCase, open_cohort
    from .deciding import confirm, edit, sequence
    from .exports.exporting import export
    from .inspecting import inspect
    from .measuring import liver
    from .planning import plan
    from .preparing import prepare
    from .registering import register
    from .replaying import replay
    from .reporting.page import report
    from .restoring import restore
    from .training import CaseDataset as CaseDataset
    from .training import PatchDataset as PatchDataset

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
    "CaseDataset": ".training",
    "Cohort": ".cohort",
    "PatchDataset": ".training",
    "StoredCase": ".cohort",
    "UsageError": "..storage.errors",
    "confirm": ".deciding",
    "edit": ".deciding",
    "bench": ".benchmarking",
    "export": ".exports.exporting",
    "inspect": ".inspecting",
    "liver": ".measuring",
    "open_cohort": ".cohort",
    "plan": ".planning",
    "prepare": ".preparing",
    "register": ".registering",
    "replay": ".replaying",
    "report": ".reporting.page",
    "restore": ".restoring",
    "sequence": ".deciding",
    "verify": ".auditing",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
