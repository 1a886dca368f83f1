"""Dilation, erosion and closing by a ball whose radius is a length, whatever the voxels' shape."""

import numpy as np
from numpy.typing import ArrayLike

from ..backend.device import as_spacing
from ..backend.vocabulary import Array
from .bits import Bits
from .distance import distances

_ON_THE_SPHERE = 1 + 1e-6
"""A voxel exactly one radius away belongs to the ball, however its distance was rounded."""
_MOST_ROWS = 200
"""For a ball of more rows than this, a distance transform is quicker."""


def ball_dilation(mask: Array, radius: float, spacing: ArrayLike = 1.0) -> Array:
    """Grow a mask by a ball: keep every voxel whose centre is within `radius` of a mask voxel's.

    Args:
        mask: A 3-D array, in which every voxel that is not zero counts.
        radius: In millimetres, or whatever the unit of `spacing` is.
        spacing: The size of a voxel in millimetres: one number, or three in the array's axis order.

    Returns:
        A boolean mask of the same shape.

    >>> lesion = np.zeros((5, 5, 5), bool)
    >>> lesion[2, 2, 2] = True
    >>> ball_dilation(lesion, 1.0, (2.5, 1.0, 1.0)).sum(axis=(1, 2)).tolist()
    [0, 0, 5, 0, 0]
    """
    return dilated(Bits.of(mask), radius, as_spacing(spacing)).unpack()


def ball_erosion(mask: Array, radius: float, spacing: ArrayLike = 1.0) -> Array:
    """Shrink a mask by a ball: keep the voxels with no zero voxel within `radius`.

    The volume's border erodes nothing.

    Args:
        mask: A 3-D array, in which every voxel that is not zero counts.
        radius: In millimetres, or whatever the unit of `spacing` is.
        spacing: The size of a voxel in millimetres: one number, or three in the array's axis order.

    Returns:
        A boolean mask of the same shape.

    >>> mask = np.array([[[0, 1, 1, 1, 0, 0, 1]]], bool)
    >>> ball_erosion(mask, 1.0).ravel().astype(int).tolist()
    [0, 0, 1, 0, 0, 0, 0]
    """
    return eroded(Bits.of(mask), radius, as_spacing(spacing)).unpack()


def ball_closing(mask: Array, radius: float, spacing: ArrayLike = 1.0) -> Array:
    """Fill the gaps of a mask that a ball cannot enter, by a dilation and then an erosion.

    Args:
        mask: A 3-D array, in which every voxel that is not zero counts.
        radius: In millimetres, or whatever the unit of `spacing` is.
        spacing: The size of a voxel in millimetres: one number, or three in the array's axis order.

    Returns:
        A boolean mask that contains the original.

    >>> mask = np.array([[[0, 0, 1, 0, 0, 1, 0, 0]]], bool)
    >>> ball_closing(mask, 1.0).ravel().astype(int).tolist()
    [0, 0, 1, 1, 1, 1, 0, 0]
    """
    return closed(Bits.of(mask), radius, as_spacing(spacing)).unpack()


def dilated(bits: Bits, radius: float, spacing: Array) -> Bits:
    if not 0 <= radius < np.inf:
        raise ValueError(f"the radius must be a length of 0 or more, got {radius}")
    radius *= _ON_THE_SPHERE
    reach = np.minimum(radius // spacing, bits.shape).astype(int)
    if reach.max() < 64:
        z, y = np.mgrid[-reach[0] : reach[0] + 1, -reach[1] : reach[1] + 1].reshape(2, -1)
        left = radius**2 - (z * spacing[0]) ** 2 - (y * spacing[1]) ** 2
        rows = np.column_stack([z, y, np.minimum(np.sqrt(np.abs(left)) // spacing[2], reach[2])])[left >= 0]
        if len(rows) <= _MOST_ROWS:
            return bits.dilate(rows.astype(np.int64))
    if not (box := bits.box(reach)):
        return bits
    beyond = Bits.above(distances(~bits.crop(box), spacing), radius)
    return Bits.of((~beyond).unpack_into(bits.shape, box))


def eroded(bits: Bits, radius: float, spacing: Array) -> Bits:
    return ~dilated(~bits, radius, spacing)


def closed(bits: Bits, radius: float, spacing: Array) -> Bits:
    return eroded(dilated(bits, radius, spacing), radius, spacing)
