"""Load a case's masks: named, checked, on one grid, and cropped to the box around them all."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...storage.cases import Scan
from ...storage.discovery.leftovers import MaskSet
from ...storage.discovery.prepared import StoredScan
from ...storage.errors import CaseError
from ...storage.files import Digests
from ...storage.grid import Box, Grid, whole, widened
from ...storage.volume import Volume
from ...storage.zarr.spill import allocate, discard
from ..hardware import Hardware
from ..quality.reading import read_scan
from ..segmenting.segmenter import Model
from ..volumes.geometry import union
from ..volumes.label_checks import check_in_body
from .options import Options
from .parts import Part, boxes_of, merged, parts_of, planes_of
from .reading import Admit, Reader, used_masks
from .structures import VALUES

MARGIN_VOXELS = 8
_THINNEST_SLICE_MM = 0.5
ALL_HU, _NO_HU = (-np.inf, np.inf), (0.0, 0.0)
_ROUNDING_HU = 0.5


@dataclass(frozen=True)
class Inputs:
    """One case in memory."""

    subject: str
    grid: Grid
    """Evenly spaced, in the source's axis order."""
    image: Array | None
    """The whole scan, or a `Spill` if it is kept on disk. None if the case has only masks."""
    box: Box
    """The part of the grid that holds every mask."""
    masks: dict[str, Array]
    """Booleans that fill `box`. A structure that was not supplied is absent; one that was may be empty."""
    notes: list[str]
    segmenter: str = ""
    """The name of the model that made the masks, if one did."""
    is_spilled: bool = False
    trusted_hu: tuple[float, float] = ALL_HU
    """Only voxels strictly within this range are true HU. It is narrower if the scan was clipped to a window."""


def load(
    scan: Scan,
    options: Options,
    classes: Mapping[int, str],
    model: Model | None,
    digests: Digests,
    hardware: Hardware,
    admit: Admit,
) -> Inputs:
    """Read a scan and its masks, or have `model` segment it if it has none.

    `classes` are the data set's names for the values of its label maps. `admit` reserves memory for a box of masks.
    """
    (grid, told), model = scan.header(), None if scan.masks else model
    parts, notes, image, trusted = {}, list(dict.fromkeys(told)), None, ALL_HU
    if not model:
        reader = Reader(scan, grid, options, classes, notes, admit)
        reader.check_names()
        for mask in used_masks(scan, options):
            for volume in mask.read(grid, digests):
                reader.add(volume)
        parts = reader.finish()
    if isinstance(scan, StoredScan):
        image = scan.read(digests, hardware.threads).array if scan.store.has_image else None
        if image is not None and (knots := scan.store.attributes["knots"]):
            trusted = (knots[0][0] + _ROUNDING_HU, knots[-1][0] - _ROUNDING_HU)
    elif not isinstance(scan, MaskSet):
        checked = read_scan(scan, digests, hardware.threads, may_be_windowed=not model)
        image, trusted = checked.volume.array, _NO_HU if checked.is_windowed else ALL_HU
        notes += checked.notes
        notes += check_in_body(image, {name: planes_of(found) for name, found in parts.items() if found}, scan.subject)
    if grid.slices is not None:
        grid, picks = _evened(grid)
        parts = {name: [_picked(part, picks) for part in found] for name, found in parts.items()}
        image = None if image is None else _repeated(image, picks)
        notes.append(f"its slices are uneven: measured on {grid.describe()}, each slice a copy of the nearest")
    if model and image is not None:
        parts = _segmented(model, Volume(image, grid), scan.subject, hardware, notes)
    boxes = [box for found in parts.values() for box, _ in found]
    box = widened(union(boxes or [whole((1, 1, 1))]), MARGIN_VOXELS, grid.shape)
    admit(box)
    masks = {name: merged(parts[name], box) for name in VALUES if name in parts}
    return Inputs(
        scan.subject, grid, image, box, masks, notes, model.segmenter.name if model else "", trusted_hu=trusted
    )


def _segmented(
    model: Model, image: Volume, subject: str, hardware: Hardware, notes: list[str]
) -> dict[str, list[Part]]:
    """Run the model, and sort its voxels by structure.

    The liver is made to include the other structures of its label map. The portal vein is the exception, because models
    follow it far outside the liver.
    """
    parts: dict[str, list[Part]] = defaultdict(list)
    for box, array, structures in model.segment(image, subject, hardware, notes):
        found = parts_of(box, array, boxes_of(array), structures)
        has_liver = any(structures[value] == "liver" for value in found)
        for value, structure in structures.items():
            for name in {structure, *["liver"] * (has_liver and structure != "portal")}:
                parts[name] += found.get(value, [])
    if not parts["liver"]:
        remedy = "Check that the scan shows the liver, or supply its masks."
        raise CaseError(subject, f"{model.segmenter.name} found no liver in it", remedy)
    return parts


def _evened(grid: Grid) -> tuple[Grid, Array]:
    """For uneven slices: an even grid as fine as the closest two, and the source slice nearest to each new one."""
    levels = np.array(grid.slices)
    finest = max(np.diff(levels).min(), _THINNEST_SLICE_MM / grid.spacing[0])
    even, step = np.linspace(levels[0], levels[-1], max(round(np.ptp(levels) / finest), 1) + 1, retstep=True)
    picks = np.searchsorted((levels[1:] + levels[:-1]) / 2, even)
    return Grid.of((len(even), *grid.shape[1:]), grid.steps * [step, 1, 1], grid.world([0, 0, 0])[0]), picks


def _repeated(image: Array, picks: Array) -> Array:
    """The image with the source slices that `_evened` picked."""
    out = allocate((len(picks), *image.shape[1:]), image.dtype)
    for n, pick in enumerate(picks.tolist()):
        out[n : n + 1] = image[pick : pick + 1]
    discard(image)
    return out


def _picked(part: Part, picks: Array) -> Part:
    """A part of a mask with the source slices that `_evened` picked."""
    (slices, *plane), voxels = part
    start, stop = np.searchsorted(picks, [slices.start, slices.stop]).tolist()
    return (slice(start, stop), *plane), voxels[picks[start:stop] - slices.start]
