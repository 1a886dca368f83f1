"""Check stored distance maps and instance labels against the stored class, without the kernels."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ...storage.files import Digests
from ...storage.grid import Array, Box, corner, widened
from ...storage.zarr.shards import Shards
from ...storage.zarr.store import Store, derived_layer
from ..hardware import each
from ..volumes.reference import Runs, label_pieces, require

_SAMPLES = 24
_WINDOW = 5


def verify_derived(claim: dict[str, Any], home: Any, store: Store, digests: Digests) -> None:
    value = claim["value"]
    layer = derived_layer(claim["kind"], value)
    require(store.grid(layer) == store.grid(), "a derived map is not on the image's grid")
    stored, labels = Shards(store.array_path(layer)), Shards(store.array_path(store.layer_of(value)))
    check = partial(_distances, store.grid().spacing) if claim["kind"] == "distance" else _instances
    found = each(home, partial(check, stored, labels, value), stored.layout.slabs)
    for read, *_ in found:
        digests |= read
    if claim["kind"] == "instances":
        _one_piece_each([parts for _, *parts in found], claim["count"])


def _distances(spacing: Array, stored: Shards, labels: Shards, value: int, slab: Box) -> tuple[Digests]:
    digests, rng = Digests(), np.random.default_rng(slab[0].start)
    values, mask = stored.read(slab, digests), labels[slab] == value
    require(np.array_equal(values < 0, mask) and np.isfinite(values).all(), "a distance has the wrong sign")
    edges = np.column_stack(np.unravel_index(Runs.of(mask.view(np.uint8)).edges(8 * _SAMPLES, rng), mask.shape))
    near = edges[:_SAMPLES] + rng.integers(-3, 4, edges[:_SAMPLES].shape)
    anywhere = rng.integers(mask.shape, size=(_SAMPLES, 3))
    anywhere[: _SAMPLES // 3, 0] = 0  # where slabs meet
    for point in np.concatenate([near, anywhere]).clip(0, np.array(mask.shape) - 1) + corner(slab):
        box = widened(tuple(slice(n, n + 1) for n in point.tolist()), _WINDOW, stored.shape)
        _check_point(stored[box], labels[box] == value, tuple(point - corner(box)), spacing, stored.shape)
    return (digests,)


def _check_point(values: Array, mask: Array, at: tuple[int, ...], spacing: Array, shape: tuple[int, ...]) -> None:
    """Near the surface, by brute force. Further off, the distance must fall at unit rate one way, and no faster."""
    apart = np.linalg.norm((np.moveaxis(np.indices(mask.shape), 0, -1) - at) * spacing, axis=-1)
    own, nearest = abs(float(values[at])), apart[mask != mask[at]].min(initial=np.inf)
    slack = 1e-3 + 1e-6 * own
    if nearest <= _WINDOW * spacing.min():
        require(abs(own - nearest) <= slack, f"a distance is {own:.4f} mm, not {nearest:.4f} mm")
    elif own < np.linalg.norm(spacing * shape) - slack:  # else the class fills the volume
        detours = (np.where(mask == mask[at], np.abs(values), 0) + apart - own)[apart > 0]
        require(-slack <= detours.min() <= spacing.max() / 2, "a distance does not fit those around it")


def _instances(stored: Shards, labels: Shards, value: int, slab: Box) -> tuple[Digests, Array, Array, Array]:
    """SciPy's pieces of a slab and the plane after it: each one's instance, and those in the first and last plane."""
    digests = Digests()
    stored.read(slab, digests)
    box = (slice(slab[0].start, min(slab[0].stop + 1, stored.shape[0])), *slab[1:])
    values, mask = stored[box], labels[box] == value
    require(np.array_equal(values > 0, mask), "the instances do not cover their class")
    pieces, count = label_pieces(mask, 3)
    owners = np.zeros(count + 1, np.int64)
    owners[pieces[mask]] = values[mask]
    require(np.array_equal(owners[pieces[mask]], values[mask]), "a connected piece is split between instances")
    return digests, owners[1:], pieces[0][mask[0]] - 1, pieces[-1][mask[-1]] - 1


def _one_piece_each(slabs: list[list[Array]], count: int) -> None:
    from scipy.cluster.hierarchy import DisjointSet

    starts = np.cumsum([0, *(len(owners) for owners, _, _ in slabs)])
    joined = DisjointSet(range(starts[-1]))
    for n, (above, below) in enumerate(pairwise(slabs)):
        for a, b in np.unique([above[2] + starts[n], below[1] + starts[n + 1]], axis=1).T.tolist():
            joined.merge(a, b)
    used = np.unique(np.concatenate([owners for owners, _, _ in slabs]))
    require(joined.n_subsets == count and np.array_equal(used, np.arange(1, count + 1)), "instances are merged")
