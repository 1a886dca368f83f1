"""Cases that have masks and no scan, for jobs that work on masks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from ..cases import MaskFile, Traits
from ..errors import CaseError
from ..files import Digests
from ..grid import Grid
from .naming import LAYER_FOLDER, joined, key_of, naming_words, plain_role
from .pairing import Claim, File, Knows, Owner, Owners, is_structure, knows_none


@dataclass(frozen=True)
class MaskSet:
    """Masks without a scan. One of them gives the grid."""

    reference: MaskFile
    masks: tuple[MaskFile, ...]
    files = ()
    traits = Traits()

    @staticmethod
    def of(masks: Sequence[MaskFile], knows: Knows) -> "MaskSet":
        """The largest grid holds any cropped or coarser masks. Of equals, the structure with the lowest number's."""

        def merit(mask: MaskFile) -> tuple[bool, int, int]:
            number = knows(mask.structure or "") or 0
            with suppress(CaseError, OSError):
                return number > 0, mask.header()[0].voxels, -number
            return False, 0, 0

        return MaskSet(max(masks, key=merit), tuple(masks))

    @property
    def subject(self) -> str:
        return self.reference.subject

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        return self.reference.header()

    def read(self, digests: Digests, threads: int = 1) -> NoReturn:
        raise CaseError(self.subject, "it is a mask, and has no scan", "Add the scan.")


def without_scans(root: Path, masks: Sequence[File], knows: Knows) -> Iterator[Owner]:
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
    # In tumor_001 and tumor/p1, "tumor" may as well be part of a case's name. It is not if a case has two such masks.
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
