"""Decide whether a pose is a true alignment, by evidence that the optimiser did not use, and check what was stored."""

from dataclasses import replace

import numpy as np

from ...storage.volume import Volume
from ...storage.zarr.store import Store
from ..flow import Execution
from ..prepare import verify as resampling
from ..volumes.reference import require, verifying
from . import evidence
from .inputs import Inputs
from .plan import Plan, score_points
from .poses import apart, move
from .pyramids import FULL
from .rigid.alignment import align, mirror_images
from .rigid.outlines import align_outlines

LEAST_OVERLAP = {"detail": 0.08, "outline": 0.5}
"""For each kind of match, the share of the smaller body that must lie in the other."""
LEAST_OUTLINE = 0.5
"""Real abdomens of different patients reach 0.56 to 0.80, and a head in an abdomen 0.48."""
LEAST_FIRMNESS = 0.05
"""Real scans reach 0.14 to 0.42, and a noisy tube 0.03."""
REVERSE_VOXELS = {"detail": 0.3, "outline": 0.5}
"""How far the reverse registration may disagree, in coarse voxels. For a trunk one is about 11 mm."""
_REVERSE_SEED, _OVERLAP_POINTS = 11, 5000
_NCC_TOLERANCE = 0.03
_MIRROR_GAIN = 0.1
_REVERSALS = {
    "turned over": (-1, -1, 1),
    "turned end for end": (-1, 1, -1),
    "mirrored head to foot": (1, 1, -1),
    "mirrored front to back": (1, -1, 1),
    "mirrored left to right": (-1, 1, 1),
}
_REVERSAL_GAIN = 0.03
"""Real abdomens fit 0.02 to 0.2 worse when reversed."""
_DEFORMED = "No one rigid pose fits. Crop both scans to the region that matters, or use deformable registration."
_SAME_PART = "Check that the two show the same part of the body."


def verify(plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, object]:
    with verifying(inputs.subject):
        findings = _alignment(plan, inputs)
        _arithmetic(plan, inputs)
    moved = Volume(inputs.moving.array, plan.moved.source)
    return {**findings, **resampling.verify(plan.moved, inputs.subject, moved, inputs.layers, execution, store)}


def _alignment(plan: Plan, inputs: Inputs) -> dict[str, float]:
    """The scans overlap, look alike and fix the pose, and registering them the other way round agrees."""
    pose, by_detail = plan.matrix, plan.match == "detail"
    pair = inputs.pair if by_detail else inputs.outlines
    sample = pair.sample(FULL, pose, _OVERLAP_POINTS, _REVERSE_SEED)
    overlap, least = pair.overlap(sample), LEAST_OVERLAP[plan.match]
    cause = f"too little overlap: at the best pose {overlap:.0%} of the smaller body lies in the other"
    require(overlap >= least, f"{cause}, and {least:.0%} is needed", _SAME_PART)
    likeness = _likeness(plan, inputs)
    if not by_detail:
        _upright(inputs)
    cause = "nothing in them fixes the pose: they fit as well after a slide or a turn"
    require(evidence.firmness(pair, pose) >= LEAST_FIRMNESS, cause, "Supply scans that show more of the body.")
    require(plan.converged, "the optimiser did not converge", _DEFORMED)
    if by_detail:
        back = align(pair.reversed(), plan.metric, _REVERSE_SEED, thorough=True)
    else:
        back = align_outlines(pair.reversed(), _REVERSE_SEED)
    error = float(apart(back.pose @ pose, np.eye(4), sample.points.places))
    most = REVERSE_VOXELS[plan.match] * pair.coarse_mm
    cause = f"the reverse direction disagrees by {error:.1f} mm, and {most:.1f} mm is allowed"
    require(error <= most, cause, _DEFORMED)
    return {"overlap": overlap, plan.match: likeness, "reverse_mm": error}


def _likeness(plan: Plan, inputs: Inputs) -> float:
    """Require the scans to correlate well enough, and no better in a mirror. Returns the correlation."""
    pose = plan.matrix
    if plan.match == "detail":
        likeness, least = evidence.detail(inputs.pair, pose), evidence.LEAST_DETAIL
        mirrored = max(evidence.detail(inputs.pair, image) for image in mirror_images(inputs.pair, pose))
        cause = f"one is mirrored: their details correlate by {likeness:.2f}, and by {mirrored:.2f} in a mirror"
        remedy = "One header has an axis the wrong way round. Convert that scan again from its DICOM files."
        require(mirrored < max(likeness + _MIRROR_GAIN, least), cause, remedy)
        remedy = f"{_SAME_PART} If they are of different patients, add --patients different."
    else:
        likeness, least, remedy = evidence.outline(inputs.outlines, pose), LEAST_OUTLINE, _SAME_PART
    cause = f"they do not show the same anatomy: at the best pose their {plan.match}s correlate by {likeness:.2f}"
    require(likeness >= least, f"{cause}, and {least:.2f} is needed", remedy)
    return likeness


def _upright(inputs: Inputs) -> None:
    """Require that no reversal of the moving scan fits better. Any two trunks fit roughly, even if one is reversed."""
    pair = inputs.outlines
    upright = inputs.outline_fit.value
    fit, how = max(
        (align_outlines(replace(pair, moving=pair.moving.mirrored(signs))).value, how)
        for how, signs in _REVERSALS.items()
    )
    cause = f"their outlines fit better with one scan {how}: by {fit:.2f}, against {upright:.2f}"
    remedy = f"{_SAME_PART} If they do, one header has an axis the wrong way round: convert that scan again."
    require(fit <= upright + _REVERSAL_GAIN, cause, remedy)


def _arithmetic(plan: Plan, inputs: Inputs) -> None:
    """The pose is rigid, it is the one that was applied, and the source voxels have the recorded correlation."""
    pose, pair = plan.matrix, inputs.pair
    ncc = evidence.source_correlation(inputs.fixed, inputs.moving, pair, score_points(pair, pose), pose)
    is_rigid = np.allclose(pose[:3, :3].T @ pose[:3, :3], np.eye(3)) and np.linalg.det(pose) > 0
    require(is_rigid, "the pose is not rigid")
    applied = move(pose, plan.moved.source.corners())
    require(np.allclose(applied, inputs.moving.grid.corners(), rtol=0, atol=1e-4), "another pose was applied")
    is_as_claimed = plan.after and abs(plan.after.ncc - ncc) < _NCC_TOLERANCE
    require(is_as_claimed, f"the sources correlate by {ncc:.3f}, not as claimed")
