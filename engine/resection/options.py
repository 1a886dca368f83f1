"""What the user asks of `plan`."""

import sys
from numbers import Real
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ...storage.errors import UsageError
from ...storage.files import digest_file
from ..policy.plugins import load
from .ordering import RANKERS, Ranker

TOLERANCE_MM = 0.05


class Rules(BaseModel):
    """What makes a surface admissible."""

    model_config = ConfigDict(frozen=True)

    margin_mm: float = 5.0
    min_remnant_percent: float = 30.0

    @property
    def least_margin_mm(self) -> float:
        return round(self.margin_mm - TOLERANCE_MM, 6)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True)

    rules: Rules = Rules()
    ranker: str = "search"
    ranker_source: str = ""
    """The digest of an outside ranker's file, so that a change to it orders the cuts again."""

    @staticmethod
    def parse(margin: float, min_remnant: float, ranker: str | Ranker) -> "Options":
        if not (isinstance(margin, Real) and 1 <= margin <= 50):
            raise UsageError(f"--margin must be from 1 to 50 mm, not {margin!r}.")
        if not (isinstance(min_remnant, Real) and (min_remnant == 0 or 1 <= min_remnant < 100)):
            raise UsageError(f"--min-remnant is in per cent: 0, or from 1 to under 100, not {min_remnant!r}.")
        rules = Rules(margin_mm=margin, min_remnant_percent=min_remnant)
        if isinstance(ranker, str) and ranker.strip().casefold() in RANKERS:
            return Options(rules=rules, ranker=ranker.strip().casefold())
        if not isinstance(ranker, str):
            ranker = f"{getattr(ranker, '__module__', '')}:{getattr(ranker, '__qualname__', '?')}"
        find_ranker(name := ranker.strip())
        file = getattr(sys.modules.get(name.partition(":")[0]), "__file__", None)
        return Options(rules=rules, ranker=name, ranker_source=digest_file(Path(file)) if file else "")


def find_ranker(name: str) -> Ranker:
    if name in RANKERS:
        return RANKERS[name]
    remedy = f"Choose {', '.join(RANKERS)}, or module:function with the module on PYTHONPATH."
    if ":" not in name or name.startswith("__main__:"):
        raise UsageError(f"{name!r} is no ranker that a worker can import. {remedy}")
    found = load("ranker", name)
    if not callable(found):
        raise UsageError(f"The ranker {name!r} is not a function. {remedy}")
    return found  # type: ignore
