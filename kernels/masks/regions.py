"""Sizes and bounding boxes of labelled regions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.device import Device, as_volume, row_parts, to_host
from ..backend.vocabulary import Array, Crew, atomic_add, atomic_min, bits_changed, items, kernel, lowest_bit

_FAR = 2**31 - 1


@dataclass(frozen=True)
class Regions:
    """The size and bounding box of each label from 0 up, on the host.

    Label 0 is not measured. A box means something only where the size is not 0.
    """

    sizes: Array
    """The number of voxels of each label."""
    starts: Array
    """The first index of each label's box along the three axes, one a row."""
    stops: Array
    """One past the last index of each label's box, one a row."""

    @staticmethod
    def tables(device: Device, count: int) -> tuple[Array, Array]:
        """Empty sizes and bounds for a kernel to fill. Stops are negated, so one operation serves both.

        Args:
            device: Where the kernel runs.
            count: The highest label.
        """
        return device.xp.zeros(count + 1, np.int64), device.xp.full((count + 1) * 6, _FAR, np.int32)

    @staticmethod
    def from_tables(sizes: Array, bounds: Array) -> "Regions":
        """The measurements in the `tables` that a kernel has filled.

        Args:
            sizes: The voxel count of each label.
            bounds: For each label, three starts and three negated stops, as indices.
        """
        bounds = to_host(bounds).reshape(-1, 6)
        return Regions(to_host(sizes), bounds[:, :3], -bounds[:, 3:])

    @property
    def present(self) -> Array:
        """The labels that have at least one voxel, except 0."""
        return np.flatnonzero(self.sizes)

    def box(self, labels: int | np.integer | Array) -> tuple[slice, ...]:
        """The bounding box of one or more labels, as a slice for each axis.

        Args:
            labels: A label's value, or an array of them. They must be present.
        """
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
def _measure_labels(crew: Crew, labels: Array, shape: Any, parts: int, sizes: Array, bounds: Array) -> None:
    depth, height, length = shape
    span = length if parts == 1 else 64
    for item in items(crew, depth * height * parts):
        task, start = (item, 0) if parts == 1 else (item // parts, item % parts * span)
        z, y, width = task // height, task % height, min(start + span, length)
        for x in range(start, width, 64):
            ends = _run_ends(labels, task * length + x, width - x)
            while ends:
                label, stop = labels[np.uint64(task * length + start)], x + lowest_bit(ends) + 1
                if label:
                    atomic_add(sizes, np.int64(label), stop - start)
                    enclose(bounds, label, z, y, start, stop)
                ends, start = ends & (ends - np.uint64(1)), stop


def _run_ends(labels: Array, at: Any, left: Any) -> Any:
    """A bit for each of up to 64 voxels that ends a run. The row ends after `left` of them."""
    ends = np.uint64(0)
    if at + 64 < labels.size:
        ends = bits_changed(labels, at)
    else:
        for bit in range(left - 1):
            ends |= np.uint64(labels[at + bit] != labels[at + bit + 1]) << np.uint64(bit)
    if left > 64:
        return ends
    last = np.uint64(1) << np.uint64(left - 1)
    return ends & (last - np.uint64(1)) | last


def measure_labels(labels: Array) -> Regions:
    """Measure every class of a label map in one pass.

    Args:
        labels: A 3-D map of whole numbers from 0 up, such as the one that `connected_components` returns.

    Returns:
        The `sizes` in voxels and the bounding boxes of the classes, on the host, indexed by label value. `present`
            lists the values that occur, except 0.

    >>> regions = measure_labels(np.array([[[0, 2, 2, 0, 5]]], np.uint8))
    >>> regions.present.tolist(), int(regions.sizes[2]), regions.box(5)[2]
    ([2, 5], 2, slice(4, 5, None))
    """
    with np.errstate(invalid="ignore"):
        device, source = as_volume(labels, ("uint8", "uint16"), "int32")
    highest = np.iinfo(source.dtype).max
    if source.dtype == np.int32:
        highest, limit = int(source.max()), max(source.size, 2**16 - 1)
        if int(source.min()) < 0 or highest > limit or (source is not labels and bool((source != labels).any())):
            raise ValueError(f"labels must be whole numbers from 0 to {limit:,}")
    tables = Regions.tables(device, highest)
    parts = row_parts(device, source.shape[2])
    teams = device.teams(source.shape[0] * source.shape[1] * parts)
    device.launch(_measure_labels, teams, source.reshape(-1), source.shape, parts, *tables)
    return Regions.from_tables(*tables)
