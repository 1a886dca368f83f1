"""The label maps that show blood supply: each tree's territories, and what one surface disconnects."""

import numpy as np

from ....kernels.backend.vocabulary import Array
from ....kernels.masks.bits import Bits
from ..anatomy import without
from .trees import Tree

SUPPLY_LAYER = "supply"
FUNCTIONAL, NO_INFLOW, NO_OUTFLOW, NEITHER = 5, 6, 7, 8
SUPPLY_CLASSES = {FUNCTIONAL: "functional", NO_INFLOW: "no_inflow", NO_OUTFLOW: "no_outflow", NEITHER: "no_flow"}
"""The remnant's classes. Their values follow those of the main label map, so that each value has one name in a case."""


def territory_layer(tree: Tree) -> str:
    return f"{tree.kind}_territories"


def territories(tree: Tree) -> Array:
    """For each voxel of the organ, the number of the main branch that it belongs to."""
    out = np.zeros(tree.anatomy.organ.shape, np.uint8)
    for plane, owners, organ in zip(out, tree.owners, tree.anatomy.organ, strict=True):
        np.multiply(tree.branches.take(owners, mode="wrap"), organ, out=plane)
    return out


def supply_classes(remnant: Bits, perfused: Bits, drained: Bits) -> Array:
    """The label map of `SUPPLY_CLASSES`."""
    masks = remnant, without(remnant, perfused), without(remnant, drained)
    whole, unfed, undrained = (mask.unpack().view(np.uint8) for mask in masks)
    return FUNCTIONAL * whole + (NO_INFLOW - FUNCTIONAL) * unfed + (NO_OUTFLOW - FUNCTIONAL) * undrained
