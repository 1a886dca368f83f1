"""Write docs/api.md from the docstrings, which are in Google's style: python docs/scripts/reference.py"""

import dataclasses
import inspect
import re
import sys
import textwrap
import types
import typing
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import griffe
from ctprep import jobs, kernels
from ctprep.engine import options
from ctprep.engine.outcome import Outcome
from ctprep.jobs.arguments import RunOptions
from ctprep.jobs.results.restore import Restored
from ctprep.kernels import cutting
from ctprep.kernels.masks.regions import Regions

PAGE = Path(__file__).resolve().parents[1] / "api.md"
PUBLIC = {
    jobs: [*(getattr(jobs, name) for name in dir(jobs) if not name.startswith("_")), Outcome, Restored],
    kernels: [*(getattr(kernels, name) for name in kernels.__all__), Regions],
    cutting: [cutting.Simulator],
}
"""What each module exports, and the classes that its functions return."""
INTRODUCTION = """<!-- Made from the docstrings by docs/scripts/reference.py. Change them, not this file. -->
# API reference

Most functions of `ctprep.jobs` do what the command of the same name does. Terms are defined in the
[glossary](glossary.md). `ctprep.__version__` is the installed version. In the examples, `np` is NumPy."""


@dataclasses.dataclass
class Row:
    """A parameter or an attribute."""

    name: str
    type: str
    description: str
    default: str = ""


@dataclasses.dataclass
class Entry:
    """A function, a class or a method."""

    title: str
    call: str
    text: str
    parameters: list[Row]
    attributes: list[Row] = dataclasses.field(default_factory=list)
    methods: list["Entry"] = dataclasses.field(default_factory=list)

    def undescribed(self) -> Iterator[str]:
        """The names of whatever lacks a description."""
        if not self.text:
            yield self.title
        yield from (f"{self.title}: {row.name}" for row in self.parameters + self.attributes if not row.description)
        for method in self.methods:
            yield from method.undescribed()


@cache
def _parsed(module: str) -> griffe.Module:
    """Only the source has the docstrings of attributes, and types under the names that they were given."""
    path = Path(inspect.getfile(sys.modules[module]))
    return griffe.visit(module, path, path.read_text())


def _source(item: Any) -> Any:
    item = inspect.unwrap(item)
    return _parsed(item.__module__)[item.__qualname__]


def _type_name(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, typing.ForwardRef):
        return hint.__forward_arg__
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_type_name, parts))
    if origin is typing.Literal:
        return " | ".join(f'"{part}"' for part in parts)
    if origin is not None and not any(isinstance(part, list) for part in parts):
        return f"{origin.__name__}[{', '.join(map(_type_name, parts))}]"
    return "None" if hint in (None, type(None)) else "..." if hint is ... else getattr(hint, "__name__", str(hint))


def _read(docstring: str | None) -> tuple[str, dict[str, str]]:
    """A docstring's text as Markdown, and the descriptions in its Args and Attributes sections."""
    paragraphs, described = [], {}
    prose, prompt, examples = inspect.cleandoc(docstring or "").partition(">>>")
    for section in griffe.Docstring(prose).parse(
        "google", warnings=False, returns_multiple_items=False, returns_named_value=False
    ):
        kind = section.kind.value
        if kind in ("parameters", "attributes"):
            described |= {item.name.lstrip("*"): item.description for item in section.value}
        elif kind in ("returns", "yields", "raises"):
            items = (f"`{item.annotation}`: " * (kind == "raises") + item.description for item in section.value)
            paragraphs.append(f"**{kind.capitalize()}** {' '.join(items)}")
        elif kind == "text":
            paragraphs.append(re.sub(r"\n*^Examples?:\s*\Z", "", section.value, flags=re.MULTILINE))
        elif kind == "admonition":
            paragraphs.append(f"**{section.title}** {section.value.description}")
    if prompt:
        indent = prose.rpartition("\n")[2]
        paragraphs.append(f"```pycon\n{textwrap.dedent(indent + prompt + examples)}\n```")
    return "\n\n".join(filter(None, paragraphs)), described


