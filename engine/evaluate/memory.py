"""The memory that scoring a case takes: first by its headers, and then by what its maps hold."""

import math
from collections.abc import Sequence

import numpy as np

from ...storage.grid import Array, whole
from ...storage.zarr import spill
from ..hardware import PROCESS_BYTES
from .classes import ScoredClass
from .inputs import Inputs
from .sides import LabelMap

_MAPS = 6
"""Bytes a voxel: two 16-bit maps, and a turned copy of one."""
_BITS = 1
"""A class's masks and surfaces."""
_FIELD, _FIELD_ON_GPU = 4, 10
"""A distance transform. That of a spilled case is made a slab at a time."""
_SLAB = 10
_ANY_RUN, _OWN_RUN = 50, 200
"""Bytes for each run of voxels along a row: in either map, and in the class that is being scored."""
_TILTED_RUN = 1000
"""On a tilted grid, distances come from trees of the surface voxels."""
_SAMPLED_ROWS = 7


def peak_bytes(maps: Sequence[LabelMap], on_gpu: bool) -> tuple[int, int]:
    """A worker's memory with the maps in memory, and with them spilled."""
    voxels = max(own.header()[0].voxels for own in maps)
    both = PROCESS_BYTES + _BITS * voxels + _SLAB * min(voxels, spill.SLAB_VOXELS)
    return both + (_MAPS + (_FIELD_ON_GPU if on_gpu else _FIELD)) * voxels, both


def verifying_bytes(inputs: Inputs, classes: Sequence[ScoredClass]) -> int:
    """The peak while lesions are counted and scores verified. That goes by runs, of which a noisy map has many."""
    sides = [side.host for side in (inputs.truth, inputs.prediction)]
    true, predicted = map(_runs, sides)
    most = max((max(true[[*own.truth]].sum(), predicted[[*own.predicted]].sum()) for own in classes), default=0)
    held = 0 if inputs.folder else sum(math.prod(side.shape) * side.dtype.itemsize for side in sides)
    runs = _ANY_RUN * (true.sum() + predicted.sum()) + (_OWN_RUN if inputs.grid.is_regular else _TILTED_RUN) * most
    return PROCESS_BYTES + held + _BITS * inputs.grid.voxels // 2 + int(runs)


def _runs(labels: Array) -> Array:
    """About how many runs each number has."""
    counts = np.zeros(2**16, int)
    for slab in spill.split(whole(labels.shape)):
        rows = labels[slab].reshape(-1, labels.shape[2])[::_SAMPLED_ROWS]
        ends = np.concatenate([rows[:, :-1][rows[:, 1:] != rows[:, :-1]], rows[:, -1]])
        counts[1:] += _SAMPLED_ROWS * np.bincount(ends, minlength=len(counts))[1:]
    return counts
