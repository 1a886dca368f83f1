"""The patient's body in a CT volume."""

from dataclasses import dataclass

import numpy as np

from .bits import Bits
from .components import Components
from .morphology import closed
from .teams import Array

BODY_HU = -500
LARGE_SHARE = 0.1
"""A component this large, relative to the largest, is inside the box: the second leg, or an arm."""
COVERED_SHARE = 0.8
"""However the tissue is split up, the box holds at least this much of it."""
_CLOSING_VOXELS = 2


@dataclass(frozen=True)
class Body:
    """The 6-connected components of the voxels above -500 HU."""

    components: Components
    largest: int
    box: tuple[slice, ...] | None
    """Around every large component; None if the volume holds only air."""

    @staticmethod
    def of(hu: Array) -> "Body":
        components = Components.of(Bits.above(hu, BODY_HU), connectivity=6)
        if components.count == 0:
            return Body(components, 0, None)
        regions = components.measure()
        order = np.argsort(-regions.sizes, kind="stable")
        sizes = regions.sizes[order]
        needed = np.cumsum(sizes) - sizes < COVERED_SHARE * sizes.sum()
        return Body(components, int(order[0]), regions.box(order[needed | (sizes >= LARGE_SHARE * sizes[0])]))

    def mask(self) -> Bits:
        """The largest component, closed with a ball of two voxels."""
        return closed(self.components.select(np.array([self.largest])), _CLOSING_VOXELS, np.ones(3))


def body_mask(hu: Array) -> Array:
    """The largest 6-connected component above -500 HU, closed with a ball of two voxels, as booleans."""
    return Body.of(hu).mask().unpack()


def body_box(hu: Array) -> tuple[slice, ...] | None:
    """The slices that crop a volume to the body and other large components; None if all is air.

    >>> cropped = ct[body_box(ct)]
    """
    return Body.of(hu).box
