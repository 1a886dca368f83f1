"""Gauss-Newton steps on local correlation, from the coarsest lattice to the finest: first a matrix, then a field."""

from collections.abc import Sequence

import numpy as np

from ....kernels.backend.device import to_host
from ....kernels.backend.vocabulary import Array
from ....kernels.registration.fields import Springs, refined, step, unfolded
from ...volumes.transform import Field, Transform
from ..pyramids import Pair
from .lattices import Lattice, lattices

_TRUST = 0.9
"""A window that matches perfectly has ten times the weight that its correlation alone would give it."""
_COARSE_SPRINGS = Springs(stiffness=1, sliding=0.1, bending=0.9)
_FINE_SPRINGS = Springs(stiffness=2, sliding=0.1, bending=0.9, bulk=0.7)
"""Without `bulk`, a real tumour that looks different in two contrast phases changed its volume by over 6%."""
_FINE_STEPS, _COARSE_STEPS, _AFFINE_STEPS = 6, 10, 5
_LEAST_VOLUME = 0.15
"""No part of a cell may shrink below this share of its volume."""
_AFFINE_DAMPING = 1e-3


def affine(pair: Pair, pose: Array) -> Transform:
    """The affine transform nearest to a rigid `pose` at which the scans correlate best."""
    return Transform.of(_fit_matrix(list(lattices(pair)), pose))


def deformable(pair: Pair, pose: Array, rough: bool = False) -> Transform:
    """The same with a field. With `rough`, the finest lattice, which takes most of the time, is left out."""
    finest, *coarser = lattices(pair)
    matrix, xp = _fit_matrix(coarser[-2:], pose), coarser[-1].matcher.device.xp
    field, scale = xp.zeros((3, *coarser[-1].grid.shape), np.float32), float(np.linalg.det(matrix))
    for lattice in (used := coarser if rough else [finest, *coarser])[::-1]:
        springs, steps = (_FINE_SPRINGS, _FINE_STEPS) if lattice is finest else (_COARSE_SPRINGS, _COARSE_STEPS)
        field = field if lattice is used[-1] else refined(field, lattice.grid.shape)
        pressure = xp.zeros(lattice.grid.shape, np.float32)
        for _ in range(steps):
            field = step(field, lattice.matcher.measure(matrix, field, lattice.noise, _TRUST), springs, pressure, scale)
        field = unfolded(field, _LEAST_VOLUME)
    grid = used[0].grid
    return Transform.of(matrix, Field.of(to_host(field)[::-1] * float(grid.spacing[0]), grid))


def _fit_matrix(levels: Sequence[Lattice], matrix: Array) -> Array:
    """Each step is the affine motion that best satisfies the terms of all nodes together."""
    for lattice in levels[::-1]:
        grid, matcher = lattice.grid, lattice.matcher
        still, centred = matcher.device.xp.zeros((3, *grid.shape), np.float32), np.eye(4)
        centred[:3] = np.column_stack([np.eye(3), (1 - np.array(grid.shape)) / 2]) * 2 / max(grid.shape)
        arms = centred @ np.vstack([np.indices(grid.shape).reshape(3, -1), np.ones(grid.voxels)])
        products = (arms[:, None] * arms).reshape(16, -1).T
        for _ in range(_AFFINE_STEPS):
            terms = to_host(matcher.measure(matrix, still, lattice.noise, trust=0))
            moments = (terms[:9].reshape(9, -1) @ products).reshape(9, 4, 4)
            curvature = moments[[[0, 1, 2], [1, 3, 4], [2, 4, 5]]].transpose(0, 2, 1, 3).reshape(12, 12)
            curvature += np.eye(12) * (_AFFINE_DAMPING * np.trace(curvature) / 12 + 1e-9)
            motion = np.eye(4)
            motion[:3] += np.linalg.solve(curvature, moments[6:, 3].ravel()).reshape(3, 4) @ centred
            matrix = matrix @ grid.matrix @ motion @ np.linalg.inv(grid.matrix)
            matrix[3] = 0, 0, 0, 1
    return matrix
