"""Signed distance maps and instance labels of stored classes, worked out a slab at a time."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...kernels.backend.device import Device, to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...kernels.masks.components import Components
from ...kernels.masks.distance import across_planes, within_planes
from ...kernels.masks.stitching import Piece, stitch
from ...storage.files import Digests
from ...storage.grid import Box, Grid, whole, widened
from ...storage.zarr.shards import Layout, Shards, write_shard
from ...storage.zarr.spill import SLAB_VOXELS, discard, keep
from ...storage.zarr.store import Store, derived_layer
from ..hardware import each
from .recipe import Recipe

CONNECTIVITY = 26


def derive(
    recipe: Recipe, home: Any, device: Device, store: Store, digests: Digests, threads: int
) -> list[dict[str, Any]]:
    """Store the maps that the recipe asks for, and list them. A class that the case lacks has none.

    If `home` is a spilled array, the work is spilled beside it.
    """
    made = []
    for kind, values in (("distance", recipe.distances), ("instances", recipe.instances)):
        for value in values:
            if layer := store.layer_of(value):
                mask = _Mask(Shards(store.array_path(layer)), value, store.grid(), device, threads)
                make = _distances if kind == "distance" else _instances
                facts = make(mask, home, store, derived_layer(kind, value), digests)
                made.append({"kind": kind, "value": value, **facts})
    return made


@dataclass(frozen=True)
class _Mask:
    labels: Shards
    value: int
    grid: Grid
    device: Device
    threads: int

    def bits(self, box: Box) -> Bits:
        return Bits.of(self.device.xp.asarray(self.labels[box] == self.value))

    def components(self, slab: Box) -> Components:
        return Components.of(self.bits(widened(slab, 1, self.grid.shape)), CONNECTIVITY)


def _distances(mask: _Mask, home: Any, store: Store, layer: str, digests: Digests) -> dict[str, Any]:
    """Write a signed distance map in three passes: within planes by slab, across planes by band of rows, and out."""
    layout, (depth, height, width) = store.declare_derived(layer, mask.grid, np.float32), mask.grid.shape
    squares = each(home, partial(_square, mask), layout.slabs)
    step = max(1, SLAB_VOXELS // (2 * depth * width))
    bands = each(home, partial(_finish, mask, squares), [slice(y, y + step) for y in range(0, height, step)])
    for part in squares:
        discard(part)
    for written in each(home, partial(_write_distances, mask, bands, store, layer, layout), layout.slabs):
        digests |= written
    for part in bands:
        discard(part)
    return {}


def _square(mask: _Mask, slab: Box) -> Any:
    """Squared distances within planes, negative inside. One of the two terms is zero at every voxel."""
    bits = mask.bits(slab)
    squares = within_planes(~bits, mask.grid.spacing)
    if bits.any():
        squares -= within_planes(bits, mask.grid.spacing)
    return keep(to_host(squares))


def _finish(mask: _Mask, squares: list[Any], rows: slice) -> Any:
    """Complete the distances of a band of rows, across all planes. They are limited to the grid's diagonal."""
    signed, step = mask.device.xp.asarray(np.concatenate([part[:, rows] for part in squares])), mask.grid.spacing[0]
    out = across_planes(signed.clip(0, None), step)
    if signed.min() < 0:
        signed *= -1
        out -= across_planes(signed.clip(0, None), step)
    diagonal = float(np.linalg.norm(mask.grid.spacing * mask.grid.shape))
    return keep(to_host(out.clip(-diagonal, diagonal, out=out)))


def _write_distances(mask: _Mask, bands: list[Any], store: Store, layer: str, layout: Layout, slab: Box) -> Digests:
    values = np.concatenate([band[slab[0]] for band in bands], axis=1)
    return write_shard(store.array_path(layer), layout, slab, values, mask.threads)


def _instances(mask: _Mask, home: Any, store: Store, layer: str, digests: Digests) -> dict[str, Any]:
    """Label each slab's connected pieces, join the labels across slabs, and write them."""
    slabs = mask.labels.layout.slabs
    numbers, regions = stitch(each(home, partial(_piece, mask), slabs))
    count = len(regions.sizes) - 1
    layout = store.declare_derived(layer, mask.grid, np.uint16 if count < 2**16 else np.uint32)
    write = partial(_write_instances, mask, store, layer, layout)
    for written in each(home, write, list(zip(slabs, numbers, strict=True))):
        digests |= written
    return {"count": count}


def _piece(mask: _Mask, slab: Box) -> Piece:
    return Piece.of(mask.components(slab), slab[0], 1, mask.grid.shape[0])


def _write_instances(mask: _Mask, store: Store, layer: str, layout: Layout, task: tuple[Box, Array]) -> Digests:
    slab, numbers = task
    own = mask.components(slab).labels()[min(slab[0].start, 1) :][whole((slab[0].stop - slab[0].start,))]
    values = numbers.astype(layout.dtype)[to_host(own)]
    return write_shard(store.array_path(layer), layout, slab, values, mask.threads)
