"""A structure as a few boxes of voxels, which is far smaller than its whole volume."""

from collections import defaultdict
from collections.abc import Container

import numpy as np

from ...kernels import measure_labels
from ...kernels.backend.vocabulary import Array
from ...storage.grid import Box, intersection, relative, shape_of, within
from ...storage.zarr.spill import slabs

Part = tuple[Box, Array]


def boxes_of(array: Array) -> dict[int, list[Box]]:
    """The box around each value of a label map, in each slab that has it."""
    boxes = defaultdict(list)
    for slab in slabs(array):
        regions = measure_labels(array[slab])
        for value in regions.present.tolist():
            boxes[value].append(within(slab, regions.box(value)))
    return dict(sorted(boxes.items()))


def parts_of(box: Box, array: Array, boxes: dict[int, list[Box]], wanted: Container[int]) -> dict[int, list[Part]]:
    return {v: [(within(box, own), array[own] == v) for own in found] for v, found in boxes.items() if v in wanted}


def size_of(parts: list[Part]) -> int:
    return sum(int(np.count_nonzero(voxels)) for _, voxels in parts)


def overlap_of(first: list[Part], second: list[Part]) -> int:
    pairs = ((a, b, box) for a in first for b in second if (box := intersection(a[0], b[0])))
    return sum(int(np.count_nonzero(_cut(a, box) & _cut(b, box))) for a, b, box in pairs)


def _cut(part: Part, box: Box) -> Array:
    return part[1][relative(part[0], box)]


def merged(parts: list[Part], box: Box) -> Array:
    out = np.zeros(shape_of(box), bool)
    for where, voxels in parts:
        _cut((box, out), where)[...] |= voxels
    return out
