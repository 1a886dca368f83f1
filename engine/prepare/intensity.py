"""Intensity profiles, and their calibration on the training foreground."""

import base64
import zlib
from dataclasses import dataclass, field

import numpy as np
from pydantic import BaseModel, ConfigDict

from ...kernels.backend.vocabulary import Array
from ...kernels.resampling.intensity import HISTOGRAM_BINS, HISTOGRAM_START, occupied

Knots = tuple[tuple[float, float], ...]
"""Pairs of HU and stored value. The map is linear between them, and constant beyond the ends."""

PROFILES: dict[str, Knots] = {
    "abdomen_soft_tissue": ((-200, 0), (300, 1)),
    "abdomen_organ": ((-1000, 0), (-100, 0.2), (100, 0.7), (250, 1)),
    "lung": ((-1000, 0), (-200, 1)),
    "bone": ((200, 0), (1500, 1)),
    "mediastinum": ((-100, 0), (250, 1)),
}
CLIP_PERCENTILES = (0.5, 99.5)
_CT_RANGE = (-1024.0, 3071.0)
_HU = np.arange(HISTOGRAM_BINS) + HISTOGRAM_START


class Calibration(BaseModel):
    """The mean and standard deviation of the training foreground, after the intensity profile is applied."""

    model_config = ConfigDict(frozen=True)

    foreground: str
    cases: int
    voxels: int
    mean: float
    std: float


def encode_histogram(counts: Array) -> tuple[int, str]:
    """A histogram's first occupied value, and its counts compressed into a few kilobytes of text."""
    start, used = occupied(counts)
    return start, base64.b64encode(zlib.compress(used.astype("<i8").tobytes())).decode()


@dataclass
class Foreground:
    """The pooled histogram of the cases that have one kind of foreground: "labels" or "body"."""

    name: str
    cases: int = 0
    counts: Array = field(default_factory=lambda: np.zeros(HISTOGRAM_BINS, np.int64))

    def add(self, start: int, encoded: str) -> None:
        self.include(start, np.frombuffer(zlib.decompress(base64.b64decode(encoded)), "<i8"))

    def include(self, start: int, counts: Array) -> None:
        self.counts[start - HISTOGRAM_START :][: counts.size] += counts
        self.cases += counts.size > 0

    def percentile(self, percent: float) -> float:
        """The same value as `numpy.percentile` of the voxels themselves."""
        rank = percent / 100 * (self.counts.sum() - 1)
        low, high = _HU[np.searchsorted(np.cumsum(self.counts), [np.floor(rank), np.ceil(rank)], side="right")]
        return float(low + (high - low) * (rank % 1))

    def calibrate(self, knots: Knots | None) -> tuple[Knots, Calibration]:
        """Knots that apply these and standardise in one step. A foreground of one value is only centred.

        With None, HU are clipped to the foreground's percentiles.
        """
        if knots is None:
            ends = [self.percentile(percent) for percent in CLIP_PERCENTILES]
            knots = tuple((end, end) for end in (ends if ends[1] - ends[0] >= 1 else _CT_RANGE))
        values = np.interp(_HU, *np.transpose(knots))
        mean = float(np.average(values, weights=self.counts))
        std = float(np.sqrt(np.average((values - mean) ** 2, weights=self.counts)))
        std = std if std > 1e-6 else 1.0
        voxels = int(self.counts.sum())
        calibration = Calibration(foreground=self.name, cases=self.cases, voxels=voxels, mean=mean, std=std)
        return tuple((hu, (value - mean) / std) for hu, value in knots), calibration
