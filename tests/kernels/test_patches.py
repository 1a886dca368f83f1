import numpy as np
from ctprep.kernels.height_fields import BEYOND, UNDER, patch_distances, under_patch
from numpy.polynomial.polynomial import polyval2d
from scipy.spatial import KDTree


def test_voxels_are_sorted_by_their_side_of_a_patch(run):
    for seed, shape in enumerate(run.shapes(0, 12)):
        rng = np.random.default_rng(seed)
        mask, half, powers = rng.random(shape) < 0.7, rng.uniform(1, 12, 2), rng.normal(0, 3, (4, 4))
        matrix = rng.normal(size=(3, 3))
        matrix = np.column_stack([matrix, -matrix @ shape / 2])
        found = run(lambda mask, frame=(matrix, half, powers): under_patch(mask, *frame), mask)
        x, y, z = np.tensordot(matrix, [*np.indices(shape), np.ones(shape)], 1)
        u, v = x / half[0], y / half[1]
        depth, reach = polyval2d(u.clip(-1, 1), v.clip(-1, 1), powers) - z, np.maximum(abs(u), abs(v))
        is_clear = (abs(depth) > 1e-3) & (abs(reach - 1) > 1e-4)
        assert (found == np.where(reach <= 1, UNDER, BEYOND) * (mask & (depth > 0)))[is_clear].all()


def test_distances_are_those_to_a_dense_sample_of_the_patch(run):
    u, v = np.meshgrid(*[np.linspace(-1, 1, 100 if run.small else 400)] * 2)
    for seed in range(1 if run.small else 3):
        rng = np.random.default_rng(seed)
        half, powers = rng.uniform(20, 40, 2), rng.normal(0, 2, (4, 4))
        powers[2, 0], powers[0, 2] = -rng.uniform(0, 40, 2)
        s, t = rng.uniform(-1.2, 1.2, (2, 6 if run.small else 300))
        depth = rng.choice([-1, 1], len(s)) * rng.uniform(4, 12, len(s))
        points = np.column_stack([s * half[0], t * half[1], polyval2d(s.clip(-1, 1), t.clip(-1, 1), powers) - depth])
        found = run(lambda points, frame=(half, powers): patch_distances(points, *frame), points)
        dense = np.reshape([u * half[0], v * half[1], polyval2d(u, v, powers)], (3, -1)).T
        excess = abs(found) - KDTree(dense, balanced_tree=False, compact_nodes=False).query(points)[0]
        assert excess.max() < 0.005 and excess.min() > (-0.3 if run.small else -0.05)
        assert ((found > 0) == ((depth > 0) & (abs(s) <= 1) & (abs(t) <= 1))).all()
