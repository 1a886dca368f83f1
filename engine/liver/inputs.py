"""A case's masks in memory: named, checked, on one grid, and cropped to the box that they share."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...kernels import measure_labels
from ...kernels.teams import Array
from ...storage.cases import Mask, MaskFile, MaskVolume, Scan
from ...storage.errors import CaseError
from ...storage.files import Digests
from ...storage.grid import Box, Grid, corner, shape_of, whole, widened, within
from ...storage.mask_sets import MaskSet
from ...storage.prepared import StoredScan
from ...storage.spill import allocate, discard, slabs
from ...storage.volume import Volume
from ..geometry import union
from ..hardware import Hardware
from ..masks import align
from ..quality import check_hu
from ..segmenting.segmenter import Model
from .options import Options
from .structures import IGNORED, VALUES, is_part, name_key, resembled

_MARGIN_VOXELS = 8
_THINNEST_SLICE_MM = 0.5
_LISTED = 5
_PARTS_SHARE = 0.25
"""Parts of one structure may overlap by this much of the smaller, as veins do where they meet."""
_KNOWN = f"The structures are {', '.join(VALUES)}"

Part = tuple[Box, Array]
Admit = Callable[[Box], None]
"""Called with the box that the masks span, each time it grows and before it is held."""


@dataclass(frozen=True)
class Inputs:
    subject: str
    grid: Grid
    """Evenly spaced, in the source's axis order."""
    image: Array | None
    """Or a `Spill` in its place."""
    box: Box
    masks: dict[str, Array]
    """Booleans for the box. A structure that was not supplied is absent; one that was may be empty."""
    notes: list[str]
    segmenter: str = ""
    """The name of the model that made the masks, if one did."""
    is_spilled: bool = False


def used_masks(scan: Scan, options: Options) -> list[Mask]:
    """Files of other structures are never opened."""
    return [m for m in scan.masks if not m.structures or any(map(options.wanted, m.structures))]


def load(
    scan: Scan,
    options: Options,
    classes: Mapping[int, str],
    model: Model | None,
    digests: Digests,
    hardware: Hardware,
    admit: Admit,
) -> Inputs:
    """`classes` are the data set's names for the values of its label maps. `model` is for a scan without masks."""
    (grid, told), model = scan.header(), None if scan.masks else model
    parts, notes, image = {}, list(dict.fromkeys(told)), None
    if not model:
        reader = _Reader(scan, grid, options, classes, notes, admit)
        reader.check_names()
        for mask in used_masks(scan, options):
            for volume in mask.read(grid, digests):
                reader.add(volume)
        parts = reader.finish()
    if not isinstance(scan, MaskSet):
        image = scan.read(digests, hardware.threads).array
        if not isinstance(scan, StoredScan):
            check_hu(image, scan.subject, may_be_windowed=not model)  # with masks, it is only shown
    if grid.slices is not None:
        grid, picks = _evened(grid)
        parts = {name: [_picked(part, picks) for part in found] for name, found in parts.items()}
        image = None if image is None else _repeated(image, picks)
        notes.append(f"its slices are uneven: measured on {grid.describe()}, each slice a copy of the nearest")
    if model and image is not None:
        parts = _segmented(model, Volume(image, grid), scan.subject, hardware)
        notes.append(f"its masks are model-labelled, by {model.segmenter.name}")
    boxes = [box for found in parts.values() for box, _ in found]
    box = widened(union(boxes or [whole((1, 1, 1))]), _MARGIN_VOXELS, grid.shape)
    admit(box)
    masks = {name: _merged(parts[name], box) for name in VALUES if name in parts}
    return Inputs(scan.subject, grid, image, box, masks, notes, model.segmenter.name if model else "")


def _segmented(model: Model, image: Volume, subject: str, hardware: Hardware) -> dict[str, list[Part]]:
    """A map's liver includes its other structures, but for the portal vein, which models follow far outside it."""
    parts: dict[str, list[Part]] = defaultdict(list)
    for box, array, structures in model.segment(image, subject, hardware):
        found = _parts_of(box, array, _boxes_of(array), structures)
        has_liver = any(structures[value] == "liver" for value in found)
        for value, structure in structures.items():
            for name in {structure, *["liver"] * (has_liver and structure != "portal")}:
                parts[name] += found.get(value, [])
    if not parts["liver"]:
        remedy = "Check that the scan shows the liver, or supply its masks."
        raise CaseError(subject, f"{model.segmenter.name} found no liver in it", remedy)
    return parts


