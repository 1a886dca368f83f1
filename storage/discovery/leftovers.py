"""Masks that no scan file took. Their grids may show a DICOM series that they label, or a scan that lacks them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..cases import ImageFile, Scan, SetAside, is_binary
from ..dicom.privacy import file_tag, name_file
from ..errors import CaseError
from .mask_sets import without_scans
from .naming import key_of, names_masks
from .pairing import Claim, File, Knows, Owner, Owners, knows_none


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
        is_mask = series and (_is_named(mask, knows) or is_binary(mask.path))
        return dicom.named(mask, None if mask.path.is_dir() else on_grid(mask)) if is_mask else {}

    for group in without_scans(root, [mask for mask, rivals in loose.items() if not rivals], knows):
        found = next(filter(None, (on_series(claim.file) for claim in group.claims)), {})
        if len(found) == 1:
            owner, claim = found.popitem()
            owner.claims += group.claims if group.claims[0].structure else [claim]
        elif found or knows is knows_none or group.file.path.is_dir():
            named = found or dicom.named(group.claims[0].file, series)
            loose |= {claim.file: list(named) for claim in group.claims if len({o.name for o in named}) == 1 or found}
            continue
        else:
            sets.append(group)
        for claim in group.claims:
            del loose[claim.file]
    labelled = {owner.name for owner in series if owner.claims or owner.scan.masks}
    for mask, rivals in loose.items():
        near = on_grid(mask)
        near = [o for o in near if len(near) == 1 or _is_named(mask, knows) or o.file.folders != mask.folders]
        allowed = index.admitted(mask, near) & dicom.admitted(mask, near)
        stray = Owner(
            mask, "_".join([*mask.home[-1:] * ("." not in key_of(mask.stem)), mask.stem or "mask"]), is_certain=False
        )
        if series and _is_named(mask, knows):  # its path may name a patient
            stray.name, stray.file = f"mask-{file_tag(mask.path)}", replace(mask, subject=name_file(mask.path))
        for owner in (*rivals, *(o for o in near if o in allowed or key_of(o.file.stem) == key_of(mask.stem) != "")):
            has_its_own = any(not claim.structure or claim.file.folders == mask.folders for claim in owner.claims)
            if not (owner.name in labelled if owner.scan else has_its_own):
                owner.refuse(f"it may be missing its labels, since {stray.file.subject} could be its mask")
        stray.refuse(f"this mask could belong to {len(rivals)} scans" if len(rivals) > 1 else "this mask has no image")
        stray.scan = stray.problem and SetAside(stray.problem, (mask.path,))
        strays.append(stray)
    return sets, strays


def _is_named(mask: File, knows: Knows) -> bool:
    return names_masks(mask.folders) or names_masks([mask.stem]) or bool(knows(mask.stem) or mask.is_stated)


def _extent(scan: Scan) -> list[float]:
    """Numbers that differ by less than 1 for two grids with the same voxels, in any axis order."""
    with suppress(CaseError, OSError):
        grid = scan.header()[0]
        return [*grid.corners().min(axis=0), *grid.corners().max(axis=0), *sorted(grid.shape)]
    return [np.nan] * 9
