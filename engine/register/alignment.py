"""Find the transform between two scans in memory. `verify.verify_alignment` then decides whether it can be trusted."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from ...kernels.backend.vocabulary import Array
from ...kernels.registration.points import Points
from ...kernels.registration.similarity import coefficient, correlation, mutual_information
from ...storage.errors import CaseError, Doubt
from ...storage.grid import Grid
from ..volumes.transform import Field, Transform
from .evidence import LEAST_DETAIL, LEAST_FINE_DETAIL, bone_share, detail, fine_detail, girth
from .inputs import Scans
from .nonrigid.lattices import most_voxels
from .nonrigid.refine import affine, deformable
from .nonrigid.round_trip import RoundTrip
from .options import Freedom, Metric
from .poses import degrees
from .pyramids import FEWEST_POINTS, FULL, MIDDLE, Pair, level_bytes
from .rigid.alignment import align

_SCORE_POINTS, _SCORE_BINS, _SCORE_SEED = 20_000, 32, 7
_GIRTH_RATIO = 1.6
_BONE_RATIO, _TRUNK_BONE = 4, 0.02
"""A trunk is about 2% dense bone, and a head 13%."""
_ODD_DEGREES = 60
_POINTS_BYTES = 20 * 10**6
_LATTICE_BYTES = 28
"""For each voxel of the finest lattice: the fixed scan, the sums and equations, and the verifier's arrays."""

Pose = tuple[tuple[float, ...], ...]


class Scores(BaseModel):
    """Correlation and mutual information, within either body where the fields of view overlap."""

    model_config = ConfigDict(frozen=True)

    ncc: float
    mi: float
    detail: float | None = None
    """The correlation of small structures. Format 1 does not have it."""


class Alignment(BaseModel):
    """A transform from the fixed scan's LPS millimetres to the moving scan's, and how it was found."""

    model_config = ConfigDict(frozen=True)

    pose: Pose
    field: Field | None = None
    """With `pose`, the `transform`."""
    freedom: Freedom = "rigid"
    start: Pose | None = None
    """The rigid pose that an affine or deformable transform was refined from."""
    match: Literal["detail", "outline"]
    metric: Metric
    converged: bool
    """Whether the search for the rigid pose did."""
    leftover_mm: float | None = None
    """If only a deformation shows the anatomy to be the same: its mean distance from this transform, in the body."""
    before: Scores | None
    """The scores with no transform. None if the headers place the scans with no overlap."""
    after: Scores | None

    @property
    def transform(self) -> Transform:
        return Transform(pose=self.pose, field=self.field)

    @property
    def rigid(self) -> Array:
        return np.array(self.start or self.pose)

    @property
    def notes(self) -> list[str]:
        notes: list[str] = []
        if (turn := degrees(self.rigid)) > _ODD_DEGREES:
            notes.append(Doubt(f"it was turned by {turn:.0f}°, so one header has the wrong orientation"))
        if self.leftover_mm is not None:
            left = f"the {self.freedom} transform leaves it about {self.leftover_mm:.0f} mm off"
            notes.append(Doubt(f"the anatomy has changed shape, and {left}; --transform deformable follows it"))
        if self.match == "outline" and self.field:
            notes.append(Doubt("it was deformed onto another patient, whose organs need not correspond"))
        return notes


def alignment_bytes(fixed: Grid, moving: Grid, freedom: Freedom, is_spilled: bool = False) -> int:
    """The memory that finding and verifying an alignment takes, besides the two scans themselves.

    A rigid one may need a rough deformation as evidence, which has an eighth of the voxels.
    """
    copies = sum(sum(level_bytes(grid, is_spilled)) for grid in (fixed, moving))
    voxels = max(most_voxels(fixed), most_voxels(moving))  # the verifier also registers in reverse
    return _POINTS_BYTES + copies + int(_LATTICE_BYTES * voxels / (8 if freedom == "rigid" else 1))


def find_alignment(
    scans: Scans, freedom: Freedom = "rigid", metric: Metric = "mi", other_patient: bool = False
) -> Alignment:
    """With `other_patient`, scans whose details do not match are aligned by their outlines."""
    pair, match, leftover = scans.pair, "detail", None
    found = align(pair, metric)
    transform = _refine(pair, found.pose, freedom)
    if detail(pair, Transform.of(found.pose)) < LEAST_DETAIL:
        deformed = transform if transform.field else deformable(pair, found.pose, rough=True)
        if not other_patient or _is_one_patient(pair, found.pose, deformed):
            leftover = None if transform.field else _distance(pair, transform, deformed)
        else:
            _guard_build(scans)
            found, match, metric = scans.outline_fit, "outline", "correlation"
            transform = _refine(pair, found.pose, freedom)
    return Alignment(
        pose=transform.pose,
        field=transform.field,
        freedom=freedom,
        start=None if freedom == "rigid" else Transform.of(found.pose).pose,
        match=match,
        metric=metric,
        converged=found.converged,
        leftover_mm=leftover,
        before=_scores(pair, Transform.of(np.eye(4))),
        after=_scores(pair, transform),
    )


def _refine(pair: Pair, pose: Array, freedom: Freedom) -> Transform:
    if freedom == "rigid":
        return Transform.of(pose)
    return affine(pair, pose) if freedom == "affine" else deformable(pair, pose)


def _is_one_patient(pair: Pair, pose: Array, deformed: Transform) -> bool:
    return fine_detail(pair, deformed) >= LEAST_FINE_DETAIL and not RoundTrip.of(pair, pose, deformed).fault


def score_points(pair: Pair, pose: Array) -> Points:
    return pair.sample(FULL, pose, _SCORE_POINTS, _SCORE_SEED, "either").points


def _distance(pair: Pair, first: Transform, second: Transform) -> float:
    places = pair.sample(MIDDLE, first.matrix, _SCORE_POINTS // 10, _SCORE_SEED).points.places
    apart = np.linalg.norm(first.to_moving(places) - second.to_moving(places), axis=1)
    return float(apart.sum() / max(len(apart), 1))


def _scores(pair: Pair, transform: Transform) -> Scores | None:
    pose, moving = transform.matrix, pair.moving.levels[FULL]
    if len(points := score_points(pair, pose)) < FEWEST_POINTS:
        return None
    if transform.field:
        points = points.displaced(transform.field.at(points.places))
    return Scores(
        ncc=coefficient(correlation(points, moving, pose, pair.window).value[0]),
        mi=mutual_information(points, moving, pose, pair.window, _SCORE_BINS).value[0],
        detail=detail(pair, transform),
    )


def _guard_build(scans: Scans) -> None:
    """Refuse bodies of very different width or bone content: a small body fits somewhere in any large one."""
    sides = scans.outlines.moving, scans.outlines.fixed
    girths, bones = [girth(side) for side in sides], [bone_share(side) for side in sides]
    if max(girths) > _GIRTH_RATIO * min(girths):
        difference = "one is {:.0f} mm across and the other {:.0f} mm".format(*girths)
    elif max(bones) > _BONE_RATIO * max(min(bones), _TRUNK_BONE):
        difference = "one is {:.0%} dense bone and the other {:.0%}".format(*bones)
    else:
        return
    remedy = "Use a template of the same part of the body, and of a like size."
    raise CaseError(scans.subject, f"they do not show the same part of the body: {difference}", remedy)
