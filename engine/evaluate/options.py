"""The options of `evaluate`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from ...storage.errors import UsageError
from ..options import Option

_ENTRY = re.compile(r"([^=:+]+)(?:=([^=:]+)(?::([^=:]+))?)?")


def parse_entry(entry: str) -> tuple[str, list[str], list[str]]:
    """One entry of --labels, as its name, its members in the truth and, if they are given, in the predictions."""
    if match := _ENTRY.fullmatch(entry):
        name, true, predicted = match[1].strip(), match[2] or match[1], match[3]
        members = [[word.strip() for word in side.split("+")] if side else [] for side in (true, predicted)]
        if name and all(members[0]) and all(members[1]):
            return name, members[0], members[1]
    raise UsageError(f"{entry!r} is not an entry of --labels. Write liver, liver=1+2 or, for other numbers, tumor=2:5.")


def _entries(given: Any) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        lists = {name: v if isinstance(v, list | tuple) else [v] for name, v in given.items()}
        given = [f"{name}={'+'.join(map(str, members))}" for name, members in lists.items()]
    parts = (part for text in ([given] if isinstance(given, str) else given) for part in str(text).split(","))
    entries = tuple(part.strip() for part in parts if part.strip())
    if len({parse_entry(entry)[0].casefold() for entry in entries}) < len(entries):
        raise UsageError("--labels names a class twice. Merge its values with +, as in tumor=2+5.")
    return entries


@dataclass(frozen=True, kw_only=True)
class Options:
    tolerance: Annotated[
        float, Option("For surface Dice: surfaces this close, in millimetres, agree.", "MM", (0, 1000))
    ] = 2.0
    labels: Annotated[
        str | Sequence[str] | Mapping[str, Any],
        Option(
            "The classes to score, by name or value, as in liver=1+2,tumor=2. After a colon come the predictions' "
            "values, where they differ: tumor=2:5. By default every class.",
            "NAME=VALUES,...",
            parse=_entries,
        ),
    ] = ()
    numbering: Annotated[
        Literal["auto", "cohort", "nnunet"],
        Option("Whether the predictions hold the truth's own values (cohort), or nnU-Net's consecutive numbers."),
    ] = "auto"
    missing: Annotated[
        Literal["quarantine", "empty", "skip"],
        Option("A case with no prediction is set aside, scored as an empty prediction, or left out."),
    ] = "quarantine"
    resample: Annotated[bool, Option("Put predictions that are on another grid onto the truth's.")] = False
    lesion_overlap: Annotated[
        float,
        Option("The share of a lesion that the other side must cover. With 0, one voxel is enough.", "SHARE", (0, 1)),
    ] = 0.0
