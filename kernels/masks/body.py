"""The patient's body in a CT volume."""

import numpy as np

from ..backend.vocabulary import Array
from .bits import Bits
from .components import Components
from .morphology import closed
from .regions import Regions

BODY_HU = -500
LARGE_SHARE = 0.1
"""A component this large, relative to the largest, is inside the box: the second leg, or an arm."""
COVERED_SHARE = 0.8
"""However the tissue is split up, the box holds at least this much of it."""
_CLOSING_VOXELS = 2
CLOSING_REACH = 2 * _CLOSING_VOXELS
"""How far away a voxel can change the closed mask."""


def tissue(hu: Array) -> Components:
    """The 6-connected components of the voxels above -500 HU."""
    return Components.of(Bits.above(hu, BODY_HU), connectivity=6)


def large_box(regions: Regions) -> tuple[slice, ...] | None:
    """Around every large component of tissue; None if there is none."""
    if not regions.sizes.any():
        return None
    order = np.argsort(-regions.sizes, kind="stable")
    sizes = regions.sizes[order]
    needed = np.cumsum(sizes) - sizes < COVERED_SHARE * sizes.sum()
    return regions.box(order[needed | (sizes >= LARGE_SHARE * sizes[0])])


def closed_body(components: Components, numbers: Array) -> Bits:
    return closed(components.select(numbers), _CLOSING_VOXELS, np.ones(3))


def body_mask(hu: Array) -> Array:
    """The largest 6-connected component above -500 HU, closed with a ball of two voxels, as booleans."""
    components = tissue(hu)
    return closed_body(components, np.array([components.measure().sizes.argmax()])).unpack()


def body_box(hu: Array) -> tuple[slice, ...] | None:
    """The slices that crop a volume to the body and other large components; None if all is air.

    >>> cropped = ct[body_box(ct)]
    """
    return large_box(tissue(hu).measure())
