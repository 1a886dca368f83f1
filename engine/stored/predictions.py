"""Find the predictions in a folder, and tell by their names which case each is for."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ...storage.cases import volume_stem
from ...storage.discovery.naming import composed
from ...storage.formats.probabilities import is_npz

_ENDING = re.compile(
    r"[_.-](seg|segmentation|pred|prediction|trans|restored|label|labels|mask|gt|0000|softmax|probs?|probabilities)$"
)
"""What programs add to a case's name when they save its prediction."""


def spellings(name: str) -> Iterator[str]:
    """A name, and then what is left as each added ending is taken off."""
    yield (name := composed(name).casefold())
    while (shorter := _ENDING.sub("", name)) != name:
        yield (name := shorter)


def find_predictions(given: Path) -> list[Path]:
    """One file, those in a folder, or else those one folder down, as MONAI saves them.

    A .npz that has a volume file of its name beside it is left out: the two are one prediction.
    """
    layouts = [[given]] if given.is_file() else (given.glob(pattern) for pattern in ("[!.]*", "[!.]*/[!.]*"))
    files = next(filter(None, (sorted(filter(_stem, found)) for found in layouts)), [])
    volumes = {file.with_name(_stem(file)) for file in files if not is_npz(file)}
    return [file for file in files if not (is_npz(file) and file.with_name(file.stem) in volumes)]


def _stem(file: Path) -> str:
    return file.stem if is_npz(file) else volume_stem(file.name) or ""


def match_cases(files: Collection[Path], cases: Collection[str]) -> dict[Path, str]:
    """The case of each file that has one. In a folder named after its case, a file's name may have any ending."""
    known, owners = {next(spellings(case)): case for case in cases}, {}
    for file in files:
        (own, *shorter), folder = spellings(_stem(file)), next(spellings(file.parent.name))
        shorter += [folder] * own.startswith(f"{folder}_")
        if key := next((key for key in (own, *shorter) if key in known), None):
            owners[file] = known[key]
    return owners
