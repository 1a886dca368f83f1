"""Whether a sample of voxels can be Hounsfield units, judged by where its air and its tissue lie."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...storage.errors import CaseError, Doubt
from ...storage.grid import Array
from ...storage.volume import AIR_HU, PADDING_HU

TISSUE_HU = -500
FAT_HU = -20
"""Every CT holds fat, air or noise below this."""
_LUNG_HU = -800
_FEWEST = 1000
"""Fewer values than this have no distribution to judge."""
_LIFE_SIZE_MM = 150
"""A field this wide cannot lie within a lung."""


@dataclass(frozen=True)
class Values:
    """A scan's sampled voxels, without its padding."""

    ordered: Array
    padding: tuple[float, ...]
    padded: float
    """The share of the sample that was padding."""

    @staticmethod
    def of(sample: Array) -> "Values":
        """Padding is a value far below air that many voxels share. Air that was scaled down keeps its noise."""
        ordered = np.sort(sample.astype(np.float32), axis=None).astype(float)
        deep = np.rint(ordered[: np.searchsorted(ordered, PADDING_HU, "right")])
        levels, counts = np.unique(deep, return_counts=True)
        padding = levels[(counts >= max(0.25 * len(deep), 4)) & (counts < len(ordered))]
        is_padding = np.repeat(np.isin(levels, padding), counts)
        kept = np.concatenate([ordered[: len(deep)][~is_padding], ordered[len(deep) :]])
        return Values(kept if len(kept) else ordered, tuple(padding.tolist()), is_padding.sum() / len(ordered))

    def share(self, start: float, stop: float = np.inf) -> float:
        """Of the values from `start` up to `stop`."""
        return float(np.searchsorted(self.ordered, stop) - np.searchsorted(self.ordered, start)) / len(self.ordered)

    def share_of(self, value: float) -> float:
        return self.share(value, np.nextafter(value, np.inf))

    def median(self, start: float, stop: float = np.inf) -> float:
        middle = (np.searchsorted(self.ordered, start) + np.searchsorted(self.ordered, stop, "right") - 1) // 2
        return float(self.ordered[middle])

    def without_lone_floor(self) -> "Values | None":
        """The other values, if the lowest stands far apart. Scaled or shifted padding does, and can look like air."""
        low = self.ordered[0]
        rest = self.ordered[np.searchsorted(self.ordered, low, "right") :]
        count = len(self.ordered) - len(rest)
        is_lone = len(rest) > max(count // 20, _FEWEST) and rest[count // 20] - low > 0.15 * abs(low)
        return Values(rest, (), 0) if is_lone and count > len(rest) // 200 else None

    @cached_property
    def levels(self) -> "Levels | None":
        """Where gas and tissue lie, if the values fall into two groups with a valley between, on whatever scale."""
        floor, top = self.ordered[[len(self.ordered) // 100, -1 - len(self.ordered) // 100]]
        tissue = self.median(floor + 0.4 * (top - floor))
        gas, valley, slope = (floor + part * (tissue - floor) for part in (0.25, 0.4, 0.65))
        if len(self.ordered) < _FEWEST or self.share(-np.inf, gas) <= max(0.07, 2 * self.share(valley, slope)):
            return None
        return Levels(floor, self.median(-np.inf, valley), tissue)


class Levels(NamedTuple):
    floor: float
    """The first percentile."""
    gas: float
    """The median of the lower group: air and lung or, in a crop without them, fat."""
    tissue: float


def check_hu(values: Values, field_mm: float, subject: str) -> list[Doubt]:
    """Refuse what is not HU: MR, normalised or windowed images, and values that were scaled, shifted or negated.

    `field_mm` is the narrower side of an axial slice.
    """
    is_life_size = field_mm >= _LIFE_SIZE_MM
    objection = _wrong_intercept(values) or windowed(values, field_mm) or _out_of_range(values)
    objection = objection or _misplaced_air(values)
    if objection := objection or _misplaced_levels(values, is_life_size) or _misplaced_within_padding(values):
        raise not_hu(subject, objection)
    floor, gas, _ = values.levels or (AIR_HU, AIR_HU, 0)
    if is_life_size and ((-925 < floor < -700 and gas - floor < 50) or -1150 < gas < -1075):
        return [Doubt(f"its air is near {gas:.0f} HU, so its values may be shifted")]
    return []


def check_zero_filling(values: Values) -> list[Doubt]:
    if values.share_of(0) > max(0.03, 4 * (values.share(-5, 6) - values.share_of(0))) and _has_many_levels(values):
        return [Doubt(f"{values.share_of(0):.0%} of it is exactly 0 HU, as if filled with zeros in place of air")]
    return []


def not_hu(subject: str, objection: str) -> CaseError:
    remedy = "Supply the original CT in Hounsfield units. If this is a mask, name or list it as one."
    return CaseError(subject, f"its values are not HU: {objection}", remedy)


def _has_many_levels(values: Values) -> bool:
    return len(values.ordered) > _FEWEST and int(np.count_nonzero(np.diff(values.ordered))) > 50


def windowed(values: Values, field_mm: float) -> str | None:
    """Says so if the values were clipped to a window or reduced to 8 bits."""
    low, high = values.ordered[[0, -1]]
    is_clipped = low > _LUNG_HU and values.share_of(low) > 0.05 and values.share_of(high) > 0.001
    is_8_bit = low >= -128 and high <= 127 and (field_mm >= _LIFE_SIZE_MM or values.share_of(-128) > 0.01)
    if (is_clipped and _has_many_levels(values)) or is_8_bit:
        return f"they have been clipped to a window of {low:g} to {high:g}"
    return None


def _wrong_intercept(values: Values) -> str | None:
    """Soft tissue makes a peak. In HU it is near 0, and neither bone nor air can stand in for it."""
    share = values.share
    if share(PADDING_HU, -200) < 0.001 and share(850, 1200) > max(0.05, 2 * share(300, 750), 2 * share(1300, 1750)):
        return "it has no air, and its tissue is near 1000, so the rescale intercept is missing"
    if share(-2100, -1800) > 0.02 and share(-200, 200) < min(share(-850, -400), share(-1150, -850) / 4):
        return "air is near -2000 and tissue near -1000, so the rescale intercept was applied twice"
    return None


def _out_of_range(values: Values) -> str | None:
    if values.share(4000) > 0.25 or (values.share(-np.inf, -4000) > 0.1 and values.share(-1100, -900) < 0.01):
        return f"they run from {values.ordered[0]:g} to {values.ordered[-1]:g}, far outside the range of tissue"
    return None


def _misplaced_air(values: Values) -> str | None:
    share = values.share
    if (below := share(-np.inf, PADDING_HU)) > 0.02:
        level = values.median(-np.inf, PADDING_HU)
        # Noise, streaks from metal and the blurred rim of padding lie below air too, but make no peak there.
        around = share(level - 200, min(level + 200, PADDING_HU))
        if around > max(0.5 * below, 1.5 * share(PADDING_HU, -800)):
            return f"its air is near {level:.0f}, not {AIR_HU}"
    is_doubled_air = any(abs(level - 2 * AIR_HU) < 60 for level in values.padding)
    if is_doubled_air and values.padded > 0.35 and not share(PADDING_HU, -700):
        return f"its air is near {values.padding[-1]:.0f}, not {AIR_HU}"
    if share(850, 1020) > max(0.04, 2 * share(450, 620), 10 * share(1150, 1450), 4 * share(-1020, -850)):
        return "its air is near +1000, so they have been negated"
    return None


def _misplaced_levels(values: Values, is_life_size: bool) -> str | None:
    share = values.share
    if is_life_size and share(-250, 300) < 0.03 * share(-700) and share(TISSUE_HU) > 0.05:
        return f"it has no soft tissue near 0, and most of its tissue is near {values.median(-700):.0f}"
    if is_life_size and share(600, 1400) > max(0.25, 2 * share(1400, 2200)) and share(-np.inf, -700) < 0.001:
        return f"it has no air, and its tissue is near {values.median(600):.0f}"
    if values.levels is None:
        return None
    floor, gas, tissue = values.levels
    is_fat = gas > FAT_HU or (gas > -190 and max(abs(tissue), gas - floor) > 0.12 * -gas)
    is_too_high = not is_fat and floor > (-780 if is_life_size else -650)
    lacks_fat = share(-200, -30) < (0.08 if is_life_size else 0.02) * share(-200)
    is_raised = not is_fat and floor > -860 and tissue > 140 and lacks_fat
    is_too_low = gas < -1150 and share(-np.inf, -1150) > share(-1100, -900)
    if is_too_high or is_raised or is_too_low:
        return f"its air is near {gas:.0f}, not {AIR_HU}, and its tissue near {tissue:.0f}"
    return None


def _misplaced_within_padding(values: Values) -> str | None:
    rest = values.without_lone_floor()
    rest = rest and (rest.without_lone_floor() or rest)  # a second conversion may have added a second padding
    if rest is None or rest.levels is None or not _has_many_levels(rest):
        return None
    if rest.levels.floor > -250 and rest.share(700, 1300) > 0.25:
        return f"only its padding is as low as air, and its tissue is near {rest.levels.tissue:.0f}"
    return _misplaced_levels(rest, False)
