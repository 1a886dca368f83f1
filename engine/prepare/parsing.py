"""Read the values of --spacing, --window, --labels and --channels, typed or from a file, into one form each."""

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from ...storage.errors import UsageError
from ..options import SPACING_LIMITS_MM

MAX_KNOTS = 256
MAX_CLASSES = 255
MAX_CHANNELS = 32
_LARGEST_NUMBER = 1e6
_CLOSEST_KNOTS_HU = 0.1


def _number(given: Any) -> float:
    if isinstance(given, bool):
        raise TypeError
    number = float(given.replace("\N{MINUS SIGN}", "-") if isinstance(given, str) else given)
    if not math.isfinite(number):
        raise ValueError
    return number


def _text(number: float) -> str:
    return repr(number).removesuffix(".0")


def words(given: Any) -> tuple[str, ...]:
    """A list, or text with commas, as words in lower case."""
    parts = given.split(",") if isinstance(given, str) else [given] if isinstance(given, int) else given
    return tuple(word for word in (str(part).strip().casefold() for part in parts) if word)


def parse_channels(given: Any) -> tuple[str, ...]:
    names = words(given)
    if len(set(names)) < len(names) or len(names) > MAX_CHANNELS or not all(map(str.isprintable, names)):
        raise UsageError(f"--channels takes up to {MAX_CHANNELS} different names, as in portal_venous,arterial.")
    return names


def parse_spacing(given: Any) -> float | str:
    """One number, "native", "median", or text such as "0.8x0.8x2.5"."""
    if isinstance(given, str) and (word := given.strip().casefold()) in ("native", "median"):
        return word
    low, high = SPACING_LIMITS_MM
    try:
        if isinstance(given, str):
            parts = re.split(r"[x×,]", given.casefold().strip().removesuffix("mm"))
        else:
            parts = list(given) if hasattr(given, "__len__") and not isinstance(given, Mapping) else [given]
        sizes = list(map(_number, parts))
    except (ValueError, TypeError):
        sizes = []
    if len(sizes) not in (1, 3) or not all(low <= size <= high for size in sizes):
        raise UsageError(
            f"{given!r} is not a valid spacing. --spacing takes a number from {low:g} to {high:g}; three of them, as "
            "in 0.8x0.8x2.5, for left-right, front-back and head-foot; median; or native."
        )
    return sizes[0] if len(set(sizes)) == 1 else "x".join(map(_text, sizes))


def window_knots(given: Any) -> tuple[tuple[float, float], ...]:
    """The (HU, value) pairs of a window. Two plain numbers are the HU that become 0 and 1."""
    refusal = f"{given!r:.200} is not a valid window."
    try:
        parts = given.split(",") if isinstance(given, str) else list(given)
        parts = [p.split(":") if isinstance(p, str) else p if hasattr(p, "__len__") else [p] for p in parts]
        if list(map(len, parts)) == [1, 1]:
            parts = [(parts[0][0], 0), (parts[1][0], 1)]
        knots = tuple((_number(hu), _number(value)) for hu, value in parts)
    except (ValueError, TypeError, LookupError):
        forms = "the lowest and highest HU, as in -100,240, or HU:VALUE knots, as in -1000:0,-100:0.2,250:1"
        raise UsageError(f"{refusal} --window takes {forms}.") from None
    if not 2 <= len(knots) <= MAX_KNOTS or any(abs(n) > _LARGEST_NUMBER for knot in knots for n in knot):
        raise UsageError(f"{refusal} Give 2 to {MAX_KNOTS} knots, with no number beyond ±{_LARGEST_NUMBER:,.0f}.")
    if any(after[0] - before[0] < _CLOSEST_KNOTS_HU - 1e-9 for before, after in pairwise(knots)):
        raise UsageError(f"{refusal} Give its HU in ascending order, at least {_CLOSEST_KNOTS_HU} apart.")
    if len({value for _, value in knots}) == 1:
        raise UsageError(f"{refusal} It maps every HU to one value.")
    return knots


def parse_window(given: Any) -> str:
    knots = window_knots(given)
    is_plain = [value for _, value in knots] == [0, 1]
    return ",".join(_text(hu) if is_plain else f"{_text(hu)}:{_text(value)}" for hu, value in knots)


def label_groups(given: Any) -> list[tuple[str, tuple[str, ...]]]:
    """Each class's new name, or "" to keep the input's, with the values, names or patterns that it is made of."""
    if isinstance(given, Mapping):
        listed = {name: parts if isinstance(parts, list | tuple) else [parts] for name, parts in given.items()}
        given = [f"{name}={'+'.join(map(str, parts))}" for name, parts in listed.items()]
    text = str(given) if isinstance(given, str | int) else ",".join(map(str, given))
    groups = []
    for entry in filter(str.strip, text.split(",")):
        name, is_named, sources = (part.strip() for part in entry.rpartition("="))
        parts = tuple(part.strip().casefold() for part in sources.split("+"))
        if not all(parts) or "=" in name or not name.isprintable() or (not name and (is_named or len(parts) > 1)):
            raise UsageError(f"{entry.strip()!r} is not a class for --labels. Write it like liver, or tumor=2+5.")
        if name.isdecimal() or name.casefold() == "background":
            remedy = "Put the new name first, as in liver=1. Whatever is not listed becomes background."
            raise UsageError(f"{name!r} cannot name a class in --labels. {remedy}")
        groups.append((name, parts))
    if not 1 <= len(groups) <= MAX_CLASSES:
        raise UsageError(f"--labels takes 1 to {MAX_CLASSES} classes, as in liver=1,tumor=2+5.")
    return groups


def parse_labels(given: Any) -> str:
    return ",".join(f"{name}{'=' * bool(name)}{'+'.join(parts)}" for name, parts in label_groups(given))
