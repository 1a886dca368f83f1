"""Whether a volume's values can be Hounsfield units."""

import math

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...storage.errors import CaseError
from ...storage.volume import AIR_HU
from ...storage.zarr.spill import slabs

_SAMPLE = 100_000
_FAT_HU = -20
"""Every CT holds fat, air or noise below this."""
_LUNG_HU = -800


def check_hu(array: Array, subject: str, may_be_windowed: bool = False) -> None:
    """Refuse masks, MR, normalised or windowed images, and stored values that were never rescaled."""
    step, plane = math.prod(array.shape) // _SAMPLE * 2 + 1, array.shape[1] * array.shape[2]
    sample = np.concatenate([array[s].reshape(-1)[-s[0].start * plane % step :: step].copy() for s in slabs(array)])
    objection = _objection(sample[None, None]) and _objection(array)
    objection = objection or _raised_within_padding(array, sample) or _displaced(sample)
    if objection := objection or (not may_be_windowed and _windowed(sample)):
        remedy = "Supply the original CT in Hounsfield units. If this is a mask, name or list it as one."
        raise CaseError(subject, f"its values are not HU: {objection}", remedy)


def _objection(array: Array) -> str | None:
    low, high = min(array[slab].min() for slab in slabs(array)), max(array[slab].max() for slab in slabs(array))
    if low == high:
        return f"every voxel is {low:g}"
    if low > _FAT_HU:
        return f"they run from {low:g} to {high:g}, with no air or fat"

    def share(start: float, stop: float) -> float:
        parts = (array[slab] for slab in slabs(array))
        return sum(np.count_nonzero((part >= start) & (part < stop)) for part in parts) / math.prod(array.shape)

    if share(4000, np.inf) > 0.25 or (share(-np.inf, -4000) > 0.1 and share(-1100, -900) < 0.01):
        return f"they run from {low:g} to {high:g}, far outside the range of tissue"
    if share(-1200, -200) < 0.001 and min(share(-50, 100), share(850, 1200)) > 0.05 and low < -1200:
        return "air is near 0 and tissue near 1000, so the rescale intercept is missing"
    return None


def _displaced(sample: Array) -> str | None:
    """Soft tissue makes a peak. In HU it is near 0, and neither bone nor air can stand in for it."""

    def share(start: float, stop: float) -> float:
        return np.count_nonzero((sample >= start) & (sample < stop)) / sample.size

    if share(-1200, -200) < 0.001 and share(850, 1200) > max(0.05, 2 * share(300, 750), 2 * share(1300, 1750)):
        return "it has no air, and its tissue is near 1000, so the rescale intercept is missing"
    below_air = share(-2020, -1200) - share(-2000, -1999)  # which is a usual padding
    if below_air > 0.02 and share(-200, 200) < min(share(-850, -400), share(-1150, -850) / 4):
        return "air is near -2000 and tissue near -1000, so the rescale intercept was applied twice"
    return None


def _windowed(sample: Array) -> str | None:
    low, high = sample.min(), sample.max()
    is_clipped = low > _LUNG_HU and (sample == low).mean() > 0.05 and (sample == high).mean() > 0.001
    if is_clipped and sample.size > 1000 and len(np.unique(sample)) > 50:
        return f"they have been clipped to a window of {low:g} to {high:g}"
    return None


def _raised_within_padding(array: Array, sample: Array) -> str | None:
    """Padding that was made air must not pass for the air that the scan itself lacks."""
    if not (sample == AIR_HU).any() or ((sample < -200) & (sample != AIR_HU)).any():
        return None
    (depth, *plane) = array.shape
    inner = [slice(n // 6, n - n // 6) for n in plane]
    middle = np.concatenate([array[z : z + 1, *inner] for z in range(0, depth, depth // 8 + 1)])
    if middle.min() > -200 and np.count_nonzero(middle > 800) > 0.25 * middle.size:
        return "only its padding is air and most tissue is as dense as bone, so the rescale intercept is wrong"
    return None
