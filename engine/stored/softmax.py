"""Turn a softmax map into labels on another grid. The probabilities are resampled, and then the largest wins."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ...kernels import measure_labels, sample_image
from ...kernels.backend.device import get_device
from ...storage.errors import CaseError
from ...storage.formats.probabilities import read_channels, softmax_shape
from ...storage.grid import Array, Grid
from ...storage.volume import Volume
from ..volumes.geometry import covering
from ..volumes.resampling import resampled

_SUM_TOLERANCE = 0.02
_TIE = 1e-3
"""Probabilities may have been rounded to float16 after their argmax was taken."""


def most_likely(channels: Iterable[Volume], count: int, parts: Sequence[Grid], subject: str) -> list[Array]:
    """For each of `parts`, the channel that is largest after linear interpolation; 0 on a tie with it, and outside.

    One channel is held at a time. A winner has at least 1 / `count`, so each is resampled only around such values.
    """
    labels = [np.zeros(part.shape, np.min_scalar_type(count - 1)) for part in parts]
    best, total = [np.zeros(part.shape, np.float32) for part in parts], np.zeros((), np.float32)
    for number, channel in enumerate(channels):
        if not channel.array.min() >= -_SUM_TOLERANCE:
            raise _no_softmax(subject)
        total = total + channel.array
        if not len((likely := measure_labels((channel.array > 0.9 / count).view(np.uint8))).present):
            continue
        for part, own, top in zip(parts, labels, best, strict=True):
            box = covering(part, channel.grid, likely.box(1))
            values = resampled(channel, part.crop(box), sample_image, get_device("cpu"))
            np.copyto(own[box], number, where=values > top[box])
            np.maximum(top[box], values, out=top[box])
    if total.max() > 1 + _SUM_TOLERANCE or np.mean(total > 1 - _SUM_TOLERANCE) < 0.5:  # padding may be all zeros
        raise _no_softmax(subject)
    return labels


def _no_softmax(subject: str) -> CaseError:
    remedy = "Save the softmax over all classes, the background first; or save a label map."
    return CaseError(subject, "its channels are not probabilities that sum to 1", remedy)


def is_argmax(labels: Array, file: Path) -> bool:
    """Whether a label map is the argmax of the probabilities in a .npz, and has not been edited since."""
    if (shape := softmax_shape(file, file.name)) is None or shape[1:] != labels.shape or labels.max() >= shape[0]:
        return False
    own, best = np.zeros(labels.shape, np.float32), np.zeros(labels.shape, np.float32)
    for number, channel in enumerate(read_channels(file, file.name)):
        np.copyto(own, channel, where=labels == number)
        np.maximum(best, channel, out=best)
    return bool((own >= best - _TIE).all())
