"""Find the stumps (free ends) of a vessel tree's pieces, and what each points at. Lengths are millimetres.

Direction and radius come from the moments of a piece's voxels within a ball. The skeleton only says where to look,
because it stops short of a break and has too few points on thick slices.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from ..backend.vocabulary import Array
from ..masks.components import Components
from .probes import moments, nearest

_SCALES = np.array([4.0, 6.0, 9.0, 13.0])
"""The radii of the balls in which a piece is measured. Thin vessels bend within a large one, and thick ones fill a
small one.
"""
_ELONGATED = 1.6
"""To count as a tube, a piece within the ball must be this many times as long as it is wide."""
_PLAINLY_ELONGATED = 2.0
_OFF_CENTRE = 0.6
"""An end is at least this many standard deviations along the tube from its middle."""
_WALL_MM = 0.5
"""A voxel this far outside a tube's radius is still part of its wall."""
_AGREEMENT = np.cos(np.radians(25))
_STUB_MM = 1.0
"""To count as a stub, a voxel must be this far from the middle of its piece within the ball."""
_LOOK_AHEAD = np.array([0.3, 0.6, 0.9])
"""Where another piece is looked for, as shares of the distance searched."""


@dataclass(frozen=True)
class Table:
    """A dataclass of arrays with one row for each entry. Indexing it selects rows of them all."""

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass(frozen=True)
class Views(Table):
    """The shape of a piece within a ball around one of its voxels. Each voxel has a row for each of `_SCALES`."""

    voxel: Array
    owner: Array
    middle: Array
    covariance: Array
    volume: Array
    axis: Array
    """Its longest direction, pointing from the middle towards the voxel."""
    length: Array
    radius: Array
    width: Array
    is_tube: Array
    is_end: Array

    @staticmethod
    def of(components: Components, spacing: Array, voxels: Array, owners: Array) -> "Views":
        scales = np.tile(_SCALES, len(voxels))
        voxels, owners = voxels.repeat(len(_SCALES), axis=0), owners.repeat(len(_SCALES))
        counts, middle, covariance = moments(components, spacing, voxels, owners, scales)
        variances, axes = np.linalg.eigh(covariance)
        along, volume = dot(voxels * spacing - middle, axes[:, :, 2]), counts * spacing.prod()
        axis = axes[:, :, 2] * np.where(along < 0, -1, 1)[:, None]
        length, radius = _as_cylinder(axis, covariance, volume, spacing)
        width = np.maximum(4 * np.sqrt(np.abs(variances[:, 1])), 2 * radius)
        is_tube = (length >= _ELONGATED * width) & (length > 1.5 * thickness(axis, spacing))
        is_end = is_tube & (np.abs(along) >= _OFF_CENTRE * length / np.sqrt(12))
        return Views(voxels, owners, middle, covariance, volume, axis, length, radius, width, is_tube, is_end)

    def with_stubs(self, spacing: Array) -> "Views":
        """Also count stubs as ends: short bits that jut out of something thicker. They point the way that they jut."""
        outward = self.voxel * spacing - self.middle
        is_stub = ~self.is_end & (norm(outward) >= _STUB_MM) & ~_at_any_scale(self._in_plain_tube(spacing))
        axis = np.where(is_stub[:, None], unit(outward), self.axis)
        length, radius = _as_cylinder(axis, self.covariance, self.volume, spacing)
        is_end = (self.is_end | is_stub) & ~self._is_overruled(spacing) & ~self._is_oval(spacing)
        return replace(self, axis=axis, length=length, radius=radius, is_end=is_end)

    def can_be_joined(self, spacing: Array) -> Array:
        """Which views a stump may be linked to: ends, and unless the voxel is clearly an end, one view of a side."""
        is_tube = self.is_tube.reshape(-1, len(_SCALES))
        chosen = np.where(is_tube.any(axis=1), (is_tube * _SCALES).argmax(axis=1), 1)
        is_plain_end = self.is_end & (self.length >= _PLAINLY_ELONGATED * 2 * self.radius)
        is_side = (np.arange(len(_SCALES)) == chosen[:, None]).ravel() & ~_at_any_scale(is_plain_end)
        return np.where(self.is_end, ~self._is_overruled(spacing), is_side) & ~self._is_oval(spacing)

    def _in_plain_tube(self, spacing: Array) -> Array:
        position = self.voxel * spacing
        off_axis = position - self.on_axis(position)
        wall = np.maximum(_WALL_MM, thickness(unit(off_axis), spacing) / 2)
        return (self.is_end | (self.length >= _PLAINLY_ELONGATED * self.width)) & (norm(off_axis) <= self.radius + wall)

    def _is_overruled(self, spacing: Array) -> Array:
        """Whether a view disagrees with a wider one that clearly shows a tube.

        Thick slices cut a slanting tube into flat ovals, which up close look like ends that point another way.
        """
        count = len(_SCALES)
        axes, is_end = self.axis.reshape(-1, count, 3), self.is_end.reshape(-1, count)
        differs = np.abs(dot(axes[:, :, None], axes[:, None])) < _AGREEMENT
        differs |= is_end[:, :, None] & ~is_end[:, None]
        is_witness = self._in_plain_tube(spacing).reshape(-1, 1, count) & (_SCALES[:, None] < _SCALES)
        return (differs & is_witness).any(axis=2).ravel()

    def _is_oval(self, spacing: Array) -> Array:
        """Whether the whole piece is a flat oval in one thick slice, so that its direction is unknown."""
        widest = self[len(_SCALES) - 1 :: len(_SCALES)]
        return (widest.is_flat(spacing) & (widest.length < _PLAINLY_ELONGATED * widest.width)).repeat(len(_SCALES))

    def is_flat(self, spacing: Array) -> Array:
        """Whether all that is seen lies in one slice, which is much thicker than a pixel."""
        thick = spacing.argmax()
        return (self.covariance[:, thick, thick] == 0) & (spacing[thick] > 2 * spacing.min())

    def on_axis(self, points: Array) -> Array:
        return self.middle + self.axis * dot(points - self.middle, self.axis)[:, None]


