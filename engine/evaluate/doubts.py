"""Notice low scores that come from a mix-up and not from the model: other class numbers, or a mirrored array."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...storage.errors import Doubt
from ...storage.zarr.spill import split
from ..volumes.sample import lattice
from .classes import ScoredClass
from .inputs import Inputs

_POOR_DICE, _GOOD_DICE = 0.2, 0.5
_SAMPLED_VOXELS = 200_000
_MIRROR_GAIN = 0.25


def doubts(inputs: Inputs, classes: Sequence[ScoredClass], dice: Sequence[float]) -> Iterator[Doubt]:
    poor = [scored for scored, own in zip(classes, dice, strict=True) if own < _POOR_DICE and scored.truth]
    if rivals := [text for scored in poor if (text := _rival(inputs, scored))]:
        more = " and more" * (len(rivals) > 3)
        yield Doubt(f"the classes may be numbered differently: {', '.join(rivals[:3])}{more}. --labels can say so")
    if direction := _mirrored(inputs):
        yield Doubt(f"the prediction fits far better when it is mirrored {direction}: check how it was saved")


def _rival(inputs: Inputs, scored: ScoredClass) -> str:
    """Names another number of the prediction that matches this class well, if one does."""
    box, sizes = inputs.truth.regions.box(np.array(scored.truth)), inputs.prediction.regions.sizes
    beneath = np.zeros_like(sizes)
    for slab in split(box):
        is_own = np.isin(inputs.truth.host[slab], scored.truth, kind="sort")
        beneath += np.bincount(inputs.prediction.host[slab][is_own], minlength=len(sizes))
    dice = 2 * beneath / (beneath.sum() + sizes)
    dice[[0, *scored.predicted]] = 0
    return f"the true {scored.name} matches the predicted {dice.argmax()}" if dice.max() > _GOOD_DICE else ""


def _mirrored(inputs: Inputs) -> str:
    """The direction in which a mirror image of the prediction has a much higher Dice, if there is one."""
    step = max(1, round((inputs.grid.voxels / _SAMPLED_VOXELS) ** (1 / 3)))
    true = lattice(inputs.truth.host, (np.s_[::step],) * 3) != 0

    def dice(axes: tuple[int, ...]) -> float:
        predicted = (
            lattice(inputs.prediction.host, tuple(np.s_[:: -step if n in axes else step] for n in range(3))) != 0
        )
        return float(
            2 * np.count_nonzero(true & predicted) / max(np.count_nonzero(true) + np.count_nonzero(predicted), 1)
        )

    if (plain := dice(())) > 1 - _MIRROR_GAIN:
        return ""
    z, y, x = inputs.grid.axes_along()[0]
    mirrors = {"left to right": (x,), "front to back": (y,), "head to foot": (z,), "within its slices": (y, x)}
    best, direction = max((dice(axes), direction) for direction, axes in mirrors.items())
    return direction if best > max(plain + _MIRROR_GAIN, _GOOD_DICE) else ""
