"""The surface voxels of a mask, and the distance from each to another mask's surface.

Two masks of one structure are close nearly everywhere. So each voxel searches only the rows around it, nearest first,
and a distance transform is needed only if the caller wants the distances beyond that search's reach.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ..backend.device import device_of, to_host
from ..backend.vocabulary import Array, Crew, count_bits, items, kernel, leading_zeros, lowest_bit
from .bits import Bits
from .distance import distances

_SEARCHED_ROWS = 400
"""About how many rows a voxel may search. It sets the reach."""
_MOST_STEPS = 63


@dataclass(frozen=True)
class Surface:
    """The voxels of a mask that share a face with a voxel outside it, or with the array's border."""

    bits: Bits
    offsets: Array
    """In C order, row r has the voxels from offsets[r] to offsets[r + 1]."""
    count: int

    @staticmethod
    def of(mask: Bits) -> "Surface":
        device, rows = device_of(mask.words), len(mask.rows)
        words, counts = device.xp.empty_like(mask.words), device.xp.zeros(rows + 1, np.int64)
        device.launch(_peel, device.teams(rows), mask.words, words, counts)
        offsets = device.xp.cumsum(counts)
        return Surface(Bits(words, mask.width), offsets, int(offsets[-1]))

    def near_distances(self, other: "Surface", spacing: Array) -> Array:
        """On the host and in C order, each voxel's distance to `other`: exact within `reach`, and else infinite."""
        device, radius = device_of(self.offsets), reach(spacing)
        xp, out = device.xp, device.xp.empty(self.count, np.float32)
        shifts, squares = (xp.asarray(table) for table in _rows_within(radius, *spacing[:2].tolist()))
        search = (shifts, squares, np.float32(spacing[2]), np.float32(radius**2))
        teams = device.teams(len(self.offsets))
        device.launch(_search_rows, teams, self.bits.words, self.offsets, other.bits.words, *search, out)
        return to_host(out)

    def distances(self, other: "Surface", spacing: Array) -> Array:
        """As `near_distances`, however far they are. It takes four bytes for each voxel of the volume."""
        device, field = device_of(self.offsets), distances(~other.bits, spacing)
        out, rows = device.xp.empty(self.count, np.float32), field.reshape(-1, self.bits.width)
        device.launch(_read_field, device.teams(len(rows)), self.bits.rows, self.offsets, rows, out)
        return to_host(out)


def reach(spacing: Array) -> float:
    """How far `Surface.near_distances` looks, in the unit of `spacing`."""
    return float(min(math.sqrt(_SEARCHED_ROWS * spacing[0] * spacing[1] / math.pi), _MOST_STEPS * spacing.min()))


@lru_cache(8)
def _rows_within(radius: float, z_step: float, y_step: float) -> tuple[Array, Array]:
    """The offsets along z and y of the rows within a radius, nearest first, and their squared distances."""
    planes, rows = int(radius // z_step), int(radius // y_step)
    shifts = np.mgrid[-planes : planes + 1, -rows : rows + 1].reshape(2, -1).T
    squares = ((shifts * (z_step, y_step)) ** 2).sum(axis=1)
    order = np.argsort(squares, kind="stable")[: np.count_nonzero(squares <= radius**2)]
    return np.ascontiguousarray(shifts[order]), squares[order].astype(np.float32)


@kernel
def _peel(crew: Crew, words: Array, out: Array, counts: Array) -> None:
    depth, height, count = words.shape
    one, last = np.uint64(1), np.uint64(63)
    for row in items(crew, depth * height):
        z, y, total = row // height, row % height, 0
        for w in range(count):
            word = words[z, y, w]
            if word and z > 0 and z < depth - 1 and y > 0 and y < height - 1:
                before = words[z, y, w - 1] >> last if w else np.uint64(0)
                after = words[z, y, w + 1] << last if w + 1 < count else np.uint64(0)
                across = words[z - 1, y, w] & words[z + 1, y, w] & words[z, y - 1, w] & words[z, y + 1, w]
                word &= ~(across & (word << one | before) & (word >> one | after))
            out[z, y, w] = word
            total += count_bits(word)
        counts[row + 1] = total


def _steps_to_bit(words: Array, z: Any, y: Any, w: Any, bit: Any) -> Any:
    """How far along a row the nearest set bit is from one voxel; 64 if it is at least that."""
    k, j, at, rest = np.uint64(z), np.uint64(y), np.uint64(bit), np.uint64(63 - bit)
    word = words[k, j, np.uint64(w)]
    before = words[k, j, np.uint64(w - 1)] if w else np.uint64(0)
    after = words[k, j, np.uint64(w + 1)] if w + 1 < words.shape[2] else np.uint64(0)
    left, right = word << rest | before >> at >> np.uint64(1), word >> at | after << rest << np.uint64(1)
    return min(np.int64(leading_zeros(left)) if left else 64, np.int64(lowest_bit(right)) if right else 64)


@kernel
def _search_rows(
    crew: Crew,
    own: Array,
    offsets: Array,
    other: Array,
    shifts: Array,
    squares: Array,
    step: Any,
    limit: Any,
    out: Array,
) -> None:
    depth, height, count = own.shape
    for row in items(crew, depth * height):
        z, y, at = row // height, row % height, offsets[row]
        for w in range(count if at < offsets[row + 1] else 0):
            word = own[z, y, w]
            while word:
                bit, best = np.int64(lowest_bit(word)), np.float32(np.inf)
                for n in range(squares.size):
                    if squares[n] >= best:
                        break
                    k, j = z + shifts[n, 0], y + shifts[n, 1]
                    if k >= 0 and k < depth and j >= 0 and j < height:
                        along = np.float32(np.int32(_steps_to_bit(other, k, j, w, bit))) * step
                        best = min(best, squares[n] + along * along)
                out[at] = np.float32(math.sqrt(best)) if best <= limit else np.float32(np.inf)
                word, at = word & (word - np.uint64(1)), at + 1


@kernel
def _read_field(crew: Crew, words: Array, offsets: Array, field: Array, out: Array) -> None:
    for row in items(crew, words.shape[0]):
        at = offsets[row]
        for w in range(words.shape[1]):
            word = words[row, w]
            while word:
                out[at] = field[row, w * 64 + lowest_bit(word)]
                word, at = word & (word - np.uint64(1)), at + 1
