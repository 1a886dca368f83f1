"""Connected components, by a lock-free union-find over the runs of each row."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backend.device import device_of, to_host
from ..backend.vocabulary import (
    Array,
    Crew,
    atomic_add,
    atomic_min,
    count_bits,
    items,
    kernel,
    lanes,
    lowest_bit,
    share,
)
from .bits import Bits
from .regions import Regions, enclose

# For each connectivity: how far apart along x two runs may end and still touch, in rows that share a face
# and in rows that share an edge. -1 is never.
_SLACK = {6: (0, -1), 18: (1, 0), 26: (1, 1)}


@dataclass(frozen=True)
class Components:
    """The components of a mask, numbered from 1 in the order of their first voxels."""

    shape: tuple[int, int, int]
    count: int
    offsets: Array
    """Row r has runs offsets[r] to offsets[r + 1]."""
    edges: Array
    """Run n starts at edges[2n] and stops before edges[2n + 1]."""
    owners: Array
    """The component of each run."""

    @staticmethod
    def of(bits: Bits, connectivity: int = 26) -> "Components":
        if connectivity not in _SLACK:
            raise ValueError(f"connectivity must be 6, 18 or 26, got {connectivity}")
        device, rows = device_of(bits.words), bits.rows
        xp, teams = device.xp, device.teams(len(rows))
        counts = xp.zeros(len(rows) + 1, np.int64)
        device.launch(_count_runs, teams, rows, counts)
        offsets = xp.cumsum(counts)
        runs = int(offsets[-1])
        if runs >= 2**31 - 1:
            raise ValueError(f"the mask has {runs:,} runs of voxels; the limit is 2**31")
        edges, parents = xp.empty(2 * runs + 1, np.int32), xp.empty(runs + 1, np.int32)
        device.launch(_list_runs, teams, rows, offsets, edges, parents)
        device.launch(_join_rows, teams, rows, offsets, bits.shape[1], _SLACK[connectivity], parents)
        is_root = xp.zeros(runs + 1, np.int32)
        device.launch(_find_roots, teams, parents, is_root)
        numbers = xp.cumsum(is_root, dtype=np.int32)
        device.launch(_number_runs, teams, numbers, parents)
        return Components(bits.shape, int(numbers[-1]), offsets, edges, parents)

    def measure(self) -> Regions:
        device = device_of(self.edges)
        tables = Regions.tables(device, self.count)
        teams = device.teams(len(self.offsets))
        device.launch(_measure_runs, teams, self.offsets, self.edges, self.owners, self.shape[1], *tables)
        return Regions.from_tables(*tables)

    def labels(self) -> Array:
        device = device_of(self.edges)
        out = device.xp.zeros((len(self.offsets) - 1, self.shape[2]), np.int32)
        device.launch(_paint_labels, device.teams(len(out)), self.offsets, self.edges, self.owners, out)
        return out.reshape(self.shape)

    def renumbered(self, numbers: Array) -> "Components":
        """These components become 1, 2 and so on, and all others 0."""
        table = np.zeros(self.count + 1, np.int32)
        table[numbers] = np.arange(len(numbers)) + 1
        owners = self.owners.copy()
        owners[:-1] = device_of(owners).xp.asarray(table)[owners[:-1]]
        return replace(self, count=len(numbers), owners=owners)

    def listed(self) -> tuple[Array, Array, Array]:
        """On the host, for every run: the index of its first voxel, its length and its component."""
        offsets, edges = to_host(self.offsets), to_host(self.edges)[:-1].astype(np.int64)
        rows = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
        first = np.column_stack([*np.divmod(rows, self.shape[1]), edges[::2]])
        return first, edges[1::2] - edges[::2], to_host(self.owners)[:-1]

    def least(self, field: Array, corner: Array) -> Array:
        """On the host, the lowest value of a volume over each component. `corner` is where in it the mask starts."""
        device = device_of(self.edges)
        lows, layout = device.xp.empty(len(self.owners), field.dtype), (self.shape[1], *corner.tolist())
        device.launch(_least_in_runs, device.teams(len(self.offsets)), self.offsets, self.edges, layout, field, lows)
        out = np.full(self.count + 1, np.inf)
        np.minimum.at(out, to_host(self.owners)[:-1], to_host(lows)[:-1].astype(float))
        return out[1:]

    def select(self, numbers: Array) -> Bits:
        """The mask of some of the components."""
        device = device_of(self.edges)
        wanted = np.zeros(self.count + 1, np.uint8)
        wanted[numbers] = 1
        out = Bits(device.xp.zeros((*self.shape[:2], -(-self.shape[2] // 64)), np.uint64), self.shape[2])
        runs = (self.offsets, self.edges, self.owners)
        device.launch(_paint_bits, device.teams(len(out.rows)), *runs, device.xp.asarray(wanted), out.rows)
        return out


def connected_components(mask: Array, connectivity: int = 26) -> tuple[Array, int]:
    """Number the connected pieces of a mask, in the same order as SciPy's `label`.

    Args:
        mask: A 3-D array, in which every voxel that is not zero counts.
        connectivity: Neighbours share a face (6), at least an edge (18), or at least a corner (26).

    Returns:
        An int32 map with 0 for the background, and the number of pieces.

    >>> mask = np.array([[[0, 1, 1, 1, 0, 0, 1]]], bool)
    >>> labels, count = connected_components(mask)
    >>> labels.ravel().tolist(), count
    ([0, 1, 1, 1, 0, 0, 2], 2)
    """
    components = Components.of(Bits.of(mask), connectivity)
    return components.labels(), components.count


def measure_components(mask: Array, connectivity: int = 26) -> Regions:
    """Measure the connected pieces of a mask, without building their map.

    Args:
        mask: A 3-D array, in which every voxel that is not zero counts.
        connectivity: Neighbours share a face (6), at least an edge (18), or at least a corner (26).

    Returns:
        The `sizes` in voxels and the bounding boxes of the pieces, on the host, indexed as `connected_components`
            numbers them. `box(n)` gives slices.

    >>> mask = np.array([[[0, 1, 1, 1, 0, 0, 1]]], bool)
    >>> regions = measure_components(mask)
    >>> regions.sizes.tolist()
    [0, 3, 1]
    >>> mask[regions.box(regions.sizes.argmax())].shape
    (1, 1, 3)
    """
    return Components.of(Bits.of(mask), connectivity).measure()


@kernel
def _count_runs(crew: Crew, words: Array, counts: Array) -> None:
    for row in items(crew, words.shape[0]):
        total, carry = 0, np.uint64(0)
        for w in range(words.shape[1]):
            word = words[row, w]
            total += count_bits(word & ~(word << np.uint64(1) | carry))
            carry = word >> np.uint64(63)
        counts[row + 1] = total


@kernel
def _list_runs(crew: Crew, words: Array, offsets: Array, edges: Array, parents: Array) -> None:
    for row in items(crew, words.shape[0]):
        if offsets[row] == offsets[row + 1]:
            continue
        at, carry = 2 * offsets[row], np.uint64(0)
        for w in range(words.shape[1]):
            word = words[row, w]
            changes = word ^ (word << np.uint64(1) | carry)
            carry = word >> np.uint64(63)
            while changes:
                edges[np.uint64(at)] = w * 64 + lowest_bit(changes)
                changes &= changes - np.uint64(1)
                at += 1
        if carry:
            edges[at] = words.shape[1] * 64
        for run in range(offsets[row], offsets[row + 1]):
            parents[run] = run


def _root(parents: Array, run: Any) -> Any:
    """Follow parents to the root, halving the path. A parent is always an earlier run."""
    at = np.uint32(run)
    parent = np.uint32(parents[at])
    while parent != at:
        above = np.uint32(parents[parent])
        if above != parent:
            parents[at] = above
        at, parent = parent, above
    return np.int64(at)


def _unite(parents: Array, a: Any, b: Any) -> None:
    a, b = _root(parents, a), _root(parents, b)
    while a != b:
        low, high = min(a, b), max(a, b)
        old = np.int64(atomic_min(parents, high, np.int32(low)))
        if old == high:
            return
        a, b = _root(parents, old), _root(parents, low)


def _trailing(word: Any, before: Any, slack: int) -> Any:
    """The voxels of a word, each with the next along x if there is slack. `before` is the word before."""
    return word | word << np.uint64(1) | before >> np.uint64(63) if slack else word


def _join(words: Array, offsets: Array, row: int, other: int, slack: int, detour: Any, parents: Array) -> None:
    """Two runs touch where the later one starts. Counting the starts up to there numbers both.

    `detour` is two rows, or -1, that lead from one row to the other. Where both are filled, they do the joining.
    """
    a, b = offsets[row] - 1, offsets[other] - 1
    last_a = last_b = last_c = last_d = np.uint64(0)
    for w in range(words.shape[1]):
        own, theirs = words[np.uint64(row), w], words[np.uint64(other), w]
        own_starts = own & ~(own << np.uint64(1) | last_a >> np.uint64(63))
        their_starts = theirs & ~(theirs << np.uint64(1) | last_b >> np.uint64(63))
        contacts = own_starts & _trailing(theirs, last_b, slack) | their_starts & _trailing(own, last_a, slack)
        last_a, last_b = own, theirs
        if detour[0] >= 0:
            c, d = words[np.uint64(detour[0]), w], words[np.uint64(detour[1]), w]
            contacts &= ~(_trailing(c, last_c, slack) & _trailing(d, last_d, slack))
            last_c, last_d = c, d
        while contacts:
            up_to = contacts ^ (contacts - np.uint64(1))
            contacts &= ~up_to
            _unite(parents, a + count_bits(own_starts & up_to), b + count_bits(their_starts & up_to))
        a, b = a + count_bits(own_starts), b + count_bits(their_starts)


@kernel
def _join_rows(crew: Crew, words: Array, offsets: Array, height: int, slack: Any, parents: Array) -> None:
    """Each row joins the row before it, the row below it, and the two beside that one."""
    face, edge = slack
    for row in items(crew, offsets.size - 1):
        if offsets[row] == offsets[row + 1]:
            continue
        y, below = row % height, row - height
        for n in range(4 if edge >= 0 else 2):
            j = y - 1 if n == 0 or n == 2 else y + 1 if n == 3 else y
            other = (below if n else row) + j - y
            if j >= 0 and j < height and other >= 0 and offsets[other] < offsets[other + 1]:
                detour = (below, below) if n > 1 else (row - 1, below - 1) if n == 1 and y > 0 else (-1, -1)
                _join(words, offsets, row, other, face if n < 2 else edge, detour, parents)


@kernel
def _find_roots(crew: Crew, parents: Array, is_root: Array) -> None:
    for run in items(crew, parents.size - 1):
        root = np.uint32(parents[run])
        while parents[root] != root:
            root = np.uint32(parents[root])
        parents[run] = root
        is_root[run] = root == run


@kernel
def _number_runs(crew: Crew, numbers: Array, parents: Array) -> None:
    for run in items(crew, parents.size - 1):
        parents[run] = numbers[np.uint32(parents[run])]


@kernel
def _measure_runs(
    crew: Crew, offsets: Array, edges: Array, owners: Array, height: int, sizes: Array, bounds: Array
) -> None:
    current, size = 0, 0
    for row in items(crew, offsets.size - 1):
        z, y = row // height, row % height
        for run in range(offsets[row], offsets[row + 1]):
            if owners[run] != current:
                if size:
                    atomic_add(sizes, current, size)
                current, size = np.int64(owners[run]), 0
            size += np.int64(edges[2 * run + 1] - edges[2 * run])
            enclose(bounds, current, z, y, edges[2 * run], edges[2 * run + 1])
    if size:
        atomic_add(sizes, current, size)


@kernel
def _least_in_runs(crew: Crew, offsets: Array, edges: Array, layout: Any, field: Array, lows: Array) -> None:
    height, z, y, x = layout
    for row in items(crew, offsets.size - 1):
        for run in range(offsets[row], offsets[row + 1]):
            values = field[z + row // height, y + row % height][x + edges[2 * run] : x + edges[2 * run + 1]]
            low = values[0]
            for n in range(values.size):
                low = values[n] if values[n] < low else low
            lows[run] = low


@kernel
def _paint_labels(crew: Crew, offsets: Array, edges: Array, owners: Array, out: Array) -> None:
    for row in share(crew, out.shape[0]):
        for run in range(offsets[row], offsets[row + 1]):
            part, owner = out[row][edges[2 * run] : edges[2 * run + 1]], owners[run]
            for x in lanes(part.size):
                part[x] = owner


@kernel
def _paint_bits(crew: Crew, offsets: Array, edges: Array, owners: Array, wanted: Array, out: Array) -> None:
    ones = ~np.uint64(0)
    for row in items(crew, out.shape[0]):
        for run in range(offsets[row], offsets[row + 1]):
            if wanted[owners[run]]:
                first, last = np.int64(edges[2 * run]), np.int64(edges[2 * run + 1]) - 1
                for w in range(first >> 6, (last >> 6) + 1):
                    low, high = max(first - w * 64, 0), max(w * 64 + 63 - last, 0)
                    out[row, w] |= ones << np.uint64(low) & ones >> np.uint64(high)
