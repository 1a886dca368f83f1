"""Mend short breaks in a vessel tree. Lengths are millimetres.

The rules are those of VoxelSage's vessel optimisation. Here a gap is measured between surfaces, limits allow for
the size of a voxel, and a stump may rejoin the side of its parent.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ..backend.device import as_spacing, device_of, to_host
from ..backend.vocabulary import Array
from ..masks.bits import Bits
from ..masks.components import Components
from .pairing import FAULTS, MAX_GAP_MM, Pairings
from .skeleton import ends, skeleton
from .stumps import dot, meetings, norm
from .tubes import MAX_ADDED_SHARE, Canvas, Refused

KEPT_APART = "a reviewer rejected it"
_SEARCHED_MM = MAX_GAP_MM + 2
_MARGIN_MM = 6.0
"""Room around the vessel for a tube that is wider than the ends it joins."""
_ENDS_AT_ONCE = 4096
_TRIES = 2
"""How many different tubes are tried between two pieces."""


@dataclass(frozen=True)
class Link:
    """A join between two pieces of a vessel, made or rejected.

    It starts at the end of one piece, the stump. In each pair of values, the first is the stump's.
    """

    kind: Literal["end_to_end", "end_to_side"]
    """Whether the stump meets the other piece's end or its side."""
    pieces: tuple[int, int]
    """The two pieces, numbered as `connected_components` numbers them."""
    start: tuple[int, ...]
    """The index of a voxel of the stump, at the gap."""
    stop: tuple[int, ...]
    """The index of a voxel of the other piece, at the gap."""
    gap_mm: float
    """The distance between the surfaces of the two pieces."""
    angles: tuple[float, float]
    """The degrees between each end's direction and the line across the gap. A side has none, and gets 0."""
    angle_tolerances: tuple[float, float]
    """The degrees by which each angle may exceed its limit, to allow for the size of a voxel."""
    radii_mm: tuple[float, float]
    """The estimated radius of each piece at the gap."""
    reason: str = ""
    """Why it was rejected; empty if it was made."""
    tube_radius_mm: float = 0.0
    """The radius of the tube that was drawn."""
    added_mm3: float = 0.0
    """The volume that it added."""

    @property
    def accepted(self) -> bool:
        """Whether it was made."""
        return not self.reason


def bridge_gaps(
    vessel: Array, spacing: ArrayLike, inside: Array | None = None, avoid: Array | None = None
) -> tuple[Array, list[Link]]:
    """Mend a broken vessel: join pieces that face each other across a gap of at most 4 mm, or of two voxels.

    Args:
        vessel: A 3-D mask of one vessel tree.
        spacing: The size of a voxel in millimetres: one number, or three in the array's axis order.
        inside: A mask of the organ. At least 95% of a link's voxels must lie in it.
        avoid: A mask of other structures. No voxel of a link may lie in it.

    Returns:
        A boolean mask that contains `vessel`, and a `Link` for each join.

    >>> vessel = np.zeros((40, 12, 12), bool)
    >>> vessel[2:38, 4:8, 4:8] = True
    >>> vessel[19:21] = False
    >>> mended, (link,) = bridge_gaps(vessel, (1.0, 0.8, 0.8))
    >>> link.kind, link.gap_mm, bool(mended[20, 6, 6])
    ('end_to_end', 2.0, True)
    """
    mended, links = audit_gaps(vessel, spacing, inside, avoid)
    return mended, [link for link in links if link.accepted]


def audit_gaps(
    vessel: Array, spacing: ArrayLike, inside: Array | None = None, avoid: Array | None = None, apart: ArrayLike = ()
) -> tuple[Array, list[Link]]:
    """As `bridge_gaps`, and also list the links that were considered and rejected.

    Args:
        vessel: A 3-D mask of one vessel tree.
        spacing: The size of a voxel in millimetres: one number, or three in the array's axis order.
        inside: A mask of the organ. At least 95% of a link's voxels must lie in it.
        avoid: A mask of other structures. No voxel of a link may lie in it.
        apart: Pairs of voxel indices, such as a link's `start` and `stop`. The two pieces that hold a pair get no link.

    Returns:
        The mended mask, and a `Link` for each two pieces that were considered. Those made come first, in their order.

    >>> vessel = np.zeros((40, 12, 12), bool)
    >>> vessel[2:38, 4:8, 4:8] = True
    >>> vessel[19:21] = False
    >>> tumour = np.zeros_like(vessel)
    >>> tumour[19:21] = True
    >>> [link.reason for link in audit_gaps(vessel, (1.0, 0.8, 0.8), avoid=tumour)[1]]
    ['it would cross a structure to avoid']
    """
    bits, steps, xp = Bits.of(vessel), as_spacing(spacing), device_of(vessel).xp
    for name, mask in (("inside", inside), ("avoid", avoid)):
        if mask is not None and mask.shape != bits.shape:
            raise ValueError(f"{name} has the shape {mask.shape}, and the vessel has {bits.shape}")
    mended = bits.unpack()
    if not (box := bits.box(np.ceil(_MARGIN_MM / steps).astype(int))):
        return mended, []
    bits, corner = bits.crop(box).on_host(), np.array([side.start for side in box])
    components = Components.of(bits)
    if components.count == 1:
        return mended, []
    pairings = _pairings(components, steps, ends(skeleton(bits)).voxels())
    inside, avoid = (None if mask is None else to_host(mask[box]) for mask in (inside, avoid))
    budget = MAX_ADDED_SHARE * int(components.measure().sizes.sum()) * steps.prod()
    canvas = Canvas(components.labels(), steps, inside, avoid, budget)
    pairs = np.reshape(np.asarray(apart, int), (-1, 2, 3)) - corner
    pairs = pairs[((pairs >= 0) & (pairs < bits.shape)).all(axis=(1, 2))]
    linker = _Linker(canvas, corner, components.count, {frozenset(canvas.pieces[*p.T].tolist()) for p in pairs})
    links: dict[frozenset[int], Link] = {}
    for row in _shortlist(pairings, components.count):
        known = links.get(pair := frozenset(pairings.pieces[row].tolist()))
        if not (known and known.accepted) and ((link := linker.consider(pairings[row])).accepted or not known):
            links.pop(pair, None)
            links[pair] = link
    if linker.added:
        mended[tuple(xp.asarray(line) for line in np.concatenate(linker.added).T)] = True
    return mended, sorted(links.values(), key=lambda link: not link.accepted)


