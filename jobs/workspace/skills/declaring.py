"""Make a skill from a typed function."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model

from ....storage.errors import UsageError
from ....storage.files import digest_json
from .prerequisites import PREREQUISITES
from .subjects import SavedCase, SavedCohort

Schema = dict[str, Any]

DECLINE = "decline"
"""What the agent's model calls in place of a skill, when none can answer."""
_RESERVED = ("skill", "case", "show")
"""A call has these keys beside its parameters."""


@dataclass(frozen=True)
class Skill:
    """A typed question that can be put to a case or a cohort. `skill` makes one."""

    name: str
    description: str
    scope: Literal["case", "cohort"]
    parameters: type[BaseModel]
    result: type[BaseModel]
    prerequisites: tuple[str, ...]
    examples: Mapping[str, Mapping[str, Any]]
    function: Callable[..., Any]

    def suits(self, job: str) -> bool:
        """Whether the results of this job can meet its prerequisites."""
        return all(job in (PREREQUISITES[name].jobs or [job]) for name in self.prerequisites)

    @cached_property
    def parameter_schema(self) -> Schema:
        return _inlined(self.parameters.model_json_schema())

    @cached_property
    def result_schema(self) -> Schema:
        return _inlined(self.result.model_json_schema(mode="serialization"))

    @cached_property
    def version(self) -> str:
        """Changes with the file that defines it, so that an edited skill does not reuse its old results."""
        try:
            source = inspect.getsource(inspect.getmodule(self.function) or self.function)
        except (OSError, TypeError):
            source = repr((self.function.__code__.co_code, self.function.__code__.co_consts))
        return digest_json([source, self.result_schema])


def skill(
    *prerequisites: str, examples: Mapping[str, Mapping[str, Any]] | None = None
) -> Callable[[Callable[..., Any]], Skill]:
    """A decorator that makes a [skill](skills.md#your-own-skill) of a function.

    The function takes a `SavedCase` or a `SavedCohort`, then typed parameters, and returns a pydantic model. Its
    docstring describes it.

    Args:
        *prerequisites: What a case must have: "liver", "tumor", "vessels", "scan", "review", "plan", or results that
            are "measured" or "prepared".
        examples: Questions that it answers, for the agent's prompt. Each has its parameters, and under "show" the
            names of the result's fields that answer it.
    """
    if unknown := [name for name in prerequisites if name not in PREREQUISITES]:
        cause = f"{unknown[0]!r} is no prerequisite of a skill."
        raise UsageError(f"{cause} Write @skill() with any of {', '.join(PREREQUISITES)}.")

    def declare(function: Callable[..., Any]) -> Skill:
        name, hints = function.__name__, get_type_hints(function, include_extras=True)
        given = list(inspect.signature(function).parameters.values())
        subject, result = hints.get(given[0].name) if given else None, hints.get("return")
        rules = {
            f"a name in lower-case ASCII, other than {DECLINE}": re.fullmatch("[a-z][a-z0-9_]*", name)
            and name != DECLINE,
            "a docstring that says what it gives": function.__doc__,
            "a first parameter of the type SavedCase or SavedCohort": subject in (SavedCase, SavedCohort),
            "a type for each parameter": all(each.name in hints for each in given),
            f"parameters with other names than {', '.join(_RESERVED)}": all(p.name not in _RESERVED for p in given[1:]),
            "a pydantic model as its return type": isinstance(result, type) and issubclass(result, BaseModel),
        }
        if broken := [rule for rule, is_kept in rules.items() if not is_kept]:
            raise UsageError(f"{name} cannot be a skill as it is. Give it {broken[0]}.")
        if subject is SavedCohort and {*prerequisites} - {"measured", "prepared"}:
            raise UsageError(f"{name} has a prerequisite that needs a SavedCase. Leave it out, or take a case.")
        fields: Any = {p.name: (hints[p.name], ... if p.default is p.empty else p.default) for p in given[1:]}
        model = create_model(name, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)
        description = " ".join(str(function.__doc__).split())
        scope = "case" if subject is SavedCase else "cohort"
        return Skill(name, description, scope, model, hints["return"], prerequisites, examples or {}, function)

    return declare


def measure(title: str, usual: Sequence[float] | None = None, **bounds: Any) -> Any:
    """A field that is None where it cannot be measured. A value outside `usual` gets a warning."""
    return Field(None, title=title, json_schema_extra={"usual": list(usual)} if usual else None, **bounds)


def key(title: str = "") -> Any:
    """A field that says what the other fields of its row, or of the whole result, are about."""
    return Field(title=title, json_schema_extra={"key": True, "label": title})


def by_column(title: str) -> Any:
    """A table of which an answer may show single columns. Any other is shown whole."""
    return Field(title=title, json_schema_extra={"by_column": True})


def _inlined(schema: Schema) -> Schema:
    """With each reference replaced by its definition, since not every client follows them."""

    def expand(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [expand(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        own = {name: expand(value, within) for name, value in node.items() if name not in ("$ref", "$defs")}
        if not (name := node.get("$ref", "").rpartition("/")[2]):
            return own
        if name in within:
            raise UsageError(f"The model {name} holds itself, which a skill's cannot. Use a flat list of rows.")
        return expand(schema["$defs"][name], (*within, name)) | own

    return expand(schema, ())


def variant(schema: Schema) -> Schema:
    """A field's schema as it is when the field is not None."""
    return next((each for each in schema.get("anyOf", ()) if each.get("type") != "null"), {}) | schema
