"""The options of `liver`."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from ...storage.errors import UsageError
from ..options import Option
from .structures import IGNORED, VALUES, full_key, name_key, structure_of

_EXAMPLE = "Write it like liver=1,tumor=2,portal=3,hepatic=4"


def _label_table(labels: str | Mapping[str, Any]) -> dict[str, list[str]]:
    """For each structure, its values and mask names."""
    table: dict[str, list[str]] = {}
    for name, source in _pairs(labels):
        table.setdefault(name.strip(), []).append(source)
    _lookups(table)
    return table


@dataclass(frozen=True, kw_only=True)
class Options:
    labels: Annotated[
        str | Mapping[str, Any],
        Option(
            "The label values, or your own mask names, of liver, tumor, portal, hepatic and an unclassed vessel.",
            "liver=1,tumor=2,...",
            parse=_label_table,
        ),
    ] = field(default_factory=dict)
    min_lesion_voxels: Annotated[
        int, Option("Pieces of tumour with fewer voxels are not lesions.", "N", (1, math.inf))
    ] = 10
    bridging: Annotated[bool, Option("Also store each vessel with its short gaps mended.")] = True
    review: Annotated[bool, Option("Also store key slices, meshes and a 3-D scene.")] = True

    @cached_property
    def numbers(self) -> dict[int, str]:
        """The structure of each value of a label map."""
        return _lookups(self.labels)[0]

    @cached_property
    def names(self) -> dict[str, str]:
        """The structure of masks with names of the user's own, by their keys."""
        return _lookups(self.labels)[1]

    def structure_of(self, name: str) -> str | None:
        return self.names.get(full_key(name)) or self.names.get(name_key(name)) or structure_of(name)

    def wanted(self, name: str) -> str | None:
        """The structure of a mask with this name, or None if it is unknown or to be ignored."""
        return found if (found := self.structure_of(name)) in VALUES else None


def _lookups(labels: str | Mapping[str, Any]) -> tuple[dict[int, str], dict[str, str]]:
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
    return numbers, names


def _pairs(labels: str | Mapping[str, Any]) -> Iterable[tuple[str, str]]:
    """Each structure's name with each value, or mask name, that belongs to it."""
    if isinstance(labels, Mapping):
        for name, given in labels.items():
            for source in given if isinstance(given, list | tuple | set | range) else [given]:
                yield str(name), str(source).strip()
        return
    for entry in filter(str.strip, re.split("[,;]", labels)):
        if len(sides := re.split("[=:]", entry)) != 2:
            raise UsageError(f"--labels: {entry.strip()!r} is not a name and a value. {_EXAMPLE}.")
        yield from ((sides[0], source.strip()) for source in sides[1].split("+"))
