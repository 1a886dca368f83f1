"""Local correlation of two volumes under a displacement field, and the Gauss-Newton terms that would raise it.

The field has a node at each corner of a lattice of cells, and a cell holds `CELL`³ voxels. A node's window is the eight
cells around it. Within a window, the volumes may differ by any gain and offset, so contrast does not matter.
Fields are float32 of the shape (3, z, y, x), in node spacings along z, y and x.
"""

import math
from typing import Any

import numpy as np

from ..backend.device import device_of
from ..backend.vocabulary import Array, Crew, kernel, lanes, share
from ..resampling.sampling import lerp, project
from .pyramid import Level, Window, clip, floats

CELL = 3
_SUMS = 21
_RIM = np.float32(0.25)
"""A volume reaches this many voxels past its outer voxel centres."""
_FEWEST_VOXELS = 2 * CELL**3
_AIR_SHARE = 0.03
"""A cell is air, and is skipped, if all of it lies in this lowest share of the window."""
_FAT_HU = np.float32(-100)
_LEAST_GAIN = np.float32(0.8)
"""Curvature is taken as if a window correlated by at least this, which keeps the steps of a poor match short."""


class Matcher:
    """The fixed volume on the voxels of one lattice, ready to be compared with the moving volume many times."""

    def __init__(self, fixed: Level, moving: Level, nodes: Array, shape: tuple[int, int, int], window: Window) -> None:
        """`nodes` is the 4×4 matrix from the index of a node to millimetres, and `shape` counts the nodes."""
        self.device = device = device_of(fixed.array)
        self.moving, self.nodes, self.window = moving, nodes, window
        self.voxels = device.xp.empty([(n - 1) * CELL + 2 for n in shape], np.float32)
        self.sums = device.xp.zeros((*(n + 1 for n in shape), _SUMS), np.float32)
        self.terms = device.xp.empty((10, *shape), np.float32)
        to_node = np.diag([1 / CELL] * 3 + [1])
        to_node[:3, 3] = -0.5 / CELL
        matrix = floats(*np.linalg.solve(fixed.affine, nodes @ to_node)[:3].ravel())
        teams = device.teams(self.voxels.shape[0] * self.voxels.shape[1])
        device.launch(_fill, teams, fixed.array, matrix, floats(*window), self.voxels)

    def measure(self, pose: Array, field: Array, noise: float, trust: float) -> Array:
        """For each node: the curvature zz, zy, zx, yy, yx and xx, and the gradient z, y and x, of its correlation.

        The tenth term is how solid its window is: 0 for fat and lung, and 1 for water and all that is denser.
        A point p is compared with `pose` × (p + `field`). Contrast below `noise` counts for little. A window with the
        correlation r has the weight r / (1 - `trust` r²), so that what has no counterpart does not pull.
        The result is overwritten by the next call.
        """
        (low, high), device, (_, depth, height, _) = self.window, self.device, field.shape
        matrix = floats(*np.linalg.solve(self.moving.affine, pose @ self.nodes)[:3].ravel())
        limits, teams = floats(low, high, low + _AIR_SHARE * (high - low)), device.teams(depth * height)
        device.launch(_sum_cells, teams, self.voxels, self.moving.array, field, matrix, limits, self.sums)
        device.launch(_weigh_windows, teams, self.sums, floats(noise**2, trust), self.terms)
        return self.terms


def _is_inside(volume: Array, at: Any) -> bool:
    above = (at[0] >= -_RIM) & (at[1] >= -_RIM) & (at[2] >= -_RIM)
    below = (at[0] <= np.float32(volume.shape[0] - 1) + _RIM) & (at[1] <= np.float32(volume.shape[1] - 1) + _RIM)
    return above & below & (at[2] <= np.float32(volume.shape[2] - 1) + _RIM)


def _split(position: Any, count: int) -> tuple[Any, Any]:
    low = min(np.int64(position), count - 2)
    return np.uint64(low), position - np.float32(low)


