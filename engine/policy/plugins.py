"""Load a user's own policy or ranker, named as `module:name`."""

import pkgutil
from typing import Any

from ...storage.errors import UsageError


def load(role: str, name: Any) -> Any:
    """Import `module:name`, or take an object as it is. A class is instantiated. `role` names it in the error."""
    try:
        found = pkgutil.resolve_name(name.strip()) if isinstance(name, str) else name
        return found() if isinstance(found, type) else found
    except Exception as error:
        remedy = "Its module must be on PYTHONPATH and import cleanly, and a class must need no arguments."
        raise UsageError(f"The {role} {name!r} cannot be loaded ({error}). {remedy}") from None
