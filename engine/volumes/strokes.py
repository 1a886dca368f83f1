"""Draw a thick line into a grid."""

from itertools import pairwise

import numpy as np

from ...kernels import ball_dilation
from ...storage.grid import Array, Box, Grid, shape_of


def stroke(grid: Grid, points: Array, radius_mm: float, flat_along: int | None = None) -> tuple[Box, Array]:
    """The voxels within a radius of the line through some voxels. `flat_along` keeps it within their planes."""
    reach = np.where(np.arange(3) == flat_along, 0, radius_mm // grid.spacing + 1).astype(int)
    low, high = np.maximum(points.min(axis=0) - reach, 0), np.minimum(points.max(axis=0) + reach + 1, grid.shape)
    line = np.zeros(shape_of(box := tuple(map(slice, low.tolist(), high.tolist()))), bool)
    for start, stop in pairwise([points[0] - low, *(points - low)]):
        line[*np.rint(np.linspace(start, stop, np.abs(stop - start).max() + 1)).astype(int).T] = True
    return box, ball_dilation(line, radius_mm, grid.spacing) if radius_mm else line