def _parameters(function: Any, described: dict[str, str]) -> tuple[str, list[Row]]:
    """How it is called, in short, and a row for each parameter."""
    signature, written = inspect.signature(function), _source(function)
    is_generated, rows, shown = hasattr(function, "__signature__"), [], []
    for name, parameter in signature.parameters.items():
        if name not in ("self", "cls"):
            hint = _type_name(parameter.annotation) if is_generated else str(written.parameters[name].annotation)
            default = "" if parameter.default is parameter.empty else repr(parameter.default).replace("'", '"')
            default = (
                default if is_generated or not default else str(written.parameters[name].default).replace("'", '"')
            )
            rows.append(Row(name, hint, described.get(name, ""), default))
            stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
            shown.append("*, ..." if parameter.kind is parameter.KEYWORD_ONLY else stars + name)
    result = _type_name(signature.return_annotation) if is_generated else str(written.returns)
    call = ", ".join(dict.fromkeys(shown))
    call = call.replace(", *, ...", ", ...") if "*" in call.partition("*, ...")[0] else call
    return f"({call})" + (f" -> {result}" if result != "None" else ""), rows


def _function(title: str, function: Any) -> Entry:
    text, described = _read(function.__doc__)
    call, rows = _parameters(function, described)
    return Entry(title, title + call, text, rows)


def _class(title: str, kind: type) -> Entry:
    """A constructor is shown if the docstring has Args. Other classes are only ever returned."""
    text, described = _read(_source(kind).docstring and _source(kind).docstring.value)
    entry = Entry(title, "", text, [])
    if "Args:" in (kind.__doc__ or "") and not dataclasses.is_dataclass(kind):
        call, entry.parameters = _parameters(kind.__init__, described)
        entry.call = title + call
    fields = options.parameters(kind) if issubclass(kind, RunOptions) else {}
    declared = {name: Row(name, _type_name(field.type), field.option.help) for name, field in fields.items()}
    owners = [base for base in reversed(kind.__mro__) if base.__module__.startswith("ctprep.")]
    members = {name: member for base in owners for name, member in _source(base).members.items()}
    for name, member in members.items():
        if name.startswith("_") or member.is_alias or name in [row.name for row in entry.parameters]:
            continue
        if member.is_function:
            entry.methods.append(_function(f"{title}.{name}", getattr(kind, name)))
        elif member.is_attribute:
            description = member.docstring.value if member.docstring else described.get(name, "")
            entry.attributes.append(declared.get(name) or Row(name, str(member.annotation or ""), description))
    return entry


def entries(module: types.ModuleType) -> list[Entry]:
    """Functions first, then classes."""
    items = dict(sorted((item.__name__, item) for item in PUBLIC[module]))
    functions = [_function(name, item) for name, item in items.items() if inspect.isfunction(item)]
    classes = [_class(name, item) for name, item in items.items() if inspect.isclass(item)]
    for entry in classes:
        if not hasattr(module, entry.title):
            entry.call = f"from {items[entry.title].__module__} import {entry.title}"
    return functions + classes


def _table(headings: list[str], rows: list[Row]) -> Iterator[str]:
    if rows:
        lines = [headings, ["---"] * len(headings)]
        for row in rows:
            code = [row.name, row.type, row.default][: len(headings) - 1]
            lines.append([*(f"`{cell}`" if cell else "" for cell in code), " ".join(row.description.split())])
        yield "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _blocks(entry: Entry, level: int) -> Iterator[str]:
    text, *results = re.split(r"\n\n(?=\*\*(?:Returns|Yields|Raises)|```pycon)", entry.text)
    yield from (f"{'#' * level} {entry.title}", entry.call and f"`{entry.call}`", text.strip())
    shared = {name: field.option.help for name, field in options.parameters(RunOptions).items()}
    common = [row for row in entry.parameters if shared.get(row.name) == row.description]
    common = common if len(common) == len(shared) and entry.title != "prepare" else []
    yield from _table(["Parameter", "Type", "Default", "Meaning"], [r for r in entry.parameters if r not in common])
    if common:
        yield f"It also takes {', '.join(f'`{row.name}`' for row in common)}, as [`prepare`](#prepare) does."
    yield from _table(["Attribute", "Type", "Meaning"], entry.attributes)
    yield from results
    for method in entry.methods:
        yield from _blocks(method, level + 1)


def page() -> str:
    blocks = [INTRODUCTION]
    for module in PUBLIC:
        listed = entries(module)
        blocks += [f"## {module.__name__}", _read(module.__doc__)[0]]
        blocks.append(", ".join(f"[`{entry.title}`](#{entry.title.lower()})" for entry in listed))
        blocks += [block for entry in listed for block in _blocks(entry, 3)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
    for module in PUBLIC:
        for entry in entries(module):
            for name in entry.undescribed():
                print(f"not described: {module.__name__}.{name}")
