"""Offer a model only what fits the question. Small ones otherwise pick a lesion, a vessel or an edit at random."""

import re
from collections.abc import Sequence

from ..skills.declaring import Schema, Skill
from ..skills.reviewing import segmentation_modification

_CARDINALS = "one two three four five six seven eight nine ten eleven twelve"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_NUMBER_WORDS = {word: number for words in (_CARDINALS, _ORDINALS) for number, word in enumerate(words.split(), 1)}
_STEM = 5
_ASKS_FOR_FACTS = re.compile(r"\b(how (many|much)|what|which)\b[^.?!,]*\?\s*$", re.IGNORECASE)
_ONE_CASE = re.compile(r"\bthis (case|patient|liver|scan)\b", re.IGNORECASE)
_OTHER_CASES = re.compile(
    r"cases|patients|cohort|data ?set|other|average|mean|median|rank|compar|than|flag|accept|reject", re.IGNORECASE
)


def fitting(skills: Sequence[Skill], question: str) -> list[Skill]:
    """The skills for a first round: no edit for a plain question, and no cohort query for one about a single case."""
    last = question.rpartition("\n")[2]
    is_plain = _ASKS_FOR_FACTS.search(last) and not re.search(r"[.!]\s", last)
    is_single = _ONE_CASE.search(last) and not _OTHER_CASES.search(last)
    kept = [skill for skill in skills if not (is_plain and skill is segmentation_modification)]
    return [skill for skill in kept if not (is_single and skill.scope == "cohort")]


def narrowed(parameter: Schema, said: str) -> Schema | None:
    """The schema with only the choices that `said` mentions, or None if that leaves none.

    This applies to a parameter that defaults to None, which picks one lesion, vessel or surface.
    Words that stand for a number, such as "largest", have too many synonyms to be told, and are always kept.
    """
    if parameter.get("default", "") is not None or "anyOf" not in parameter:
        return parameter
    words = re.findall(r"[a-z]+|[0-9]{1,9}", said.casefold())
    numbers = sorted(
        {int(word) for word in words if word.isdigit()} | {n for w, n in _NUMBER_WORDS.items() if w in words}
    )
    is_numbered, kept = any(each.get("type") == "integer" for each in parameter["anyOf"]), []
    for each in parameter["anyOf"]:
        if each.get("type") == "integer":
            each = {"enum": numbers}
        elif "enum" in each and not is_numbered:
            each = {"enum": [word for word in each["enum"] if str(word).casefold()[:_STEM] in said.casefold()]}
        kept += [each] if each.get("type") != "null" and each.get("enum") != [] else []
    return {"anyOf": kept} if kept else None
