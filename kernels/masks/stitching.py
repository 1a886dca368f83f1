"""Join the connected components and measurements of a volume's slabs into those of the whole volume."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..backend.device import to_host
from ..backend.vocabulary import Array
from .components import Components
from .regions import Regions


@dataclass(frozen=True)
class Piece:
    """The components of one slab, and how they meet those of its neighbours."""

    top: int
    """The slab's first plane in the volume, with its margin."""
    regions: Regions
    """Each component's size and box. Sizes leave out the planes that are shared with the next slab."""
    head: Array
    """The component of each run in the planes shared with the slab before."""
    tail: Array
    """The same for the planes shared with the next slab, whose `head` has the same runs in the same order."""

    @staticmethod
    def of(components: Components, own: slice, margin: int, depth: int) -> "Piece":
        """From the components of the planes `own` plus `margin` on each side, within a volume of `depth` planes."""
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
    """For each slab, the volume's number for each of its components; and the whole volume's measurements.

    The numbers equal those from labelling the whole volume at once.
    """
    if len(pieces) == 1:
        return [np.arange(len(pieces[0].regions.sizes))], pieces[0].regions
    from scipy.sparse import coo_array, csgraph

    starts = np.cumsum([0, *(len(piece.regions.sizes) for piece in pieces)])
    seams = [(a.tail + starts[n], b.head + starts[n + 1]) for n, (a, b) in enumerate(pairwise(pieces))]
    backgrounds = (np.zeros(len(pieces), int), starts[:-1])
    ends = np.concatenate([*seams, backgrounds], axis=1)
    graph = coo_array((np.ones(ends.shape[1], bool), ends), (starts[-1],) * 2)
    count, groups = csgraph.connected_components(graph, directed=False)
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
