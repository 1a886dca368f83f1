"""Draw the tubes that join the pieces of a vessel tree, each in a small box on the host."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import cast

import numpy as np

from ..backend.vocabulary import Array
from .pairing import MAX_GAP_MM, Pairings, measure_gaps
from .stumps import norm, unit

MIN_INSIDE = 0.95
MAX_ADDED_SHARE = 0.2
LEAST_LIMIT_MM3 = 24.0
LINKED = -1
"""In the map of pieces, a voxel that a link added."""

_CUBE = np.ones((3, 3, 3), bool)
_AROUND = np.array(list(product((-1, 0, 1), repeat=3)))
_MOST_CONTACTS = 2000


class Refused(Exception):
    """Why a tube may not be drawn."""


class _TooThick(Refused):
    """A thinner tube might still fit."""

    pass


@dataclass(frozen=True)
class Tube:
    voxels: Array
    """The indices of the voxels that it adds, one a row. They are connected."""
    radius: float
    gap: float
    """The least distance between the surfaces that it touches."""


def volume_limit(radius: float, spacing: Array) -> float:
    """The most mm³ that one link may add: the widest gap plus its ragged edges, filled at the vessel's width."""
    return max(LEAST_LIMIT_MM3, float(np.pi * (radius + spacing.min() / 2) ** 2 * (MAX_GAP_MM + spacing.max())))


@dataclass
class Canvas:
    """The numbered pieces of a vessel, into which links are drawn one after another."""

    pieces: Array
    """The number of each voxel's piece, on the vessel's device. Tubes are drawn into it."""
    spacing: Array
    inside: Array | None
    avoid: Array | None
    budget: float
    """The mm³ that may still be added."""

    def draw(self, pairing: Pairings) -> Tube:
        """Add a tube as thick as the thinner vessel or, if there is no room for that, a thinner one."""
        radius = float(pairing.radii.min())
        reach = radius / self.spacing + 2
        ends = np.concatenate([pairing.points / self.spacing, pairing.voxels])
        low, high = np.floor(ends.min(axis=0) - reach).astype(int), np.ceil(ends.max(axis=0) + reach).astype(int)
        pieces = _window(self.pieces, low, high)
        distance = _distance_to_segment(pieces.shape, pairing.points - low * self.spacing, self.spacing)
        distance[tuple(_line(pairing.voxels - low).T)] = 0
        distance[~_within(self.pieces.shape, low, high)] = np.inf
        limit = min(volume_limit(radius, self.spacing), self.budget)

        def fit(tried: float) -> Tube:
            voxels, gap = self._fit((distance <= tried) & (pieces <= 0), pieces, pairing, low, limit)
            self.budget -= len(voxels) * self.spacing.prod()
            self.pieces[tuple(voxels.T)] = LINKED
            return Tube(voxels, tried, gap)

        for tried in (radius, radius / 2):
            with suppress(_TooThick):
                return fit(tried)
        return fit(0.0)

    def _fit(self, tube: Array, pieces: Array, pairing: Pairings, low: Array, limit: float) -> tuple[Array, float]:
        voxels, contacts = _joining_part(tube, pieces, pairing.pieces)
        at, high = tuple(voxels.T), low + pieces.shape
        if self.avoid is not None and _window(self.avoid, low, high)[at].any():
            raise Refused("it would cross a structure to avoid")
        if self.inside is not None and np.count_nonzero(_window(self.inside, low, high)[at]) < MIN_INSIDE * len(voxels):
            raise Refused("it would leave the organ")
        touched = pieces[tuple(contacts.T)]
        sides = [contacts[touched == piece] for piece in pairing.pieces]
        if sum(map(len, sides)) < len(contacts):
            raise _TooThick(f"it would touch {'another link' if (touched == LINKED).any() else 'a third piece'}")
        if len(voxels) * self.spacing.prod() > limit or max(map(len, sides)) > _MOST_CONTACTS:
            raise _TooThick("it would add too much volume")
        gaps, is_too_wide = measure_gaps(sides[0][:, None] - sides[1], self.spacing)
        if is_too_wide.all():
            raise Refused("the gap is too wide")
        return voxels + low, float(gaps[~is_too_wide].min())


def _window(array: Array, low: Array, high: Array) -> Array:
    """A box of an array on the host, with zeros where it reaches outside."""
    out = np.zeros(high - low, array.dtype)
    start, stop = np.maximum(low, 0), np.minimum(high, array.shape)
    out[tuple(map(slice, start - low, stop - low))] = array[tuple(map(slice, start.tolist(), stop.tolist()))]
    return out


def _within(shape: tuple[int, ...], low: Array, high: Array) -> Array:
    return _window(np.broadcast_to(True, shape), low, high)


def _distance_to_segment(shape: tuple[int, ...], ends: Array, spacing: Array) -> Array:
    offsets, chord = np.moveaxis(np.indices(shape), 0, -1) * spacing - ends[0], ends[1] - ends[0]
    along = np.clip(offsets @ unit(chord), 0, norm(chord))
    return norm(offsets - along[..., None] * unit(chord))


def _line(ends: Array) -> Array:
    """A chain of neighbouring voxels from one to another."""
    steps = np.abs(ends[1] - ends[0]).max()
    return np.rint(ends[0] + np.arange(steps + 1)[:, None] / steps * (ends[1] - ends[0])).astype(int)


def _joining_part(tube: Array, pieces: Array, wanted: Array) -> tuple[Array, Array]:
    """The largest connected part of a tube that touches both pieces, and every occupied voxel that it touches."""
    from scipy import ndimage

    parts = cast(tuple[Array, int], ndimage.label(tube, _CUBE))[0].ravel()
    around, sizes = _AROUND @ np.divide(pieces.strides, pieces.itemsize).astype(int), np.bincount(parts)[1:]
    for part in np.argsort(-sizes, kind="stable") + 1:
        voxels, is_near = np.flatnonzero(parts == part), np.zeros(pieces.size, bool)
        is_near[voxels[:, None] + around] = True
        contacts = np.flatnonzero(is_near & (pieces.ravel() != 0))
        if {*wanted.tolist()} <= {*pieces.ravel()[contacts].tolist()}:
            return np.transpose(np.unravel_index(voxels, tube.shape)), np.transpose(
                np.unravel_index(contacts, tube.shape)
            )
    raise Refused("a third piece lies in between")
