"""Decide whether a transform is a true alignment, by evidence that the optimiser did not use, and check the store."""

from dataclasses import replace

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...storage.files import Digests
from ...storage.volume import Volume
from ...storage.zarr.store import Store
from ..flow import Execution
from ..prepare import verify as resampling
from ..volumes.reference import read_back_file, require, verifying
from ..volumes.transform import Transform
from . import evidence
from .alignment import Alignment, score_points
from .inputs import Inputs, Scans
from .nonrigid.refine import deformable
from .nonrigid.round_trip import RoundTrip
from .pictures import PICTURE
from .plan import Plan
from .poses import apart, misfit, move
from .pyramids import FULL, Pair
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
_DETAIL_TOLERANCE = 0.02
"""A pair that is rigid has nothing to gain."""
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
_DEFORMED = "No one matrix fits. Use --transform deformable, or crop both scans to the region that matters."
_STIFFER = "Check that they show one patient. Crop them to the region that they share, or use --transform rigid."
_SAME_PART = "Check that the two show the same part of the body."


def verify(plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, object]:
    findings, own = verify_alignment(plan, inputs), Digests()
    with verifying(inputs.subject):
        applied = move(np.array(plan.pose), plan.moved.source.corners())
        require(np.allclose(applied, inputs.moving.grid.corners(), rtol=0, atol=1e-4), "another pose was applied")
        read_back_file(store, PICTURE, own)
        _stored_field(plan.transform, store, own)
        require(own.items() <= execution.digests.items(), "the stored bytes are not the ones that were written")
    moved = Volume(inputs.moving.array, plan.applied.source)
    execution = replace(execution, digests={path: kept for path, kept in execution.digests.items() if path not in own})
    return {**findings, **resampling.verify(plan.applied, inputs.subject, moved, inputs.layers, execution, store)}


def verify_alignment(alignment: Alignment, scans: Scans) -> dict[str, float]:
    """Raise CaseError unless the transform is a true alignment. Returns what was measured."""
    with verifying(scans.subject):
        findings = _rigid_stage(alignment, scans)
        if alignment.freedom != "rigid":
            findings |= _refinement(alignment, scans.pair)
        _arithmetic(alignment, scans)
    return findings


def _rigid_stage(alignment: Alignment, scans: Scans) -> dict[str, float]:
    """The scans overlap, look alike and fix the pose. If that is the result, the reverse direction agrees with it."""
    pose, match, by_detail = alignment.rigid, alignment.match, alignment.match == "detail"
    pair = scans.pair if by_detail else scans.outlines
    sample = pair.sample(FULL, pose, _OVERLAP_POINTS, _REVERSE_SEED)
    overlap, least = pair.overlap(sample), LEAST_OVERLAP[match]
    cause = f"too little overlap: at the best pose {overlap:.0%} of the smaller body lies in the other"
    require(overlap >= least, f"{cause}, and {least:.0%} is needed", _SAME_PART)
    findings, deformed = _same_details(alignment, pair) if by_detail else (_same_outlines(scans, pose), None)
    cause = "nothing in them fixes the pose: they fit as well after a slide or a turn"
    require(evidence.firmness(pair, pose) >= LEAST_FIRMNESS, cause, "Supply scans that show more of the body.")
    findings["overlap"] = overlap
    if alignment.freedom != "rigid":
        return findings
    require(alignment.converged, "the optimiser did not converge", _DEFORMED)
    if by_detail:
        back = align(pair.reversed(), alignment.metric, _REVERSE_SEED, thorough=True)
    else:
        back = align_outlines(pair.reversed(), _REVERSE_SEED)
    places = sample.points.places
    error, most = float(apart(back.pose @ pose, np.eye(4), places)), REVERSE_VOXELS[match] * pair.coarse_mm
    if deformed:  # no rigid pose is then better defined than the shapes agree
        most = max(most, misfit(places, deformed.to_moving(places)))
    cause = f"the reverse direction disagrees by {error:.1f} mm, and {most:.1f} mm is allowed"
    require(error <= most, cause, _DEFORMED)
    return findings | {"reverse_mm": error}


