"""Read a case's labels, merge them as --labels says, and check them against the scan and the cohort."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.relabelling import relabel
from ...storage.cases import Scan
from ...storage.decoder import Decoder, decoding_with
from ...storage.errors import CaseError, Doubt
from ...storage.files import Digests
from ...storage.grid import Box
from ...storage.zarr.spill import allocate, discard, slabs
from ...storage.zarr.store import MAIN_LAYER
from ..volumes.geometry import union
from ..volumes.label_checks import check_in_body, check_named
from ..volumes.masks import gather
from .inputs import Inputs
from .selection import Selection

LACKS = "it has no voxel of "
"""Starts the note on a class of --labels that a case does not have."""


@dataclass(frozen=True)
class LabelReader:
    structures: Mapping[str, int]
    """The input's value for each structure that comes as a binary mask."""
    named: Mapping[int, str]
    """The data set's names for the values of its label maps. Without any, a map of 0 and 255 is binary."""
    selection: Selection
    map_values: int | None
    """The recipe's highest value for label maps, once there is a recipe."""

    def add(self, inputs: Inputs, scan: Scan, digests: Digests, decoder: Decoder | None) -> Inputs:
        """`inputs` with the scan's labels. With a `decoder`, a label map stays on its GPU."""
        selection = self.selection
        if not scan.masks:
            if selection.crop_to:
                inputs.notes.append(Doubt("it has no labels for --crop-to, and was cropped to the body"))
            return inputs
        if any(mask.structures for mask in scan.masks):
            inputs, boxes = self._from_structures(inputs, scan, digests)
        else:
            with decoding_with(decoder):
                inputs, boxes = self._from_map(inputs, scan, digests)
        layer, regions, names = inputs.layers[MAIN_LAYER], inputs.regions[MAIN_LAYER], selection.classes
        planes = {names.get(v, f"label {v}"): (regions.box(v), partial(_plane, layer, v)) for v in _present(inputs)}
        inputs.notes += check_in_body(inputs.image.array, planes, inputs.subject)
        held = {value for own in inputs.regions.values() for value in own.present.tolist()}
        inputs.notes += [LACKS + name for value, name in names.items() if selection.groups and value not in held]
        if boxes := boxes + _boxes(inputs, selection.crop_classes):
            inputs.crop_box = union(boxes)
        elif selection.crop_to:
            remedy = "Add that mask, or name another class in --crop-to."
            raise CaseError(inputs.subject, f"it has no {' or '.join(selection.crop_to)} to crop to", remedy)
        return inputs

    def _from_structures(self, inputs: Inputs, scan: Scan, digests: Digests) -> tuple[Inputs, list[Box]]:
        """Also returns the boxes of the `crop_inputs`. A mask that nothing asks for is not read."""

        def painted(values: Mapping[str, int], notes: list[str]) -> Inputs:
            grid = inputs.image.grid
            masks = (mask for mask in scan.masks if not mask.structures or values.keys() & mask.structures)
            volumes = (v for mask in masks for v in mask.read(grid, digests) if v.structure in (None, *values))
            layers = gather(volumes, grid, values, notes) or {MAIN_LAYER: allocate(grid.shape, np.uint8)}
            return replace(inputs, layers=layers)

        values, boxes, selection = self.structures, [], self.selection
        if around := {name: 1 for name, value in values.items() if value in selection.crop_inputs}:
            boxes = _boxes(only := painted(around, []), [1])
            discard(only.layers[MAIN_LAYER])
        if selection.groups:
            values = {name: selection.values[value] for name, value in values.items() if value in selection.values}
        return painted(values, inputs.notes), boxes

    def _from_map(self, inputs: Inputs, scan: Scan, digests: Digests) -> tuple[Inputs, list[Box]]:
        """Also returns the boxes of the `crop_inputs`."""
        grid, selection = inputs.image.grid, self.selection
        volumes = (volume for mask in scan.masks for volume in mask.read(grid, digests))
        inputs = replace(inputs, layers=gather(volumes, grid, self.structures, inputs.notes))
        check_named(present := _present(inputs), self.named, inputs.subject)
        if present == [255] and 255 not in selection.names and 255 not in selection.values:
            inputs.notes.append("its mask holds only 0 and 255, and was stored as 0 and 1")
            inputs, present = _relabelled(inputs, {255: 1}), []
        for value in {*present} & {*self.structures.values()} - {*self.named}:
            if self.map_values is not None and value > self.map_values:
                cause = f"its label {value} has no name, and here that value stands for {selection.names[value]}"
                remedy = "Name every label in a dataset.json, or prepare such cases on their own."
                raise CaseError(inputs.subject, cause, remedy)
        boxes = _boxes(inputs, selection.crop_inputs)
        return _relabelled(inputs, selection.values) if selection.groups else inputs, boxes


def _present(inputs: Inputs) -> list[int]:
    return inputs.regions[MAIN_LAYER].present.tolist()


def _boxes(inputs: Inputs, values: list[int]) -> list[Box]:
    return [own.box(value) for own in inputs.regions.values() for value in {*values} & {*own.present.tolist()}]


def _relabelled(inputs: Inputs, values: Mapping[int, int]) -> Inputs:
    """Change the label map in place, and note the size that each class should then have."""
    layer, regions, sizes = inputs.layers[MAIN_LAYER], inputs.regions[MAIN_LAYER], Counter[int]()
    for value in values.keys() & _present(inputs):
        sizes[values[value]] += int(regions.sizes[value])
    if changed := [value for value in _present(inputs) if values.get(value) != value]:
        planes = (regions.box(np.array(changed))[0], slice(0, layer.shape[1]), slice(0, layer.shape[2]))
        for slab in slabs(layer, planes):
            layer[slab] = relabel(layer[slab], values)
    return replace(inputs, merged_sizes=dict(sizes))


def _plane(layer: Array, value: int, box: Box) -> Array:
    return to_host(layer[box]) == value
