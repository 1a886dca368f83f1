"""Piecewise-linear HU maps, and histograms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend.device import as_volume, to_host
from ..backend.vocabulary import Array, Crew, kernel, lanes, share, tally, team
from ..masks.bits import Bits

IMAGE_TYPES = ("uint8", "int16", "uint16", "float32")
Knots = Sequence[tuple[float, float]]

HISTOGRAM_START = -32768
HISTOGRAM_BINS = 65536
FUSED_KNOTS = 4
"""A map of up to this many knots is applied while sampling. A longer one takes a pass of its own."""
_GPU_HISTOGRAMS = 32


def _check(knots: Knots) -> None:
    if len(knots) < 2 or not np.all(np.diff([hu for hu, _ in knots]) > 0):
        raise ValueError(f"a map takes two or more knots in ascending order of HU, got {knots}")


def is_fused(knots: Knots | None) -> bool:
    return knots is None or len(knots) <= FUSED_KNOTS


def ramps(knots: Knots | None) -> tuple[Any, ...]:
    """A map as a base value and three clipped ramps (low, high, origin, gain), which need no branch."""
    if knots is None:
        terms = [0.0, -np.inf, np.inf, 0.0, 1.0]
    else:
        _check(knots)
        terms = [knots[0][1]]
        for n in range(1, len(knots)):
            (low, start), (high, end) = knots[n - 1], knots[n]
            terms += [low, high, low, (end - start) / (high - low)]
    return tuple(np.array(terms + [0] * (4 * FUSED_KNOTS - 3 - len(terms)), np.float32))


def _ramp(value: Any, low: Any, high: Any, origin: Any, gain: Any) -> Any:
    value = low if value < low else value
    value = high if value > high else value
    return (value - origin) * gain


def apply_ramps(value: Any, r: Any) -> Any:
    first = _ramp(value, r[1], r[2], r[3], r[4])
    return r[0] + first + _ramp(value, r[5], r[6], r[7], r[8]) + _ramp(value, r[9], r[10], r[11], r[12])


@kernel
def _map_rows(crew: Crew, source: Array, curve: Any, out: Array) -> None:
    for row in share(crew, out.shape[0]):
        for x in lanes(out.shape[1]):
            out[row, x] = apply_ramps(np.float32(source[row, x]), curve)


@kernel
def _map_rows_by_search(crew: Crew, source: Array, table: Array, out: Array) -> None:
    """`table` has a row for each knot: its HU, its value, and the gain from there to the next."""
    for row in share(crew, out.shape[0]):
        for x in lanes(out.shape[1]):
            value, at, left = np.float32(source[row, x]), np.uint64(0), np.uint64(table.shape[0])
            value = table[0, 0] if value < table[0, 0] else value
            value = table[table.shape[0] - 1, 0] if value > table[table.shape[0] - 1, 0] else value
            while left > np.uint64(1):
                half = left >> np.uint64(1)
                at = at + half if table[at + half, 0] <= value else at
                left -= half
            out[row, x] = table[at, 1] + (value - table[at, 0]) * table[at, 2]


def map_intensity(array: Array, knots: Knots) -> Array:
    """Map an image's values through a piecewise-linear function, which is constant beyond its ends.

    Args:
        array: A 3-D image, in HU or any other unit.
        knots: Two or more (HU, value) pairs, in ascending order of HU.

    Returns:
        A float32 image of the same shape.

    >>> ct = np.array([[[-1000, 0, 128, 900]]], np.int16)
    >>> map_intensity(ct, [(-256, 0), (256, 1)]).ravel().tolist()
    [0.0, 0.5, 0.75, 1.0]
    """
    device, source = as_volume(array, IMAGE_TYPES, "float32")
    rows = source.reshape(-1, source.shape[2])
    out = device.xp.empty(rows.shape, np.float32)
    if is_fused(knots):
        device.launch(_map_rows, device.teams(len(rows)), rows, ramps(knots), out)
    else:
        _check(knots)
        hu, values = np.transpose(knots)
        table = np.column_stack([hu, values, [*np.diff(values) / np.diff(hu), 0]]).astype(np.float32)
        device.launch(_map_rows_by_search, device.teams(len(rows)), rows, device.xp.asarray(table), out)
    return out.reshape(source.shape)


@kernel
def _count_values(crew: Crew, source: Array, is_int16: bool, words: Array, copies: Array) -> None:
    counts = copies[team(crew) % copies.shape[0]]
    for row in share(crew, words.shape[0]):
        for w in range(words.shape[1]):
            word, part = words[row, w], source[row][w * 64 : w * 64 + 64]
            for bit in lanes(part.size if word else 0):
                value = part[bit]
                if word >> np.uint64(bit) & np.uint64(1) and value == value:
                    tally(counts, np.uint64((np.int64(value) if is_int16 else _to_int16(value)) - HISTOGRAM_START))


def _to_int16(value: Any) -> Any:
    clipped = min(max(np.float32(value), np.float32(-32768)), np.float32(32767))
    return np.int64(math.floor(clipped + np.float32(0.5)))


def histogram(array: Array, mask: Array | Bits | None = None) -> Array:
    """Count an image's voxels in one bin for each int16 value. Values are rounded and clipped; NaN is not counted.

    Args:
        array: A 3-D image, in HU or any other unit.
        mask: Count only the voxels where this array, of the same shape, is not zero.

    Returns:
        65,536 counts. Bin 0 is for -32768.

    >>> counts = histogram(np.array([[[-1000, 40, 40]]], np.int16))
    >>> int(counts[32768 + 40]), int(counts.sum())
    (2, 3)
    """
    device, source = as_volume(array, IMAGE_TYPES, "float32")
    bits = mask if isinstance(mask, Bits) else Bits.of(device.xp.ones(source.shape, np.uint8) if mask is None else mask)
    if bits.shape != source.shape:
        raise ValueError(f"the mask's shape {bits.shape} is not the volume's {source.shape}")
    teams = device.teams(len(bits.rows))
    copies = device.xp.zeros((_GPU_HISTOGRAMS if device.is_gpu else teams, HISTOGRAM_BINS), np.int64)
    device.launch(
        _count_values, teams, source.reshape(-1, source.shape[2]), source.dtype == np.int16, bits.rows, copies
    )
    return copies.sum(axis=0)


def occupied(counts: Array) -> tuple[int, Array]:
    """The lowest value in a histogram, and on the host its counts from there to the highest."""
    counts = to_host(counts)
    used = np.flatnonzero(counts)
    return (int(used[0]) + HISTOGRAM_START, counts[used[0] : used[-1] + 1]) if used.size else (0, counts[:0])
