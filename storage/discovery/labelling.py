"""Give a scan its masks: those that are named for it, or those that the user lists."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..cases import Dataset, Mask, MaskFile, Scan, is_binary, volume_stem
from ..dicom.labels.folders import MaskFolder, mask_folders
from ..dicom.privacy import name_file, scrub_each, scrubber_for
from ..dicom.series import Series
from ..formats import itk
from .naming import LAYER_FOLDER, composed, key_of, names_masks, plain_role, words_of
from .pairing import Claim, Knows, Owner, knows_none
from .walking import walk


def choose_masks(owners: Sequence[Owner], classes: Mapping[int, str], knows: Knows) -> None:
    """Leave each owner the masks that count, with a note on the others or a problem if two are rivals."""
    listed = lambda claims: ", ".join(c.file.subject for c in claims[:9]) + " and more" * (len(claims) > 9)  # noqa: E731
    mapped = {owner.file.home for owner in owners if any(not claim.structure for claim in owner.claims)}
    for owner in owners:
        used = _favoured(owner) if knows is knows_none else sorted(owner.claims, key=lambda claim: not claim.structure)
        names = Counter((c.structure or "").casefold() for c in used if not LAYER_FOLDER.fullmatch(c.file.folder))
        is_odd = any(c.is_filed and c.structure not in (None, *classes.values()) for c in used) and not owner.scan
        is_odd = is_odd and owner.file.home in mapped and not any(knows(claim.structure or "") for claim in used)
        if rivals := [claim for claim in used if names[(claim.structure or "").casefold()] > 1]:
            owner.refuse(f"it has more than one {rivals[0].structure or 'label'} map ({listed(rivals)})")
        elif is_odd or (owner.claims and not used):
            owner.refuse(f"it lacks the label map that other scans have, but has {listed(owner.claims)}")
        elif unused := [claim for claim in owner.claims if claim not in used]:
            owner.notes += (f"{listed(unused)} gave way to its {'single masks' if used[0].structure else 'label map'}",)
        owner.claims = used
    _name_lone_masks(owners, knows)


def _favoured(owner: Owner) -> list[Claim]:
    """A label map, unless it sums up a mask folder of the case's own, or is binary and lies among several masks."""
    parts = [claim for claim in owner.claims if claim.structure]
    maps = [claim for claim in owner.claims if not (claim.structure or LAYER_FOLDER.fullmatch(claim.file.folder))]
    beside = {owner.file.folders, *(claim.file.folders for claim in maps)}
    is_summary = any(c.file.folders not in beside and names_masks(c.file.folders) and not c.is_filed for c in parts)
    are_several = sum(claim.file.folders in beside for claim in parts) > 1
    return parts if is_summary or not maps or (are_several and all(is_binary(c.file.path) for c in maps)) else maps


def _name_lone_masks(owners: Sequence[Owner], knows: Knows) -> None:
    """A case's only mask, such as organ_mask, is a label map; unless it is binary and others have other names."""

    def key(owner: Owner, name: str) -> str:
        return re.sub(r"[\d.]", "", key_of(owner.scan.scrub(name) if owner.scan else name))

    only = {o: o.claims[0] for o in owners if len(o.claims) == 1 and o.claims[0].may_be_map}
    lone = {o: key(o, c.structure) for o, c in only.items() if c.structure and not knows(c.structure)}
    others = {claim.structure for owner in owners if owner not in lone for claim in owner.claims if claim.structure}
    others |= {name for owner in owners if owner.scan for mask in owner.scan.masks for name in mask.structures}
    known, samples = {key_of(name): name for name in sorted(others)}, {k: only[o] for o, k in lone.items() if k}
    samples = {k: c for k, c in samples.items() if (k in known or len(samples) > 1) and is_binary(c.file.path)}
    for owner, own in lone.items():
        name = known.get(own, only[owner].structure) if own in samples and knows is knows_none else None
        owner.claims = [only[owner]._replace(structure=name)]


def mask_at(path: Path, subject: str, structure: str | None) -> Any:
    return (MaskFolder if path.is_dir() and not volume_stem(path.name) else MaskFile)(path, subject, structure)


def masks_at(path: Path, image: Path | None = None) -> list[Any]:
    """A label map, or a folder with a mask for each structure. Their names lose a case's name that they all carry."""
    if not path.is_dir():
        return [MaskFile(path, path.name)] if volume_stem(path.name) else []
    files = [file for file in sorted(path.iterdir()) if volume_stem(file.name)]
    if not files:
        folders = map(Path, mask_folders(list(walk(path, [])), lambda _: True)[0])
        return [MaskFolder(own, own.name, None if names_masks([own.name]) else own.name) for own in folders]
    names = [composed(volume_stem(file.name) or "") for file in files]
    for case in ((path.parent if plain_role(path.name) else path).name, volume_stem(image.name) if image else ""):
        words = r"[\W_]*".join(map(re.escape, words_of(case or "")))
        bare = [re.sub(rf"(?i)^{words}(?!\d)[\W_]*(?=.)|[\W_]+{words}$", "", name, count=1) for name in names]
        names = bare if words and all(map(str.__ne__, bare, names)) else names
    return [MaskFile(file, file.name, name) for file, name in zip(files, names, strict=True)]


def labelled(scan: Any, masks: Sequence[Any]) -> Scan:
    """Beside DICOM, the names of files and structures may be the patient's."""
    if isinstance(scan, Series):
        names = zip(masks, scrub_each([mask.structure or "" for mask in masks], scan.scrub), strict=True)
        masks = [replace(m, subject=name_file(m.path), structure=m.structure and name) for m, name in names]
    return replace(scan, masks=tuple(masks))


def with_each_mask(dataset: Dataset, change: Callable[[Scan, Mask], Mask]) -> Dataset:
    def changed(scan: Any) -> Scan:
        return replace(scan, masks=tuple(change(scan, mask) for mask in scan.masks)) if scan.masks else scan

    return replace(dataset, cases=[replace(case, scans=tuple(map(changed, case.scans))) for case in dataset.cases])


def with_segments(dataset: Dataset) -> Dataset:
    """3D Slicer numbers segments in the order of drawing, so only their names mean the same in every case.

    The structures of a volume file lose the name of any patient whose DICOM is in the same input.
    """
    firsts = (next((scan for scan in case.scans if isinstance(scan, Series)), None) for case in dataset.cases)
    scrubber = cache(lambda: scrubber_for(scan.files[0] for scan in firsts if scan))
    clean = cache(lambda name: scrubber().scrub(name) if scrubber().identifies(name) else name)

    def named(scan: Scan, mask: Mask) -> Mask:
        name = mask.structure if isinstance(mask, MaskFile) and not isinstance(scan, Series) else None
        if isinstance(mask, MaskFile) and name and clean(name) != name:
            names = [other for own in scan.masks for other in own.structures]
            mask = replace(mask, structure=scrub_each(names, clean)[names.index(name)], subject=name_file(mask.path))
        if not (isinstance(mask, MaskFile) and (found := itk.segments(mask.path))):
            return mask
        if len(found) == 1 and mask.structure:  # the file's name says it
            return replace(mask, segments=())
        names = scrub_each([segment.name for segment in found], scan.scrub if isinstance(scan, Series) else clean)
        return replace(mask, segments=tuple(s._replace(name=name) for s, name in zip(found, names, strict=True)))

    return with_each_mask(dataset, named)
