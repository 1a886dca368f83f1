"""The plan for one pair. The pose is found here, so that execution and replay only apply it."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from ...kernels.backend.vocabulary import Array
from ...kernels.registration.points import Points
from ...kernels.registration.similarity import coefficient, correlation, mutual_information
from ...storage.cases import Scan
from ...storage.errors import CaseError
from ...storage.grid import Grid
from ..hardware import PROCESS_BYTES
from ..prepare import plan as resampling
from ..prepare.recipe import Recipe
from .evidence import LEAST_DETAIL, bone_share, detail, girth
from .inputs import Inputs
from .options import Metric, Options
from .pyramids import FEWEST_POINTS, FULL, Pair
from .rigid.alignment import align

_SCORE_POINTS, _SCORE_BINS, _SCORE_SEED = 20_000, 32, 7
_GIRTH_RATIO = 1.6
_BONE_RATIO, _TRUNK_BONE = 4, 0.02
"""A trunk is about 2% dense bone, and a head 13%."""


class Scores(BaseModel):
    """Correlation and mutual information, within either body where the fields of view overlap."""

    model_config = ConfigDict(frozen=True)

    ncc: float
    mi: float


class Plan(BaseModel):
    """Every decision about one pair. Execution and replay need only this and the input."""

    model_config = ConfigDict(frozen=True)

    pose: tuple[tuple[float, ...], ...]
    """From the fixed scan's LPS millimetres to the moving scan's."""
    match: Literal["detail", "outline"]
    metric: Metric
    converged: bool
    before: Scores | None
    """The scores with no transform. None if the headers place the scans with no overlap."""
    after: Scores | None
    moved: resampling.Plan
    """The plan for resampling. Its source grid is the moving scan's, moved by the pose into the fixed scan's space."""

    @property
    def matrix(self) -> Array:
        return np.array(self.pose)


def peak_bytes(scans: tuple[Scan, Scan], options: Options) -> int:
    """A worker's memory: the moving scan and its result as in `prepare`, the fixed scan, and working copies."""
    fixed, moving = (scan.header()[0] for scan in scans)
    copies = sum(16 * grid.voxels for grid in (fixed, moving) if grid.slices is not None)
    copies += scans[0].traits.held_bytes * fixed.voxels + scans[1].traits.held_bytes * moving.voxels
    copies += 4 * moving.voxels * (options.interpolation == "cubic")
    target = resampling.uncropped(fixed, options.spacing)
    return PROCESS_BYTES + 5 * fixed.voxels + 6 * moving.voxels + 5 * target.voxels + copies


def resolve(inputs: Inputs, options: Options, structures: dict[str, int]) -> Plan:
    pair = inputs.pair
    found, match, metric = align(pair, options.metric), "detail", options.metric
    if options.patients == "different" and detail(pair, found.pose) < LEAST_DETAIL:
        _guard_build(inputs)
        found, match, metric = inputs.outline_fit, "outline", "correlation"
    recipe = Recipe(
        spacing=options.spacing,
        intensity=inputs.intensity[0],
        knots=inputs.intensity[1],
        calibration=None,
        interpolation=options.interpolation,
        crop=True,
        classes={**inputs.classes, **{value: name for name, value in structures.items()}},
        structures=structures,
    )
    grid = inputs.moving.grid
    placed = np.linalg.solve(found.pose, grid.matrix)
    moved = resampling.Plan(
        recipe=recipe,
        source=Grid.of(grid.shape, placed[:3, :3], placed[:3, 3], grid.slices),
        target=resampling.uncropped(inputs.fixed.grid, options.spacing),
        resampled=True,
        whole=False,
    )
    return Plan(
        pose=tuple(map(tuple, found.pose.tolist())),
        match=match,
        metric=metric,
        converged=found.converged,
        before=_scores(pair, np.eye(4)),
        after=_scores(pair, found.pose),
        moved=moved,
    )


def score_points(pair: Pair, pose: Array) -> Points:
    return pair.sample(FULL, pose, _SCORE_POINTS, _SCORE_SEED, "either").points


def _scores(pair: Pair, pose: Array) -> Scores | None:
    points, moving = score_points(pair, pose), pair.moving.levels[FULL]
    if len(points) < FEWEST_POINTS:
        return None
    return Scores(
        ncc=coefficient(correlation(points, moving, pose, pair.window).value[0]),
        mi=mutual_information(points, moving, pose, pair.window, _SCORE_BINS).value[0],
    )


def _guard_build(inputs: Inputs) -> None:
    """Refuse bodies of very different width or bone content: a small body fits somewhere in any large one."""
    scans = inputs.outlines.moving, inputs.outlines.fixed
    girths, bones = [girth(scan) for scan in scans], [bone_share(scan) for scan in scans]
    if max(girths) > _GIRTH_RATIO * min(girths):
        difference = "one is {:.0f} mm across and the other {:.0f} mm".format(*girths)
    elif max(bones) > _BONE_RATIO * max(min(bones), _TRUNK_BONE):
        difference = "one is {:.0%} dense bone and the other {:.0%}".format(*bones)
    else:
        return
    remedy = "Use a template of the same part of the body, and of a like size."
    raise CaseError(inputs.subject, f"they do not show the same part of the body: {difference}", remedy)
