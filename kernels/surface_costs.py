"""Estimate, on a sample of a liver, what each of many resection surfaces would cost."""

from typing import Any, NamedTuple

import numpy as np

from .backend.device import get_device
from .backend.vocabulary import Array, Crew, cpu_kernel, lanes
from .height_fields import height_at
from .resampling.sampling import project

SOFT_MM = 3.5
"""A sample goes from kept to removed between this far above a surface and this far under it."""
_TRUNK_GAP_MM = 1.0


class Sample(NamedTuple):
    """Points of a liver and its vessels. The counts of `parents` and `ml` say how many there are of each kind."""

    points: Array
    """3 × n, float32: the nodes of the vessel trees, then the liver's points, then points that must not be removed."""
    parents: Array
    """For each node, an earlier node, or -1."""
    owners: Array
    """2 × the liver's points: the node that feeds each and the one that drains it, or -1."""
    ml: Array
    """The volume that each of the liver's points stands for."""
    area_costs: Array
    """The cost in mL of cutting a square centimetre at each."""


def surface_costs(sample: Sample, frames: Array, halves: Array, powers: Array) -> tuple[Array, Array]:
    """For n patches, given as in `height_fields` with a 3×4 matrix from a point into each one's frame.

    Returns n rows of: the mL removed, the mL removed or disconnected, the cost of the area cut, and the number of
    protected points removed. Also returns how much of each of the liver's points the last patch loses, from 0 to 1.
    """
    matrices = frames / np.column_stack([halves, np.ones(len(halves))])[..., None]
    tables = (np.ascontiguousarray(t.reshape(len(frames), -1), np.float32) for t in (matrices, 1 / halves, powers))
    out, lost = np.zeros((len(frames), 4)), np.zeros(len(sample.ml), np.float32)
    work = np.zeros(sample.points.shape[1], np.float32), np.zeros(len(sample.parents) + 1, np.float32)
    get_device("cpu").launch(_costs, 1, *sample, *tables, *work, lost, out)
    return out, lost


def _depths(points: Array, matrix: Array, scales: Array, powers: Array, out: Array) -> None:
    """About how far each point is under a patch, along its normal."""
    one, xs, ys, zs = np.float32(1), points[0], points[1], points[2]
    for n in lanes(out.size):
        u, v, z = project(matrix, xs[n], ys[n], zs[n])
        height, p, q = height_at(powers, u, v)
        p, q = p * scales[0], q * scales[1]
        depth = (height - z) / np.sqrt(one + p * p + q * q)
        out[n] = depth if (abs(u) <= one) & (abs(v) <= one) else np.float32(-1000)


@cpu_kernel
def _costs(
    crew: Crew,
    points: Array,
    parents: Array,
    owners: Array,
    ml: Array,
    area_costs: Array,
    matrices: Array,
    scales: Array,
    powers: Array,
    depths: Array,
    severed: Array,
    lost: Array,
    out: Any,
) -> None:
    """`severed` is by node number plus one, so that -1 is never severed."""
    one, nodes = np.float32(1), parents.size
    for k in range(len(out)):
        _depths(points, matrices[k], scales[k], powers[k], depths)
        for n in lanes(nodes):
            severed[n + np.uint64(1)] = one if depths[n] > 0 else severed[np.uint64(parents[n] + 1)]
        removed_ml = lost_ml = area = 0.0
        own = depths[nodes:]
        for n in lanes(ml.size):
            t = min(max(own[n] * np.float32(1 / SOFT_MM), -one), one)
            removed = np.float32(0.5) + t * (np.float32(0.75) - np.float32(0.25) * t * t)
            lost[n] = max(removed, severed[np.uint64(owners[0, n] + 1)], severed[np.uint64(owners[1, n] + 1)])
            removed_ml, lost_ml = removed_ml + removed * ml[n], lost_ml + lost[n] * ml[n]
            area += (one - t * t) * ml[n] * area_costs[n]
        out[k, 0], out[k, 1], out[k, 2] = removed_ml, lost_ml, area * 7.5 / SOFT_MM
        for n in range(ml.size, own.size):
            out[k, 3] += own[n] > -_TRUNK_GAP_MM
