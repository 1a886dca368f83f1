"""What the user asks of `liver`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from ...storage.errors import UsageError
from .structures import IGNORED, VALUES, full_key, name_key, structure_of

Labels = str | Mapping[str, Any] | None

_EXAMPLE = "Write it like liver=1,tumor=2,portal=3,hepatic=4"


class Options(BaseModel):
    model_config = ConfigDict(frozen=True)

    numbers: dict[int, str] = {}
    """The structure of each value of a label map."""
    names: dict[str, str] = {}
    """The structure of masks with names of the user's own, by their keys."""
    min_lesion_voxels: int = 10
    bridging: bool = True
    review: bool = True

    @staticmethod
    def parse(labels: Labels, min_lesion_voxels: int, bridging: bool, review: bool = True) -> "Options":
        if not isinstance(min_lesion_voxels, int) or min_lesion_voxels < 1:
            raise UsageError(f"--min-lesion-voxels must be a whole number of 1 or more, not {min_lesion_voxels!r}.")
        numbers, names = {}, {}
        for name, source in _pairs(labels):
            structure = IGNORED if name_key(name) == IGNORED else structure_of(name)
            if structure is None:
                known = f"Choose from {', '.join(VALUES)} and {IGNORED}"
                raise UsageError(f"--labels: {name.strip()!r} is not a structure that liver measures. {known}.")
            is_number = re.fullmatch(r"[-\d.]*", source)
            if is_number and not (re.fullmatch(r"\d{1,5}", source) and 0 < int(source) < 2**16):
                raise UsageError(f"--labels: {source!r} is not a label value from 1 to 65535. {_EXAMPLE}.")
            key = full_key(source) if structure_of(source) else name_key(source)
            table, key = (numbers, int(source)) if is_number else (names, key)
            if table.setdefault(key, structure) != structure:
                raise UsageError(f"--labels gives {source} to both {table[key]} and {structure}. Give it to one.")
        return Options(
            numbers=numbers, names=names, min_lesion_voxels=min_lesion_voxels, bridging=bridging, review=review
        )

    def structure_of(self, name: str) -> str | None:
        return self.names.get(full_key(name)) or self.names.get(name_key(name)) or structure_of(name)

    def wanted(self, name: str) -> str | None:
        """The same, or None if it is to be ignored."""
        return found if (found := self.structure_of(name)) in VALUES else None


def label_table(labels: Labels) -> dict[str, list[str]]:
    """The same labels as JSON."""
    table: dict[str, list[str]] = {}
    for name, source in _pairs(labels):
        table.setdefault(name.strip(), []).append(source)
    return table


def _pairs(labels: Labels) -> Iterable[tuple[str, str]]:
    """Each structure's name with each value, or mask name, that belongs to it."""
    if isinstance(labels, Mapping):
        for name, given in labels.items():
            for source in given if isinstance(given, list | tuple | set | range) else [given]:
                yield str(name), str(source).strip()
        return
    for entry in filter(str.strip, re.split("[,;]", labels or "")):
        if len(sides := re.split("[=:]", entry)) != 2:
            raise UsageError(f"--labels: {entry.strip()!r} is not a name and a value. {_EXAMPLE}.")
        yield from ((sides[0], source.strip()) for source in sides[1].split("+"))
