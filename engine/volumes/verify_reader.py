"""Check what our readers give against a second reader's sample of the same file."""

import numpy as np

from ...storage.volume import AIR_HU, LABEL_TOLERANCE, PADDING_HU, Volume
from .reference import require, verifying
from .sample import gather

_TOLERANCE_HU = 0.01


def verify_reader(volume: Volume, subject: str, is_mask: bool = False) -> None:
    """At each place in the patient that the second reader sampled, the volume must have a voxel with its value."""
    if (spots := volume.spots) is None:
        return
    with verifying(subject):
        grid = volume.grid
        index = np.clip(np.rint(grid.index(spots.world)), 0, np.array(grid.shape) - 1).astype(int)
        apart = np.linalg.norm(grid.world(index) - spots.world, axis=1).max()
        require(apart <= spots.tolerance_mm, f"its voxels lie up to {apart:.3g} mm from where {spots.reader} puts them")
        ours = gather(volume.array, index).astype(float)
        right = np.isclose(ours, spots.values, rtol=1e-6, atol=LABEL_TOLERANCE if is_mask else _TOLERANCE_HU)
        right |= (ours == AIR_HU) & (spots.values <= PADDING_HU)
        n = right.argmin()
        require(
            right.all(),
            f"{(~right).sum()} of {len(right)} sampled voxels differ from what {spots.reader} reads; "
            f"voxel {index[n].tolist()} is {ours[n]:.6g}, not {spots.values[n]:.6g}",
        )