def _boxes_of(array: Array) -> dict[int, list[Box]]:
    """The box around each value of a label map, in each slab that has it."""
    boxes = defaultdict(list)
    for slab in slabs(array):
        regions = measure_labels(array[slab])
        for value in regions.present.tolist():
            boxes[value].append(within(slab, regions.box(value)))
    return dict(sorted(boxes.items()))


def _parts_of(box: Box, array: Array, boxes: dict[int, list[Box]], wanted: Container[int]) -> dict[int, list[Part]]:
    return {v: [(within(box, own), array[own] == v) for own in found] for v, found in boxes.items() if v in wanted}


class _Reader:
    """Sorts the voxels of masks and label maps by structure."""

    def __init__(
        self, scan: Scan, grid: Grid, options: Options, classes: Mapping[int, str], notes: list[str], admit: Admit
    ) -> None:
        self.notes, self._admit = notes, admit
        self._scan, self._grid, self._options, self._classes = scan, grid, options, classes
        self._numbers = options.numbers or {n: s for n, name in classes.items() if (s := options.structure_of(name))}
        self._parts: dict[str, list[Part]] = defaultdict(list)
        self._named: dict[str, list[tuple[str, list[Part]]]] = defaultdict(list)
        """For each structure, the masks that were named as it or as a part of it."""
        self._unknown: list[str] = []
        self._has_map = self._liver_is_covered = False

    def check_names(self) -> None:
        """A misspelt tumour must not pass for a liver without one."""
        if not self._scan.masks:
            remedy = "Add its masks: NIfTI files named liver, tumor, portal or hepatic, a label map, or a DICOM SEG."
            remedy += " Or have a model make them, with --segmenter vista3d."
            raise CaseError(self._scan.subject, "it has no masks", remedy)
        for mask, name in ((own, name) for own in self._scan.masks for name in own.structures):
            if self._options.structure_of(name):
                continue
            if meant := resembled(name):
                remedy = f"Rename it, or add '{meant}={name}' or '{IGNORED}={name}' to --labels."
                subject = mask.subject if isinstance(mask, MaskFile) else self._scan.subject
                raise CaseError(subject, f"'{name}' is no known structure, but looks like {meant}", remedy)
            self._unknown.append(f"'{name}'")

    def add(self, mask: MaskVolume) -> None:
        structure = mask.structure and self._options.structure_of(mask.structure)
        if mask.structure and structure not in VALUES:
            return
        box, array = self._aligned(mask)
        boxes = _boxes_of(array)
        present = list(boxes)

        def take(values: list[int]) -> dict[int, list[Part]]:
            if new := [within(box, own) for value in values for own in boxes[value]]:
                self._admit(union([*new, *(held for found in self._parts.values() for held, _ in found)]))
            parts = _parts_of(box, array, boxes, values)
            discard(array)
            return parts

        self.notes += mask.notes
        if structure and len(present) <= 1:
            self._add_named(mask, structure, [part for found in take(present).values() for part in found])
        elif structure and not (self._options.numbers and sum(len(m.structures) for m in self._scan.masks) == 1):
            cause = f"it is named as one structure but holds several values ({_list(present)})"
            remedy = "Make it binary or, if it is a map of several classes, name it labels.nii.gz and give --labels."
            raise CaseError(mask.subject, cause, remedy)
        elif not self._numbers and not self._parts:
            names = [self._classes.get(value, value) for value in present]
            remedy = "Give --labels, such as liver=1,tumor=2, or name a binary mask after its structure."
            raise CaseError(mask.subject, f"nothing says which structures its values are ({_list(names)})", remedy)
        else:
            self._add_map(take([value for value in present if self._numbers.get(value) in VALUES]))
            self._unknown += (self._classes.get(v, f"label {v}") for v in present if v not in self._numbers)

    def _add_named(self, mask: MaskVolume, structure: str, parts: list[Part]) -> None:
        name = mask.structure or structure
        for other, theirs in self._named[structure]:
            if _are_rivals((name, parts), (other, theirs)):
                remedy = f"Remove one, or add '{IGNORED}={name}' to --labels." if name != other else "Remove one."
                raise CaseError(mask.subject, f"'{name}' and '{other}' are two versions of the {structure}", remedy)
        self._named[structure].append((name, parts))
        self._parts[structure] += parts

    def _add_map(self, parts: dict[int, list[Part]]) -> None:
        """Maps after the first hold whole copies of structures that others cover in it."""
        for value, structure in self._numbers.items():
            if structure in VALUES:
                self._parts[structure] += parts.get(value, [])
            if structure == "liver" and value in parts:
                self._liver_is_covered = not self._has_map
        self._has_map = True

    def _aligned(self, mask: MaskVolume) -> Part:
        try:
            return align(mask, self._grid, self.notes)
        except CaseError as error:
            if not isinstance(self._scan, MaskSet):
                raise
            cause = f"it is off the grid of {self._scan.subject}, which stands for the image: {error.cause}"
            raise replace(error, cause=cause, remedy="Save all masks of a case on one grid.") from None

    def finish(self) -> dict[str, list[Part]]:
        unknown = list(dict.fromkeys(self._unknown))
        if not self._parts or (unknown and not any(self._parts.values())):
            cause = f"it has no structure that liver measures, only {_list(unknown) or 'ignored ones'}"
            raise CaseError(self._scan.subject, cause, f"{_KNOWN}. Rename the masks, or name them with --labels.")
        if unknown:
            self.notes.append(f"left out, as no known structure: {_list(unknown)}")
        for structure, named in self._named.items():
            if len(named) > 1:
                self.notes.append(f"{structure} was merged from {_list([name for name, _ in named])}")
        if self._liver_is_covered:
            self._parts["liver"] = [part for found in self._parts.values() for part in found]
        return self._parts


