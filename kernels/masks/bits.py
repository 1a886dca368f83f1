"""Binary masks at one bit a voxel: 64 voxels of a row are tested or moved in one step."""

import operator
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from ..backend.device import as_volume, device_of, row_parts, to_host
from ..backend.vocabulary import Array, Crew, bits_above, items, kernel, lanes, leading_zeros, lowest_bit, share, sync
from .regions import Regions, enclose

_SHORT_ROW = 32
_STRETCH = 1024


@dataclass(frozen=True)
class Bits:
    """A mask whose voxel x is bit x % 64 of word x // 64 in its row. Bits past the row's end are clear."""

    words: Array
    width: int

    @staticmethod
    def above(array: Array, threshold: float) -> "Bits":
        device, source = as_volume(array, ("uint8", "int16", "uint16", "float32"), "float32")
        depth, height, width = source.shape
        bits = Bits(device.xp.empty((depth, height, -(-width // 64)), np.uint64), width)
        parts = row_parts(device, width)
        teams = device.teams(depth * height * parts)
        device.launch(_pack, teams, source.reshape(-1, width), np.float32(threshold), parts, bits.rows)
        return bits

    @staticmethod
    def of(mask: Array) -> "Bits":
        """The non-zero voxels of an array."""
        mask = device_of(mask).xp.asarray(mask)
        return Bits.above(mask if mask.dtype.kind in "bu" else mask != 0, 0)

    @staticmethod
    def union(masks: "list[Bits]") -> "Bits":
        return Bits(reduce(operator.or_, (mask.words for mask in masks)), masks[0].width)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.words.shape[0], self.words.shape[1], self.width

    @property
    def rows(self) -> Array:
        return self.words.reshape(-1, self.words.shape[2])

    def on_host(self) -> "Bits":
        return Bits(to_host(self.words), self.width)

    def unpack(self) -> Array:
        device = device_of(self.words)
        out = device.xp.empty((len(self.rows), self.width), np.uint8)
        device.launch(_unpack, device.teams(len(out)), self.rows, out)
        return out.view(np.bool_).reshape(self.shape)

    def unpack_into(self, shape: tuple[int, ...], box: tuple[slice, ...]) -> Array:
        """Undo `crop`: a boolean volume that is clear outside the box."""
        if self.shape == shape:
            return self.unpack()
        out = device_of(self.words).xp.zeros(shape, np.bool_)
        out[box] = self.unpack()
        return out

    def count(self) -> int:
        return int(np.bitwise_count(to_host(self.words)).sum())

    def any(self) -> bool:
        return bool(self.words.max())

    def box(self, margin: Any = 0) -> tuple[slice, ...] | None:
        """The slices around the set bits, widened by `margin` voxels as far as the volume goes. None if empty."""
        device = device_of(self.words)
        tables = Regions.tables(device, 1)
        device.launch(_enclose_rows, device.teams(len(self.rows)), self.words, tables[1])
        regions = Regions.from_tables(*tables)
        if regions.stops[1, 0] < 0:
            return None
        starts, stops = np.maximum(regions.starts[1] - margin, 0), np.minimum(regions.stops[1] + margin, self.shape)
        return tuple(map(slice, starts.tolist(), stops.tolist()))

    def crop(self, box: tuple[slice, ...]) -> "Bits":
        start, width = box[2].start, box[2].stop - box[2].start
        words = self.words[box[0], box[1], start // 64 :]
        count, shift = -(-width // 64), start % 64
        out = words[:, :, :count] >> np.uint64(shift)
        if shift:
            following = words[:, :, 1 : count + 1]
            out[:, :, : following.shape[2]] |= following << np.uint64(64 - shift)
        return Bits(device_of(out).xp.ascontiguousarray(out), width)._trimmed()

    def wider_axes(self) -> list[int] | None:
        """If rows are so short as to be mostly padding, the axis order with the longest last. It is its own inverse."""
        depth, height, width = self.shape
        if width >= min(_SHORT_ROW, max(depth, height)):
            return None
        return [2, 1, 0] if depth > height else [0, 2, 1]

    def transposed(self, axes: list[int]) -> "Bits":
        return Bits.of(self.unpack().transpose(axes))

    def voxels(self) -> Array:
        """On the host, the indices of the set bits in C order, one a row."""
        words = to_host(self.words)
        used = np.flatnonzero(words)
        word, bit = np.nonzero(np.unpackbits(words.reshape(-1, 1)[used].view(np.uint8), axis=1, bitorder="little"))
        z, y, w = np.unravel_index(used[word], words.shape)
        return np.column_stack([z, y, w * 64 + bit])

    def __invert__(self) -> "Bits":
        return Bits(~self.words, self.width)._trimmed()

    def dilate(self, reach: Array) -> "Bits":
        """Dilate by a shape given as rows of (z offset, y offset, half width along x below 64).

        The widest rows are gathered first, so each widening along x serves all that are there by then.
        """
        device, (depth, _, count) = device_of(self.words), self.words.shape
        xp, parts = device.xp, row_parts(device, self.width)
        planes, out = self.words.reshape(depth, -1), xp.zeros(self.rows.shape, np.uint64)
        for width, narrower in pairwise([*np.unique(reach[:, 2])[::-1].tolist(), 0]):
            shifts = xp.asarray(np.ascontiguousarray(reach[reach[:, 2] == width, :2] * (1, count)))
            teams = device.teams(depth * -(-planes.shape[1] // _STRETCH))
            device.launch(_add_shifted, teams, planes, shifts, out.reshape(planes.shape))
            if width:
                narrow, out = out, xp.empty_like(out)
                device.launch(_widen, device.teams(len(out) * parts), narrow, width - narrower, parts, out)
        return Bits(out.reshape(self.words.shape), self.width)._trimmed()

    def _trimmed(self) -> "Bits":
        if self.width % 64:
            self.words[:, :, -1] &= np.uint64((1 << self.width % 64) - 1)
        return self


@kernel
def _pack(crew: Crew, source: Array, threshold: Any, parts: int, words: Array) -> None:
    whole, span = source.shape[1] // 64, words.shape[1] // parts
    for item in items(crew, words.shape[0] * parts):
        row, first = (item, 0) if parts == 1 else (item // parts, item % parts * span)
        values = source[row]
        for w in range(first, min(first + span, whole)):
            words[row, w] = bits_above(values, w * 64, threshold)
        if whole < first + span:
            rest, word = values[whole * 64 :], np.uint64(0)
            for bit in range(rest.size):
                word |= np.uint64(np.float32(rest[np.uint64(bit)]) > threshold) << np.uint64(bit)
            words[row, whole] = word


@kernel
def _unpack(crew: Crew, words: Array, out: Array) -> None:
    for row in share(crew, out.shape[0]):
        for w in range(words.shape[1]):
            word, part = words[row, w], out[row][w * 64 : w * 64 + 64]
            for bit in lanes(part.size):
                part[bit] = word >> np.uint64(bit) & np.uint64(1)


@kernel
def _enclose_rows(crew: Crew, words: Array, bounds: Array) -> None:
    depth, height, count = words.shape
    for task in items(crew, depth * height):
        z, y = task // height, task % height
        start, stop = count * 64, 0
        for w in range(count):
            word = words[z, y, w]
            if word:
                start, stop = min(start, w * 64 + lowest_bit(word)), w * 64 + 64 - leading_zeros(word)
        if stop:
            enclose(bounds, 1, z, y, start, stop)


@kernel
def _add_shifted(crew: Crew, planes: Array, shifts: Array, out: Array) -> None:
    """Include a copy of the mask for each shift, in planes and in words. A task is a stretch of one plane."""
    depth, size = planes.shape
    stretches = (size + _STRETCH - 1) // _STRETCH
    for task in share(crew, depth * stretches):
        z, start = task // stretches, task % stretches * _STRETCH
        for n in range(shifts.shape[0]):
            k, shift = z + shifts[n, 0], shifts[n, 1]
            low, high = max(start, -shift), min(start + _STRETCH, size, size - shift)
            if k >= 0 and k < depth and low < high:
                source, target = planes[k][low + shift : high + shift], out[z][low:high]
                for w in lanes(high - low):
                    target[w] |= source[w]
            sync()


@kernel
def _widen(crew: Crew, rows: Array, steps: int, parts: int, out: Array) -> None:
    count = rows.shape[1]
    span = count // parts
    for item in items(crew, rows.shape[0] * parts):
        row, first = (item, 0) if parts == 1 else (item // parts, item % parts * span)
        before = rows[row, first - 1] if first else np.uint64(0)
        for w in range(first, first + span):
            word = wide = rows[row, np.uint64(w)]
            after = rows[row, np.uint64(w + 1)] if w + 1 < count else np.uint64(0)
            for step in range(1, steps + 1):
                near, far = np.uint64(step), np.uint64(64 - step)
                wide |= word << near | word >> near | before >> far | after << far
            out[row, np.uint64(w)], before = wide, word
