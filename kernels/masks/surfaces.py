"""The closed surface of a mask, as quads, and its smoothing.

A cell is the cube between eight voxel centres. Each voxel face on the mask's boundary becomes a quad, which joins the
four cells around it, and a cell has a vertex for each sheet of the surface that crosses it (dual marching cubes).
"""

from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from typing import Any

import numpy as np

from ..backend.device import as_volume, device_of, to_host
from ..backend.vocabulary import Array, Crew, items, kernel, lanes, share

_AROUND = ((0, 0), (1, 0), (1, 1), (0, 1))
_BIT = (4, 2, 1)
"""A cell's corners are numbered 4z + 2y + x. Its code has a bit for each corner that is in the mask."""
_BLOCK = 4096

_SCHEDULE = [(0.85, 0.2)] * 15 + [(0.6, 0.3), (0.45, 0.4), (0.3, 0.5), (0.15, 0.6), (0.05, 0.7), (0, 0.8)]
"""For each smoothing pass: how far a vertex moves towards its neighbours, and the share of lost volume restored."""
_SPREAD = np.float32(0.2)
_REACH = np.float32(0.9)
_HALF, _QUARTER, _TINY = np.float32(0.5), np.float32(0.25), np.float32(1e-4)


def surface_mesh(mask: Array, smooth: bool = True) -> tuple[Array, Array]:
    """Mesh the boundary of a mask, by dual marching cubes.

    The mesh is closed and manifold, also at the array's border. Voxels that share an edge are joined. A triangle's
    corners run anticlockwise as seen from outside, if the axes 0, 1, 2 are right-handed.

    Args:
        mask: A 3-D array, in which every voxel that is not zero counts.
        smooth: If false, the mesh is the voxels' own faces. Smoothing moves each vertex by less than a voxel along any
            axis, and restores nearby the volume that it removes, so thin vessels and small lesions keep their size.

    Returns:
        float32 vertices as fractional voxel indices, and int32 triangles as three vertex numbers; one a row.

    >>> vertices, triangles = surface_mesh(np.ones((1, 1, 1), bool), smooth=False)
    >>> vertices.shape, triangles.shape, float(vertices.max())
    ((8, 3), (12, 3), 0.5)
    """
    device, source = as_volume(mask if mask.dtype == bool else mask != 0, ("uint8",), "uint8")
    xp, (depth, height, width) = device.xp, source.shape
    padded = xp.zeros((depth + 3, height + 2, width + 2), np.uint8)
    padded[1:-2, 1:-1, 1:-1] = source
    codes = xp.empty(padded[:-2].size, np.uint8)
    device.launch(_encode, device.teams(len(codes) // _BLOCK + 1), padded.ravel(), padded[0].size, width + 2, codes)
    cells = xp.flatnonzero(codes != 0)
    net = _Net.of(to_host(cells), to_host(codes[cells]), padded.shape)
    vertices = xp.asarray(net.vertices)
    if smooth and len(vertices):
        vertices = _smoothed(vertices, xp.asarray(net.starts), xp.asarray(net.rings))
    return vertices, xp.asarray(net.quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3))


@kernel
def _encode(crew: Crew, voxels: Array, plane: int, row: int, codes: Array) -> None:
    """Compute each cell's code. A cell that lies wholly in the mask gets 0, like one outside it."""
    for block in share(crew, codes.size // _BLOCK + 1):
        start = block * _BLOCK
        out = codes[start : start + _BLOCK]
        a, b, c, d = voxels[start:], voxels[start + row :], voxels[start + plane :], voxels[start + plane + row :]
        for x in lanes(out.size):
            near = np.uint8(a[x] | b[x] << 2 | c[x] << 4 | d[x] << 6)
            at = np.uint64(x) + np.uint64(1)
            code = np.uint8(near | np.uint8(a[at] | b[at] << 2 | c[at] << 4 | d[at] << 6) << 1)
            out[x] = np.uint8(0) if code == 255 else code


def _edge(axis: int, place: int) -> tuple[int, int]:
    """The two corners of one of a cell's four edges along an axis."""
    start = _AROUND[place][0] * _BIT[(axis + 1) % 3] + _AROUND[place][1] * _BIT[(axis + 2) % 3]
    return start, start + _BIT[axis]


@dataclass(frozen=True)
class _Tables:
    """Look-up tables, indexed by a cell's code. An edge is crossed if just one of its corners is in the mask."""

    sheet: Array
    """For each of the 12 edges: which of the cell's sheets crosses it, or -1."""
    slot: Array
    """Its place among the crossed edges, in the order of their sheets."""
    degrees: Array
    """For each of up to 4 sheets: the edges that it crosses."""
    pinch: Array
    """The face, as 2 × axis + side, that one sheet crosses twice, or -1."""


@cache
def _tables() -> _Tables:
    edges = [_edge(axis, place) for axis in range(3) for place in range(4)]
    sides = product(_BIT, (False, True))
    faces = [[n for n, ends in enumerate(edges) if all(bool(c & bit) == side for c in ends)] for bit, side in sides]
    tables = _Tables(
        *(np.full(shape, fill, np.int8) for shape, fill in (((12, 256), -1), ((12, 256), 0), ((256, 4), 0), (256, -1)))
    )
    for code in range(256):
        outside = {n: b if code >> a & 1 else a for n, (a, b) in enumerate(edges) if (code >> a ^ code >> b) & 1}
        crossed, group = [[n for n in face if n in outside] for face in faces], {n: n for n in outside}
        for face in crossed:
            for a, b in (
                pair for pair in combinations(face, 2) if len(face) == 2 or len({*map(outside.get, pair)}) == 1
            ):
                group = {n: group[a] if own == group[b] else own for n, own in group.items()}
        sheets = sorted({*group.values()})
        for slot, n in enumerate(sorted(group, key=group.__getitem__)):
            tables.sheet[n, code], tables.slot[n, code] = sheets.index(group[n]), slot
            tables.degrees[code, sheets.index(group[n])] += 1
        for side, face in enumerate(crossed):
            if len(face) == 4 and len({group[n] for n in face}) == 1:
                tables.pinch[code] = side
    return tables


@dataclass(frozen=True)
class _Net:
    vertices: Array
    quads: Array
    starts: Array
    """Where each vertex's rows of `rings` start."""
    rings: Array
    """For each quad at a vertex: the corner after it and the corner before it."""

    @staticmethod
    def of(cells: Array, codes: Array, shape: tuple[int, ...]) -> "_Net":
        """From the flat indices and the codes of the cells on the surface, in a volume padded by one voxel."""
        tables, shapes = _tables(), _unpinched(cells, codes, shape)
        degrees = tables.degrees.take(shapes, axis=0)
        counts = (tables.degrees > 0).sum(axis=1).take(shapes)
        starts = np.concatenate([[0], np.cumsum(degrees[degrees > 0])]).astype(np.int32)
        first = (np.cumsum(counts) - counts).astype(np.int32)
        rings, quads = np.empty((starts[-1], 2), np.int32), []
        for axis in range(3):
            # The cells that have a given edge crossed come in the order of the voxel faces that cross it.
            around = [np.flatnonzero((tables.sheet[4 * axis + place] >= 0).take(shapes)) for place in range(4)]
            corners = [first[at] + tables.sheet[4 * axis + n].take(shapes[at]) for n, at in enumerate(around)]
            is_outward = (codes[around[0]] & 1).astype(bool)
            for n, at in enumerate(around):
                rows = starts[first[at]] + tables.slot[4 * axis + n].take(shapes[at])
                ahead, behind = corners[(n + 1) % 4], corners[n - 1]
                rings[rows, 0], rings[rows, 1] = (
                    np.where(is_outward, ahead, behind),
                    np.where(is_outward, behind, ahead),
                )
            corners[1::2] = np.where(is_outward, corners[1::2], corners[3:0:-2])
            quads.append(np.stack(corners, axis=1))
        vertices = np.stack(np.unravel_index(np.repeat(cells, counts), shape), axis=1, dtype=np.float32) - _HALF
        return _Net(vertices, np.concatenate(quads), starts, rings)


def _unpinched(cells: Array, codes: Array, shape: tuple[int, ...]) -> Array:
    """Invert the codes of two cells that both cross their common face twice: four quads would share one edge."""
    pinch, codes = _tables().pinch.take(codes), codes.astype(np.intp)
    for axis, stride in enumerate((shape[1] * shape[2], shape[2], 1)):
        lower = np.flatnonzero(pinch == 2 * axis + 1)
        upper = np.searchsorted(cells, cells[lower] + stride)
        codes[np.stack([lower, upper])[:, pinch[upper] == 2 * axis]] ^= 255
    return codes


def _smoothed(vertices: Array, starts: Array, rings: Array) -> Array:
    device = device_of(vertices)
    state, spare, rest = (device.xp.zeros((len(vertices), n), np.float32) for n in (4, 4, 7))
    state[:, :3] = rest[:, :3] = vertices
    teams = device.teams(len(vertices) // _BLOCK + 1)
    for n, (pull, payback) in enumerate(_SCHEDULE):
        device.launch(_relax, teams, state, starts, rings, rest, n == 0, np.float32(pull), np.float32(payback), spare)
        state, spare = spare, state
    return device.xp.ascontiguousarray(state[:, :3])


def _near(value: Any, home: Any) -> Any:
    return min(max(value, home - _REACH), home + _REACH)


@kernel
def _relax(
    crew: Crew,
    state: Array,
    starts: Array,
    rings: Array,
    rest: Array,
    is_first: bool,
    pull: Any,
    payback: Any,
    out: Array,
) -> None:
    """One smoothing pass. A row of `state` is a vertex's position and the volume that it owes.

    What is owed spreads to the neighbours. Amounts of opposite sign, as on the steps between slices, cancel. Those of a
    thin tube do not, and push it out again. A row of `rest` is the original position, the original area vector, and the
    swept volume that has already been counted.
    """
    for vertex in items(crew, state.shape[0]):
        v = np.uint64(vertex)
        z, y, x, debt = state[v, 0], state[v, 1], state[v, 2], state[v, 3]
        sum_z = sum_y = sum_x = inflow = area_z = area_y = area_x = np.float32(0)
        for row in range(np.uint64(starts[v]), np.uint64(starts[vertex + 1])):
            a, b = np.uint32(rings[row, 0]), np.uint32(rings[row, 1])
            az, ay, ax = state[a, 0] - z, state[a, 1] - y, state[a, 2] - x
            bz, by, bx = state[b, 0] - z, state[b, 1] - y, state[b, 2] - x
            sum_z, sum_y, sum_x, inflow = sum_z + az, sum_y + ay, sum_x + ax, inflow + state[a, 3] - debt
            area_z, area_y, area_x = area_z + ay * bx - ax * by, area_y + ax * bz - az * bx, area_x + az * by - ay * bz
        area_z, area_y, area_x = area_z * _QUARTER, area_y * _QUARTER, area_x * _QUARTER
        if is_first:
            rest[v, 3], rest[v, 4], rest[v, 5] = area_z, area_y, area_x
        home_z, home_y, home_x = rest[v, 0], rest[v, 1], rest[v, 2]
        swept = (area_z + rest[v, 3]) * (z - home_z) + (area_y + rest[v, 4]) * (y - home_y)
        swept = (swept + (area_x + rest[v, 5]) * (x - home_x)) * _HALF
        debt += _SPREAD * inflow - (swept - rest[v, 6])
        weight = pull / np.float32(starts[vertex + 1] - starts[v])
        push = payback * debt / (area_z * area_z + area_y * area_y + area_x * area_x + _TINY)
        new_z = _near(z + weight * sum_z + push * area_z, home_z)
        new_y = _near(y + weight * sum_y + push * area_y, home_y)
        new_x = _near(x + weight * sum_x + push * area_x, home_x)
        gained = area_z * (new_z - z) + area_y * (new_y - y) + area_x * (new_x - x)
        out[v, 0], out[v, 1], out[v, 2], out[v, 3] = new_z, new_y, new_x, debt - gained
        rest[v, 6] = swept + gained
