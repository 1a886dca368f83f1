"""Masks that no scan file took: they label a DICOM series, make a case by themselves, or are strays."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from ..cases import ImageFile, MaskFile, Scan, SetAside, is_binary
from ..dicom.privacy import file_tag, name_file
from ..errors import CaseError
from ..files import Digests
from .naming import LAYER_FOLDER, joined, key_of, naming_words, plain_role
from .pairing import Claim, File, Knows, Owner, Owners, is_structure, knows_none


@dataclass(frozen=True)
class MaskSet(ImageFile):
    """Masks without a scan. Its path is that of the one which gives the grid."""

    files = ()  # type: ignore

    @staticmethod
    def of(masks: Sequence[MaskFile], knows: Knows) -> "MaskSet":
        """The largest grid holds any cropped or coarser masks. Of equals, the structure with the lowest number's."""
        numbers = {mask: knows(mask.structure or "") or 0 for mask in masks}
        first = max(masks, key=lambda m: (numbers[m] > 0, np.nan_to_num(np.prod(_extent(m)[6:])), -numbers[m]))
        return MaskSet(first.path, first.subject, tuple(masks))

    def read(self, digests: Digests, threads: int = 1) -> NoReturn:
        raise CaseError(self.subject, "it is a mask, and has no scan", "Add the scan.")


def settle(
    root: Path, loose: dict[File, list[Owner]], owners: list[Owner], index: Owners, knows: Knows
) -> tuple[list[Owner], list[Owner]]:
    """`loose` has each mask with the scans that it may be for. Returns the sets of masks alone, and the strays."""
    extents = np.reshape([_extent(o.scan or ImageFile(o.file.path, "")) for o in owners if loose], (-1, 9))
    series = {owner for owner in owners if owner.scan and not isinstance(owner.scan, SetAside)}
    dicom, sets, strays = Owners(series, root, knows, hint=1), [], []

    def on_grid(mask: File) -> list[Owner]:
        return [owners[n] for n in np.flatnonzero(np.abs(extents - _extent(ImageFile(mask.path, ""))).max(axis=1) < 1)]

    def on_series(mask: File) -> dict[Owner, Claim]:
        is_mask = series and (mask.is_said or knows(mask.stem) or is_binary(mask.path))
        return dicom.named(mask, None if mask.path.is_dir() else on_grid(mask)) if is_mask else {}

    for group in _without_scans(root, [mask for mask, rivals in loose.items() if not rivals], knows):
        found = next(filter(None, (on_series(claim.file) for claim in group.claims)), {})
        if len(found) == 1:
            next(iter(found)).claims += group.claims if group.claims[0].structure else found.values()
        elif found or knows is knows_none or group.file.path.is_dir():
            named = found or dicom.named(group.claims[0].file, series)
            loose |= {claim.file: list(named) for claim in group.claims if len({o.name for o in named}) == 1 or found}
            continue
        else:
            sets.append(group)
        for claim in group.claims:
            del loose[claim.file]
    labelled = {owner.name for owner in series if owner.claims or owner.scan.masks}
    extents[[n for n, o in enumerate(owners) if loose and any(not claim.is_filed for claim in o.claims)]] = np.nan
    rows = {owner: n for n, owner in enumerate(owners)}
    for mask, rivals in loose.items():
        near = on_grid(mask)
        near = [owner for owner in near if mask.is_said or len(near) == 1 or owner.file.folders != mask.folders]
        allowed = index.admitted(mask, near) & dicom.admitted(mask, near)
        name = "_".join([*mask.home[-1:] * ("." not in key_of(mask.stem)), mask.stem or "mask"])
        strays.append(stray := Owner(mask, name, is_certain=False))
        if series and mask.is_said:  # its path may name a patient
            stray.name, stray.file = f"mask-{file_tag(mask.path)}", replace(mask, subject=name_file(mask.path))
        for owner in (*rivals, *(o for o in near if o in allowed or key_of(o.file.stem) == key_of(mask.stem) != "")):
            if owner.name not in labelled and all(c.is_filed and c.file.folders != mask.folders for c in owner.claims):
                owner.refuse(f"it may be missing its labels, since {stray.file.subject} could be its mask")
                extents[rows[owner]] = np.nan
        stray.refuse(f"this mask could belong to {len(rivals)} scans" if len(rivals) > 1 else "this mask has no image")
        stray.scan = stray.problem and SetAside(stray.problem, (mask.path,))
    return sets, strays


def _extent(scan: Scan | MaskFile) -> list[float]:
    """Numbers that differ by less than 1 for two grids with the same voxels, in any axis order."""
    with suppress(CaseError, OSError):
        grid = scan.header()[0]
        return [*grid.corners().min(axis=0), *grid.corners().max(axis=0), *sorted(grid.shape)]
    return [np.nan] * 9


def _without_scans(root: Path, masks: Sequence[File], knows: Knows) -> Iterator[Owner]:
    """Pair masks with the places where their scans would lie. A mask that goes with no other is a label map."""
    places: dict[tuple[tuple[str, ...], str], Owner] = {}
    for mask, home, stem in _places(masks, knows) if knows is not knows_none else ():
        places.setdefault((home, key_of(stem)), Owner(File(mask.path, home, stem), stem or (root.name, *home)[-1]))
    index = Owners(places.values(), root, knows)
    for mask in masks:
        if index.give(mask) is not None:
            yield Owner(replace(mask, subject=""), mask.stem, [Claim(mask)])
    yield from (owner for owner in places.values() if owner.claims)


def _places(masks: Sequence[File], knows: Knows) -> Iterator[tuple[File, tuple[str, ...], str]]:
    """The folder and the name of the scan that each mask tells of. No name means that the folder is the case."""
    # In organ_001 and organ/p1, "organ" may as well be part of a case's name. It is not if a case has two such masks.
    doubtful: dict[tuple[tuple[str, ...], bool], list[tuple[File, str, object]]] = defaultdict(list)
    cases = {mask.home for mask in masks if is_structure(mask.stem, knows)}
    for mask in masks:
        stem, words, home = mask.stem, naming_words(mask.stem), mask.home
        is_filed = is_structure(mask.folder, knows) or bool(LAYER_FOLDER.fullmatch(mask.folder))
        if not words or mask.is_stated or is_structure(stem, knows):
            yield mask, home, ""
            continue
        home = mask.folders[: -2 if plain_role("".join(mask.folders[-2:-1])) else -1] if is_filed else home
        cuts = [(stem[: words[n - 1].stop], stem[words[n].start :], joined(words[:n])) for n in range(1, len(words))]
        folder = key_of("".join(home[-1:]))
        if case := next((a for a, b, key in cuts if knows(b) and (key[-1] == "." or key == folder or is_filed)), None):
            yield mask, home, "" if key_of(case) == folder else case
        elif ends := [(b, knows(a)) for a, b, _ in cuts if is_structure(a, knows)]:
            if key_of(ends[-1][0]) == folder:
                yield mask, home, ""
            elif home not in cases and key_of(stem)[-1] == ".":
                doubtful[home, False].append((mask, *ends[-1]))
        if not case and (is_filed or plain_role(mask.folder)):
            doubtful[home, True].append((mask, stem[: words[-1].stop], mask.folder))
    for (home, _), found in doubtful.items():
        if len({(key_of(name), kind) for _, name, kind in found}) > len({key_of(name) for _, name, _ in found}):
            yield from ((mask, home, name) for mask, name, _ in found)
