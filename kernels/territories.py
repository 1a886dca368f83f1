"""Vascular territories: the nearest vessel voxel to every voxel, and passing values along a tree.

A tree is an array of parents. Every parent comes before its children, and a root's parent is -1.
"""

from typing import Any

import numpy as np

from .backend.device import get_device
from .backend.vocabulary import Array, Crew, cpu_kernel, items, lowest_bit, team
from .masks.bits import Bits


def nearest_sites(sites: Array, wanted: Array, spacing: Array) -> Array:
    """For each voxel of the mask `wanted`, the row of `sites` (voxel indices) that is nearest, as an int32 map.

    It is exact where the axes are perpendicular. Its values outside `wanted` mean nothing.
    """
    device, shape, owners = get_device("cpu"), wanted.shape, np.full(wanted.shape, -1, np.int32)
    owners[tuple(sites.T)] = np.arange(len(sites))
    strides = (shape[1] * shape[2], shape[2], 1)
    for axes in ((1, 2, 0), (0, 2, 1), (0, 1, 2)):
        teams = device.teams(shape[axes[0]])
        lines = wanted.any(axis=2) if axes[2] == 2 else np.ones((shape[axes[0]], shape[axes[1]]), bool)
        layout = (*(strides[axis] for axis in axes), shape[axes[2]])
        steps = tuple(float(spacing[axis] / spacing[axes[2]]) for axis in axes[:2])
        places = np.ascontiguousarray(sites[:, axes[:2]] * steps)
        work = np.empty((teams, 4, shape[axes[2]] + 1))
        device.launch(_along_lines, teams, owners.reshape(-1), lines.view(np.uint8), layout, steps, places, work)
    return owners


def inherited(parents: Array, values: Array) -> Array:
    """A copy of `values` as int32, in which each 0 takes the value of its nearest ancestor that has another."""
    out = values.astype(np.int32)
    get_device("cpu").launch(_inherit, 1, parents, out)
    return out


def subtree_sums(parents: Array, values: Array) -> Array:
    """For each node, the sum of its value and those of all its descendants."""
    out = values.astype(np.float64)
    get_device("cpu").launch(_add_up, 1, parents, out)
    return out


def without_owners(mask: Bits, owners: Array, is_dropped: Array) -> Bits:
    """The voxels of a mask on the host, except those whose owner is dropped."""
    device, out = get_device("cpu"), Bits(mask.words.copy(), mask.width)
    rows = owners.reshape(-1, mask.width)
    device.launch(_drop, device.teams(len(rows)), out.rows, rows, is_dropped.view(np.uint8))
    return out


@cpu_kernel
def _along_lines(crew: Crew, owners: Array, lines: Array, layout: Any, steps: Any, places: Array, work: Array) -> None:
    """Give each voxel the nearest of the sites that its line holds, by the lower envelope of their parabolas."""
    own = work[team(crew)]
    sites, vertices, levels, starts = own[0], own[1], own[2], own[3]
    stride, length = layout[2], layout[3]
    for a in items(crew, lines.shape[0]):
        for b in range(lines.shape[1]):
            first, top = a * layout[0] + b * layout[1], -1
            for n in range(length if lines[a, b] else 0):
                site = owners[np.uint64(first + n * stride)]
                if site < 0:
                    continue
                da, db = places[np.uint64(site), 0] - a * steps[0], places[np.uint64(site), 1] - b * steps[1]
                level, start = da * da + db * db + n * n, -1.0
                while top >= 0:
                    rise, run = level - levels[np.uint64(top)], 2 * (n - vertices[np.uint64(top)])
                    if rise > starts[np.uint64(top)] * run:
                        start = rise / run
                        break
                    top -= 1
                if start < length:
                    top += 1
                    at = np.uint64(top)
                    sites[at], vertices[at], levels[at], starts[at] = site, n, level, start
            stop = length
            while top >= 0:
                begin, site = max(int(starts[top] + 1), 0), np.int32(sites[top])
                for n in range(begin, stop):
                    owners[np.uint64(first + n * stride)] = site
                stop, top = min(begin, stop), top - 1


@cpu_kernel
def _inherit(crew: Crew, parents: Array, values: Array) -> None:
    for n in range(parents.size):
        if values[n] == 0 and parents[n] >= 0:
            values[n] = values[parents[n]]


@cpu_kernel
def _add_up(crew: Crew, parents: Array, values: Array) -> None:
    for n in range(parents.size - 1, -1, -1):
        if parents[n] >= 0:
            values[parents[n]] += values[n]


@cpu_kernel
def _drop(crew: Crew, words: Array, owners: Array, is_dropped: Array) -> None:
    for row in items(crew, words.shape[0]):
        own = owners[row]
        for w in range(words.shape[1]):
            left, dropped = words[row, w], np.uint64(0)
            while left:
                bit = lowest_bit(left)
                left &= left - np.uint64(1)
                dropped |= np.uint64(is_dropped[np.uint64(own[np.uint64(w * 64 + bit)])]) << np.uint64(bit)
            words[row, w] &= ~dropped
