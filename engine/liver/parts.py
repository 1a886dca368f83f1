"""Hold a structure as a few cropped boolean arrays, which takes far less memory than a whole volume."""

from collections import defaultdict
from collections.abc import Callable, Container

import numpy as np

from ...kernels import measure_labels
from ...kernels.backend.vocabulary import Array
from ...storage.grid import Box, intersection, relative, shape_of, within
from ...storage.zarr.spill import slabs
from ..volumes.geometry import union

Part = tuple[Box, Array]
"""A box, and the structure's voxels within it."""


def boxes_of(array: Array) -> dict[int, list[Box]]:
    """For each value of a label map, its bounding box within each slab that has it."""
    boxes = defaultdict(list)
    for slab in slabs(array):
        regions = measure_labels(array[slab])
        for value in regions.present.tolist():
            boxes[value].append(within(slab, regions.box(value)))
    return dict(sorted(boxes.items()))


def parts_of(box: Box, array: Array, boxes: dict[int, list[Box]], wanted: Container[int]) -> dict[int, list[Part]]:
    """Cut the `wanted` values out of a label map that lies at `box`. `boxes` come from `boxes_of`."""
    return {v: [(within(box, own), array[own] == v) for own in found] for v, found in boxes.items() if v in wanted}


def size_of(parts: list[Part]) -> int:
    """The number of voxels."""
    return sum(int(np.count_nonzero(voxels)) for _, voxels in parts)


def overlap_of(first: list[Part], second: list[Part]) -> int:
    """The number of voxels that two structures share."""
    pairs = ((a, b, box) for a in first for b in second if (box := intersection(a[0], b[0])))
    return sum(int(np.count_nonzero(_cut(a, box) & _cut(b, box))) for a, b, box in pairs)


def _cut(part: Part, box: Box) -> Array:
    return part[1][relative(part[0], box)]


def merged(parts: list[Part], box: Box) -> Array:
    """One boolean array for `box`, which must contain every part."""
    out = np.zeros(shape_of(box), bool)
    for where, voxels in parts:
        _cut((box, out), where)[...] |= voxels
    return out


def planes_of(parts: list[Part]) -> tuple[Box, Callable[[Box], Array]]:
    """The box around a structure, and a function that gives its voxels in any part of that box."""

    def voxels(box: Box) -> Array:
        return merged([(own, _cut(part, own)) for part in parts if (own := intersection(part[0], box))], box)

    return union([box for box, _ in parts]), voxels
