"""Score the axial slices of a case, and choose the three that show the most."""

from collections.abc import Mapping

import numpy as np

from ....kernels.backend.vocabulary import Array
from ....kernels.masks.bits import Bits
from ..structures import VESSELS

WINDOW_HU = (-160, 240)
_COUNT, _APART, _BINS = 3, 5, 64
_LATTICE = 128
"""A slice's entropy is estimated from about this many of its rows and columns."""


def windowed(hu: Array, levels: int) -> Array:
    """Map HU within `WINDOW_HU` to the whole numbers from 0 to `levels` - 1."""
    low, high = WINDOW_HU
    return np.clip((hu - np.float32(low)) * np.float32(levels / (high - low)), 0, levels - 1).astype(np.uint8)


def scores(masks: Mapping[str, Array], has_lesion: Array, image: Array | None, slice_pixels: int) -> Array:
    """Score each slice of the masks, by the terms in docs/review.md. A slice with no mask scores 0.

    Scores are not capped at 1 here. `image` holds the same slices as the masks, uncropped.
    """
    bits = {name: Bits.of(mask) for name, mask in masks.items()}
    present = {name: mask.words.any(axis=(1, 2)) for name, mask in bits.items()}
    area = np.bitwise_count(Bits.union(list(bits.values())).words).sum(axis=(1, 2))
    if not len(used := np.flatnonzero(area)):
        return np.zeros(len(area))
    has_vessel = np.any([present[name] for name in VESSELS if name in present], axis=0)
    from_middle = np.abs(np.arange(len(area)) - (used[0] + used[-1]) / 2) / max((used[-1] - used[0]) / 2, 1)
    total = 0.25 * np.minimum(sum(present.values()) / 6, 1) + 0.25 * np.minimum(5 * area / slice_pixels, 1)
    total += 0.2 * has_lesion + 0.15 * (1 - from_middle) + has_vessel * np.where(has_lesion, 0.2, 0.1)
    if image is not None:
        total[used] += [0.15 * _entropy(image[n]) / 6 for n in used]
    return np.where(area > 0, total, 0)


def _entropy(plane: Array) -> float:
    lattice = plane[tuple(slice(None, None, max(n // _LATTICE, 1)) for n in plane.shape)]
    counts = np.bincount(windowed(lattice, _BINS).ravel())
    shares = counts[counts > 0] / lattice.size
    return -float(shares @ np.log2(shares))


def best(scores: Array) -> list[int]:
    """The indices of the key slices, best first. They are at least five slices apart where that is possible."""
    ranked = [n for n in np.argsort(-scores, kind="stable").tolist() if scores[n] > 0]
    taken: list[int] = []
    for apart in (_APART, 1):
        for n in ranked:
            if len(taken) < _COUNT and all(abs(n - other) >= apart for other in taken):
                taken.append(n)
    return sorted(taken, key=ranked.index)
