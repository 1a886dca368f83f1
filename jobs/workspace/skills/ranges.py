"""The range checks that every result passes, whoever wrote its skill."""

import math
from collections.abc import Iterator
from typing import Any

from ....storage.errors import UsageError
from .declaring import Schema, variant

_POSSIBLE = {"_ml": (0, 1e6), "_cm2": (0, 1e6), "_mm": (-1e4, 1e4), "_hu": (-1e5, 1e5), "_percent": (0, 100)}
"""By the ending of a field's name. A value outside these is a mistake, most likely in its unit."""


def range_warnings(skill: str, data: Any, schema: Schema, name: str = "", row: str = "") -> Iterator[str]:
    """A warning for each value outside its usual range. An impossible value raises UsageError."""
    schema = variant(schema)
    if isinstance(data, dict):
        fields = schema.get("properties", {})
        keys = (f"{own['label']} {data.get(field)}".strip() for field, own in fields.items() if own.get("key"))
        row = ", ".join(keys) or row
        for field, value in data.items():
            yield from range_warnings(skill, value, fields.get(field, {}), str(field), row)
    elif isinstance(data, list | tuple):
        for item in data:
            yield from range_warnings(skill, item, schema.get("items", {}), name, row)
    elif isinstance(data, int | float):
        low, high = _POSSIBLE.get(f"_{name.rpartition('_')[2]}", (-math.inf, math.inf))
        if not (math.isfinite(data) and low <= data <= high):
            raise UsageError(
                f"The skill {skill} gave an impossible {name}, so its result was dropped. Check its units."
            )
        low, high = schema.get("usual", (low, high))
        if not low <= data <= high:
            yield f"{row}{': ' * bool(row)}{name} is outside {low:g} to {high:g}"
