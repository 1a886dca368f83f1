"""What a data set says of itself, in dataset.json and meta.csv."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..cases import SPLITS, Split
from ..errors import UsageError
from ..files import read_json
from ..formats.tables import CASE_HEADINGS, SPLIT_HEADINGS, read_table


@dataclass(frozen=True)
class Description:
    channels: dict[int, str] = field(default_factory=dict)
    splits: dict[str, Split] = field(default_factory=dict)
    """By case, as our own NIfTI export gives them."""


def read_description(path: Path, classes: dict[int, str]) -> Description:
    """A Decathlon or nnU-Net dataset.json, if there is one. Its class names are added to `classes`."""
    if not path.is_file():
        return Description()
    try:
        facts = read_json(path)
        channels = {int(n): str(name) for n, name in facts.get("channel_names", {}).items()}
        named, splits = list(_class_names(facts.get("labels", {}))), facts.get("splits")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a valid data set description ({error}). Mend or remove it.") from None
    for number, name in named:
        if number and classes.setdefault(number, name) != name:
            cause = f"{path} calls label {number} '{name}', but it is also called '{classes[number]}'"
            raise UsageError(f"{cause}. Prepare each data set on its own.")
    listed = splits.items() if isinstance(splits, dict) else ()
    return Description(channels, {case: SPLITS[word] for case, word in listed if str(word) in SPLITS})


def _class_names(labels: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """An nnU-Net region, such as "liver": [1, 2], names the one value that no smaller region has."""
    taken: set[int] = set()
    for key, value in sorted(labels.items(), key=lambda item: len(item[1]) if isinstance(item[1], list) else 0):
        if not isinstance(value, list):
            number, name = (int(key), str(value)) if key.isdigit() else (int(value), key)
        elif len(own := {*map(int, value)} - taken) == 1:
            number, name = own.pop(), key
        else:
            continue
        taken.add(number)
        yield number, name


def read_splits(path: Path) -> dict[str, Split]:
    """Those in TotalSegmentator's meta.csv, if there is one."""
    if not path.is_file():
        return {}
    splits: dict[str, Split] = {}
    for row in read_table(path, {"case": ("imageid", *CASE_HEADINGS), "split": SPLIT_HEADINGS}, ["case"]):
        if (split := row.cells["split"].casefold()) in SPLITS:
            splits[row.cells["case"]] = SPLITS[split]
        elif split:
            raise UsageError(f"{path}, line {row.line}: '{split}' is not a split. Write train, val or test.")
    return splits
