"""Embed data in an HTML page."""

import json


def embedded(value: object) -> str:
    """JSON that is safe inside a script element: no text in it can close the element. NaN becomes a string."""
    try:
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    return text.replace("<", "\\u003c")
