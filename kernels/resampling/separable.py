"""Resampling with one table of weights along each axis, with a schedule for each device.

Both filter along y, then x, then z, with the same tables. A core works through a few planes that stay in its cache.
A GPU gives each thread its own output voxels, with no barriers: in one pass for two taps, or else a pass an axis.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from ..backend.device import Device, scratch
from ..backend.threads import get_threads
from ..backend.vocabulary import Array, Crew, cpu_kernel, dot, items, kernel, lanes, prefetch, share, team
from .intensity import Knots, apply_ramps, ramps
from .sampling import PREFILTER_TAPS, SPLINE_TAPS, Shape

Table: TypeAlias = tuple[Array, Array]
"""For each output position along an axis: the first source voxel that it reads, and the weights from there on."""

_RING_VOXELS = 200_000
"""About what a core's second-level cache holds."""
_ROWS_AHEAD = 4
_PLANES_A_THREAD = 4
"""A GPU thread makes the same voxel of this many planes, so that it finds its place and its weights once for all."""


def apply_tables(
    device: Device, source: Array, tables: list[Table], knots: Knots | None, out: Array, strides: Shape
) -> None:
    """Filter each axis of the source by its table, and map the values. `strides` are `out`'s along those axes."""
    schedule = _on_cpu if not device.is_gpu else _in_one_pass if tables[0][1].shape[1] == 2 else _axis_by_axis
    schedule(device, source, tables, ramps(knots), out.reshape(-1), strides)