def _value(volume: Array, at: Any) -> Any:
    """Linear interpolation at an index for which `_is_inside` holds."""
    (k, tz), (j, ty) = _split(at[0], volume.shape[0]), _split(at[1], volume.shape[1])
    (i, tx), one = _split(at[2], volume.shape[2]), np.uint64(1)
    a, b = (
        lerp(volume[k, j, i], volume[k, j, i + one], tx),
        lerp(volume[k, j + one, i], volume[k, j + one, i + one], tx),
    )
    k += one
    c, d = (
        lerp(volume[k, j, i], volume[k, j, i + one], tx),
        lerp(volume[k, j + one, i], volume[k, j + one, i + one], tx),
    )
    return lerp(lerp(a, b, ty), lerp(c, d, ty), tz)


@kernel
def _fill(crew: Crew, source: Array, matrix: Any, window: Any, out: Array) -> None:
    """Voxels outside the source become NaN."""
    for task in share(crew, out.shape[0] * out.shape[1]):
        z, y = task // out.shape[1], task % out.shape[1]
        for x in lanes(out.shape[2]):
            at = project(matrix, np.float32(z), np.float32(y), np.float32(x))
            out[z, y, x] = clip(_value(source, at), window) if _is_inside(source, at) else np.float32(np.nan)


def _across(part: Array, z: Any, y: Any, x: Any, tz: Any, ty: Any) -> Any:
    one = np.uint64(1)
    return lerp(
        lerp(part[z, y, x], part[z, y + one, x], ty), lerp(part[z + one, y, x], part[z + one, y + one, x], ty), tz
    )


def _moved(field: Array, matrix: Any, z: Any, y: Any, x: Any, tz: Any, ty: Any) -> tuple[Any, Any, Any]:
    """The moving index of a point on the face of a cell."""
    k, j = (
        np.float32(z) + tz + _across(field[0], z, y, x, tz, ty),
        np.float32(y) + ty + _across(field[1], z, y, x, tz, ty),
    )
    return project(matrix, k, j, np.float32(x) + _across(field[2], z, y, x, tz, ty))


def _has_tissue(fixed: Array, z: int, y: int, x: Any, air: Any) -> bool:
    for a in range(CELL):
        for b in range(CELL):
            for c in range(CELL):
                if fixed[np.uint64(z * CELL + a + 1), np.uint64(y * CELL + b + 1), np.uint64(x * CELL + c + 1)] > air:
                    return True
    return False


@kernel
def _sum_cells(crew: Crew, fixed: Array, moving: Array, field: Array, matrix: Any, limits: Any, sums: Array) -> None:
    """For each cell, the sums and products of the fixed value f, the moving value m, and f's differences z, y and x."""
    _, depth, height, width = field.shape
    one, part = np.uint64(1), np.float32(1 / CELL)
    for task in share(crew, (depth - 1) * (height - 1)):
        cz, cy = task // (height - 1), task % (height - 1)
        for lane in lanes(width - 1):
            cx = np.int64(lane)
            if not _has_tissue(fixed, cz, cy, cx, limits[2]):
                continue
            n = sf = sm = ff = mm = fm = sz = sy = sx = fz = fy = fx = mz = my = mx = np.float32(0)
            zz = zy = zx = yy = yx = xx = np.float32(0)
            for a in range(CELL):
                for b in range(CELL):
                    tz, ty = (
                        np.float32(2 * a + 1) * np.float32(0.5 / CELL),
                        np.float32(2 * b + 1) * np.float32(0.5 / CELL),
                    )
                    start = _moved(field, matrix, np.uint64(cz), np.uint64(cy), np.uint64(cx), tz, ty)
                    end = _moved(field, matrix, np.uint64(cz), np.uint64(cy), np.uint64(cx + 1), tz, ty)
                    k, j = np.uint64(cz * CELL + a + 1), np.uint64(cy * CELL + b + 1)
                    for c in range(CELL):
                        i, t = np.uint64(cx * CELL + c + 1), (np.float32(c) + np.float32(0.5)) * part
                        at = lerp(start[0], end[0], t), lerp(start[1], end[1], t), lerp(start[2], end[2], t)
                        f, z = fixed[k, j, i], fixed[k + one, j, i] - fixed[k - one, j, i]
                        y, x = fixed[k, j + one, i] - fixed[k, j - one, i], fixed[k, j, i + one] - fixed[k, j, i - one]
                        if _is_inside(moving, at) and not math.isnan(z + y + x):
                            m = clip(_value(moving, at), limits)
                            n, sf, sm, ff, mm, fm = (
                                n + np.float32(1),
                                sf + f,
                                sm + m,
                                ff + f * f,
                                mm + m * m,
                                fm + f * m,
                            )
                            sz, sy, sx, fz, fy, fx = sz + z, sy + y, sx + x, fz + f * z, fy + f * y, fx + f * x
                            mz, my, mx, zz, zy, zx = (
                                mz + m * z,
                                my + m * y,
                                mx + m * x,
                                zz + z * z,
                                zy + z * y,
                                zx + z * x,
                            )
                            yy, yx, xx = yy + y * y, yx + y * x, xx + x * x
            s = sums[cz + 1, cy + 1, cx + 1]
            s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8] = n, sf, sm, ff, mm, fm, sz, sy, sx
            s[9], s[10], s[11], s[12], s[13], s[14] = fz, fy, fx, mz, my, mx
            s[15], s[16], s[17], s[18], s[19], s[20] = zz, zy, zx, yy, yx, xx


