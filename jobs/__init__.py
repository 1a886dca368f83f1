"""Run jobs over many cases, and open their results. Each function mirrors a command."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..storage.errors import UsageError
    from .cohort import Cohort, StoredCase, open_cohort
    from .exporting import export
    from .inspecting import inspect
    from .preparing import prepare
    from .registering import register

__all__ = ["Cohort", "StoredCase", "UsageError", "export", "inspect", "open_cohort", "prepare", "register"]

_HOMES = {
    "Cohort": ".cohort",
    "StoredCase": ".cohort",
    "UsageError": "..storage.errors",
    "export": ".exporting",
    "inspect": ".inspecting",
    "open_cohort": ".cohort",
    "prepare": ".preparing",
    "register": ".registering",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts quickly."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
