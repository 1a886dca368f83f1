"""Which structure each mask, and each value of a label map, stands for."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...storage.cases import MaskFile, MaskVolume, Scan
from ...storage.discovery.mask_sets import MaskSet
from ...storage.errors import CaseError
from ...storage.grid import Box, Grid, within
from ...storage.zarr.spill import discard
from ..volumes.geometry import union
from ..volumes.masks import align
from .options import Options
from .parts import Part, boxes_of, overlap_of, parts_of, size_of
from .structures import IGNORED, VALUES, VESSELS, is_part, name_key, resembled

_LISTED = 5
_PARTS_SHARE = 0.25
"""Parts of one structure may overlap by this much of the smaller, as veins do where they meet."""
_KNOWN = f"The structures are {', '.join(VALUES)}"

Admit = Callable[[Box], None]
"""Called with the box that the masks span, each time it grows and before it is held."""


class Reader:
    """Sorts the voxels of masks and label maps by structure."""

    def __init__(
        self, scan: Scan, grid: Grid, options: Options, classes: Mapping[int, str], notes: list[str], admit: Admit
    ) -> None:
        self.notes, self._admit = notes, admit
        self._scan, self._grid, self._options, self._classes = scan, grid, options, classes
        self._numbers = options.numbers or {n: s for n, name in classes.items() if (s := options.structure_of(name))}
        self._parts: dict[str, list[Part]] = defaultdict(list)
        self._named: dict[str, list[tuple[str, str, list[Part]]]] = defaultdict(list)
        """For each structure, the subject, name and voxels of each mask that was named as it or as a part of it."""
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
        boxes = boxes_of(array)
        present = list(boxes)

        def take(values: list[int]) -> dict[int, list[Part]]:
            if new := [within(box, own) for value in values for own in boxes[value]]:
                self._admit(union([*new, *(held for found in self._parts.values() for held, _ in found)]))
            parts = parts_of(box, array, boxes, values)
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
        self._liver_is_covered |= structure == "liver" and mask.is_from_map
        for subject, other, theirs in self._named[structure]:
            is_same_file = subject == mask.subject and (mask.is_from_map or name == other)
            if not is_same_file and _are_rivals(structure, (name, parts), (other, theirs)):
                remedy = f"Remove one, or add '{IGNORED}={name}' to --labels." if name != other else "Remove one."
                raise CaseError(mask.subject, f"'{name}' and '{other}' are two versions of the {structure}", remedy)
        self._named[structure].append((mask.subject, name, parts))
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
                self.notes.append(f"{structure} was merged from {_list([name for _, name, _ in named])}")
        if self._liver_is_covered:
            self._parts["liver"] = [part for found in self._parts.values() for part in found]
        return self._parts


def _are_rivals(structure: str, *masks: tuple[str, list[Part]]) -> bool:
    """Whether two masks of one structure are alternatives, whose union would be neither; and not parts, or copies."""
    (small, name), (large, other) = sorted(((size_of(parts), name) for name, parts in masks), key=lambda pair: pair[0])
    common = overlap_of(masks[0][1], masks[1][1])
    may_be_part = (is_part(name) and not is_part(other)) or (structure in VESSELS and name_key(name) != name_key(other))
    if common == small and (common == large or may_be_part):
        return False
    return name_key(name) == name_key(other) or common > _PARTS_SHARE * small


def _list(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more
