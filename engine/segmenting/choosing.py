"""Turn the value of `--segmenter` into a segmenter."""

import os
from collections.abc import Callable
from pathlib import Path

from ...storage.errors import UsageError
from .bundles import VISTA3D, Bundle
from .segmenter import Segmenter
from .totalsegmentator import TOTALSEGMENTATOR, TotalSegmentator

_NAMED: dict[str, Callable[[], Segmenter]] = {VISTA3D: Bundle.vista3d, TOTALSEGMENTATOR: TotalSegmentator}


def settled(given: str | Path) -> str:
    """The value in a form that means the same from any working directory: a known name, or an absolute path."""
    return given.casefold() if isinstance(given, str) and given.casefold() in _NAMED else os.path.abspath(given)


def choose(given: str | Path, structure_of: Callable[[str], str | None]) -> Segmenter:
    """The segmenter of this name, or for this bundle folder. No weights are downloaded yet."""
    if (name := settled(given)) in _NAMED:
        return _NAMED[name]()
    if not os.path.isdir(name):
        raise UsageError(f"{given} is not a segmenter. Choose {', '.join(_NAMED)}, or the folder of a MONAI bundle.")
    return Bundle.at(Path(name), structure_of)
