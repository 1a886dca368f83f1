"""Check a case's labels against its scan and its cohort, before anything is learnt from them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...storage.cases import Scan
from ...storage.errors import CaseError
from ...storage.grid import Box
from ...storage.zarr.spill import slabs
from ...storage.zarr.store import MAIN_LAYER
from ..volumes.label_checks import check_in_body, check_named
from .inputs import Inputs
from .recipe import Recipe, class_names


def with_checked_labels(
    inputs: Inputs, scan: Scan, named: Mapping[int, str], structures: Mapping[str, int], recipe: Recipe | None
) -> Inputs:
    """`named` has the data set's names for the values of its label maps. Without any, a map of 0 and 255 is binary."""
    if not inputs.layers:
        return inputs
    layer, regions = inputs.layers[MAIN_LAYER], inputs.regions[MAIN_LAYER]
    present, names = regions.present.tolist(), recipe.classes if recipe else class_names(named, structures)
    planes = {names.get(v, f"label {v}"): (regions.box(v), partial(_plane, layer, v)) for v in present}
    inputs.notes += check_in_body(inputs.image.array, planes, inputs.subject)
    if scan.masks[0].structures:
        return inputs
    check_named(present, named, inputs.subject)
    if present == [255] and 255 not in names:
        for slab in slabs(layer):
            layer[slab] = layer[slab] // 255
        return replace(inputs, notes=[*inputs.notes, "its mask holds only 0 and 255, and was stored as 0 and 1"])
    for value in {*present} & {*structures.values()} - {*named}:
        if recipe and value > recipe.map_values:
            cause = f"its label {value} has no name, and here that value stands for {names[value]}"
            remedy = "Name every label in a dataset.json, or prepare such cases on their own."
            raise CaseError(inputs.subject, cause, remedy)
    return inputs


def _plane(layer: Array, value: int, box: Box) -> Array:
    return to_host(layer[box]) == value
