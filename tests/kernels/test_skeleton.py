from itertools import product

import numpy as np
import pytest
import references
from ctprep.kernels import skeletonize
from ctprep.kernels.masks.bits import Bits
from ctprep.kernels.vessels.skeleton import ends
from scipy import ndimage

CUBE = np.ones((3, 3, 3), int)


def topology(mask):
    """Components, cavities plus one, and the Euler number, which with the other two fixes the tunnels."""
    mask, euler = np.pad(mask, 1), 0
    for shared in product((0, 1), repeat=3):  # cubes, faces, edges and corners
        cells = mask
        for axis in np.flatnonzero(shared):
            cells = cells | np.roll(cells, 1, axis)
        euler += (-1) ** sum(shared) * int(cells.sum())
    return ndimage.label(mask, CUBE)[1], ndimage.label(~mask)[1], euler


def neighbours(mask):
    return ndimage.convolve(mask.astype(int), CUBE, mode="constant") - 1


@pytest.mark.parametrize("density", [0, 0.2, 0.6, 0.9, 1, "blobs"])
def test_topology_is_kept(run, density):
    for seed, shape in enumerate([*run.shapes(2, 8), (2, 3, 67) if run.small else (30, 40, 200)]):
        rng = np.random.default_rng(seed)
        mask = references.blobs(shape, 3, seed) == 2 if density == "blobs" else rng.random(shape) < density
        thin = run(skeletonize, mask)
        assert not (thin & ~mask).any()
        assert topology(thin) == topology(mask)


def test_no_more_can_be_taken_away(run):
    thin = np.pad(run(skeletonize, references.blobs((5, 6, 7) if run.small else (16, 20, 70), 3) == 2), 1)
    for voxel in np.argwhere(thin & (neighbours(thin) > 1)):
        before = thin[tuple(slice(at - 1, at + 2) for at in voxel)]
        after = before.copy()
        after[1, 1, 1] = False
        assert topology(after) != topology(before)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("width", [2, 4, 5])
def test_a_square_tube_keeps_its_centreline(run, axis, width):
    length = 10 if run.small else 80
    thin = np.moveaxis(run(skeletonize, np.moveaxis(np.ones((length, width, width), bool), 0, axis)), axis, 0)
    assert length - width <= thin.sum() <= length
    assert thin.sum(axis=(1, 2)).max() == 1
    assert np.abs(np.argwhere(thin)[:, 1:] - (width - 1) / 2).max() <= 0.5


def test_ends_have_at_most_one_neighbour(run):
    mask = np.random.default_rng(0).random((3, 4, 66) if run.small else (20, 30, 140)) < 0.08
    np.testing.assert_array_equal(ends(Bits.of(mask)).unpack(), mask & (neighbours(mask) <= 1))
