"""Replacing scanner padding, which would ring under cubic interpolation."""

from typing import Any

from ..backend.device import device_of
from ..backend.vocabulary import Array, Crew, kernel, lanes, share


@kernel
def _replace_rows(crew: Crew, rows: Array, ceiling: Any, value: Any) -> None:
    for row in share(crew, rows.shape[0]):
        line = rows[row]
        for x in lanes(rows.shape[1]):
            line[x] = value if line[x] <= ceiling else line[x]


def replace_padding(array: Array, ceiling: float, value: float) -> Array:
    """Set every voxel at or below `ceiling` to `value`, in place, in a contiguous int16 or float32 volume."""
    if not array.flags.c_contiguous:
        raise ValueError("the volume must be contiguous")
    device, rows, number = device_of(array), array.reshape(-1, array.shape[2]), array.dtype.type
    device.launch(_replace_rows, device.teams(len(rows)), rows, number(ceiling), number(value))
    return array