def _are_rivals(*masks: tuple[str, list[Part]]) -> bool:
    """Whether two masks of one structure are alternatives, whose union would be neither; and not parts, or copies."""
    (name, small), (other, large) = sorted(masks, key=lambda mask: _count(mask[1]))
    pairs = ((a, b, box) for a in small for b in large if (box := _shared(a[0], b[0])))
    common = sum(np.count_nonzero(_cut(a, box) & _cut(b, box)) for a, b, box in pairs)
    if common == _count(small) and (common == _count(large) or (is_part(name) and not is_part(other))):
        return False
    return name_key(name) == name_key(other) or bool(common > _PARTS_SHARE * _count(small))


def _count(parts: list[Part]) -> int:
    return sum(int(np.count_nonzero(voxels)) for _, voxels in parts)


def _shared(a: Box, b: Box) -> Box | None:
    box = tuple(slice(max(s.start, t.start), min(s.stop, t.stop)) for s, t in zip(a, b, strict=True))
    return box if min(shape_of(box)) > 0 else None


def _cut(part: Part, box: Box) -> Array:
    start = corner(box) - corner(part[0])
    return part[1][tuple(map(slice, start, start + shape_of(box)))]


def _list(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more


def _evened(grid: Grid) -> tuple[Grid, Array]:
    """An even grid as fine as the closest slices, and the source slice nearest to each of its own."""
    levels = np.array(grid.slices)
    finest = max(np.diff(levels).min(), _THINNEST_SLICE_MM / grid.spacing[0])
    even, step = np.linspace(levels[0], levels[-1], max(round(np.ptp(levels) / finest), 1) + 1, retstep=True)
    picks = np.searchsorted((levels[1:] + levels[:-1]) / 2, even)
    return Grid.of((len(even), *grid.shape[1:]), grid.steps * [step, 1, 1], grid.world([0, 0, 0])[0]), picks


def _repeated(image: Array, picks: Array) -> Array:
    out = allocate((len(picks), *image.shape[1:]), image.dtype)
    for n, pick in enumerate(picks.tolist()):
        out[n : n + 1] = image[pick : pick + 1]
    discard(image)
    return out


def _picked(part: Part, picks: Array) -> Part:
    (slices, *plane), voxels = part
    start, stop = np.searchsorted(picks, [slices.start, slices.stop]).tolist()
    return (slice(start, stop), *plane), voxels[picks[start:stop] - slices.start]


def _merged(parts: list[Part], box: Box) -> Array:
    out = np.zeros(shape_of(box), bool)
    for where, voxels in parts:
        _cut((box, out), where)[...] |= voxels
    return out
