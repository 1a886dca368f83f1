"""Which of the cases that were found `liver` measures, and whether --labels fits them."""

from dataclasses import replace

from ...storage.cases import Dataset, Mask, MaskFile
from ...storage.discovery.labelling import with_each_mask
from ...storage.errors import UsageError
from .kind import lacks_masks
from .options import Options
from .reading import listed
from .structures import IGNORED, VALUES, full_key, name_key

_MAPS_TO_SAMPLE = 20


def value_of(options: Options, name: str) -> int | None:
    """For discovery: the value of the structure that a name stands for. Ignored names follow the others."""
    structure = options.structure_of(name)
    return VALUES.get(structure, len(VALUES) + 1) if structure else None


def to_measure(dataset: Dataset, options: Options, has_model: bool) -> Dataset:
    """Without a model to segment them, test scans that have no masks are left out."""
    dataset = with_each_mask(dataset, lambda _, mask: _by_number(mask, options)) if options.numbers else dataset
    if has_model:
        return dataset
    _check_labels(dataset, options)
    cases = [case for case in dataset.cases if not (case.split == "test" and lacks_masks(case))]
    left = len(dataset.cases) - len(cases)
    notes = (f"Test scans without masks were left out ({left}).",) * bool(left)
    return replace(dataset, cases=cases, notes=dataset.notes + notes)


def _by_number(mask: Mask, options: Options) -> Mask:
    """A segmentation whose names mean nothing to us is a label map, where the user has given its values."""
    if isinstance(mask, MaskFile) and mask.is_one_layer:
        numbered = (segment for segment in mask.segments if segment.value in options.numbers)
        if not all(options.structure_of(segment.name) for segment in numbered):
            return replace(mask, structure=None, segments=())
    return mask


def _check_labels(dataset: Dataset, options: Options) -> None:
    """Refuse a structure of --labels that matches nothing in the whole input, since it would measure as absent.

    Label maps may all lack a value, if they hold no other that could have been meant.
    """
    masks = [mask for case in dataset.cases for scan in case.scans for mask in scan.masks]
    names = {*dataset.classes.values(), *(name for mask in masks for name in mask.structures)}
    found = {options.names.get(key(name)) for name in names for key in (full_key, name_key)}
    found |= {options.structure_of(name) for mask in masks for name in mask.structures} - {*options.names.values()}
    missing = {*options.names.values(), *options.numbers.values()} - found - {IGNORED}
    maps = [m for m in masks if options.numbers and (not m.structures or isinstance(m, MaskFile))]
    unclaimed: set[int] = set()
    for n, mask in enumerate(sorted(maps, key=lambda mask: bool(mask.structures))):
        if not missing or (n >= _MAPS_TO_SAMPLE and not unclaimed):
            break
        values = mask.values() if isinstance(mask, MaskFile) else {*dataset.classes}
        values = set() if mask.structures and len(values) < 2 else values
        missing -= {options.numbers.get(value) for value in values}
        unclaimed |= values - options.numbers.keys()
    if any(not mask.structures for mask in masks) and not unclaimed:
        missing -= {*options.numbers.values()}
    if missing:
        has = listed([*map(repr, sorted(names)), *(f"label {value}" for value in sorted(unclaimed))]) or "no masks"
        cause = f"--labels: what it gives for {' and '.join(sorted(missing))} matches nothing"
        raise UsageError(f"{cause}. The input has {has}. Correct that entry, or leave it out.")
