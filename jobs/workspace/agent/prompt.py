"""What the model is told, and the schema of what it may reply. The opening is the same for every question."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ..skills.declaring import DECLINE, Schema, Skill
from ..skills.registry import with_columns
from .narrowing import narrowed
from .wording import showable

Message = dict[str, str]

MOST_CALLS = 6
"""In one round."""
REASONS = {
    "not_measured": "No skill measures that.",
    "clinical": "That is a clinical question. ctprep gives engineering measurements, and no diagnosis or advice.",
    "needs_person": "Only a person can save, confirm, accept or reject. Do that in the page.",
    "needs_case": "Name a case, or open one.",
    "failed": "The question cannot be answered from what is saved.",
}
"""Why the model may decline, and what the user is then told."""

_BRIEF = """You turn questions about CT cases into calls of skills. Reply with JSON only. \
"show" picks the fields that answer the question; if it is empty, you get the result and can call again. \
Give "case" only if several are named. Decline what no skill measures."""
_DECLINED = {
    "How old is the patient?": "not_measured",
    "Is this cancer curable?": "clinical",
    "What is the volume of the kidney?": "not_measured",
    "Save the edit and confirm it.": "needs_person",
}
_KEYWORDS = ("type", "enum", "const", "required", "minItems", "maxItems", "additionalProperties")
"""Bounds are left to the skills' own checks, since they make grammars large."""


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _exchange(said: Any, *calls: Mapping[str, Any]) -> list[Message]:
    user = {"role": "user", "content": said if isinstance(said, str) else compact(said)}
    return [user, {"role": "assistant", "content": compact({"calls": calls})}]


def opening(skills: Sequence[Skill], columns: Sequence[str]) -> list[Message]:
    """The brief, the skills, and examples of their use."""
    listed = [f"{s.name}({', '.join(s.parameter_schema['properties'])}): {s.description}" for s in skills]
    listed = [f"{line} Shows {', '.join(showable(s.result_schema))}" for line, s in zip(listed, skills, strict=True)]
    listed += [f"{DECLINE}(reason): {', '.join(REASONS)}", f"Columns: {', '.join(columns)}"]
    examples = [list(_examples(skill, columns)) for skill in skills]
    examples.append([_exchange(said, {"skill": DECLINE, "reason": why}) for said, why in _DECLINED.items()])
    mixed = [message for turn in zip_longest(*examples, fillvalue=[]) for example in turn for message in example]
    longer = _longer_examples() if "liver_ml" in columns else []
    return [{"role": "system", "content": "\n".join([_BRIEF, *listed])}, *longer, *mixed]


def _examples(skill: Skill, columns: Sequence[str]) -> Iterator[list[Message]]:
    """Those that use no column which this cohort lacks."""
    for question, call in skill.examples.items():
        if all(part["column"] in columns for part in (call, *call.get("where", ())) if "column" in part):
            yield _exchange(question, {"skill": skill.name, **call})


def _longer_examples() -> list[Message]:
    """Calls at once, calls in turn, and an error."""
    livers = ({"skill": "liver_analysis", "case": case, "show": ["tumor_ml"]} for case in ("case_a", "case_b"))
    lesions = ({"skill": "tumor_diameter", "lesion": number, "show": ["mean_hu"]} for number in (5, 6))
    smallest = {"skill": "rank_cases", "column": "liver_ml", "order": "lowest", "show": []}
    count = {"skill": "liver_analysis", "show": ["lesion_count"]}
    return [
        *_exchange("How much tumour do case_a and case_b have?", *livers),
        *_exchange("What density do lesions 5 and 6 have?", *lesions),
        *_exchange("How many lesions are in the case with the smallest liver?", smallest),
        *_exchange([{"ranking": [{"case": "case_a", "value": 812.5}]}], count),
        *_exchange("How wide is lesion 8?", {"skill": "tumor_diameter", "lesion": 8, "show": ["diameter_mm"]}),
        *_exchange([{"error": "This case has no such lesion."}], {"skill": DECLINE, "reason": "failed"}),
    ]


def response_format(skills: Sequence[Skill], columns: Sequence[str], cases: Sequence[str], said: str) -> Schema:
    """Admits only calls of these skills, on the cases with these aliases. `said` is the question and any feedback."""
    calls = [_call_schema(skill, columns, cases, said) for skill in skills if cases or skill.scope == "cohort"]
    reasons = [reason for reason in REASONS if not (cases and reason == "needs_case")]
    calls.append(_object({"skill": {"const": DECLINE}, "reason": {"enum": reasons}}, ["skill", "reason"]))
    listed = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "maxItems": MOST_CALLS}
    return {"type": "json_schema", "json_schema": {"name": "calls", "schema": _object({"calls": listed}, ["calls"])}}


def _object(properties: Schema, required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _call_schema(skill: Skill, columns: Sequence[str], cases: Sequence[str], said: str) -> Schema:
    own, fields = with_columns(skill.parameter_schema, columns), showable(skill.result_schema)
    offered = {name: _plain(kept) for name, each in own["properties"].items() if (kept := narrowed(each, said))}
    first: Schema = {"skill": {"const": skill.name}}
    first |= {"case": {"enum": [*cases]}} if skill.scope == "case" and len(cases) > 1 else {}
    show = {"type": "array", "items": {"enum": fields}, "maxItems": len(fields)}
    required = [*first, *own.get("required", ())]  # llama.cpp puts these first, so "show" must not be one
    return _object(first | offered | {"show": show}, required)


def _plain(schema: Schema) -> Schema:
    """Without titles, defaults and bounds. A parameter is left out, and never given as null."""
    plain = {keyword: schema[keyword] for keyword in _KEYWORDS if keyword in schema}
    if "properties" in schema:
        plain["properties"] = {name: _plain(own) for name, own in schema["properties"].items()}
    if "items" in schema:
        plain["items"] = _plain(schema["items"])
    if "anyOf" in schema:
        plain["anyOf"] = [_plain(each) for each in schema["anyOf"] if each.get("type") != "null"]
    return plain
