"""`export`, and its plain NIfTI format."""

import os
from pathlib import Path

from ....engine.liver.structures import LAYERS
from ....storage.errors import UsageError
from ....storage.output_folder import claim
from ....storage.zarr.store import MAIN_LAYER
from ...progress import Display
from ..cohort import Cohort
from . import nnunet
from .folder import Writer, describe, write_cases


def export(out: str | Path, dest: str | Path, format: str = "nifti", *, progress: bool = True) -> dict[str, str]:
    """Write the complete cases of `out` into `dest`. Returns the reason for each case that could not be.

    `format` is "nifti", "nnunet-raw" or "nnunet".

    >>> export("prepared", "prepared-nifti")
    """
    formats = {"nifti": _nifti, "nnunet-raw": nnunet.write_raw, "nnunet": nnunet.write_preprocessed}
    if (name := format.strip().casefold().replace("_", "-")) not in formats:
        raise UsageError(f"{format!r} is not an export format. Choose {', '.join(formats)}.")
    cohort, root = Cohort(out), Path(os.path.abspath(dest))
    if not len(cohort):
        raise UsageError(f"{cohort.path} has no complete case to export. See its cases.csv.")
    if name != "nifti":
        nnunet.check(cohort, root, is_raw=name == "nnunet-raw")
    with claim(root, f"export {name}"):
        return formats[name](cohort, root, Display(progress))


def _nifti(cohort: Cohort, root: Path, display: Display) -> dict[str, str]:
    def write(writer: Writer) -> None:
        store = writer.case.store
        for layer in [*[None] * store.has_image, *store.layers, *store.derived]:
            folder = "images" if layer is None else "labels" if layer == MAIN_LAYER else layer.rpartition("/")[2]
            writer.nifti(root / folder / f"{writer.case.name}.nii.gz", layer)

    folders = ["images", "labels", "overlap_*", "distance_*", "instances_*", *LAYERS]
    problems = write_cases(root, list(cohort), write, display, [f"{folder}/*.nii.gz" for folder in folders])
    written = [case for case in cohort if case.name not in problems]
    classes = {value: name for case in written for value, name in case.classes.items()}
    labels, splits = {0: "background", **dict(sorted(classes.items()))}, {case.name: case.split for case in written}
    describe(root, "dataset.json", {"labels": labels, "splits": splits})
    return problems
