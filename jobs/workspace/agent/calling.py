"""Carry out one call that a model has asked for, trusting nothing in it."""

from dataclasses import dataclass, field
from typing import Any

from ....storage.errors import UsageError
from ..skills.declaring import Skill
from ..skills.errors import BadCall, Unavailable
from ..skills.registry import Skills
from ..skills.results import SkillResult
from .aliases import Aliases, listed_words
from .answers import Call
from .prompt import REASONS, compact
from .wording import showable

_MALFORMED = "The model's call was malformed, and it was told why."
_FAILED = "A skill failed; its call says why."


@dataclass(frozen=True)
class Ended:
    """How a call ended."""

    call: Call
    skill: Skill | None = None
    result: SkillResult | None = None
    shown: list[str] = field(default_factory=list)
    """The fields to put in the answer. With none, the model wants to read the result."""
    for_model: str = ""
    """The error, in words that hold nothing from the data."""
    for_user: str = ""
    """The error, in words that hold nothing from the model."""


def carry_out(skills: Skills, asked: dict[str, Any], aliases: Aliases, question: str) -> Ended:
    skill = next((skill for skill in skills.offered if skill.name == asked.get("skill")), None)
    if not skill:
        known = ", ".join(skill.name for skill in skills.offered)
        return Ended(Call(skill="unknown", error=_MALFORMED), for_model=f"No such skill. Choose from {known}.")
    call = Call(skill=skill.name)
    try:
        shown, given = _shown(skill, asked), _parameters(skill, asked, aliases)
        call.case = _case(asked, aliases) if skill.scope == "case" else None
        words = [compact([skill.parameter_schema, skills.columns]), question, *aliases.names.values()]
        call.parameters = _without_own_words(given, words)
        result = skills.run(skill.name, call.case, given)
    except BadCall as error:
        return Ended(Call(skill=skill.name, case=call.case, error=_MALFORMED), for_model=str(error))
    except UsageError as error:
        call.error, plain = str(error), error.plain if isinstance(error, Unavailable) else _FAILED
        return Ended(call, for_model=plain, for_user=plain)
    call.reused, call.result, call.links = result.reused, result.id, result.links
    return Ended(call, skill, result, shown)


def _shown(skill: Skill, asked: dict[str, Any]) -> list[str]:
    """A call that does not say shows everything."""
    fields = showable(skill.result_schema)
    shown = asked.get("show", fields)
    shown = [shown] if isinstance(shown, str) else shown
    if not isinstance(shown, list) or not all(name in fields for name in shown):
        raise BadCall(f"{skill.name} can show only {', '.join(fields)}.")
    return list(dict.fromkeys(shown))


def _case(asked: dict[str, Any], aliases: Aliases) -> str:
    if not aliases.cases:
        raise Unavailable(REASONS["needs_case"])
    alias = asked.get("case") or (next(iter(aliases.cases)) if len(aliases.cases) == 1 else "")
    if not isinstance(alias, str) or alias not in aliases.cases:
        raise BadCall(f'Give "case", as one of {", ".join(aliases.cases)}.')
    return aliases.cases[alias]


def _parameters(skill: Skill, asked: dict[str, Any], aliases: Aliases) -> dict[str, Any]:
    """With the real name for an alias, in a parameter that takes any text."""
    given = {name: value for name, value in asked.items() if name not in ("skill", "case", "show")}
    for name, own in skill.parameter_schema["properties"].items():
        if isinstance(value := given.get(name), str) and not (listed_words(own) or own.get("column")):
            given[name] = aliases.names.get(value, value)
    return given


def _without_own_words(value: Any, known: list[str]) -> Any:
    """Parameters are shown to the user, so text that the model made up is taken out of them."""
    if isinstance(value, dict):
        return {_without_own_words(name, known): _without_own_words(item, known) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_own_words(item, known) for item in value]
    return "…" if isinstance(value, str) and not any(value in text for text in known) else value
