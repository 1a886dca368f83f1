"""The vocabulary for a lane that works on several neighbouring float32 values at once.

A compiler vectorises inner loops only. Where the inner loop is a search and the parallel axis lies outside it, a CPU
kernel holds a pack. The functions here give the meaning for a pack of one value; `simd.py` has the vector versions.
"""

import math
from typing import Any

import numpy as np

from .vocabulary import Array

CPU_PACK = 32
CELL_PACK = 8


def load(array: Array, index: Any, count: Any) -> Any:
    """The pack at an index of a flat array. Past `count` values, it repeats the first."""
    return array[index]


def store(array: Array, index: Any, count: Any, pack: Any) -> None:
    """Write at most `count` values of a pack."""
    array[index] = pack


def filled(value: Any) -> Any:
    return np.float32(value)


def plus(a: Any, b: Any) -> Any:
    return a + b


def if_less(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return then if a < b else otherwise


def square_root(pack: Any) -> Any:
    return np.float32(math.sqrt(pack))


def least(pack: Any) -> Any:
    """The lowest value of a pack that holds nothing negative."""
    return pack


def most(pack: Any) -> Any:
    """The highest value of a pack that holds nothing negative."""
    return pack


def blend_cells(source: Array, places: Array, x: Any, out: Array) -> Any:
    """Interpolate a volume into `CELL_PACK` values from `out[x]`, at the fixed-point indices from `places[:, x]`.

    Returns a uint64 with a bit for each value that is left to the caller, as all that are not between eight voxels
    are. The volume has under 2³¹ voxels, and two or more along each axis.
    """
    return np.uint64(2**CELL_PACK - 1)


def copy_cells(source: Array, places: Array, x: Any, out: Array) -> Any:
    """As `blend_cells`, for labels. Where the eight voxels differ, the value is left to the caller too."""
    return np.uint64(2**CELL_PACK - 1)
