"""One prediction, from the prepared grid back onto its source scan's."""

from collections.abc import Iterator

import numpy as np

from ..kernels import sample_image, sample_labels
from ..kernels.backend.device import get_device
from ..kernels.backend.vocabulary import Array
from ..storage.errors import CaseError
from ..storage.grid import Grid, whole
from ..storage.volume import Volume
from ..storage.zarr.spill import split
from .prepare.plan import Plan, uncropped
from .volumes.masks import ROUNDING_VOXELS
from .volumes.resampling import resampled


def place(prediction: Volume, plan: Plan, subject: str) -> Volume:
    """A prediction on the exact grid that it was made for: the prepared one, or the scan's at native spacing."""
    for grid in (plan.target, uncropped(plan.source, "native")):
        turned = prediction.reorient(grid.steps)
        if turned.grid.shape == grid.shape and grid.window(turned.grid, ROUNDING_VOXELS * grid.spacing.min()):
            return Volume(np.ascontiguousarray(turned.array), grid)
    found, expected = prediction.grid, plan.target
    cause = f"it is not on the prepared grid (it is {found.describe()}, and the case is {expected.describe()})"
    if sorted(found.shape) == sorted(expected.shape):
        cause = "it has the prepared size, but its header puts it somewhere else"
    raise CaseError(subject, cause, "Save it with the affine of the exported image, or of the dataset's sample.")


def restored(prediction: Volume, source: Grid) -> Iterator[Array]:
    """The source's slabs in order: labels by one-hot weights, other values linearly, and 0 outside the crop."""
    sample = sample_labels if prediction.array.dtype.kind == "u" else sample_image
    if source.slices is None:
        parts = [source.crop(box) for box in split(whole(source.shape))]
    else:
        corners = source.world([(z, 0, 0) for z in range(source.shape[0])])
        parts = [Grid.of((1, *source.shape[1:]), source.steps, corner) for corner in corners]
    return (resampled(prediction, part, sample, get_device("cpu")) for part in parts)
