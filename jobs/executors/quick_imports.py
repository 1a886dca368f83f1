"""Start a process of our own sooner, by keeping libraries from loading optional parts that we never reach."""

import sys
from importlib import import_module

_SPARED = {"nibabel": "pydicom", "dask": "jinja2"}
"""Each would add some hundredths of a second. Whoever needs it can still import it afterwards."""


def import_without_extras(module: str) -> None:
    is_hidden = sys.modules.setdefault(_SPARED[module], None) is None  # type: ignore
    try:
        import_module(module)
    finally:
        if is_hidden:
            del sys.modules[_SPARED[module]]
