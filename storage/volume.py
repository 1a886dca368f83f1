"""Voxels with their geometry, and collecting them in the narrowest type that holds them."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from .errors import CaseError
from .grid import ZYX_TO_LPS, Array, Box, Grid, whole
from .zarr.spill import Spill, allocate, discard, split

AIR_HU = -1000
PADDING_HU = -1200
"""Scanners mark what lies outside their field of view with one value at or below this."""
MAX_VOXELS = 2**33
SPACING_RANGE_MM = (0.001, 50.0)
LABEL_TOLERANCE = 0.05
"""Labels saved through a scale factor come back a little off their whole numbers."""

Content = Literal["image", "labels"]
NARROWEST: dict[Content, type] = {"image": np.int16, "labels": np.uint8}


@dataclass(frozen=True)
class Spots:
    """A sample of a file's voxels as a second reader sees them. The verifier compares our reader's voxels with it."""

    reader: str
    """The library that placed and scaled them, for messages."""
    world: Array
    """Voxel centres in LPS millimetres, one a row."""
    values: Array
    """Rescaled, with scanner padding left as it is."""
    zero: float = 0.0
    """The value that a voxel of zero bytes has after rescaling."""
    tolerance_mm: float = 0.01
    """How far these centres may lie from those of the volume's grid."""


@dataclass(frozen=True)
class Volume:
    array: Array
    """Or a `Spill` in its place, if it was read while `spilling`; or a CuPy array, if a `Decoder` read it."""
    grid: Grid
    spots: Spots | None = field(default=None, compare=False, repr=False)
    """Set by the readers of input files."""

    def reorient(self, directions: Array = ZYX_TO_LPS) -> "Volume":
        """A view with its axes swapped and reversed to follow `directions` best."""
        grid = self.grid.reorient(directions)
        return Volume(self.turned(whole(grid.shape), directions), grid)

    def turned(self, box: Box, directions: Array = ZYX_TO_LPS) -> Array:
        """A box of the reoriented volume. No other voxel is read."""
        (axes, flips), own = self.grid.axes_along(directions), list(box)
        for axis, flip, side in zip(axes, flips, box, strict=True):
            own[axis] = slice(self.grid.shape[axis] - side.stop, self.grid.shape[axis] - side.start) if flip else side
        return self.array[tuple(own)].transpose(axes)[tuple(slice(None, None, -1 if flip else 1) for flip in flips)]


def check_grid(grid: Grid, subject: str) -> Grid:
    """Refuse geometry that no CT volume has, before any memory is spent on it."""
    if grid.voxels > MAX_VOXELS:
        cause = f"the header claims {grid.voxels:,} voxels, and the limit is {MAX_VOXELS:,}"
        raise CaseError(subject, cause, "The header is probably damaged: export the scan again.")
    spacing = grid.spacing
    low, high = SPACING_RANGE_MM
    if not (np.isfinite(grid.matrix).all() and spacing.min() >= low and spacing.max() <= high):
        cause = f"its position or spacing is impossible ({grid.describe()}; spacing must be {low} to {high:g} mm)"
        raise CaseError(subject, cause, "Correct the spacing and its units, or export the scan again.")
    if abs(np.linalg.det(grid.steps / spacing)) < 0.5:
        cause = "its axes are parallel or sheared by more than 60°"
        raise CaseError(subject, cause, "Correct the orientation, or export the scan again.")
    return grid


class Collector:
    """Gathers a volume block by block, while each block is still in cache.

    An image is int16 until a value needs float32. Labels are uint8 until a value needs uint16.
    """

    def __init__(self, shape: tuple[int, ...], content: Content, subject: str, like: Array | None = None) -> None:
        """With `like`, an array on a GPU, the volume is gathered there from blocks that are there."""
        self._shape, self._content, self._subject, self._like = shape, content, subject, like
        self.array: Any = self._allocate(NARROWEST[content])
        self._filled = 0

    def _allocate(self, dtype: type) -> Any:
        if self._like is None:
            return allocate(self._shape, dtype, zeroed=False)
        return np.zeros_like(self._like, dtype, shape=self._shape)

    def add(self, block: Array, slope: float = 1.0, intercept: float = 0.0) -> None:
        """Append stored values, in C order, as `block * slope + intercept`."""
        block = block.reshape(-1)
        with np.errstate(invalid="ignore", over="ignore"):
            if slope != 1 or intercept != 0:
                block = rescale(block, slope, intercept)
            if not self._put(block):
                block = self._image_values(block) if self._content == "image" else self._label_values(block)
                self._put(block)
        self._filled += block.size

    def _put(self, block: Array) -> bool:
        dtype, on_disk = self.array.dtype, isinstance(self.array, Spill)
        if on_disk:
            target = np.ascontiguousarray(block, dtype)
        else:
            target = self.array.reshape(-1)[self._filled : self._filled + block.size]
            np.copyto(target, block, casting="unsafe")
        if dtype.kind == "f":
            fits = bool(np.isfinite(target).all())
        else:
            fits = np.can_cast(block.dtype, dtype) or bool((target == block).all())
        if fits and on_disk:
            self.array.fill(self._filled, target)
        return fits

    def _widen(self, dtype: type) -> None:
        narrow, self.array = self.array, self._allocate(dtype)
        planes = -(-self._filled // (narrow.shape[1] * narrow.shape[2]))
        for box in split(whole((planes, *narrow.shape[1:]))):
            self.array[box] = narrow[box]
        discard(narrow)

    def _image_values(self, block: Array) -> Array:
        if not np.isfinite(block.astype(np.float32)).all():
            remedy = f"Replace them with air ({AIR_HU} HU), or export the scan again."
            raise CaseError(self._subject, "it has NaN or infinite voxels", remedy)
        self._widen(np.float32)
        return block

    def _label_values(self, block: Array) -> Array:
        rounded = np.rint(block)
        bad = ~(np.abs(rounded - block) <= LABEL_TOLERANCE) | (rounded < 0) | (rounded.astype(float) > 65535)
        if bad.any():
            cause = f"it holds the value {block[bad][0]:g}, and labels must be whole numbers from 0 to 65535"
            remedy = "Check that this file is a mask; threshold probabilities, and renumber negative labels."
            raise CaseError(self._subject, cause, remedy)
        if rounded.max() > np.iinfo(self.array.dtype).max:
            self._widen(np.uint16)
        return rounded


def rescale(block: Array, slope: float, intercept: float) -> Array:
    """A new array: int16 where that is exact, or else float64."""
    if block.dtype.kind in "iu" and slope == 1 and intercept == int(intercept):
        ends = int(block.min()), int(block.max())
        if all(abs(value) <= 32767 for value in (ends[0] + intercept, ends[1] + intercept, intercept)):
            return np.add(block, np.int16(intercept), dtype=np.int16, casting="unsafe")
    return block * np.float64(slope) + intercept
