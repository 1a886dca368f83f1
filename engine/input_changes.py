"""Compare a stored result with what its case's input offers now, going by the headers in the two profiles."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from ..storage.cases import Case
from ..storage.discovery.prepared import StoredScan
from ..storage.errors import CaseError
from ..storage.zarr.store import Store
from .corrections.saved import Applied
from .records import CaseRecords

Facts = Mapping[str, Any]
"""What a profile says of one scan: its "grid", its "masks" and, for DICOM, its "key"."""

_REMEDY = "Put the missing input back or, if this is meant, give --overwrite."
_SAME_MM = 1e-3


def _scans(profile: Mapping[str, Any], role: str = "") -> dict[str, Facts]:
    """The usable scans of a profile, by the names that a choice gives them. A pair has a profile for each role."""
    if "candidates" in profile:
        return {f"{role} {name}".strip(): facts for name, facts in profile["candidates"].items() if "grid" in facts}
    sides = {role: side for role, side in profile.items() if isinstance(side, dict) and "candidates" in side}
    return {name: facts for role, side in sides.items() for name, facts in _scans(side, role).items()}


def _structures(facts: Facts) -> set[str]:
    return {name.casefold() for mask in facts["masks"] for name in mask}


def offers_the_same(stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the profiles that two releases made describe the same scans and masks, however they word the rest."""
    before, after = _scans(stored), _scans(now)
    plain = (key for key, value in now.items() if key in stored and key != "candidates" and not _scans({key: value}))
    return (
        before.keys() == after.keys()
        and all(stored[key] == now[key] for key in plain)
        and all(
            facts["masks"] == after[name]["masks"]
            and facts["grid"]["shape"] == after[name]["grid"]["shape"]
            and np.allclose(facts["grid"]["affine"], after[name]["grid"]["affine"], 0, _SAME_MM)
            for name, facts in before.items()
        )
    )


def has_the_same_classes(records: CaseRecords, classes: Mapping[int, str]) -> bool:
    """Whether each label that a result holds still has its name and its value. Other cases' classes do not count."""
    values = {name: value for value, name in classes.items()}
    layers = records.verification.signature["classes"].values()
    held = [(int(value), name) for own in layers for value, name in own.items()]
    return all(classes[value] == name if value in classes else name not in values for value, name in held)


def refuse_shrunk(
    case: Case, records: CaseRecords, profile: Mapping[str, Any], options: Mapping[str, Sequence[str]]
) -> None:
    """Raise CaseError unless each scan that a stored result was made from is among `options`, with all it had.

    The size of another job's result does not count: it changes with its crop, and that job has checked its source.
    """
    before, after = _scans(records.profile), _scans(profile)
    counts_voxels = not all(isinstance(scan, StoredScan) for scan in case.scans)
    for question, name in records.decision.choice.items():
        if name in before and question in options:
            scans = [after[option] for option in options[question] if option in after]
            same = [facts for facts in scans if facts.get("key") == before[name].get("key")]
            losses = [_loss(before[name], facts, counts_voxels) for facts in same]
            if all(losses):
                raise _shrunk(losses[0] if losses else "the series that it was made from is gone or unusable")
    for name, facts in records.profile.get("channels", {}).items():
        if (now := profile.get("channels", {}).get(name)) and (loss := _lost_voxels(facts, now)):
            raise _shrunk(f"its channel {name} {loss}")


def _lost_voxels(before: Facts, after: Facts) -> str:
    shapes = before["grid"]["shape"], after["grid"]["shape"]
    sizes = ("×".join(map(str, shape[::-1])) for shape in shapes)
    return "had {} voxels, and now has {}".format(*sizes) if prod(shapes[1]) < prod(shapes[0]) else ""


def _loss(before: Facts, after: Facts, counts_voxels: bool) -> str:
    if counts_voxels and (loss := _lost_voxels(before, after)):
        return f"its scan {loss}"
    if before["masks"] and not after["masks"]:
        return "its labels are gone"
    if lost := sorted(_structures(before) - _structures(after)):
        return f"it has lost the masks of {', '.join(lost[:5])}{' and more' * (len(lost) > 5)}"
    if not all(before["masks"]) and all(after["masks"]):
        return "its label map is gone"
    return ""


def refuse_emptied(records: CaseRecords, old: Store, new: Store, is_corrected: bool) -> None:
    """Raise CaseError if a new result has no labels at all, or no image, and the stored one with these records has.

    A case whose input had no masks may lose its labels together with the corrections that painted them.
    """
    had_masks = any(facts["masks"] for facts in _scans(records.profile).values())
    is_unpainted = Applied.of(records).version and not is_corrected and not had_masks
    had_labels = any(records.verification.signature["classes"].values())
    if had_labels and not is_unpainted and not any(map(new.classes, new.layers)):
        raise _shrunk("its labels are now empty")
    with suppress(OSError, ValueError, LookupError):  # a damaged store is better replaced
        if not new.has_image and old.has_image:
            raise _shrunk("its scan is gone")


def _shrunk(cause: str) -> CaseError:
    return CaseError("the input has shrunk", cause, _REMEDY, "changed_input")
