"""Measurements and components of a volume, put together from those of its slabs."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise

import numpy as np

from ..backend.device import to_host
from ..backend.vocabulary import Array
from .components import Components
from .regions import Regions


@dataclass(frozen=True)
class Piece:
    """What one slab knows of the components that cross it."""

    top: int
    regions: Regions
    """The sizes leave out the planes that the next slab shares."""
    head: Array
    """The component of each run in the planes shared with the slab before."""
    tail: Array
    """The same for the slab after, which finds the same runs in the same order."""

    @staticmethod
    def of(components: Components, own: slice, margin: int, depth: int) -> "Piece":
        """`components` are of the planes `own` and `margin` more each way, as far as the volume's `depth` goes."""
        top, regions = max(own.start - margin, 0), components.measure()
        before = min(own.start + margin, depth) if own.start else top
        after = max(own.stop - margin, 0) if own.stop < depth else depth
        planes = (before - top, after - top, components.shape[0])
        first, last, end = (int(components.offsets[n * components.shape[1]]) for n in planes)
        head, tail = to_host(components.owners[:first]).copy(), to_host(components.owners[last:end]).copy()
        edges = to_host(components.edges[2 * last : 2 * end])
        np.subtract.at(regions.sizes, tail, edges[1::2] - edges[::2])
        return Piece(top, regions, head, tail)


def stitch(pieces: Sequence[Piece]) -> tuple[list[Array], Regions]:
    """Each piece's components by their numbers in the whole volume, and the whole volume's measurements.

    The numbers are those that the whole volume would have been given: in the order of first voxels.
    """
    if len(pieces) == 1:
        return [np.arange(len(pieces[0].regions.sizes))], pieces[0].regions
    starts = np.cumsum([0, *(len(piece.regions.sizes) for piece in pieces)])
    seams = [(a.tail + starts[n], b.head + starts[n + 1]) for n, (a, b) in enumerate(pairwise(pieces))]
    backgrounds = (np.zeros(len(pieces), int), starts[:-1])
    ends = np.concatenate([*seams, backgrounds], axis=1)
    graph = import_module("scipy.sparse").coo_array((np.ones(ends.shape[1], bool), ends), (starts[-1],) * 2)
    count, groups = import_module("scipy.sparse.csgraph").connected_components(graph, directed=False)
    ranks = np.argsort(np.argsort(np.unique(groups, return_index=True)[1]))
    numbers = np.split(ranks[groups], starts[1:-1])
    return numbers, _pool([(piece.top, piece.regions) for piece in pieces], numbers, count)


def pool(parts: Sequence[tuple[int, Regions]]) -> Regions:
    """The measurements of a label map, from each slab's first plane and measurements."""
    count = max(len(regions.sizes) for _, regions in parts)
    return _pool(parts, [np.arange(count)] * len(parts), count)


def _pool(parts: Sequence[tuple[int, Regions]], numbers: Sequence[Array], count: int) -> Regions:
    pooled = Regions(np.zeros(count, np.int64), np.full((count, 3), 2**31 - 1), np.zeros((count, 3), int))
    for (top, regions), number in zip(parts, numbers, strict=True):
        present, offset = regions.present, np.array([top, 0, 0])
        np.add.at(pooled.sizes, number[present], regions.sizes[present])
        np.minimum.at(pooled.starts, number[present], regions.starts[present] + offset)
        np.maximum.at(pooled.stops, number[present], regions.stops[present] + offset)
    return pooled
