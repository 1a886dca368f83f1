"""Measure the pieces of a mask around many points at once: their moments, and their nearest voxels."""

from typing import Any

import numpy as np

from ..backend.device import get_device
from ..backend.vocabulary import Array, Crew, cpu_kernel, items
from ..masks.components import Components


def moments(components: Components, spacing: Array, points: Array, owners: Array, radii: Array) -> tuple[Array, ...]:
    """The count, mean and covariance in mm of the voxels of piece `owners[n]` within `radii[n]` of `points[n]`."""
    sums = _ask(_sum_balls, components, spacing, np.column_stack([points, radii]), owners, 10)
    mean = sums[:, 1:4] / sums[:, :1]
    products = sums[:, [4, 5, 6, 5, 7, 8, 6, 8, 9]].reshape(-1, 3, 3) / sums[:, :1, None]
    covariance = (products - mean[:, :, None] * mean[:, None]) * spacing * spacing[:, None]
    return sums[:, 0], (points + mean) * spacing, covariance


def nearest(
    components: Components, spacing: Array, points: Array, owners: Array, reach: Any, faces: bool = False
) -> tuple[Array, Array]:
    """For each fractional index, the nearest voxel within `reach` mm and its piece's number, or 0 if there is none.

    `owners` says which piece to look in: n for piece n, -n for any other piece, and 0 for any piece. With `faces`,
    distances are between the voxels' surfaces.
    """
    balls = np.column_stack([points, np.broadcast_to(reach, len(points))])
    found = _ask(_search_balls, components, spacing, balls, owners, 4, np.float32(faces))
    return found[:, :3], found[:, 3]


def _ask(
    body: Any, components: Components, spacing: Array, balls: Array, owners: Array, size: int, *more: Any
) -> Array:
    device = get_device("cpu")
    out = np.zeros((len(balls), size), np.int64)
    if len(balls):
        runs = (components.offsets, components.edges, components.owners, components.shape)
        asked = balls.astype(np.float32, "C"), owners.astype(np.int32)
        device.launch(
            body, device.teams(len(balls) // 64), *runs, tuple(spacing.astype(np.float32)), *asked, *more, out
        )
    return out


def _span(centre: Any, reach: Any, start: Any, stop: Any) -> range:
    """The indices from `start` to `stop` that may be within `reach` of a position."""
    return range(max(np.int64(centre - reach), start), min(np.int64(centre + reach) + 1, stop))


def _runs_near(offsets: Array, edges: Array, row: Any, centre: Any, reach: Any) -> range:
    """The runs of a row that may be within `reach` voxels of a position. A row of speckle has many more."""
    first, stop = np.int64(offsets[row]), np.int64(offsets[row + 1])
    low, high, above = np.int64(centre - reach), np.int64(centre + reach) + 1, stop
    while first < above:
        middle = (first + above) >> 1
        if edges[2 * middle + 1] < low:
            first = middle + 1
        else:
            above = middle
    while above < stop and edges[2 * above] <= high:
        above += 1
    return range(first, above)


@cpu_kernel
def _sum_balls(
    crew: Crew, offsets: Array, edges: Array, owners: Array, shape: Any, mm: Any, balls: Array, whose: Array, out: Array
) -> None:
    for n in items(crew, balls.shape[0]):
        cz, cy, cx, radius, sums = balls[n, 0], balls[n, 1], balls[n, 2], balls[n, 3], out[n]
        for z in _span(cz, radius / mm[0], 0, shape[0]):
            for y in _span(cy, radius / mm[1], 0, shape[1]):
                k, j, row = z - np.int64(cz), y - np.int64(cy), z * shape[1] + y
                left = radius * radius - _square(np.float32(k) * mm[0]) - _square(np.float32(j) * mm[1])
                if left < np.float32(0):
                    continue
                for run in _runs_near(offsets, edges, row, cx, radius / mm[2]):
                    if owners[run] == whose[n]:
                        count = first = second = 0
                        for x in _span(cx, radius / mm[2], edges[2 * run], edges[2 * run + 1]):
                            i = x - np.int64(cx)
                            if _square(np.float32(i) * mm[2]) <= left:
                                count, first, second = count + 1, first + i, second + i * i
                        _add_row(sums, k, j, count, first, second)


def _add_row(sums: Array, k: Any, j: Any, count: int, first: Any, second: Any) -> None:
    sums[0] += count
    sums[1] += count * k
    sums[2] += count * j
    sums[3] += first
    sums[4] += count * k * k
    sums[5] += count * k * j
    sums[6] += first * k
    sums[7] += count * j * j
    sums[8] += first * j
    sums[9] += second


@cpu_kernel
def _search_balls(
    crew: Crew,
    offsets: Array,
    edges: Array,
    owners: Array,
    shape: Any,
    mm: Any,
    balls: Array,
    whose: Array,
    slack: Any,
    out: Array,
) -> None:
    for n in items(crew, balls.shape[0]):
        cz, cy, cx, reach, wanted = balls[n, 0], balls[n, 1], balls[n, 2], balls[n, 3], whose[n]
        best = reach * reach
        for z in _span(cz, reach / mm[0] + slack, 0, shape[0]):
            for y in _span(cy, reach / mm[1] + slack, 0, shape[1]):
                across, row = _apart(z, cz, slack, mm[0]) + _apart(y, cy, slack, mm[1]), z * shape[1] + y
                if across >= best:
                    continue
                for run in _runs_near(offsets, edges, row, cx, reach / mm[2] + slack):
                    if owners[run] == wanted if wanted > 0 else owners[run] != -wanted:
                        x = min(max(np.int64(cx + np.float32(0.5)), edges[2 * run]), edges[2 * run + 1] - 1)
                        distance = across + _apart(x, cx, slack, mm[2])
                        if distance < best:
                            best = distance
                            out[n, 0], out[n, 1], out[n, 2], out[n, 3] = z, y, x, owners[run]


def _apart(index: Any, position: Any, slack: Any, step: Any) -> Any:
    return _square(max(abs(np.float32(index) - position) - slack, np.float32(0)) * step)


def _square(value: Any) -> Any:
    return value * value
