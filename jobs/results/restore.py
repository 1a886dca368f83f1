"""`restore`: predictions back onto each source scan's own grid."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...engine.prepare.plan import Plan
from ...engine.restore import place, restored
from ...storage.cases import ImageFile, MaskFile, volume_stem
from ...storage.errors import CaseError, UsageError
from ...storage.files import read_json, write_json
from ...storage.formats import nifti
from ...storage.grid import Array, Grid
from ...storage.output_folder import claim
from ...storage.volume import Volume
from ..executors.resources import usable_cores
from ..progress import Display
from .cohort import Cohort, StoredCase
from .exports.nnunet import VALUES_KEY


@dataclass(frozen=True)
class Restored:
    files: dict[str, Path]
    """By case."""
    problems: dict[str, str]
    """By the prediction's file name."""
    notes: list[str]


def restore(out: str | Path, predictions: str | Path, dest: str | Path, *, progress: bool = True) -> Restored:
    """Put each `predictions/<case>.nii.gz` on its source scan's grid, as `dest/<case>.nii.gz`.

    The source scans are not read. A prediction of whole numbers is a label map; any other is interpolated linearly.

    >>> restore("prepared", "predicted", "restored").problems
    """
    cohort, given, root = Cohort(out), Path(os.path.abspath(predictions)), Path(os.path.abspath(dest))
    if cohort.job != "prepare":
        raise UsageError(f"restore undoes prepare, and {cohort.path} is the output of {cohort.job}.")
    files = [file for file in (sorted(given.iterdir()) if given.is_dir() else [given]) if volume_stem(file.name)]
    if not given.exists() or not files:
        raise UsageError(f"{given} holds no predictions. Name a folder of files called <case>.nii.gz.")
    if root.resolve() == files[0].parent.resolve():
        raise UsageError("The results would replace the predictions. Choose another DEST.")
    names, table = {case.name.casefold(): case for case in cohort}, _values(files[0])
    owners = {file: names.get((volume_stem(file.name) or "").casefold()) for file in files}
    claimed: dict[str, list[Path]] = {}
    for file, case in owners.items():
        claimed.setdefault(case.name if case else "", []).append(file)

    def one(file: Path) -> str | None:
        try:
            if (case := owners[file]) is None:
                raise CaseError(file.name, "no complete case has this name", "Name it <case>.nii.gz, as in cases.csv.")
            for ending in (".nii.gz", ".slices.json"):
                with suppress(FileNotFoundError):
                    (root / ".retired").mkdir(exist_ok=True)
                    (root / f"{case.name}{ending}").replace(root / ".retired" / f"{case.name}{ending}")
            if len(claimed[case.name]) > 1:
                raise CaseError(file.name, f"there are several predictions for {case.name}", "Keep one.")
            _restore(case, file, table, root, max(1, usable_cores() // len(files)))
            for ending in (".nii.gz", ".slices.json"):
                (root / ".retired" / f"{case.name}{ending}").unlink(missing_ok=True)
        except CaseError as error:
            return str(error)
        except (FileNotFoundError, ValueError) as error:
            return f"{file.name}: the case's records cannot be read ({error}). Run prepare again."
        finally:
            advance()
        return None

    with (
        claim(root, "restore"),
        Display(progress).progress("Restoring", len(files)) as advance,
        ThreadPoolExecutor(usable_cores()) as pool,
    ):
        problems = {file.name: problem for file, problem in zip(files, pool.map(one, files), strict=True) if problem}
    with suppress(OSError):
        (root / ".retired").rmdir()
    done = {c.name: root / f"{c.name}.nii.gz" for file, c in owners.items() if c and file.name not in problems}
    uneven = "its slices are unevenly spaced, which NIfTI cannot say; their true positions are in"
    notes = [f"{name}: {uneven} {name}.slices.json" for name in done if (root / f"{name}.slices.json").exists()]
    notes += ["Labels were numbered back from nnU-Net's, by the export's dataset.json."] * (table is not None)
    return Restored(done, problems, notes)


def _values(prediction: Path) -> Array | None:
    """nnU-Net copies the exported dataset.json beside its predictions, and two folders above its validation's."""
    places = [folder / "dataset.json" for folder in prediction.parents[:3]]
    path = next((place for place in places if place.is_file()), places[0])
    try:
        values = read_json(path).get(VALUES_KEY)
        return None if values is None else np.array(values, np.uint8 if max(values) < 256 else np.uint16)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise UsageError(f"{path} is damaged ({error}). Copy it from the export again, or remove it.") from None


def _restore(case: StoredCase, file: Path, table: Array | None, root: Path, threads: int) -> None:
    plan = Plan.model_validate(case.records["decision"]["plan"])
    try:
        prediction = next(MaskFile(file, file.name).read(plan.target, {})).volume
    except CaseError:
        prediction = ImageFile(file, file.name).read({})
    if table is not None and prediction.array.dtype.kind == "u":
        if (top := prediction.array.max()) >= len(table):
            raise CaseError(file.name, f"its label {top} is not in the dataset.json beside it", "Remove that file.")
        prediction = Volume(table[prediction.array], prediction.grid)
    slabs, grid = restored(place(prediction, plan, file.name), plan.source), plan.source
    if grid.slices is not None:
        positions = grid.world([(z, 0, 0) for z in range(grid.shape[0])])
        write_json(root / f"{case.name}.slices.json", {"ImagePositionPatient": positions.tolist()})
        grid = Grid.of(grid.shape, grid.steps * [np.diff(grid.slices).mean(), 1, 1], positions[0])
    nifti.write_slabs(root / f"{case.name}.nii.gz", grid, slabs, threads)
