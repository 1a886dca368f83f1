"""Sizes and bounding boxes of labelled regions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .device import Device, as_volume, row_parts, to_host
from .teams import Array, Crew, atomic_add, atomic_min, items, kernel

_FAR = 2**31 - 1


@dataclass(frozen=True)
class Regions:
    """On the host, for each label from 0 up: its voxel count, and its box as (z, y, x) starts and stops.

    Label 0 is not measured. A box means something only where the size is not 0.
    """

    sizes: Array
    starts: Array
    stops: Array

    @staticmethod
    def tables(device: Device, count: int) -> tuple[Array, Array]:
        """Empty sizes and bounds for a kernel to fill. Stops are negated, so one operation serves both."""
        return device.xp.zeros(count + 1, np.int64), device.xp.full((count + 1) * 6, _FAR, np.int32)

    @staticmethod
    def from_tables(sizes: Array, bounds: Array) -> "Regions":
        bounds = to_host(bounds).reshape(-1, 6)
        return Regions(to_host(sizes), bounds[:, :3], -bounds[:, 3:])

    @property
    def present(self) -> Array:
        return np.flatnonzero(self.sizes)

    def box(self, labels: Any) -> tuple[slice, ...]:
        """The box around one or more labels that are present."""
        labels = np.atleast_1d(labels)
        return tuple(map(slice, self.starts[labels].min(0).tolist(), self.stops[labels].max(0).tolist()))


def _lower(bounds: Array, index: Any, value: Any) -> None:
    if value < bounds[index]:
        atomic_min(bounds, index, np.int32(value))


def enclose(bounds: Array, label: Any, z: int, y: int, start: Any, stop: Any) -> None:
    """Grow a label's box around a run of voxels."""
    at = np.int64(label) * 6
    _lower(bounds, at, z)
    _lower(bounds, at + 1, y)
    _lower(bounds, at + 2, start)
    _lower(bounds, at + 3, -z - 1)
    _lower(bounds, at + 4, -y - 1)
    _lower(bounds, at + 5, -stop)


@kernel
def _measure_labels(crew: Crew, labels: Array, parts: int, sizes: Array, bounds: Array) -> None:
    depth, height, length = labels.shape
    span = length if parts == 1 else 64
    for item in items(crew, depth * height * parts):
        task, start = (item, 0) if parts == 1 else (item // parts, item % parts * span)
        z, y = task // height, task % height
        row, width = labels[z, y], min(start + span, length)
        while start < width:
            label, stop = row[start], start + 1
            while stop + 32 <= width and _all_equal(row, stop, label):
                stop += 32
            while stop < width and row[np.uint64(stop)] == label:
                stop += 1
            if label:
                atomic_add(sizes, np.int64(label), stop - start)
                enclose(bounds, label, z, y, start, stop)
            start = stop


def _all_equal(row: Array, start: int, label: Any) -> bool:
    differ = False
    for n in range(32):
        differ |= row[np.uint64(start + n)] != label
    return not differ


def measure_labels(labels: Array) -> Regions:
    """Measure every class of a uint8 or uint16 label map in one pass."""
    if labels.dtype.name not in ("bool", "uint8", "uint16"):
        raise TypeError(f"expected a uint8 or uint16 label map, got {labels.dtype}")
    device, source = as_volume(labels, ("uint8",), "uint16")
    tables = Regions.tables(device, np.iinfo(source.dtype).max)
    parts = row_parts(device, source.shape[2])
    device.launch(_measure_labels, device.teams(source.shape[0] * source.shape[1] * parts), source, parts, *tables)
    return Regions.from_tables(*tables)
