"""Refuse a spacing that would leave nothing of a scan."""

from ...storage.errors import CaseError
from ...storage.grid import Grid

_FEWEST_VOXELS = (1, 5, 8)
"""Along the shortest axis, which may be that of a thin slab, the next, and the longest."""
_MICRO_CT_MM = 0.1
_CLINICAL_MM = 0.7


def check_result_size(source: Grid, target: Grid, subject: str) -> None:
    if source.spacing.max() <= _MICRO_CT_MM + 1e-6 and target.spacing.min() >= _CLINICAL_MM - 1e-6:
        cause = f"it is a micro-CT ({source.describe()}), and a spacing of {target.spacing.min():.3g} mm would erase it"
        raise CaseError(subject, cause, "Prepare it apart from clinical scans with --policy auto, or give --spacing.")
    if any(n < fewest for n, fewest in zip(sorted(target.shape), _FEWEST_VOXELS, strict=True)):
        cause = f"the result would be only {target.describe()}, from {source.describe()}"
        raise CaseError(subject, cause, "Check the scan's spacing and its unit, or choose a finer --spacing.")
