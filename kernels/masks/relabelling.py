"""Give the classes of a label map other values."""

from collections.abc import Mapping

import numpy as np

from ..backend.device import as_volume
from ..backend.vocabulary import Array, Crew, kernel, lanes, share


@kernel
def _look_up_rows(crew: Crew, source: Array, table: Array, out: Array) -> None:
    for row in share(crew, out.shape[0]):
        before, after = source[row], out[row]
        for x in lanes(after.size):
            after[x] = table[before[x]]


def relabel(labels: Array, values: Mapping[int, int]) -> Array:
    """A uint8 or uint16 map with each label replaced by its entry in `values`, or by 0 if it has none."""
    device, source = as_volume(labels, ("uint8",), "uint16")
    table = np.zeros(2**16, source.dtype)
    table[list(values)] = list(values.values())
    rows = source.reshape(-1, source.shape[2])
    out = device.xp.empty(rows.shape, source.dtype)
    device.launch(_look_up_rows, device.teams(len(rows)), rows, device.xp.asarray(table), out)
    return out.reshape(source.shape)
