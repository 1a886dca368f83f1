"""Check a case's scores by other arithmetic: NumPy and SciPy on runs of voxels, where the scores use kernels on bits.

Volumes, overlaps, lesions and surface voxels are counted again in full. Distances are found again by brute force, for
the voxels that set the HD95 and for a sample of the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ...storage.files import Digests
from ...storage.grid import Array, Grid
from ...storage.zarr.shards import Shards
from ...storage.zarr.spill import slabs
from ...storage.zarr.store import MAIN_LAYER, Store
from ..volumes.reference import require
from .classes import ScoredClass
from .picture import ERROR_CLASSES
from .scores import AT_THE_TOLERANCE, PERCENTILE, Score

_SAMPLES = 6
_BLOCK, _RUNS = 1 << 20, 1 << 16
_ROUNDING = 2e-6
_SKEW = 2e-3
"""Axes that count as perpendicular can change a distance by this share."""


@dataclass(frozen=True)
class Runs:
    """Stretches of voxels along rows, in order. Positions count through a volume with an empty voxel after each row,
    and an empty row after each plane, so that no neighbour of a voxel wraps around."""

    starts: Array
    stops: Array
    row: int
    plane: int
    """How far apart in position the voxels of neighbouring rows, and planes, are."""

    @property
    def voxels(self) -> int:
        return int((self.stops - self.starts).sum())

    def selected(self, which: Array) -> "Runs":
        """Some of the runs, with those that touch along a row joined."""
        starts, stops = self.starts[which], self.stops[which]
        apart = np.ones(len(starts) + 1, bool)
        apart[1:-1] = starts[1:] != stops[:-1]
        return Runs(starts[apart[:-1]], stops[apart[1:]], self.row, self.plane)

    def before(self, positions: Array) -> Array:
        """The number of voxels that lie before each position."""
        ahead = np.searchsorted(self.stops, positions)
        totals, starts = np.append(0, np.cumsum(self.stops - self.starts)), np.append(self.starts, 2**62)
        return totals[ahead] + np.maximum(positions - starts[ahead], 0)

    def pieces(self) -> Array:
        """A number for each run, the same for runs that are joined, if only by a corner."""
        from scipy.sparse import csgraph, csr_array

        if not (count := len(self.starts)):
            return np.zeros(0, int)
        shifts = np.array([[self.row], [self.plane - self.row], [self.plane], [self.plane + self.row]])
        others, counts = [], [np.zeros(1, int)]
        for at in range(0, count, _RUNS):
            first = np.searchsorted(self.stops, self.starts[at : at + _RUNS] + shifts).T.ravel()
            touched = np.searchsorted(self.starts, self.stops[at : at + _RUNS] + shifts, "right").T.ravel() - first
            ends = np.append(0, np.cumsum(touched))
            others.append((np.repeat(first - ends[:-1], touched) + np.arange(ends[-1])).astype(np.int32))
            counts.append(np.diff(ends[::4]))
        ends = np.cumsum(np.concatenate(counts), dtype=np.int32)
        links = np.ones(ends[-1]), np.concatenate(others), ends
        return csgraph.connected_components(csr_array(links, (count, count)), directed=False)[1]

    def between(self, low: int, high: int) -> "Runs":
        """The runs that start in a range of positions."""
        own = slice(*np.searchsorted(self.starts, [low, high]))
        return Runs(self.starts[own], self.stops[own], self.row, self.plane)

    def surface(self) -> "Runs":
        """The voxels that lack one of their six neighbours. They are found some planes at a time."""
        cuts = pairwise([*np.unique(self.starts[::_RUNS] // self.plane) * self.plane, self.stops[-1]])
        parts = [self.between(a - self.plane, b + self.plane)._exposed().between(a, b) for a, b in cuts]
        starts, stops = np.concatenate([part.starts for part in parts]), np.concatenate([part.stops for part in parts])
        return Runs(starts, stops, self.row, self.plane)

    def _exposed(self) -> "Runs":
        inner = self.starts + 1, np.maximum(self.stops - 1, self.starts + 1)
        shifts = (0, -self.row, self.row, -self.plane, self.plane)
        events = np.concatenate([*(edge + shift for shift in shifts for edge in (self.starts, self.stops)), *inner])
        order = np.argsort(events, kind="stable")
        depth = np.cumsum(np.array([8, -8, *[1, -1] * 5], np.int8).repeat(len(self.starts))[order], dtype=np.int8)[:-1]
        events = events[order]
        on = np.flatnonzero((depth >= 8) & (depth < 13) & (events[:-1] < events[1:]))
        return Runs(events[on], events[on + 1], self.row, self.plane)

    def index(self, positions: Array) -> Array:
        return np.column_stack([positions // self.plane, positions % self.plane // self.row, positions % self.row])


def numbered_runs(labels: Array) -> tuple[Runs, Array]:
    """The runs of every number but 0, and the number of each."""
    (_, height, width), found = labels.shape, []
    block = max(_BLOCK // width, 1) * width
    for slab in slabs(labels):
        flat = labels[slab].reshape(-1)
        for start in range(0, flat.size, block):
            part = flat[start : start + block]
            begins = np.ones(len(part) + 1, bool)
            np.not_equal(part[1:], part[:-1], out=begins[1:-1])
            begins[::width] = True
            edges = np.flatnonzero(begins)
            own = np.flatnonzero(numbers := part[edges[:-1]])
            starts = edges[own] + (start + slab[0].start * height * width)
            starts += starts // width + starts // (width * height) * (width + 1)
            found.append((starts, starts + (edges[own + 1] - edges[own]), numbers[own]))
    starts, stops, numbers = map(np.concatenate, zip(*found, strict=True))
    return Runs(starts, stops, width + 1, (height + 1) * (width + 1)), numbers


def stored_errors(store: Store, grid: Grid, digests: Digests) -> list[int]:
    """Read and hash the stored map of errors, and count the voxels of each of its classes."""
    require(store.grid(MAIN_LAYER) == grid.reorient(), "the map of errors is not on the truth's grid")
    shards, counts = Shards(store.array_path(MAIN_LAYER)), np.zeros(len(ERROR_CLASSES), int)
    for slab in shards.layout.slabs:
        for _, chunk in shards.chunks(slab, digests):
            require(chunk.max() <= max(ERROR_CLASSES), "the map of errors has other classes")
            counts += [np.count_nonzero(chunk == value) for value in ERROR_CLASSES]
    return counts.tolist()


def verify_class(
    scored: ScoredClass, score: Score, sides: Sequence[tuple[Runs, Array]], grid: Grid, tolerance: float, overlap: float
) -> None:
    both = zip(sides, (scored.truth, scored.predicted), strict=True)
    true, predicted = (runs.selected(np.isin(numbers, own, kind="sort")) for (runs, numbers), own in both)
    (lesions, found, shared), (offered, right, _) = (
        _lesions(true, predicted, overlap),
        _lesions(predicted, true, overlap),
    )
    millilitres, sizes = abs(np.linalg.det(grid.steps)) / 1000, (true.voxels, predicted.voxels)
    expected: dict[str, Any] = {"dice": shared / np.mean(sizes), "hd95_mm": None, "surface_dice": 0}
    expected |= {"truth_ml": sizes[0] * millilitres, "predicted_ml": sizes[1] * millilitres}
    expected["volume_error_ml"] = expected["predicted_ml"] - expected["truth_ml"]
    expected["volume_error_percent"] = 100 * sizes[1] / sizes[0] - 100 if sizes[0] else None
    expected |= {"lesions": lesions, "lesions_found": found, "predicted_lesions": offered}
    expected["false_lesions"] = offered - right
    if all(sizes):
        surfaces, percentiles, close = [true.surface(), predicted.surface()], [], 0
        require([len(d) for d in score.distances] == [s.voxels for s in surfaces], f"{scored.name} has other surfaces")
        for own, other, distances in zip(surfaces, surfaces[::-1], score.distances, strict=True):
            ordered, rank = np.sort(distances), (len(distances) - 1) * PERCENTILE / 100
            around = ordered[[int(np.floor(rank + 1e-9)), int(np.ceil(rank - 1e-9))]]
            percentiles.append(np.interp(rank % 1, [0, 1], around))
            close += np.searchsorted(ordered, tolerance * AT_THE_TOLERANCE * np.ones(1, ordered.dtype), "right")[0]
            require(np.isfinite(ordered[-1]) or score.reach_mm > tolerance, f"{scored.name} lacks some distances")
            sample = [*(np.argmax(distances == d) for d in {*around}), *np.linspace(0, len(distances) - 1, _SAMPLES)]
            _check_distances(scored.name, own, other, np.array(sample, int), distances, score.reach_mm, grid)
        expected |= {"hd95_mm": max(percentiles), "surface_dice": close / sum(s.voxels for s in surfaces)}
    for column, value in expected.items():
        given = score.row[column]
        is_same = value is given or (None not in (value, given) and abs(value - given) <= _ROUNDING * (1 + abs(value)))
        require(is_same, f"the {column} of {scored.name} is {value}, not {given}")


def _lesions(own: Runs, other: Runs, overlap: float) -> tuple[int, int, int]:
    """The number of pieces, of those that `other` covers enough, and of the voxels that it covers."""
    pieces = own.pieces()
    sizes = np.bincount(pieces, own.stops - own.starts)
    covered = np.bincount(pieces, other.before(own.stops) - other.before(own.starts))
    return len(sizes), int((covered >= np.maximum(overlap * sizes, 1)).sum()), int(covered.sum())


def _check_distances(name: str, own: Runs, other: Runs, sample: Array, given: Array, reach: float, grid: Grid) -> None:
    """Measure from some voxels to every run of `other` in the planes that could hold a nearer voxel."""
    totals, steps = np.cumsum(own.stops - own.starts), grid.steps
    holder = np.searchsorted(totals, sample, "right")
    plane_gap, along = 1 / np.linalg.norm(np.linalg.inv(steps)[0]), steps[:, 2]
    for point, claimed in zip(
        own.index(own.stops[holder] - totals[holder] + sample), given[sample].tolist(), strict=True
    ):
        bound = claimed if claimed < np.inf else reach
        planes = int(bound * (1 + _SKEW) / plane_gap)
        near = other.between((point[0] - planes) * other.plane, (point[0] + planes + 1) * other.plane)
        apart = (point - other.index(near.starts)) @ steps.T
        into = np.clip(np.rint(apart @ along / (along @ along)), 0, near.stops - near.starts - 1)
        apart -= into[:, None] * along
        exact = np.sqrt(np.einsum("ij,ij->i", apart, apart).min(initial=np.inf))
        is_right = exact >= bound * (1 - _SKEW) and (claimed == np.inf or exact <= claimed * (1 + _SKEW))
        require(
            is_right, f"voxel {point.tolist()} of {name} is {exact:.4f} mm from the other surface, not {claimed:.4f}"
        )
