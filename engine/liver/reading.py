"""Which structure each mask, and each value of a label map, stands for."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...storage.cases import Mask, MaskFile, MaskVolume, Scan, volume_stem
from ...storage.destination import is_as_exported
from ...storage.discovery.leftovers import MaskSet
from ...storage.errors import CaseError
from ...storage.grid import Box, Grid, widened, within
from ...storage.zarr.spill import discard
from ..volumes.geometry import union
from ..volumes.label_checks import check_named
from ..volumes.masks import align
from .measurements import analyse
from .options import Options
from .parts import Part, boxes_of, merged, overlap_of, parts_of, size_of
from .structures import IGNORED, LESION_LAYER, VALUES, VESSELS, is_part, mended, name_key, resembled, structure_of

_LISTED = 5
_PARTS_SHARE = 0.25
"""Parts of one structure may overlap by this much of the smaller, as veins do where they meet."""
_MENDED = {mended(vessel): vessel for vessel in VESSELS}
_MARGIN_VOXELS = 8
_KNOWN = f"The structures are {', '.join(VALUES)}"

Admit = Callable[[Box], None]
"""Called with the box that the masks span, each time it grows and before it is held."""


def used_masks(scan: Scan, options: Options) -> list[Mask]:
    """The masks that may hold a wanted structure. Files named for other structures are never opened."""

    def is_used(mask: Mask) -> bool:
        if not mask.structures and isinstance(mask, MaskFile):
            return IGNORED not in map(options.structure_of, (mask.path.parent.name, volume_stem(mask.path.name) or ""))
        return not mask.structures or any(options.wanted(n) or _is_mended(n, options) for n in mask.structures)

    return list(filter(is_used, scan.masks))


def _is_mended(name: str, options: Options) -> bool:
    return name in _MENDED and not options.structure_of(name)


class Reader:
    """Sorts the voxels of masks and label maps by structure.

    An export holds each structure several times: as a mask, in labels/, and in lesions/ or mended. Such a file is left
    out only if it is as ctprep wrote it, or equals what the masks give. Any other is a conflict.
    """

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
        self._made: dict[str, tuple[MaskVolume, list[Part]]] = {}
        """By name: numbered lesions and mended vessels, until they can be compared with the masks."""
        self._repeats: list[str] = []
        self._has_map = self._liver_is_covered = False

    def check_names(self) -> None:
        """A misspelt tumour must not pass for a liver without one."""
        if not self._scan.masks:
            remedy = "Add its masks: NIfTI files named liver, tumor, portal or hepatic, a label map, or a DICOM SEG."
            remedy += " Or have a model make them, with --segmenter vista3d (non-commercial use only)."
            raise CaseError(self._scan.subject, "it has no masks", remedy)
        for mask, name in ((own, name) for own in self._scan.masks for name in own.structures):
            if self._options.structure_of(name) or name in _MENDED:
                continue
            if meant := resembled(name):
                remedy = f"Rename it, or add '{meant}={name}' or '{IGNORED}={name}' to --labels."
                subject = mask.subject if isinstance(mask, MaskFile) else self._scan.subject
                raise CaseError(subject, f"'{name}' is no known structure, but looks like {meant}", remedy)
            self._unknown.append(f"'{name}'")

    def add(self, mask: MaskVolume) -> None:
        structure = mask.structure and self._options.structure_of(mask.structure)
        is_made = _is_mended(mask.structure or "", self._options) or self._are_numbered_lesions(mask.structure)
        if mask.structure and structure not in VALUES and not is_made:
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
        if mask.structure and is_made:
            self._made[mask.structure] = mask, [part for found in take(present).values() for part in found]
        elif structure and len(present) <= 1:
            self._add_named(mask, structure, [part for found in take(present).values() for part in found])
        elif structure and not (self._options.numbers and sum(len(m.structures) for m in self._scan.masks) == 1):
            cause = f"it is named as one structure but holds several values ({listed(present)})"
            remedy = "Make it binary or, if it is a map of several classes, name it labels.nii.gz and give --labels."
            raise CaseError(mask.subject, cause, remedy)
        elif not self._numbers and not self._parts:
            names = [self._classes.get(value, value) for value in present]
            remedy = "Give --labels, such as liver=1,tumor=2, or name a binary mask after its structure."
            raise CaseError(mask.subject, f"nothing says which structures its values are ({listed(names)})", remedy)
        else:
            check_named(present, () if self._options.numbers else self._classes, mask.subject)
            self._add_map(mask, take([value for value in present if self._numbers.get(value) in VALUES]))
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

    def _add_map(self, mask: MaskVolume, parts: dict[int, list[Part]]) -> None:
        """Maps after the first hold whole copies of structures that others cover in it."""
        self._settle_lesions()
        named = {structure for structure, masks in self._named.items() if masks}
        new = {value: s for value, s in self._numbers.items() if s in VALUES and s not in named}
        if (shared := named & {*self._numbers.values()}) and not (self._has_map or self._is_as_exported(mask)):
            for structure in sorted(shared):
                self._compare(mask, structure, parts)
        if shared and new.keys().isdisjoint(parts) and not self._options.numbers:
            self._repeats.append(mask.subject)
            new = {}
        for value, structure in new.items():
            self._parts[structure] += parts.get(value, [])
            if structure == "liver" and value in parts:
                self._liver_is_covered = not self._has_map
        self._has_map = True

    def _compare(self, mask: MaskVolume, structure: str, parts: dict[int, list[Part]]) -> None:
        """A map shows a structure wherever its own mask has it, but for what tumours and vessels cover."""
        shown = [part for value in parts if self._numbers[value] == structure for part in parts[value]]
        above = [part for value in parts if self._numbers[value] != "liver" for part in parts[value]]
        own, shown, above = self._dense(self._parts[structure], shown, above)[1:]
        if count := np.count_nonzero((shown & ~own) | (own & ~shown & ~above)):
            other, name, _ = self._named[structure][0]
            remedy = f"Make the change in {other} too. Or remove the one that is out of date: the map, or '{name}'."
            raise CaseError(mask.subject, f"its {structure} differs from {other} in {count:,} voxels", remedy)

    def _are_numbered_lesions(self, name: str | None) -> bool:
        names = (other for mask in self._scan.masks for other in mask.structures if other != name)
        return name == LESION_LAYER and self._options.wanted(name) == "tumor" in map(structure_of, names)

    def _settle_lesions(self) -> None:
        """Numbered lesions repeat the tumour if they lack only its fragments. Or else they are a further mask of it."""
        if LESION_LAYER not in self._made:
            return
        from scipy import ndimage

        mask, parts = self._made.pop(LESION_LAYER)
        _, lesions, tumour = self._dense(parts, self._parts["tumor"])
        pieces: Array = ndimage.label(tumour)[0]  # type: ignore
        whole = tumour & (np.bincount(pieces.ravel()) >= self._options.min_lesion_voxels)[pieces]
        is_made = self._is_as_exported(mask) or np.array_equal(lesions, whole) or np.array_equal(lesions, tumour)
        if is_made and self._named["tumor"]:
            self._repeats.append(mask.subject)
        else:
            self._add_named(mask, "tumor", parts)

    def _settle_mended(self) -> None:
        """A mended vessel stands in for an original that is absent. Beside one, it must be what bridging gives."""
        for name, (mask, parts) in self._made.items():
            if (vessel := _MENDED[name]) not in self._parts:
                self._add_named(mask, vessel, parts)
                continue
            if not self._is_as_exported(mask):
                structures = [structure for structure in VALUES if structure in self._parts]
                box, given, *arrays = self._dense(parts, *(self._parts[structure] for structure in structures))
                masks, vessels = dict(zip(structures, arrays, strict=True)), [s for s in structures if s in VESSELS]
                ours = analyse(masks, self._grid.crop(box), vessels, self._options.min_lesion_voxels).masks
                if not (np.array_equal(given, ours[name]) or np.array_equal(given, ours[vessel])):
                    cause = f"it was changed, and is no longer the {vessel} with its links"
                    remedy = f"Give --labels {vessel}={name},{IGNORED}={vessel} to measure it, or {IGNORED}={name}."
                    raise CaseError(mask.subject, cause, remedy)
            self._repeats.append(mask.subject)

    def _is_as_exported(self, mask: MaskVolume) -> bool:
        files = (own.path for own in self._scan.masks if isinstance(own, MaskFile) and own.subject == mask.subject)
        return any(map(is_as_exported, files))

    def _dense(self, *structures: list[Part]) -> tuple[Any, ...]:
        """A box that holds them all, and then each as booleans that fill it."""
        boxes = [box for parts in structures for box, _ in parts] or [(slice(0, 1),) * 3]
        box = widened(union(boxes), _MARGIN_VOXELS, self._grid.shape)
        return box, *(merged(parts, box) for parts in structures)

    def _aligned(self, mask: MaskVolume) -> Part:
        try:
            return align(mask, self._grid, self.notes)
        except CaseError as error:
            if not isinstance(self._scan, MaskSet):
                raise
            cause = f"it is off the grid of {self._scan.subject}, which stands for the image: {error.cause}"
            raise replace(error, cause=cause, remedy="Save all masks of a case on one grid.") from None

    def finish(self) -> dict[str, list[Part]]:
        self._settle_lesions()
        self._settle_mended()
        self.notes += [f"left out, as made from its other masks: {listed(self._repeats)}"] * bool(self._repeats)
        unknown = list(dict.fromkeys(self._unknown))
        if not self._parts or (unknown and not any(self._parts.values())):
            cause = f"it has no structure that liver measures, only {listed(unknown) or 'ignored ones'}"
            raise CaseError(self._scan.subject, cause, f"{_KNOWN}. Rename the masks, or name them with --labels.")
        if unknown:
            self.notes.append(f"left out, as no known structure: {listed(unknown)}")
        for structure, named in self._named.items():
            if len(named) > 1:
                self.notes.append(f"{structure} was merged from {listed([name for _, name, _ in named])}")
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


def listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more
