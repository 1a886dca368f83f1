"""The optimiser for rigid poses: rough Gauss-Newton steps for many at once, or BFGS to convergence for one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....kernels.backend.vocabulary import Array
from ....kernels.registration.similarity import Similarity
from ..poses import motion

_DAMPING = 1e-4
_SUFFICIENT = 0.1


@dataclass(frozen=True)
class Climb:
    """The result of optimising a pose: the 4×4 matrix, its similarity, and whether the optimiser converged."""

    pose: Array
    value: float
    converged: bool


def step_weights(body: Array) -> Array:
    """For each of a step's six numbers, the millimetres that one unit of it moves the points of `body`."""
    return np.array([np.linalg.norm(body.std(axis=0)) + 1e-3] * 3 + [1.0] * 3)


def _damped(curvature: Array, weights: Array) -> Array:
    """Scale the curvature to millimetres of motion, and damp it so that a direction with no information stays put."""
    scaled = curvature / np.outer(weights, weights)
    return scaled + np.eye(6) * (_DAMPING * np.einsum("...ii", scaled)[..., None, None] + 1e-30)


def gauss_newton(found: Similarity, weights: Array, longest_mm: float, boost: float) -> Array:
    """One step for each pose, lengthened by `boost` and limited to `longest_mm`."""
    steps = boost * np.linalg.solve(_damped(found.curvature, weights), (found.gradient / weights)[..., None])[..., 0]
    return steps / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True) / longest_mm, 1) / weights


def climb(
    measure: Callable[[Array], Similarity],
    pose: Array,
    centre: Array,
    weights: Array,
    longest_mm: float,
    close_mm: float,
    evaluations: int,
) -> Climb:
    """Maximise `measure` from `pose`, until a step would be shorter than `close_mm`.

    The first step is Gauss-Newton's. Noise makes its curvature too high and its steps too short, so BFGS then corrects
    the curvature from the gradients.
    """
    found = measure(pose)
    value, gradient = float(found.value[0]), found.gradient[0] / weights
    inverse, learnt = np.linalg.inv(_damped(found.curvature[0], weights)), False
    step = inverse @ gradient
    for _ in range(evaluations - 1):
        length = float(np.linalg.norm(step))
        if length < (close_mm if learnt else close_mm / 100):
            return Climb(pose, value, True)
        step = step * min(1, longest_mm / length)
        trial = pose @ motion(step / weights, centre)
        found = measure(trial)
        gain, promised = float(found.value[0]) - value, float(gradient @ step)
        change = gradient - found.gradient[0] / weights
        bend = float(change @ step)
        if gain < _SUFFICIENT * promised:
            step, learnt = step * max(promised / (promised - gain) / 2, 0.2), True
            continue
        pose, value, gradient = trial, value + gain, gradient - change
        if bend < 0.1 * promised:  # no summit in sight
            inverse = inverse * 4
        else:
            scale = bend / (change @ inverse @ change)
            inverse = inverse * (max(scale, 1) if learnt else scale)
            across = np.eye(6) - np.outer(step, change) / bend
            inverse, learnt = across @ inverse @ across.T + np.outer(step, step) / bend, True
        step = inverse @ gradient
    return Climb(pose, value, False)
