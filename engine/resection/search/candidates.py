"""Generate planes and curved caps that cover a group of lesions, and estimate the cost of each."""

from dataclasses import dataclass

import numpy as np

from ....kernels.backend.vocabulary import Array
from ..bezier import NODES, Frame, Patch
from .survey import Estimate, Group, directions, estimate

_SHAPES = np.array([(0, 0), (0, 12), (0, 30), (0.2, 0), (0.2, 12), (0.5, 0), (1.0, 0), (1.8, 0)])
"""Each candidate's curvature, in units of one over the group's half width, and its extra depth in mm."""
_SPREAD_NORMALS = 24
_HALF = np.array([400.0, 400.0])
"""Of a candidate's rectangle before it is fitted: wider than any liver."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A plane or paraboloid. Its frame's rectangle is wider than the liver."""

    frame: Frame
    powers: Array
    curvature: float
    extra_mm: float
    estimate: Estimate

    def patch(self, group: Group, extra_mm: float = 0) -> Patch:
        """This surface over a rectangle that just holds its piece, or is `extra_mm` wider on each side."""
        heights = np.polynomial.polynomial.polygrid2d(NODES, NODES, self.powers)
        return group.fitted(Patch.through(self.frame, heights), extra_mm)


def screen(group: Group) -> list[Candidate]:
    """Every candidate, the best first. Each covers the lesions with their margin."""
    normals, middle = _normals(group), group.shell.mean(axis=0)
    shell = group.shell - middle
    flatten = np.eye(3) - normals[:, :, None] * normals[:, None]
    firsts = np.linalg.eigh(flatten @ (shell.T @ shell) @ flatten)[1][..., -1]
    axes = np.stack([firsts, np.cross(normals, firsts), normals], axis=1)
    own = axes @ shell.T
    low, high = own.min(axis=2), own.max(axis=2)
    own -= (low + high)[..., None] / 2
    bends = _SHAPES[:, 0, None] * 2 / (high - low)[:, None, :2]
    powers = np.zeros((len(normals), len(_SHAPES), 4, 4))
    powers[..., 0, 0] = (own[:, 2:] + bends @ own[:, :2] ** 2 / 2).max(axis=2) + _SHAPES[:, 1]
    powers[..., [2, 0], [0, 2]] = -bends * _HALF**2 / 2
    frames = [Frame(middle + at @ own, own, _HALF) for at, own in zip((low + high) / 2, axes, strict=True)]
    frames, powers = [frame for frame in frames for _ in _SHAPES], powers.reshape(-1, 4, 4)
    shapes = np.tile(_SHAPES, (len(normals), 1)).T.tolist()
    found = map(Candidate, frames, powers, *shapes, estimate(group.sample, frames, powers)[0])
    return sorted(found, key=lambda candidate: group.survey.merit(candidate.estimate))


def _normals(group: Group) -> Array:
    """The directions to try.

    They point towards the liver's centre, away from its nearest surface, along the axes of the patient, the liver and
    its vessels, and evenly all round.
    """
    middle, skin, axes = group.shell.mean(axis=0), group.survey.skin, group.survey.axes
    nearest = skin[np.argsort(np.square(skin - middle).sum(axis=1))]
    lines = [skin.mean(axis=0) - middle, *(middle - nearest[:n].mean(axis=0) for n in (5, 30, 150, 600))]
    lines = np.vstack([lines, axes, -axes, directions(_SPREAD_NORMALS)])
    lengths = np.linalg.norm(lines, axis=1)
    return lines[lengths > 1e-6] / lengths[lengths > 1e-6, None]
