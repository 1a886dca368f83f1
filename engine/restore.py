"""Put one prediction back onto its source scan's grid, with the cohort's label values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from ..kernels import measure_labels, sample_image, sample_labels
from ..kernels.backend.device import get_device
from ..kernels.backend.vocabulary import Array
from ..storage.cases import ImageFile, MaskFile, volume_stem
from ..storage.discovery.descriptions import Descriptions
from ..storage.errors import CaseError, UsageError
from ..storage.files import read_json, write_json
from ..storage.formats import nifti
from ..storage.formats.probabilities import ARRAYS, is_npz, read_channels, softmax_shape
from ..storage.grid import Grid, whole
from ..storage.volume import Volume
from ..storage.zarr.spill import split
from .prepare.plan import Plan, uncropped
from .register.plan import Plan as RegisterPlan
from .stored.softmax import is_argmax, most_likely
from .volumes.masks import ROUNDING_VOXELS
from .volumes.resampling import resampled

Numbering = Literal["auto", "cohort", "nnunet"]
VALUES_KEY = "ctprep_values"
"""In an nnU-Net export's dataset.json: the cohort's value for each of nnU-Net's consecutive numbers."""
IGNORE = "ignore"
SLICES_ENDING = ".slices.json"


def nnunet_classes(classes: Mapping[int, str]) -> dict[int, str]:
    """The cohort's classes in the order in which nnU-Net numbers them from 1. It wants its ignore label last."""
    return dict(sorted(classes.items(), key=lambda item: item[1] == IGNORE))


def cohort_values(
    numbering: Numbering, classes: Mapping[int, str], first: Path, predictions: Iterable[tuple[Path, Plan]]
) -> list[int] | None:
    """The cohort's value for each number in the predictions, or None if they hold the cohort's values already.

    The dataset.json of an export near the `first` prediction settles it. Without one the `predictions` are read, as
    far as needed, and UsageError is raised if they could be in either numbering and the two differ.
    """
    if numbering == "cohort":
        return None
    path, description = _description(first)
    if VALUES_KEY in description:
        return _exported_values(path, description, classes)
    values = [0, *nnunet_classes(classes)]
    if numbering == "nnunet":
        return values
    if values == list(range(len(values))) or "splits" in description:  # the NIfTI export's, which renumbers nothing
        return None
    found: set[int] = set()
    for file, plan in predictions:
        with suppress(CaseError):
            if shape := softmax_shape(file, file.name):
                found.update(range(shape[0]))
            elif (labels := _read(file, plan).array).dtype.kind == "u":
                found.update(measure_labels(np.ascontiguousarray(labels)).present.tolist())
        if max(found, default=0) >= len(values):  # nnU-Net cannot have written this
            return None
    if unclear := sorted(number for number in found if values[number] != number):
        number = unclear[0]
        raise UsageError(
            f"The predictions in {first.parent} may hold nnU-Net's class numbers, in which {number} stands for the "
            f"cohort's {values[number]}, and no export's dataset.json is beside them. Copy it there, or give "
            "--numbering nnunet or --numbering cohort."
        )
    return None


def class_names(numbering: Numbering, classes: Mapping[int, str], first: Path) -> dict[int, str]:
    """The name of each restored value. A model's own dataset.json, beside its `first` prediction, has the last word."""
    path, description = (first, {}) if numbering == "cohort" else _description(first)
    named = Descriptions([path]).classes if description else {}
    if isinstance(values := description.get(VALUES_KEY), list):
        return {values[number]: name for number, name in named.items() if number < len(values)} | dict(classes)
    return named if named and numbering == "auto" and path.parent == first.parent else dict(classes)


def _description(prediction: Path) -> tuple[Path, dict[str, object]]:
    """nnU-Net copies the exported dataset.json beside its predictions, and two folders above its validation's."""
    for path in (folder / "dataset.json" for folder in prediction.parents[:3]):
        if path.is_file():
            try:
                return path, dict(read_json(path))
            except (ValueError, TypeError) as error:
                raise UsageError(f"{path} is damaged ({error}). Copy it from the export again, or remove it.") from None
    return prediction, {}


def _exported_values(path: Path, description: Mapping[str, object], classes: Mapping[int, str]) -> list[int]:
    values, labels = description[VALUES_KEY], description.get("labels")
    if not (isinstance(values, list) and values and all(type(v) is int and 0 <= v < 2**16 for v in values)):
        raise UsageError(f"{path} is damaged in its {VALUES_KEY}. Copy it from the export again, or remove it.")
    for name, number in labels.items() if isinstance(labels, dict) else ():
        own = [value for value, known in classes.items() if known.casefold() == name.casefold()]
        if own and number in range(1, len(values)) and values[number] not in own:
            cause = f"'{name}' is {values[number]} in it, and {own[0]} here"
            raise UsageError(f"{path} is from another cohort: {cause}. Prepare these scans with its --recipe.")
    return values


def prepared_plan(plan: Plan | RegisterPlan) -> Plan:
    """The plan that says on which grids a prediction may lie. After `register` that is only the fixed scan's."""
    return plan if isinstance(plan, Plan) else plan.moved.model_copy(update={"source": plan.moved.target})


def source_grid(made: Plan | RegisterPlan) -> Grid:
    """The grid that predictions go back to. After `register` that is the moving scan's."""
    return made.source if isinstance(made, Plan) else made.moving_grid