@dataclass(frozen=True)
class Meetings(Table):
    """Stumps, each with a piece that lies ahead of it. One gap appears in several rows, at different scales."""

    stump: Views
    other: Views
    tip: Array
    """The stump's foremost voxel."""
    near: Array
    """The stump's voxel nearest to the other piece."""
    far: Array
    """The other piece's voxel nearest to that."""


def meetings(components: Components, spacing: Array, seeds: Array, reach: float) -> Meetings:
    """Find the stumps at `seeds`, the ends of the skeleton, and the pieces up to `reach` ahead of them."""

    def closest(points: Array, owners: Array, distance: Any, faces: bool = False) -> tuple[Array, Array]:
        return nearest(components, spacing, points / spacing, owners, distance, faces)

    owners = closest(seeds * spacing, np.zeros(len(seeds)), spacing.min() / 2)[1]
    stumps = Views.of(components, spacing, seeds, owners).with_stubs(spacing)
    stumps = stumps[stumps.is_end]
    beyond = stumps.radius + 2 + thickness(stumps.axis, spacing)  # a skeleton stops about a radius short
    outside = stumps.on_axis(stumps.voxel * spacing) + stumps.axis * beyond[:, None]
    tips = closest(outside, stumps.owner, norm(outside - stumps.voxel * spacing) + 1)[0]

    rows = np.arange(len(tips)).repeat(len(_LOOK_AHEAD))
    ahead = np.resize(_LOOK_AHEAD, len(rows)) * (reach + thickness(stumps.axis, spacing)[rows])
    probes = stumps.on_axis(tips * spacing)[rows] + stumps.axis[rows] * ahead[:, None]
    hits, others = closest(probes, -stumps.owner[rows], stumps.radius[rows] + ahead / 2 + spacing.max() / 2)
    is_new = np.concatenate([[True], (np.diff(rows) > 0) | np.diff(hits, axis=0).any(axis=1)])[: len(rows)]
    rows, hits, others = (part[is_new & (others > 0)] for part in (rows, hits, others))

    near, far, bound = tips[rows], hits, norm((hits - tips[rows]) * spacing) + 1
    for _ in range(2):
        near = closest(far * spacing, stumps.owner[rows], bound, faces=True)[0]
        far = closest(near * spacing, others, bound, faces=True)[0]

    _, first, same = np.unique(np.ravel_multi_index(hits.T, components.shape), return_index=True, return_inverse=True)
    views = Views.of(components, spacing, hits[first], others[first])
    met, scale = np.nonzero(views.can_be_joined(spacing).reshape(-1, len(_SCALES))[same])
    return Meetings(stumps[rows[met]], views[same[met] * len(_SCALES) + scale], tips[rows[met]], near[met], far[met])


def _as_cylinder(axis: Array, covariance: Array, volume: Array, spacing: Array) -> tuple[Array, Array]:
    """The length and radius of a cylinder with this volume, and this spread along its axis."""
    variance = np.einsum("ni,nij,nj->n", axis, covariance, axis)
    length = np.sqrt(12 * np.abs(variance) + thickness(axis, spacing) ** 2)
    return length, np.sqrt(volume / (np.pi * length))


def _at_any_scale(holds: Array) -> Array:
    return holds.reshape(-1, len(_SCALES)).any(axis=1).repeat(len(_SCALES))


def dot(a: Array, b: Array) -> Array:
    return np.einsum("...i,...i->...", a, b)


def norm(vectors: Array) -> Array:
    return np.sqrt(dot(vectors, vectors))


def unit(vectors: Array) -> Array:
    return vectors / np.maximum(norm(vectors), 1e-9)[..., None]


def thickness(directions: Array, spacing: Array) -> Array:
    """A voxel's size along each unit vector."""
    return norm(directions * spacing)
