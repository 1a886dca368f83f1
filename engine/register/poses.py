"""Rigid poses as 4×4 matrices in LPS millimetres."""

import numpy as np

from ...kernels.backend.vocabulary import Array


def motion(steps: Array, centre: Array) -> Array:
    """Poses from six numbers each: a rotation vector in radians about `centre`, and then a shift in millimetres."""
    cross = np.zeros((*steps.shape[:-1], 3, 3))
    cross[..., [2, 0, 1], [1, 2, 0]], cross[..., [1, 2, 0], [2, 0, 1]] = steps[..., :3], -steps[..., :3]
    angle = np.sqrt((steps[..., :3] ** 2).sum(axis=-1))[..., None, None] + 1e-30
    rotation = np.eye(3) + np.sin(angle) / angle * cross + 2 * (np.sin(angle / 2) / angle) ** 2 * cross @ cross
    pose = np.zeros((*steps.shape[:-1], 4, 4))
    pose[..., :3, :3], pose[..., :3, 3], pose[..., 3, 3] = rotation, centre - rotation @ centre + steps[..., 3:], 1
    return pose


def shift(mm: Array) -> Array:
    """The pose that only translates."""
    pose = np.eye(4)
    pose[:3, 3] = mm
    return pose


def move(poses: Array, points: Array) -> Array:
    """Apply one pose or several to points, which come one a row."""
    return points @ np.swapaxes(poses[..., :3, :3], -1, -2) + poses[..., None, :3, 3]


def apart(first: Array, second: Array, points: Array) -> Array:
    """The root mean square distance in millimetres between where two poses put the points."""
    return np.sqrt((move(first - second, points) ** 2).sum(axis=-1).mean(axis=-1))


def degrees(pose: Array) -> float:
    """The angle of one pose's rotation."""
    return float(np.degrees(2 * np.arcsin(min(np.linalg.norm(pose[:3, :3] - np.eye(3)) / np.sqrt(8), 1.0))))


def rotation_vector(pose: Array) -> Array:
    """One pose's axis of rotation, times the sine of its angle."""
    return (pose[[2, 0, 1], [1, 2, 0]] - pose[[1, 2, 0], [2, 0, 1]]) / 2


def misfit(points: Array, targets: Array) -> float:
    """The root mean square distance in millimetres that remains after the best rigid motion of points onto targets."""
    points, targets = points - points.mean(axis=0), targets - targets.mean(axis=0)
    fit = np.linalg.svdvals(points.T @ targets).sum()
    return float(np.sqrt(max((points**2).sum() + (targets**2).sum() - 2 * fit, 0) / len(points)))
