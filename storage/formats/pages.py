"""Data inside a web page."""

import json


def embedded(value: object) -> str:
    """JSON that no text inside it can end."""
    try:
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    return text.replace("<", "\\u003c")