def _total(rows: Any, x: Any, which: int) -> Any:
    a, b, c, d = rows
    near, far = a[x, which] + b[x, which] + c[x, which] + d[x, which], x + np.uint64(1)
    return near + a[far, which] + b[far, which] + c[far, which] + d[far, which]


@kernel
def _weigh_windows(crew: Crew, sums: Array, settings: Any, terms: Array) -> None:
    """The part of f's gradient that a gain and an offset cannot mimic is compared with m."""
    _, depth, height, width = terms.shape
    zero, scale = np.float32(0), np.float32(CELL / 2)  # a difference spans two voxels
    for task in share(crew, depth * height):
        z, y = task // height, task % height
        rows = sums[z, y], sums[z, y + 1], sums[z + 1, y], sums[z + 1, y + 1]
        for lane in lanes(width):
            x = np.uint64(lane)
            for which in range(10):
                terms[which, z, y, x] = zero
            n = _total(rows, x, 0)
            if n < np.float32(_FEWEST_VOXELS):
                continue
            per = np.float32(1) / n
            f, m = _total(rows, x, 1) * per, _total(rows, x, 2) * per
            ff, mm = _total(rows, x, 3) * per - f * f, _total(rows, x, 4) * per - m * m
            fm = _total(rows, x, 5) * per - f * m
            terms[9, z, y, x] = clip((min(f, m) - _FAT_HU) * np.float32(-1 / _FAT_HU), (zero, np.float32(1)))
            if min(ff, mm) < np.float32(1) or fm <= zero:
                continue
            gz, gy, gx = _total(rows, x, 6) * per, _total(rows, x, 7) * per, _total(rows, x, 8) * per
            fz, fy = _total(rows, x, 9) * per - f * gz, _total(rows, x, 10) * per - f * gy
            fx = _total(rows, x, 11) * per - f * gx
            norm = np.float32(1) / np.float32(math.sqrt((ff + settings[0]) * (mm + settings[0])))
            r = min(fm * norm, np.float32(1))
            weight = r / (np.float32(1) - settings[1] * r * r) * n * np.float32(1 / (8 * CELL**3))
            pull, over = weight * scale * norm, np.float32(1) / ff
            bend = pull * scale * max(fm * over, _LEAST_GAIN * np.float32(math.sqrt(mm * over)))
            terms[0, z, y, x] = bend * (_total(rows, x, 15) * per - gz * gz - fz * fz * over)
            terms[1, z, y, x] = bend * (_total(rows, x, 16) * per - gz * gy - fz * fy * over)
            terms[2, z, y, x] = bend * (_total(rows, x, 17) * per - gz * gx - fz * fx * over)
            terms[3, z, y, x] = bend * (_total(rows, x, 18) * per - gy * gy - fy * fy * over)
            terms[4, z, y, x] = bend * (_total(rows, x, 19) * per - gy * gx - fy * fx * over)
            terms[5, z, y, x] = bend * (_total(rows, x, 20) * per - gx * gx - fx * fx * over)
            terms[6, z, y, x] = pull * (fz * fm * over + m * gz - _total(rows, x, 12) * per)
            terms[7, z, y, x] = pull * (fy * fm * over + m * gy - _total(rows, x, 13) * per)
            terms[8, z, y, x] = pull * (fx * fm * over + m * gx - _total(rows, x, 14) * per)
