"""Keep a model from narrowing a question that the user did not narrow, as small models do.

A parameter that defaults to None picks one lesion, vessel or surface. It is offered only with what has been mentioned.
"""

import re

from ..skills.declaring import Schema

_CARDINALS = "one two three four five six seven eight nine ten eleven twelve"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_NUMBER_WORDS = {word: number for words in (_CARDINALS, _ORDINALS) for number, word in enumerate(words.split(), 1)}
_STEM = 5


def narrowed(parameter: Schema, said: str) -> Schema | None:
    """The schema with only the choices that `said` mentions, or None if that leaves none.

    Words that stand for a number, such as "largest", have too many synonyms to be told, and are always kept.
    """
    if parameter.get("default", "") is not None or "anyOf" not in parameter:
        return parameter
    words = re.findall(r"[a-z]+|[0-9]{1,9}", said.casefold())
    numbers = sorted({int(_NUMBER_WORDS.get(word, word)) for word in words if word.isdigit() or word in _NUMBER_WORDS})
    is_numbered, kept = any(each.get("type") == "integer" for each in parameter["anyOf"]), []
    for each in parameter["anyOf"]:
        if each.get("type") == "integer":
            each = {"enum": numbers}
        elif "enum" in each and not is_numbered:
            each = {"enum": [word for word in each["enum"] if str(word).casefold()[:_STEM] in said.casefold()]}
        kept += [each] if each.get("type") != "null" and each.get("enum") != [] else []
    return {"anyOf": kept} if kept else None
