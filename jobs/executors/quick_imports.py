"""Start a process of our own sooner, by keeping libraries from loading optional parts that we never reach."""

import sys
from importlib import import_module

_SPARED = {"nibabel": ("pydicom", "scipy"), "pydicom": ("requests", "tqdm"), "dask": ("jinja2",)}
"""Each would add some hundredths of a second. Whoever needs it can still import it afterwards."""


def import_without_extras(module: str) -> None:
    hidden = [name for name in _SPARED[module] if sys.modules.setdefault(name, None) is None]  # type: ignore
    try:
        import_module(module)
    finally:
        for name in hidden:
            del sys.modules[name]
