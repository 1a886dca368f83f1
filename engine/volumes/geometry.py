"""Choose output grids, and relate them to their source."""

import numpy as np
from numpy.typing import ArrayLike

from ...kernels import Sampling
from ...kernels.backend.vocabulary import Array
from ...kernels.resampling.sampling import Warp
from ...storage.grid import ZYX_TO_LPS, Box, Grid
from .transform import MovedGrid


def sampling(source: Grid, target: Grid) -> Sampling:
    """Where each voxel of `target` lies in `source`, in the form that the resampling kernels take."""
    slices = None if source.slices is None else np.array(source.slices)
    if not isinstance(source, MovedGrid):
        return Sampling(target.shape, np.linalg.solve(source.matrix, target.matrix)[:3], slices)
    to_index, warp = np.linalg.solve(source.matrix, source.transform.matrix)[:3], None
    if field := source.transform.field:
        offsets = np.einsum("ab,b...->a...", to_index[:, :3].astype(np.float32), field.mm)
        warp = Warp(offsets, np.linalg.solve(field.grid.matrix, target.matrix)[:3])
    return Sampling(target.shape, to_index @ target.matrix, slices, warp)


def spacing_zyx(grid: Grid) -> Array:
    """The spacing of the array axes nearest to the patient's z, y and x."""
    return grid.spacing[grid.axes_along()[0]]


def grid_columns(grid: Grid) -> dict[str, str]:
    """The shape and spacing of a stored case, as cells of cases.csv."""
    return {"shape_zyx": "x".join(map(str, grid.shape)), "spacing_zyx_mm": "x".join(f"{s:.4g}" for s in grid.spacing)}


def upright(source: Grid, spacing: ArrayLike) -> Grid:
    """The axis-aligned LPS grid at exactly `spacing` (z, y, x) that is centred on the source and covers it."""
    spacing = np.broadcast_to(spacing, 3)
    centres = source.corners(reach=0)
    extent = np.ptp(centres, axis=0) + np.abs(source.steps).sum(axis=1)
    shape = np.maximum(np.floor(extent[::-1] / spacing + 0.4999), 1)
    steps = ZYX_TO_LPS * spacing
    return Grid.of(shape, steps, (centres.min(axis=0) + centres.max(axis=0)) / 2 - steps @ (shape - 1) / 2)


def covering(target: Grid, source: Grid, box: Box, reach: float = 1) -> Box:
    """The box of `target` that a box of source voxels can influence, given `reach` source voxels around it."""
    corners = (target.hull_index if isinstance(target, MovedGrid) else target.index)(source.corners(box, reach))
    ends = np.clip(np.rint([corners.min(axis=0), corners.max(axis=0)]), 0, np.array(target.shape) - 1).astype(int)
    return tuple(map(slice, ends[0].tolist(), (ends[1] + 1).tolist()))


def union(boxes: list[Box]) -> Box:
    """The smallest box that contains all of these."""
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True))
