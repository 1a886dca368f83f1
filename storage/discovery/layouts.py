"""Apply the rule of `pairing` to the files under a folder, and name each case."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

from ..cases import SPLIT_ORDER, Case, Dataset, ImageFile, safe_name, with_unique_names
from ..dicom.privacy import name_file
from ..dicom.series import Series
from .descriptions import ONLY_THE_CT, Descriptions
from .labelling import choose_masks, labelled, mask_at
from .leftovers import MaskSet, settle
from .naming import DERIVED_FOLDER, IMAGE_WORDS, PHASE, PREDICTION, folders_of, key_of, plain_role, role_of, words_of
from .pairing import File, Knows, Owner, Owners, knows_none
from .patterns import select


@dataclass(frozen=True)
class Search:
    """What the user's patterns and the job add to the rule. With `knows`, masks without a scan are cases too."""

    images: str | None = None
    masks: str | None = None
    knows: Knows = knows_none
    channels: tuple[str, ...] | None = None
    """The names of the channels to find. If it is empty, those that the data set lists; if None, none."""


def arrange(
    root: Path, files: list[File], studies: list[Case], told: Descriptions, search: Search, hide: Callable[[str], str]
) -> Dataset:
    """Scans alone make the cases, so no mask can change them. `hide` replaces a name that is a patient's."""
    owners, masks = _by_role(root, files, told, knows := search.knows, bool(studies))
    firsts = ((study.name, scan, scan.files[0]) for study in studies for scan in study.scans)
    owners += [Owner(File(path, folders_of(root, path), ""), name, scan=scan) for name, scan, path in firsts]
    masks, notes = (masks, ()) if search.masks else _without_predictions(masks, owners, knows)
    masks = select(search.images, search.masks, owners, masks)
    index = Owners([owner for owner in owners if not owner.scan], root, knows)
    loose = {mask: rivals for mask in masks if (rivals := index.give(mask)) is not None}
    sets, strays = settle(root, loose, owners, index, knows)
    choose_masks(owners + sets, told.classes, knows)
    series = {id(owner.scan): owner for owner in owners if owner.is_wanted}
    volumes = [owner for owner in owners + sets if owner.is_wanted and not owner.scan] + strays
    found = [_case(owner, told, knows, hide) for owner in volumes if owner.is_certain]
    found += [(case, case.name) for study in studies if (case := _study(root, study, series, told))]
    uses = Counter(case.name.casefold() for case, _ in found)  # a name that several share does not say which is which
    named = [replace(case, is_named=False) if uses[case.name.casefold()] > 1 else case for case, _ in found]
    cases = {case.name.casefold(): case for case in with_unique_names(named, [name for _, name in found])}
    for case, longer in (_case(owner, told, knows, hide) for owner in volumes if not owner.is_certain):
        names = map(safe_name, chain([case.name, longer], (f"{longer}-{n}" for n in count(2))))
        name = next(name for name in names if name.casefold() not in cases)
        cases[name.casefold()] = replace(case, name=name)
    return Dataset(sorted(cases.values(), key=lambda case: case.name), told.classes, notes)


def _by_role(
    root: Path, files: list[File], told: Descriptions, knows: Knows, has_dicom: bool
) -> tuple[list[Owner], list[File]]:
    """The scans and the masks. A file that could be either is a mask if it is named as a scan's structure."""
    stems = {(file.folders, file.stem) for file in files}
    files = [file for file in files if (file.folders, told.nearest(file.path).ct_beside(file.stem)) not in stems]
    roles = {file: file.role(knows) for file in files if not DERIVED_FOLDER.fullmatch(file.folder)}
    scans = list(_named(root, [file for file in roles if roles[file] == "scan"], told, has_dicom))
    index = Owners(scans if "" in roles.values() else [], root, knows)
    for file in [file for file in roles if not roles[file]]:
        is_map = knows is not knows_none and "scan" not in (role_of(file.stem), plain_role(file.folder))
        roles[file] = "mask" if is_map or any(c.structure or file.is_said for c in index.named(file).values()) else ""
    unsure = _named(root, [file for file in roles if not roles[file]], told, has_dicom)
    return scans + [replace(owner, is_certain=False) for owner in unsure], [f for f in roles if roles[f] == "mask"]


