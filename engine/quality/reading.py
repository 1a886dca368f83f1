"""Read a scan for any job: verify the reader, refuse implausible voxels, and make scanner padding air."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from ...kernels.resampling.padding import replace_padding
from ...storage.cases import Scan
from ...storage.errors import CaseError
from ...storage.files import Digests
from ...storage.grid import Array
from ...storage.volume import AIR_HU, PADDING_HU, Volume
from ...storage.zarr.spill import Spill, slabs
from ..volumes.reference import require, verifying
from ..volumes.sample import extremes, gather, lattice
from ..volumes.verify_reader import verify_reader
from .blank_slices import check_slices
from .body_region import check_region, find_regions
from .hounsfield import FAT_HU, TISSUE_HU, Values, check_hu, check_zero_filling, not_hu, windowed

_SAMPLE = 30_000
_LEAST_SIDE = 16
"""Of the rows and columns that are sampled in every slice."""
_LONGEST_METRES, _WIDEST_PIXEL_METRES = 2, 0.005
"""A clinical scan in metres has numbers below both of these. A micro-CT in millimetres does not."""
_LEAST_TISSUE = 2e-4
_RESAMPLED_EDGE_MM = 3
_DEEP_HU = -1500
"""Where there is padding, every value up to this goes with it, because resampling blurs its edge."""
_OTHER_SCAN = "Check that this is the scan you meant, and that it is in HU."


@dataclass(frozen=True)
class CheckedScan:
    volume: Volume
    notes: list[str]
    """On its voxels. Those on its header come from `Scan.header`."""
    region: str
    """The parts of the body that it shows, for cases.csv."""
    is_windowed: bool = False
    """Whether it was accepted although it was clipped to a window, so that its values may not be HU."""


def read_scan(
    scan: Scan, digests: Digests, threads: int = 1, task: str | None = None, may_be_windowed: bool = False
) -> CheckedScan:
    """Raises CaseError unless the voxels are a plausible CT of the part of the body that `task` is for."""
    volume = scan.read(digests, threads)
    with verifying(scan.subject):
        require(volume.grid == scan.header()[0], "its voxels are not on the grid that its header gives")
    verify_reader(volume, scan.subject)
    return check_scan(volume, scan, task, may_be_windowed)


def check_scan(volume: Volume, scan: Scan, task: str | None = None, may_be_windowed: bool = False) -> CheckedScan:
    """The checks of `read_scan` that need only the voxels. Padding is replaced in place."""
    grid, subject = volume.grid, scan.subject
    axes, size_mm = grid.axes_along()[0], grid.spacing * grid.shape
    if size_mm.max() < _LONGEST_METRES and grid.spacing.min() <= _WIDEST_PIXEL_METRES:
        cause = f"it is only {size_mm.max():.2g} mm long ({grid.describe()}), so its spacing is probably in metres"
        raise CaseError(subject, cause, "Write the spacing in millimetres, or state its unit in the header.")
    samples = {axis: _every_slice(volume, axis) for axis in {0, axes[0]}}
    values = _values(volume, samples[0])
    _check_contents(volume, values, subject)
    zero, notes = volume.spots.zero if volume.spots else 0, list[str]()
    for axis, sample in samples.items():
        spare = 0 if scan.traits.key else max(int(_RESAMPLED_EDGE_MM / grid.spacing[axis]), 1)
        notes += check_slices(sample, AIR_HU if zero <= PADDING_HU and scan.traits.key else zero, spare, subject)
    notes += [] if notes else check_zero_filling(values)
    field_mm = size_mm[axes[1:]].min()
    is_windowed = may_be_windowed and bool(windowed(values, field_mm))
    notes += [] if is_windowed else check_hu(values, field_mm, subject)
    _check_raised(samples[0], subject)
    regions = find_regions(volume)
    if values.share(TISSUE_HU) < _LEAST_TISSUE or regions.is_empty_couch:
        raise CaseError(subject, "it shows no tissue", _OTHER_SCAN)
    notes += check_region(regions, scan.traits.regions, task, subject)
    if (padding := _padding(volume, values)) is not None:
        _make_air(volume.array, max(padding + 0.5, _DEEP_HU))
        notes.append(f"its padding of {padding:g} HU was made air")
    return CheckedScan(volume, notes, ", ".join(regions.shown or scan.traits.regions), is_windowed)


def _every_slice(volume: Volume, axis: int) -> Array:
    """A few rows and columns of each slice across an axis, which comes first."""
    shape = volume.grid.shape
    side = max(math.isqrt(_SAMPLE // shape[axis]), _LEAST_SIDE)
    steps = [1 if own == axis else max(n // side, 1) for own, n in enumerate(shape)]
    return np.moveaxis(lattice(volume.array, tuple(slice(step // 2, None, step) for step in steps)), axis, 0)


def _values(volume: Volume, sample: Array) -> Values:
    """Padding that the reader has made air must not pass for air that the scan lacks."""
    sample = sample[:: max(sample.size // _SAMPLE, 1)]
    if volume.spots and (volume.spots.values <= PADDING_HU).any() and sample.min() > PADDING_HU:
        return Values.of(sample[sample != AIR_HU] if (sample != AIR_HU).any() else sample)
    return Values.of(sample)


def _check_contents(volume: Volume, values: Values, subject: str) -> None:
    """Refuse masks, blank files and images without negative values. A sample cannot show that, so all voxels count."""
    if values.ordered[0] > FAT_HU or values.ordered[0] == values.ordered[-1]:
        low, high = extremes(volume.array)
        if low == high:
            raise CaseError(subject, f"it is blank: every voxel is {low:g}", _OTHER_SCAN)
        if low > FAT_HU:
            raise not_hu(subject, f"they run from {low:g} to {high:g}, with no air or fat")


def _check_raised(sample: Array, subject: str) -> None:
    """A DICOM file's declared padding is made air whatever its intercept, so it is no sign of true HU."""
    if (sample == AIR_HU).any() and not ((sample < -200) & (sample != AIR_HU)).any():
        middle = sample[:, *(slice(n // 6, n - n // 6) for n in sample.shape[1:])]
        if middle.min() > -200 and np.count_nonzero(middle > 800) > 0.25 * middle.size:
            cause = "only its padding is air and most tissue is as dense as bone, so the rescale intercept is wrong"
            raise not_hu(subject, cause)


def _padding(volume: Volume, values: Values) -> float | None:
    """The highest value that is padding. A crop may have so little that only a corner shows it."""
    if values.padding:
        return max(values.padding)
    corners = gather(volume.array, np.array(list(product(*((0, n - 1) for n in volume.grid.shape)))))
    return float(corners.min()) if corners.min() <= _DEEP_HU else None


def _make_air(array: Array, ceiling: float) -> None:
    ceiling = ceiling if array.dtype.kind == "f" else math.floor(ceiling)
    for slab in slabs(array):
        voxels = replace_padding(array[slab], ceiling, AIR_HU)
        if isinstance(array, Spill):
            array[slab] = voxels
