"""Put a result's fields into words. Labels come from its schema and values from its data: none from a model."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..skills.declaring import Schema, variant
from ..skills.results import SkillResult
from .answers import Part

Line = list[Part]

_UNITS = {"_per_mm": " per mm", "_mm": " mm", "_ml": " mL", "_hu": " HU", "_cm2": " cm²", "_percent": "%"}
_UNITS |= {"minutes": " min"}
_MOST_ROWS, _MOST_WARNINGS = 20, 3


def _fields(schema: Schema) -> dict[str, Schema]:
    return {name: variant(own) for name, own in schema.get("properties", {}).items() if not own.get("hidden")}


def _columns(field: Schema) -> dict[str, Schema]:
    """Empty unless the field is a table."""
    return _fields(variant(field.get("items", {})))


def _values(fields: dict[str, Schema]) -> list[str]:
    return [name for name, own in fields.items() if not own.get("key")]


def showable(schema: Schema) -> list[str]:
    """The names of a result's fields and columns that an answer can show."""
    fields = _fields(schema)
    parts = (_values(_columns(fields[name])) if fields[name].get("by_column") else [name] for name in _values(fields))
    return [name for part in parts for name in part]


def lines(result: SkillResult, schema: Schema, shown: Sequence[str]) -> Iterator[Line]:
    """A line for the single values among `shown`, one for each row of a table, and then the warnings."""
    fields, writer = _fields(schema), _Writer(result, schema)
    heading = [*filter(None, [result.case]), *_keys(result.data, fields)]
    if single := [name for name in shown if name in fields and not _columns(fields[name])]:
        yield writer.line(heading, result.data, fields, single)
    for name, field in fields.items():
        columns = _columns(field)
        chosen = [column for column in shown if column in columns] if field.get("by_column") else []
        if columns and (chosen or name in shown):
            yield from writer.table(heading, field, result.data[name] or [], chosen or _values(columns))
    for warning in result.warnings[:_MOST_WARNINGS]:
        yield [Part(text="Check: "), writer.quote(", ".join([*filter(None, [result.case]), warning])), Part(text=".")]
    if len(result.warnings) > _MOST_WARNINGS:
        yield [writer.quote("The result has further warnings.")]


def _keys(row: dict[str, Any], fields: dict[str, Schema]) -> list[str]:
    return [f"{own['label']} {row[name]}".strip() for name, own in fields.items() if own.get("key")]


class _Writer:
    def __init__(self, result: SkillResult, schema: Schema) -> None:
        self._id = result.id
        columns = (result.data[name] for name, own in schema["properties"].items() if own.get("gives_unit"))
        self._unit = _unit(next(columns, ""))

    def quote(self, text: str, field: str | None = None) -> Part:
        return Part(text=text, result=self._id, field=field)

    def line(self, heading: list[str], row: dict[str, Any], fields: dict[str, Schema], shown: Sequence[str]) -> Line:
        parts = [self.quote(", ".join(heading)), Part(text=": ")] if heading else []
        for name in shown:
            unit = _unit(name) or self._unit * (fields[name].get("type") == "number")
            if title := _title(name, fields[name]):
                label = f"{title} "
                parts.append(self.quote(label) if any(map(str.isdigit, label)) else Part(text=label))
            parts += [self.quote(_words(row[name], unit), name), Part(text="; ")]
        return [*parts[:-1], Part(text=".")]

    def table(self, heading: list[str], field: Schema, rows: list[Any], shown: list[str]) -> Iterator[Line]:
        columns, title = _columns(field), field.get("title", "").lower()
        first = [row for row in rows[:_MOST_ROWS] if row is not None]
        if not first:
            yield [self.quote(f"{', '.join(heading)}{': ' * bool(heading)}no {title}"), Part(text=".")]
        elif not shown:
            names = [self.quote(", ".join(_keys(row, columns)), next(iter(columns))) for row in first]
            listed = [part for name in names for part in (name, Part(text=", "))][:-1]
            yield [self.quote(", ".join(heading) or title), Part(text=": "), *listed, Part(text=".")]
        elif len(first) > 1 and heading:
            yield [self.quote(", ".join(heading)), Part(text=":")]
            yield from (self.line(_keys(row, columns), row, columns, shown) for row in first)
        else:
            yield from (self.line([*heading, *_keys(row, columns)], row, columns, shown) for row in first)
        if len(rows) > _MOST_ROWS:
            yield [self.quote(f"The result has {len(rows) - _MOST_ROWS:,} more.")]


def _unit(name: str) -> str:
    return next((unit for ending, unit in _UNITS.items() if name.endswith(ending)), "")


def _title(name: str, field: Schema) -> str:
    """Pydantic makes a missing title from the name, such as "Burden Percent", in which the unit would be repeated."""
    if field.get("title", name) not in (name, name.replace("_", " ").title()):
        return field["title"]
    return next((name.removesuffix(end) for end in _UNITS if name.endswith(end)), name).replace("_", " ")


def _words(value: Any, unit: str) -> str:
    if value is None:
        return "not measured"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return (f"{value:,.1f}".removesuffix(".0") if abs(value) >= 10 else f"{value + 0:.3g}") + unit
    if isinstance(value, dict):
        return ", ".join(f"{name} {_words(item, _unit(name) or unit)}" for name, item in value.items())
    return ", ".join(_words(item, unit) for item in value) if isinstance(value, list) else str(value) or "none"
