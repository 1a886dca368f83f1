"""The options of `plan`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from ...storage.errors import UsageError
from ..options import Option

RANKER_CHOICES = "search|serpentine|MODULE:NAME"


def find_ranker(name: str) -> Callable[..., Any]:
    from ..policy.plugins import load
    from .sequence.rankers import RANKERS

    if name.casefold() in RANKERS:
        return RANKERS[name.casefold()]
    remedy = f"Choose {', '.join(RANKERS)}, or module:function with the module on PYTHONPATH."
    if ":" not in name or name.startswith("__main__:"):
        raise UsageError(f"{name!r} is no ranker that a worker can import. {remedy}")
    if not callable(found := load("ranker", name)):
        raise UsageError(f"The ranker {name!r} is not a function. {remedy}")
    return found


def ranker_digest(name: str) -> str:
    """The digest of the file of a user's ranker, so that a change to it orders the cuts again. Empty for our own."""
    from ...storage.files import digest_file

    file = ":" in name and getattr(sys.modules.get(name.partition(":")[0]), "__file__", None)
    return digest_file(Path(file)) if file else ""


def _ranker_name(given: object) -> str:
    if not isinstance(given, str):
        given = f"{getattr(given, '__module__', '')}:{getattr(given, '__qualname__', '?')}"
    find_ranker(name := given.strip())
    return name if ":" in name else name.casefold()


@dataclass(frozen=True, kw_only=True)
class Options:
    margin: Annotated[
        float, Option("The distance in mm to keep between the tumour and the surface.", "MM", (1, 50))
    ] = 5.0
    min_remnant: Annotated[
        float, Option("The least share to leave of the liver without its tumours, in per cent.", "PERCENT")
    ] = 30.0
    ranker: Annotated[
        str | Callable[..., Any], Option("What proposes the order of cutting.", RANKER_CHOICES, parse=_ranker_name)
    ] = "search"

    def __post_init__(self) -> None:
        if not (self.min_remnant == 0 or 1 <= self.min_remnant < 100):
            raise UsageError(f"--min-remnant is in per cent: 0, or from 1 to under 100, not {self.min_remnant!r}.")