def restore_file(
    file: Path, made: Plan | RegisterPlan, values: list[int] | None, grid: Grid, notes: list[str]
) -> Iterator[Array]:
    """The slabs of the prediction in `file` on `grid`, the source scan's. A softmax map becomes a label map.

    After `register` it goes through the inverse of the transform. Remarks are added to `notes`.
    """
    plan = prepared_plan(made)
    seen_from_source = cache(made.transform.inverse(grid).place) if isinstance(made, RegisterPlan) else lambda own: own

    def placed(volume: Volume) -> Volume:
        volume = place(volume, plan, file.name)
        return Volume(volume.array, seen_from_source(volume.grid))

    def from_softmax(softmax: Path, own: Grid, count: int) -> Iterator[Array]:
        table = _table(values or range(count), count - 1, softmax.name)
        channels = (placed(Volume(channel, own)) for channel in read_channels(softmax, softmax.name))
        return (table[slab] for slab in most_likely(channels, count, _parts(grid), softmax.name))

    if shape := softmax_shape(file, file.name):
        own = _grid_of_size(shape[1:], plan, file.name) if is_npz(file) else nifti.channels_grid(file, file.name)
        return from_softmax(file, own, shape[0])
    prediction, beside = _read(file, plan), file.with_name(f"{volume_stem(file.name)}{ARRAYS}")
    is_labels = prediction.array.dtype.kind == "u"
    if is_labels and beside.exists():
        try:
            if (shape := softmax_shape(beside, beside.name)) and is_argmax(prediction.array, beside):
                return from_softmax(beside, prediction.grid, shape[0])
            notes.append(f"{file.name} was used as it is, since it is not the argmax of {beside.name}.")
        except CaseError as error:
            notes.append(f"{file.name} was used as it is ({error.reason}).")
    if is_labels and values is not None:
        prediction = Volume(_table(values, prediction.array.max(), file.name)[prediction.array], prediction.grid)
    return restored(placed(prediction), grid)


def _table(values: Sequence[int], top: int, subject: str) -> Array:
    """From a prediction's numbers, of which `top` is the highest, to the cohort's values."""
    if top >= len(values):
        remedy = "If it holds the cohort's own values, give --numbering cohort."
        raise CaseError(subject, f"its label {top} is not one of the nnU-Net export's", remedy)
    return np.array(values, np.uint8 if max(values) < 256 else np.uint16)


def _grid_of_size(shape: tuple[int, ...], plan: Plan, subject: str) -> Grid:
    """The grid of an array that has no header: the prepared one or the raw export's, if only one has its shape."""
    grids = [grid for grid in (plan.target, uncropped(plan.source, "native")) if grid.shape == shape]
    if grids and grids[0].window(grids[-1], ROUNDING_VOXELS * grids[0].spacing.min()):
        return grids[0]
    cause = f"its shape {shape} does not tell where it lies (the prepared case's is {plan.target.shape})"
    raise CaseError(subject, cause, "Put its label map beside it, as nnU-Net does, or save it as a 4-D NIfTI file.")


def write_nifti(target: Path, grid: Grid, slabs: Iterable[Array], threads: int) -> None:
    """Write a .nii.gz. The positions of uneven slices go in a file beside it."""
    if grid.slices is not None:
        positions = grid.world([(z, 0, 0) for z in range(grid.shape[0])])
        beside = target.with_name(target.name.removesuffix(".nii.gz") + SLICES_ENDING)
        write_json(beside, {"ImagePositionPatient": positions.tolist()}, durable=True)
        grid = Grid.of(grid.shape, grid.steps * [np.diff(grid.slices).mean(), 1, 1], positions[0])
    nifti.write_slabs(target, grid, slabs, threads)


def _read(file: Path, plan: Plan) -> Volume:
    """A prediction as unsigned labels if it holds only whole numbers from 0 up, and else as an image."""
    try:
        return next(MaskFile(file, file.name).read(plan.target, {})).volume
    except CaseError:
        return ImageFile(file, file.name).read({})


def place(prediction: Volume, plan: Plan, subject: str) -> Volume:
    """A prediction on the exact grid that it was made for: the prepared one, or the scan's at native spacing."""
    grids = [plan.target, native := uncropped(plan.source, "native")]
    if plan.recipe.crop_to:  # the raw nnU-Net export is cropped too
        part = native.window(prediction.grid.reorient(native.steps), ROUNDING_VOXELS * native.spacing.min())
        grids += [native.crop(part)] if part else []
    for grid in grids:
        turned = prediction.reorient(grid.steps)
        if turned.grid.shape == grid.shape and grid.window(turned.grid, ROUNDING_VOXELS * grid.spacing.min()):
            return Volume(np.ascontiguousarray(turned.array), grid)
    found, expected = prediction.grid, plan.target
    cause = f"it is not on the prepared grid (it is {found.describe()}, and the case is {expected.describe()})"
    if sorted(found.shape) == sorted(expected.shape):
        cause = "it has the prepared size, but its header puts it somewhere else"
    raise CaseError(subject, cause, "Save it with the affine of the exported image, or of the dataset's sample.")


def restored(prediction: Volume, source: Grid) -> Iterator[Array]:
    """The source's slabs in order: labels by one-hot weights, other values linearly, and 0 outside the crop."""
    sample = sample_labels if prediction.array.dtype.kind == "u" else sample_image
    return (resampled(prediction, part, sample, get_device("cpu")) for part in _parts(source))


def _parts(source: Grid) -> list[Grid]:
    """A grid as evenly spaced slabs."""
    if source.slices is None:
        return [source.crop(box) for box in split(whole(source.shape))]
    corners = source.world([(z, 0, 0) for z in range(source.shape[0])])
    return [Grid.of((1, *source.shape[1:]), source.steps, corner) for corner in corners]