def _on_cpu(device: Device, source: Array, tables: list[Table], curve: Any, out: Array, strides: Shape) -> None:
    (z_first, z_weights), (y_first, y_weights), (x_first, x_weights) = tables
    taps, teams = z_weights.shape[1], get_threads()  # the work is even, so each thread takes one slab
    left, width = int(x_first.min()), int(np.ptp(x_first)) + taps
    band = min(max(_RING_VOXELS // (taps * len(x_first)), 1), len(y_first))
    device.launch(
        _filter_in_rings,
        teams,
        source,
        z_first,
        z_weights.astype(np.float32),
        y_first,
        y_weights.astype(np.float32),
        (x_first - left).astype(np.uint32),
        x_weights.astype(np.float32).ravel(),
        (left, min(left + width, source.shape[2]), -(-len(z_first) // teams), band),
        curve,
        scratch(device, teams, width),
        scratch(device, teams * (taps + 1), band * len(x_first)).reshape(teams, taps + 1, -1),
        out,
        strides,
    )


def _upload(device: Device, tables: list[Table]) -> tuple[Array, Array]:
    """The three tables end to end, in one copy. A row of weights is one tap, so neighbours read neighbours."""
    rows = np.empty((1 + tables[0][1].shape[1], sum(len(first) for first, _ in tables)), np.float32)
    rows[0].view(np.int32)[:] = np.concatenate([first for first, _ in tables])
    rows[1:] = np.concatenate([weights for _, weights in tables]).T
    sent = device.xp.asarray(rows)
    return sent[0].view(np.int32), sent[1:]


def _teams_for(device: Device, shape: Any) -> int:
    return device.teams(-(-shape[0] // _PLANES_A_THREAD) * shape[1] * shape[2] // 64 + 1)


def _in_one_pass(device: Device, source: Array, tables: list[Table], curve: Any, out: Array, strides: Shape) -> None:
    shape = tuple(len(first) for first, _ in tables)
    device.launch(_blend_cells, _teams_for(device, shape), source, *_upload(device, tables), shape, curve, out, strides)


def _axis_by_axis(device: Device, source: Array, tables: list[Table], curve: Any, out: Array, strides: Shape) -> None:
    """Only the box of the source that the tables reach is filtered."""
    lows = [int(first.min()) for first, _ in tables]
    shape = [
        min(int(first.max()) + w.shape[1], n) - low
        for (first, w), n, low in zip(tables, source.shape, lows, strict=True)
    ]
    first, weights = _upload(device, [(first - low, w) for (first, w), low in zip(tables, lows, strict=True)])
    steps = _steps(source.shape)
    values = source.reshape(-1)[int(np.dot(lows, steps)) :]
    for axis in (1, 2, 0):
        length, shape[axis] = shape[axis], len(tables[axis][0])
        along = (axis, length, sum(len(first) for first, _ in tables[:axis]))
        target, target_steps = (
            (device.xp.empty(math.prod(shape), np.float32), _steps(shape)) if axis else (out, strides)
        )
        arguments = (values, steps, along, first, weights, tuple(shape), curve, target, target_steps)
        device.launch(_filter_axis, _teams_for(device, shape), *arguments)
        values, steps = target, target_steps


def _steps(shape: Any) -> Shape:
    return shape[1] * shape[2], shape[2], 1


def _count_threads(shape: Shape) -> int:
    return (shape[0] + _PLANES_A_THREAD - 1) // _PLANES_A_THREAD * shape[1] * shape[2]


def _place_thread(item: int, shape: Shape) -> tuple[Any, Any, Any]:
    """The first plane, the row and the column of a thread's voxels."""
    row = np.int64(np.uint64(item) // np.uint64(shape[2]))
    run = np.int64(np.uint64(row) // np.uint64(shape[1]))
    return run * _PLANES_A_THREAD, row - run * shape[1], item - row * shape[2]


def _blend(wa: Any, a: Any, wb: Any, b: Any) -> Any:
    return wa * np.float32(a) + wb * np.float32(b)


@kernel
def _blend_cells(
    crew: Crew, source: Array, first: Array, weights: Array, shape: Shape, curve: Any, out: Array, strides: Shape
) -> None:
    """Linear interpolation: each output voxel from the eight source voxels around it."""
    depth, height, width = source.shape
    for item in items(crew, _count_threads(shape)):
        top, y, x = _place_thread(item, shape)
        j, i = np.uint64(shape[0] + y), np.uint64(shape[0] + shape[1] + x)
        y0, y1 = np.uint32(first[j]), np.uint32(min(first[j] + 1, height - 1))
        x0, x1 = np.uint32(first[i]), np.uint32(min(first[i] + 1, width - 1))
        across = (y0, y1, x0, x1), (weights[0, j], weights[1, j], weights[0, i], weights[1, i])
        for z in range(top, min(top + _PLANES_A_THREAD, shape[0])):
            k = np.uint64(z)
            near = _blend_square(source, np.uint32(first[k]), across)
            far = _blend_square(source, np.uint32(min(first[k] + 1, depth - 1)), across)
            value = _blend(weights[0, k], near, weights[1, k], far)
            out[np.uint64(z * strides[0] + y * strides[1] + x * strides[2])] = apply_ramps(value, curve)


def _blend_square(source: Array, z: Any, across: Any) -> Any:
    (y0, y1, x0, x1), (wy0, wy1, wx0, wx1) = across
    left = _blend(wy0, source[z, y0, x0], wy1, source[z, y1, x0])
    return _blend(wx0, left, wx1, _blend(wy0, source[z, y0, x1], wy1, source[z, y1, x1]))


@kernel
def _filter_axis(
    crew: Crew,
    source: Array,
    steps: Shape,
    along: tuple[int, int, int],
    first: Array,
    weights: Array,
    shape: Shape,
    curve: Any,
    out: Array,
    strides: Shape,
) -> None:
    """One pass. `along` is the axis, the source's length on it, and where its table starts. The z pass maps values."""
    axis, length, table = along
    step = steps[0] if axis == 0 else steps[1] if axis == 1 else steps[2]
    for item in items(crew, _count_threads(shape)):
        top, y, x = _place_thread(item, shape)
        for z in range(top, min(top + _PLANES_A_THREAD, shape[0])):
            position = z if axis == 0 else y if axis == 1 else x
            entry = np.uint64(table + position)
            start = np.int64(first[entry])
            at, total = z * steps[0] + y * steps[1] + x * steps[2] + (start - position) * step, np.float32(0)
            for tap in range(min(weights.shape[0], length - start)):
                total += weights[np.uint64(tap), entry] * np.float32(source[np.uint64(at + tap * step)])
            value = apply_ramps(total, curve) if axis == 0 else total
            out[np.uint64(z * strides[0] + y * strides[1] + x * strides[2])] = value


@cpu_kernel
def _filter_in_rings(
    crew: Crew,
    source: Array,
    z_first: Array,
    z_weights: Array,
    y_first: Array,
    y_weights: Array,
    x_first: Array,
    x_weights: Array,
    limits: tuple[int, int, int, int],
    curve: Any,
    lines: Array,
    rings: Array,
    out: Array,
    strides: Shape,
) -> None:
    """A task is a band of rows through a run of planes.

    Each source plane is resampled in-plane once, into a ring that stays in cache; output planes blend the
    ring.
    """
    left, right, run, band = limits
    line, ring = lines[team(crew)], rings[team(crew)]
    taps, width = z_weights.shape[1], x_first.size
    bands = (y_first.size + band - 1) // band
    for task in share(crew, (z_first.size + run - 1) // run * bands):
        top, start = task % bands * band, task // bands * run
        rows = min(band, y_first.size - top)
        held = -taps
        for z in range(start, min(start + run, z_first.size)):
            first = z_first[z]
            for k in range(first, first + taps):
                if k < held or k >= held + taps:
                    plane = source[min(k, source.shape[0] - 1)]
                    for y in range(rows):
                        _blend_rows(plane, y_first[top + y], y_weights[top + y], left, right, line)
                        _fetch_rows(
                            plane, y_first[min(top + y + _ROWS_AHEAD, y_first.size - 1)] + taps - 2, left, right
                        )
                        _gather(line, x_first, x_weights, taps, ring[k & (taps - 1)][y * width :])
            held = first
            joined = rows if strides[1] == width and strides[2] == 1 else 1
            for y in range(0, rows, joined):
                part = out[z * strides[0] + (top + y) * strides[1] :]
                _blend_planes(ring, first, y * width, joined * width, z_weights[z], curve, part, strides[2])


def _blend_rows(plane: Array, first: int, weights: Array, left: int, right: int, line: Array) -> None:
    last = plane.shape[0] - 1
    if weights.size == 2:
        a, b = plane[first][left:right], plane[min(first + 1, last)][left:right]
        wa, wb = weights[0], weights[1]
        for x in lanes(a.size):
            line[x] = _blend(wa, a[x], wb, b[x])
        return
    for x in lanes(right - left):
        line[x] = 0
    for t in range(0, weights.size, 4):
        a, b = plane[min(first + t, last)][left:right], plane[min(first + t + 1, last)][left:right]
        c, d = plane[min(first + t + 2, last)][left:right], plane[min(first + t + 3, last)][left:right]
        wa, wb, wc, wd = weights[t], weights[t + 1], weights[t + 2], weights[t + 3]
        for x in lanes(a.size):
            near = _blend(wa, a[x], wb, b[x])
            line[x] += near + wc * np.float32(c[x]) + wd * np.float32(d[x])


def _fetch_rows(plane: Array, first: int, left: int, right: int) -> None:
    """Let two rows arrive from memory while the present one is gathered."""
    for j in range(first, min(first + 2, plane.shape[0])):
        for x in range(left, right, 32):
            prefetch(plane[j], x)


def _gather(line: Array, first: Array, weights: Array, taps: int, row: Array) -> None:
    if taps == 2:
        for x in lanes(first.size):
            row[x] = dot(line, first[x], weights, np.int64(x) * 2, 2)
    elif taps == SPLINE_TAPS:
        for x in lanes(first.size):
            row[x] = dot(line, first[x], weights, np.int64(x) * SPLINE_TAPS, SPLINE_TAPS)
    else:
        for x in lanes(first.size):
            row[x] = dot(line, first[x], weights, np.int64(x) * PREFILTER_TAPS, PREFILTER_TAPS)


def _blend_planes(
    ring: Array, first: int, at: int, count: int, weights: Array, curve: Any, out: Array, stride: int
) -> None:
    wrap = weights.size - 1
    a, b = ring[first & wrap][at:], ring[(first + 1) & wrap][at:]
    wa, wb = weights[0], weights[1]
    if weights.size > 2:
        total = ring[weights.size]
        for x in lanes(count):
            total[x] = 0
        for t in range(0, weights.size, 4):
            a, b = ring[(first + t) & wrap][at:], ring[(first + t + 1) & wrap][at:]
            c, d = ring[(first + t + 2) & wrap][at:], ring[(first + t + 3) & wrap][at:]
            wa, wb, wc, wd = weights[t], weights[t + 1], weights[t + 2], weights[t + 3]
            for x in lanes(count):
                total[x] += wa * a[x] + wb * b[x] + wc * c[x] + wd * d[x]
        a, b, wa, wb = total, total, np.float32(1), np.float32(0)
    if stride == 1:
        for x in lanes(count):
            out[x] = apply_ramps(_blend(wa, a[x], wb, b[x]), curve)
    else:
        for x in lanes(count):
            out[np.uint64(np.int64(x) * stride)] = apply_ramps(_blend(wa, a[x], wb, b[x]), curve)
