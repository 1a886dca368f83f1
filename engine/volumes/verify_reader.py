"""Check what our readers give against a second reader's sample of the same file."""

from itertools import product

import numpy as np

from ...storage.grid import Array
from ...storage.volume import AIR_HU, LABEL_TOLERANCE, PADDING_HU, Volume
from .reference import VerificationFailed, require, verifying
from .sample import gather

_TOLERANCE_HU = 0.01
_FURTHEST_VOXELS = 3


def verify_reader(volume: Volume, subject: str, is_mask: bool = False) -> None:
    """At each place in the patient that the second reader sampled, the volume must have a voxel with its value."""
    with verifying(subject):
        spots, grid = volume.spots, volume.grid
        if spots is None:
            raise VerificationFailed("no second reader has seen it")
        last, tolerance = np.array(grid.shape) - 1, LABEL_TOLERANCE if is_mask else _TOLERANCE_HU
        index = np.clip(np.rint(grid.index(spots.world)), 0, last).astype(int)
        apart = np.linalg.norm(grid.world(index) - spots.world, axis=1).max(initial=0)
        require(apart <= spots.tolerance_mm, f"its voxels lie up to {apart:.3g} mm from where {spots.reader} puts them")
        ours = gather(volume.array, index)
        wrong = np.flatnonzero(~_agree(ours, spots.values, tolerance))
        reach = np.minimum(2 * spots.tolerance_mm // grid.spacing, _FURTHEST_VOXELS).astype(int)
        if len(wrong) and reach.any():  # with very fine voxels, the nearest one need not be the one that was meant
            around = np.clip(index[wrong, None] + list(product(*(range(-n, n + 1) for n in reach))), 0, last)
            places = grid.world(around.reshape(-1, 3)).reshape(around.shape)
            is_near = np.linalg.norm(places - spots.world[wrong, None], axis=2) <= spots.tolerance_mm
            agree = _agree(gather(volume.array, around), spots.values[wrong, None], tolerance)
            wrong = wrong[~(is_near & agree).any(axis=1)]
        if len(wrong):
            n, finding = wrong[0], f"{len(wrong)} of {len(index)} sampled voxels differ from what {spots.reader} reads"
            raise VerificationFailed(
                f"{finding}; voxel {index[n].tolist()} is {ours[n]:.6g}, not {spots.values[n]:.6g}"
            )


def _agree(ours: Array, theirs: Array, tolerance: float) -> Array:
    """The DICOM reader has already made padding air."""
    return (np.abs(ours - theirs) <= tolerance + 1e-6 * np.abs(theirs)) | ((ours == AIR_HU) & (theirs <= PADDING_HU))
