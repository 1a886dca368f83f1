"""`export`: a cohort in other programs' formats."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..engine.liver.structures import LAYERS
from ..kernels.device import get_threads
from ..storage import nifti
from ..storage.errors import UsageError
from ..storage.files import Digests, Fingerprint, write_json
from ..storage.owned import claim
from ..storage.shards import DamagedStore, read_array
from ..storage.store import MAIN_LAYER
from ..storage.volume import Volume
from .cohort import Cohort, StoredCase
from .display import Display

_FOLDERS = {"images", *LAYERS}


def export(out: str | Path, dest: str | Path, format: str = "nifti", *, progress: bool = True) -> dict[str, str]:
    """Write the complete cases of `out` into `dest`. Returns the reason for each case that could not be.

    >>> export("prepared", "prepared-nifti")
    """
    if format.casefold() != "nifti":
        raise UsageError(f"{format!r} is not an export format. Choose nifti.")
    cohort, root = Cohort(out), Path(os.path.abspath(dest))
    if not len(cohort):
        raise UsageError(f"{cohort.path} has no complete case to export. See its cases.csv.")
    threads = max(1, get_threads() // len(cohort))
    with (
        claim(root, "export nifti"),
        Display(progress).progress("Exporting", len(cohort)) as advance,
        ThreadPoolExecutor(get_threads()) as pool,
    ):
        results = list(pool.map(lambda case: _export_case(case, root, threads, advance), cohort))
        current = {file for files, _ in results for file in files}
        for stale in set(root.glob("*/*.nii.gz")) - current:
            if stale.parent.name in _FOLDERS or stale.parent.name.startswith(("labels", "overlap_")):
                (root / ".retired" / stale.parent.name).mkdir(parents=True, exist_ok=True)
                stale.replace(root / ".retired" / stale.parent.name / stale.name)
        classes = {value: name for case in cohort for value, name in case.classes.items()}
        splits = {case.name: case.split for case in cohort}
        write_json(
            root / "dataset.json",
            {"labels": {0: "background", **dict(sorted(classes.items()))}, "splits": splits},
        )
    return {case.name: problem for case, (_, problem) in zip(cohort, results, strict=True) if problem}


def _export_case(case: StoredCase, root: Path, threads: int, advance: Callable[[], None]) -> tuple[list[Path], str]:
    store, files = case.store, []
    try:
        digests: Digests = {}
        for layer in [None, *store.layers]:
            folder = "images" if layer is None else "labels" if layer == MAIN_LAYER else layer
            volume = Volume(read_array(store.array_path(layer), digests), store.grid(layer))
            if layer or store.has_image:
                files.append(root / folder / f"{case.name}.nii.gz")
                nifti.write_volume(files[-1], volume, threads)
        if Fingerprint.of(store.files, "", digests).digest != case.records["execution"]["output"]["digest"]:
            raise DamagedStore(f"{store.path} has changed since it was verified")
    except (DamagedStore, FileNotFoundError, ValueError) as error:
        for file in files:
            file.unlink(missing_ok=True)
        return [], f"{error}. Run the command that made it again."
    finally:
        advance()
    return files, ""