def _pairings(components: Components, spacing: Array, seeds: Array) -> Pairings:
    """The possible links. Each end gives dozens, so ends are taken in blocks and only each block's best are kept."""
    blocks = []
    for block in np.array_split(seeds, len(seeds) // _ENDS_AT_ONCE + 1):
        found = Pairings.of(meetings(components, spacing, block, _SEARCHED_MM), spacing)
        blocks.append(found[_shortlist(found, components.count)])
    return Pairings(*(np.concatenate([vars(block)[name] for block in blocks]) for name in vars(blocks[0])))


def _shortlist(pairings: Pairings, count: int) -> list[int]:
    """The rows to try, best first. For each two pieces: a few different faultless ones, or else the least faulty."""
    faults = pairings.faults.sum(axis=1)
    order = np.lexsort([pairings.cost.round(6), faults])
    pairs = pairings.pieces.min(axis=1).astype(np.int64) * (count + 1) + pairings.pieces.max(axis=1)
    is_best = np.zeros(len(order), bool)
    is_best[np.unique(pairs[order], return_index=True)[1]] = True
    rows, tried = [], defaultdict(set)
    for row in order[is_best | (faults[order] == 0)].tolist():
        known, voxels = tried[pairs[row]], pairings.voxels[row].tobytes()
        if len(known) < _TRIES and voxels not in known:
            known.add(voxels)
            rows.append(row)
    return rows


class _Linker:
    """Makes links one after another, and remembers which pieces and ends they have used."""

    def __init__(self, canvas: Canvas, corner: Array, count: int, apart: set[frozenset[int]]) -> None:
        from scipy.cluster.hierarchy import DisjointSet

        self.added: list[Array] = []
        self._canvas, self._corner, self._apart = canvas, corner, apart
        self._joined = DisjointSet(range(count + 1))
        self._used: dict[int, Array] = defaultdict(lambda: np.empty((0, 2, 3)))
        """For each piece, the position and direction of every end that has a link."""

    def consider(self, pairing: Pairings) -> Link:
        def pair(values: Array) -> Any:
            return tuple(values.round(3).tolist())

        kind = "end_to_end" if pairing.to_end else "end_to_side"
        start, stop = map(pair, pairing.voxels + self._corner)
        measures = round(float(pairing.gap), 3), pair(pairing.angles), pair(pairing.tolerances), pair(pairing.radii)
        link = Link(kind, pair(pairing.pieces), start, stop, *measures)
        sides = range(2 if pairing.to_end else 1)
        if frozenset(link.pieces) in self._apart:
            return replace(link, reason=KEPT_APART)
        if pairing.faults.any():
            return replace(link, reason="; ".join(compress(FAULTS, pairing.faults)))
        if self._joined.connected(*link.pieces):
            return replace(link, reason="other links already join the two")
        if any(self._is_used(pairing, side) for side in sides):
            return replace(link, reason="an end already has a better link")
        try:
            tube = self._canvas.draw(pairing)
        except Refused as refusal:
            return replace(link, reason=str(refusal))
        self._joined.merge(*link.pieces)
        self.added.append(tube.voxels + self._corner)
        for side in sides:
            end = [[pairing.points[side], pairing.axes[side]]]
            self._used[link.pieces[side]] = np.concatenate([self._used[link.pieces[side]], end])
        volume = len(tube.voxels) * float(self._canvas.spacing.prod())
        return replace(
            link, gap_mm=round(tube.gap, 3), tube_radius_mm=round(tube.radius, 3), added_mm3=round(volume, 3)
        )

    def _is_used(self, pairing: Pairings, side: int) -> bool:
        used = self._used[int(pairing.pieces[side])]
        is_here = norm(used[:, 0] - pairing.points[side]) <= pairing.radii[side] + self._canvas.spacing.min()
        return bool((is_here & (dot(used[:, 1], pairing.axes[side]) > 0)).any())
