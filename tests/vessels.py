"""Vessels with known breaks: drawn tubes, and cuts made in real trees. Lengths are millimetres, axes z, y, x."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

GRIDS = [(0.7, 0.7, 0.7), (1.0, 1.0, 1.0), (1.5, 0.75, 0.75), (2.0, 0.8, 0.8), (2.5, 0.8, 0.8)]
CUBE = np.ones((3, 3, 3), bool)


class Scene:
    """A cube of voxels around a random point, seen in a frame whose axes u, v, w point anywhere."""

    def __init__(self, rng, spacing, side=56, upright=False):
        self.spacing = spacing
        lines = [np.arange(-side / 2, side / 2, step) + rng.uniform(0, step) for step in spacing]
        frame = np.eye(3)[rng.permutation(3)] if upright else Rotation.random(random_state=rng).as_matrix()
        z, y, x = (line.astype(np.float32) for line in np.ix_(*lines))
        self.u, self.v, self.w = (z * a + y * b + x * c for a, b, c in frame.tolist())

    def along_u(self, start, stop, radius, v=0.0):
        return (self.u >= start) & (self.u <= stop) & ((self.v - v) ** 2 + self.w**2 <= radius**2)

    def along_v(self, start, stop, radius, u=0.0):
        return (self.v >= start) & (self.v <= stop) & ((self.u - u) ** 2 + self.w**2 <= radius**2)


def cut_tube(scene, rng, gap=None):
    radius, gap = rng.uniform(1, 3), gap or rng.uniform(2, 3)
    return scene.along_u(-22, -gap / 2, radius), scene.along_u(gap / 2, 22, radius)


def cut_fork(scene, rng):
    """A branch cut off at the side of its parent."""
    radius = rng.uniform(1, 2)
    parent = radius + rng.uniform(0, 2)
    return scene.along_u(-24, -parent - rng.uniform(2, 3), radius), scene.along_v(-22, 22, parent)


def wide_gap(scene, rng):
    return cut_tube(scene, rng, gap=8)


def side_by_side(scene, rng):
    """Parallel, 1 to 3 mm apart, from level with each other to barely overlapping."""
    radius, shift = rng.uniform(1, 3), rng.choice([0, rng.uniform(0, 24)])
    beside = 2 * radius + rng.uniform(1, 3)
    return scene.along_u(-24, 0, radius), scene.along_u(shift - 24, shift, radius, v=beside)


def right_angle(scene, rng):
    """Two ends short of a corner, or one reaching the corner and the other pointing at its tip."""
    radius, gap = rng.uniform(1, 3), rng.uniform(2, 3)
    if rng.random() < 0.5:
        short = radius + gap / np.sqrt(2)
        return scene.along_u(-24, -short, radius), scene.along_v(short, 24, radius)
    return scene.along_u(-24, -radius - gap, radius), scene.along_v(-rng.uniform(0, radius), 24, radius)


def rounded_side_by_side(scene, rng):
    """Parallel and level, with rounded ends."""
    radius, gap, beyond = rng.uniform(1, 3), rng.uniform(1, 3), np.maximum(np.abs(scene.u) - 12, 0)
    return tuple(beyond**2 + (scene.v - v) ** 2 + scene.w**2 <= radius**2 for v in (0, 2 * radius + gap))


def crossing(scene, rng):
    """Two whole vessels that pass each other at a right angle, 1 to 3 mm apart."""
    radius, gap = rng.uniform(1, 3), rng.uniform(1, 3)
    other = (np.abs(scene.w) <= 22) & ((scene.v - 2 * radius - gap) ** 2 + scene.u**2 <= radius**2)
    return scene.along_u(-22, 22, radius), other


def are_joined(mask, first, second):
    labels = ndimage.label(mask, CUBE)[0]
    return bool(np.intersect1d(labels[first], labels[second]).size)


def pairs(draw, spacing, count, seed=0, upright=False):
    """Two vessels that are both visible on the grid, and apart."""
    rng = np.random.default_rng(seed)
    while count:
        first, second = draw(Scene(rng, spacing, upright=upright), rng)
        if first.any() and second.any() and not are_joined(first | second, first, second):
            count -= 1
            yield first, second


def cut_trees(tree, spacing, centrelines, count, seed=0):
    """The tree with one cut of 2 to 3 mm across a branch, and a voxel on either side of it.

    Cuts lie anywhere on the centrelines, forks included. One counts if it parts two pieces of 20 mm³ or more.
    """
    rng, spacing = np.random.default_rng(seed), np.array(spacing)
    points = np.argwhere(centrelines)
    radii = ndimage.distance_transform_edt(tree, spacing)[centrelines]
    labels = ndimage.label(tree, CUBE)[0]
    boxes = ndimage.find_objects(labels)
    for n in rng.permutation(len(points)):
        near = (points - points[n]) * spacing
        near = near[np.linalg.norm(near, axis=1) <= 5]
        if len(near) < 3:
            continue
        direction = np.linalg.svd(near - near.mean(axis=0), full_matrices=False)[2][0]
        owner = labels[tuple(points[n])]
        box = boxes[owner - 1]
        piece, corner = labels[box] == owner, [side.start for side in box]
        voxels = np.argwhere(piece)
        offsets = (voxels + corner - points[n]) * spacing
        across = np.abs(offsets @ direction) <= rng.uniform(2, 3) / 2
        removed = voxels[across & (np.linalg.norm(offsets, axis=1) <= 2 * radii[n] + 3)]
        piece[tuple(removed.T)] = False
        parts = ndimage.label(piece, CUBE)[0][tuple(voxels.T)]
        sizes = np.bincount(parts, minlength=3)[1:] * spacing.prod()
        largest = np.argsort(-sizes)[:2]
        if sizes[largest[1]] >= 20:
            cut = tree.copy()
            cut[tuple((removed + corner).T)] = False
            yield cut, *(tuple(voxels[np.argmax(parts == part + 1)] + corner) for part in largest)
            if not (count := count - 1):
                return
