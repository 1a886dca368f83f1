"""The patient's body in a CT volume."""

import numpy as np

from ..backend.vocabulary import Array
from .bits import Bits
from .components import Components
from .morphology import closed
from .regions import Regions

BODY_HU = -500
LARGE_SHARE = 0.1
"""The box includes any piece with this share of the largest one's size, such as the second leg or an arm."""
COVERED_SHARE = 0.8
"""However the tissue is split up, the box holds at least this much of it."""
_CLOSING_VOXELS = 2
CLOSING_REACH = 2 * _CLOSING_VOXELS
"""A voxel can affect the closed mask up to this many voxels away."""


def tissue(hu: Array) -> Components:
    """The 6-connected components of the voxels above -500 HU."""
    return Components.of(Bits.above(hu, BODY_HU), connectivity=6)


def large_box(regions: Regions) -> tuple[slice, ...] | None:
    """The bounding box of every large piece of tissue, or None if there is no tissue."""
    if not regions.sizes.any():
        return None
    order = np.argsort(-regions.sizes, kind="stable")
    sizes = regions.sizes[order]
    needed = np.cumsum(sizes) - sizes < COVERED_SHARE * sizes.sum()
    return regions.box(order[needed | (sizes >= LARGE_SHARE * sizes[0])])


def closed_body(components: Components, numbers: Array) -> Bits:
    return closed(components.select(numbers), _CLOSING_VOXELS, np.ones(3))


def body_mask(hu: Array) -> Array:
    """Find the patient's body: the largest 6-connected piece above -500 HU, closed with a ball of two voxels.

    Args:
        hu: A 3-D CT image in Hounsfield units.

    Returns:
        A boolean mask of the same shape.

    >>> ct = np.full((12, 12, 12), -1000, np.int16)
    >>> ct[3:9, 3:9, 3:9] = 40
    >>> ct[5, 5, 5] = -1000  # a bubble of gas
    >>> int(body_mask(ct).sum())
    216
    """
    components = tissue(hu)
    return closed_body(components, np.array([components.measure().sizes.argmax()])).unpack()


def body_box(hu: Array) -> tuple[slice, ...] | None:
    """Find the bounding box of the body, and of other large pieces of tissue such as an arm.

    Args:
        hu: A 3-D CT image in Hounsfield units.

    Returns:
        A slice for each axis, or None if no voxel is above -500 HU.

    >>> ct = np.full((12, 12, 12), -1000, np.int16)
    >>> ct[2:10, 3:9, 4:8] = 40
    >>> ct[body_box(ct)].shape
    (8, 6, 4)
    """
    return large_box(tissue(hu).measure())