def _named(root: Path, scans: list[File], told: Descriptions, has_dicom: bool) -> Iterator[Owner]:
    """A scan has its file's name or, as ct.nii.gz, its folder's. Of nnU-Net's numbered channels only the CT counts."""
    plain = Counter(file.home for file in scans if file.stem.casefold() in IMAGE_WORDS)
    flat = {file.home for file in scans if re.search(r"\d{3}|^\d" if file.home else r"\d\d|^\d", file.stem)}
    flat |= {()} if has_dicom or any(file.home for file in scans) else set()  # INPUT holds cases, so it is not one
    filed = {(file.home, key_of(file.stem), file.split) for file in scans if plain_role(file.folder)}
    zeros = sum(file.stem.endswith("_0000") for file in scans)
    counting = {file.folders for file in scans if re.search(r"_(?!0000)\d{4}$", file.stem)}
    for file in scans:
        owner, folder, key = Owner(file, file.stem), (root.name, *file.home)[-1], key_of(file.stem)
        own = told.nearest(file.path)
        are_channels = own.channels or (file.folders not in counting and (zeros > 1 or file.split))
        if are_channels and (name := file.stem.removesuffix(own.ct_ending)) not in ("", file.stem):
            notes = (f"{ONLY_THE_CT} ({own.ct_ending[1:]}) is prepared",) * (len(own.channels) > 1)
            owner = Owner(replace(file, stem=f"{name}_0000"), name, notes=notes)
        elif plain[file.home] and file.home not in flat:
            is_main = file.stem.casefold() in IMAGE_WORDS and plain[file.home] == 1
            owner.name, owner.patient = folder if is_main else f"{folder}_{file.stem}", repr(file.home)
        elif PHASE.fullmatch(key):
            owner.patient = repr(file.home)
        elif (subject := file.stem.partition("_")[0]).startswith("sub-"):
            owner.patient = repr((subject, file.split))
        elif (beside := (file.folders[:-1], key, file.split)) in filed:
            owner.patient = repr(beside)
        yield owner


def _without_predictions(masks: list[File], scans: list[Owner], knows: Knows) -> tuple[list[File], tuple[str, ...]]:
    """A model's output is no ground truth. A job on masks takes it where it has nothing else."""
    shared = {word for scan in scans for word in words_of("/".join([*scan.file.folders, scan.file.stem]))}
    words = {mask: words_of("/".join([*mask.folders, mask.stem * (knows is knows_none)])) for mask in masks}
    kept = [mask for mask in masks if not any(map(PREDICTION.fullmatch, {*words[mask]} - shared))]
    if len(kept) == len(masks) or not (kept or knows is knows_none):
        return masks, ()
    return kept, (f"Masks named as a model's output were left out ({len(masks) - len(kept)}). --masks takes them.",)


def _case(owner: Owner, told: Descriptions, knows: Knows, hide: Callable[[str], str]) -> tuple[Case, str]:
    """With the longer name that tells it from a namesake."""
    file, name, known = owner.file, owner.name, [claim for claim in owner.claims if knows(claim.structure or "")]
    if known and file.subject and not (owner.is_named or known[0].file.stem.startswith(file.stem)):
        name = known[0].case or name  # as its masks call it: 001 for ct_001 with organ_001
    is_path = file.subject and not known and not owner.is_named
    longer = [*file.folders, file.stem] if is_path else [*file.home, *[name] * (file.home[-1:] != (name,))]
    masks = [mask_at(c.file.path, c.file.subject, c.structure) for c in owner.claims]
    scan = ImageFile(file.path, file.subject, tuple(masks)) if file.subject else MaskSet.of(masks, knows)
    split, problem = told.split_of(file.path, name)
    split = split or (file if file.subject else owner.claims[0].file).split or "train"
    case = Case(hide(name), (owner.scan or scan,), split, problem or owner.problem, owner.notes, patient=owner.patient)
    return replace(case, description=told.nearest(file.path).path), hide("_".join(longer))


def _study(root: Path, study: Case, owners: dict[int, Owner], told: Descriptions) -> Case | None:
    scans, series = [], [owners[id(scan)] for scan in study.scans if id(scan) in owners]
    for owner in series:
        scan, masks = owner.scan, [mask_at(c.file.path, "", c.structure) for c in owner.claims]
        notes = [f"{name_file(mask.path)} gave way to the DICOM labels" for mask in masks if scan.masks]
        scans.append(labelled(scan, masks) if masks and not scan.masks else scan)
        study = replace(study, problem=study.problem or owner.problem, notes=(*study.notes, *owner.notes, *notes))
    if not series:
        return None
    # A study is held out if any of its folders is, as when it was copied into both train/ and test/.
    places = {os.path.dirname(path) for scan in scans if isinstance(scan, Series) for path in scan.paths.values()}
    files = (File(path, folders_of(root, path), "") for path in (Path(place, "slice") for place in places))
    stated = (told.split_of(file.path, series[0].name)[0] or file.split for file in files)
    split = max(filter(None, stated), key=SPLIT_ORDER.index, default="train")
    return replace(study, name=series[0].name, scans=tuple(scans), split=split, is_named=True)