def _same_details(alignment: Alignment, pair: Pair) -> tuple[dict[str, float], Transform | None]:
    """Require details that correlate, and no better in a mirror. If only a deformation shows that, it is returned."""
    pose, least = alignment.rigid, evidence.LEAST_DETAIL
    likeness = evidence.detail(pair, Transform.of(pose))
    mirrored = max(evidence.detail(pair, Transform.of(image)) for image in mirror_images(pair, pose))
    cause = f"one is mirrored: their details correlate by {likeness:.2f}, and by {mirrored:.2f} in a mirror"
    remedy = "One header has an axis the wrong way round. Convert that scan again from its DICOM files."
    require(mirrored < max(likeness + _MIRROR_GAIN, least), cause, remedy)
    if likeness >= least:
        return {"detail": likeness}, None
    deformed = alignment.transform if alignment.field else deformable(pair, pose, rough=True)
    fine = evidence.fine_detail(pair, deformed)
    cause = f"they do not show the same anatomy: at the best pose their details correlate by {likeness:.2f}"
    cause += f" ({least:.2f} is needed), and after a deformation"
    remedy = f"{_SAME_PART} If they are of different patients, add --patients different."
    require(
        fine >= evidence.LEAST_FINE_DETAIL, f"{cause} by {fine:.2f} ({evidence.LEAST_FINE_DETAIL} would do)", remedy
    )
    if not alignment.field:  # a field is tested so in any case
        require(not (fault := RoundTrip.of(pair, pose, deformed).fault), f"{cause} {fault}", remedy)
    return {"detail": likeness, "fine_detail": fine}, deformed


def _same_outlines(scans: Scans, pose: Array) -> dict[str, float]:
    likeness = evidence.outline(scans.outlines, pose)
    cause = f"they do not show the same anatomy: at the best pose their outlines correlate by {likeness:.2f}"
    require(likeness >= LEAST_OUTLINE, f"{cause}, and {LEAST_OUTLINE:.2f} is needed", _SAME_PART)
    _upright(scans)
    return {"outline": likeness}


def _refinement(alignment: Alignment, pair: Pair) -> dict[str, float]:
    """An affine or deformable transform folds nothing, loses no similarity, and is undone by the reverse direction."""
    transform, name, field = alignment.transform, alignment.freedom, alignment.field
    jacobian = float(np.linalg.det(transform.matrix))
    if field:
        jacobian = evidence.least_jacobian(transform.displacement(), float(field.grid.spacing[0]))
    require(jacobian > 0, f"the transform folds the scan: its Jacobian determinant falls to {jacobian:.2f}", _STIFFER)
    rigid, after = (evidence.detail(pair, each) for each in (Transform.of(alignment.rigid), transform))
    cause = f"the {name} transform fits worse than the rigid one: details correlate by {after:.2f}, against {rigid:.2f}"
    require(after >= rigid - _DETAIL_TOLERANCE, cause, _STIFFER)
    trip = RoundTrip.of(pair, alignment.rigid, transform, alignment.match)
    remedy = _STIFFER if field else _DEFORMED
    require(not trip.fault, str(trip.fault), remedy)
    return {"least_jacobian": jacobian, "gain": after - rigid, "reverse_mm": trip.median_mm, "disputed": trip.disputed}


def _stored_field(transform: Transform, store: Store, digests: Digests) -> None:
    """The stored displacement, from which the user's file is made, takes nodes where the applied transform does."""
    stored = store.read_displacement(digests)
    require((stored is None) == (transform.field is None), "the displacement field is missing")
    if stored and transform.field:
        field, grid = stored
        require(grid == transform.field.grid, "the displacement field is not on the planned grid")
        index = np.random.default_rng(_REVERSE_SEED).integers(grid.shape, size=(_OVERLAP_POINTS, 3))
        moved = grid.world(index) + field[:, *index.T].T
        is_same = np.allclose(moved, transform.to_moving(grid.world(index)), rtol=0, atol=1e-3)
        require(is_same, "the stored displacement field is not the one that was applied")


def _upright(scans: Scans) -> None:
    """Require that no reversal of the moving scan fits better. Any two trunks fit roughly, even if one is reversed."""
    pair = scans.outlines
    upright = scans.outline_fit.value
    fit, how = max(
        (align_outlines(replace(pair, moving=pair.moving.mirrored(signs))).value, how)
        for how, signs in _REVERSALS.items()
    )
    cause = f"their outlines fit better with one scan {how}: by {fit:.2f}, against {upright:.2f}"
    remedy = f"{_SAME_PART} If they do, one header has an axis the wrong way round: convert that scan again."
    require(fit <= upright + _REVERSAL_GAIN, cause, remedy)


def _arithmetic(alignment: Alignment, scans: Scans) -> None:
    """The transform is of the kind that was asked for, and the source voxels have the recorded correlation."""
    transform, pair = alignment.transform, scans.pair
    require(Transform.of(alignment.rigid).is_rigid, "the pose is not rigid")
    require(bool(transform.field) == (alignment.freedom == "deformable"), f"the transform is not {alignment.freedom}")
    points = score_points(pair, transform.matrix)
    ncc = evidence.source_correlation(scans.fixed, scans.moving, pair, points, transform)
    is_as_claimed = alignment.after and abs(alignment.after.ncc - ncc) < _NCC_TOLERANCE
    require(is_as_claimed, f"the sources correlate by {ncc:.3f}, not as claimed")
