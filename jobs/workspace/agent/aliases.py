"""Stand-ins for the names of cases and classes, which may be patient details, or be written to steer a model."""

import re
from collections.abc import Iterable, Iterator
from itertools import count, product
from string import ascii_lowercase
from typing import Any

from ....engine.liver.structures import VALUES
from ..skills.declaring import Schema, variant

_MOST_ROWS = 20
_EVERYDAY = re.compile(rf"\d{{1,3}}|[a-z]|lesions?|cases?|{'|'.join(VALUES)}", re.IGNORECASE)
"""A case with a name like this is recognised only after the word "case" or "patient"."""


class Aliases:
    """The stand-ins of one question. None of them occurs in `typed`, the user's own words."""

    def __init__(self, typed: str) -> None:
        self.cases: dict[str, str] = {}
        """Each case's name, by its alias."""
        self.names: dict[str, str] = {}
        """Each other name, such as a class's, by its alias."""
        self._typed = typed.casefold()

    def case(self, name: str) -> str:
        return self._alias(self.cases, "case", name)

    def name(self, name: str) -> str:
        """The structures that ctprep itself names keep their names."""
        return name if name in VALUES else self._alias(self.names, "name", name)

    def _alias(self, known: dict[str, str], kind: str, name: str) -> str:
        offers = (f"{kind}_{letters}" for letters in _letters())
        alias = next(alias for alias in offers if known.get(alias, name) == name and alias not in self._typed)
        known[alias] = name
        return alias

    def hide(self, text: str, cases: Iterable[str], names: Iterable[str] = ()) -> str:
        """Replace each of these names in a text by its alias, whatever its letter case."""
        folded, kinds = text.casefold(), [(name, self.case) for name in cases]
        kinds += [(name, self.name) for name in names if not _EVERYDAY.fullmatch(name)]
        found = [(name, alias) for name, alias in kinds if name.strip() and name.casefold() in folded]
        found.sort(key=lambda pair: (-len(pair[0]), pair[0] not in text))
        if not found:
            return text
        prefixes = (r"(?:case|patient)\s+" if _EVERYDAY.fullmatch(name) else "" for name, _ in found)
        choices = "|".join(f"({prefix}{re.escape(name)})" for prefix, (name, _) in zip(prefixes, found, strict=True))

        def replace(match: re.Match[str]) -> str:
            name, alias = found[(match.lastindex or 1) - 1]
            return alias(name)

        return re.sub(rf"(?<![^\W_])(?:{choices})(?![^\W_])", replace, text, flags=re.IGNORECASE)

    def view(self, data: Any, schema: Schema) -> Any:
        """What the model may see of a result: numbers, words that the schema lists, and aliases for rows' names."""
        schema = variant(schema)
        if isinstance(data, dict):
            fields = {name: own for name, own in schema.get("properties", {}).items() if not own.get("hidden")}
            return {name: self._cell(name, data.get(name), own) for name, own in fields.items()}
        if isinstance(data, list):
            return [self.view(item, schema.get("items", {})) for item in data[:_MOST_ROWS]]
        if isinstance(data, str):
            return data if data in listed_words(schema) else "(text)"
        return round(data, 3) if isinstance(data, float) else data

    def _cell(self, field: str, value: Any, schema: Schema) -> Any:
        if isinstance(value, str) and field in ("case", "name") and not listed_words(schema):
            return self.case(value) if field == "case" else self.name(value)
        return self.view(value, schema)


def listed_words(schema: Schema) -> list[Any]:
    """The values that a field's schema names."""
    choices = [schema, *schema.get("anyOf", ())]
    return [word for each in choices for word in each.get("enum", [each["const"]] if "const" in each else [])]


def _letters() -> Iterator[str]:
    """a to z, then aa and so on. A model could take digits for a lesion's number."""
    return ("".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
