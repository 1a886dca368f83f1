"""Load pydicom too, if the input seems to be DICOM."""

from importlib import import_module

from ..quick_imports import import_without_extras
from . import preloading

with preloading():
    import_without_extras("pydicom")
    for module in ("headers.entries", "second_reader"):
        import_module(f"....storage.dicom.{module}", __package__)
