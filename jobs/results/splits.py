"""Training, validation and test sets in which no patient is on two sides."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...storage.errors import UsageError
from ...storage.files import digest

if TYPE_CHECKING:
    from .cohort import StoredCase

SPLITS = ("train", "val", "test")


def _by_patient(cases: Iterable["StoredCase"], seed: int) -> dict[str, list[list["StoredCase"]]]:
    """The patients of each split, shuffled. One with studies in several splits belongs to the last of them."""
    patients = defaultdict(list)
    for case in cases:
        patients[case.patient].append(case)
    sides: dict[str, list[list[StoredCase]]] = {name: [] for name in SPLITS}
    for patient in sorted(patients, key=lambda patient: digest(f"{seed} {patient}")):
        sides[max((case.split for case in patients[patient]), key=SPLITS.index)].append(patients[patient])
    return sides


def _flat(patients: Iterable[list["StoredCase"]]) -> list["StoredCase"]:
    return sorted((case for own in patients for case in own), key=lambda case: case.name)


def split(cases: Iterable["StoredCase"], val: float, seed: int) -> dict[str, list["StoredCase"]]:
    if not 0 <= val < 1:
        raise UsageError(f"val is a share of the training patients, from 0 to under 1, not {val}.")
    sides = _by_patient(cases, seed)
    count = min(max(round(val * len(sides["train"])), val > 0), max(len(sides["train"]) - 1, 0))
    sides["train"], sides["val"] = sides["train"][count:], sides["val"] + sides["train"][:count]
    return {name: _flat(patients) for name, patients in sides.items()}


def folds(cases: Iterable["StoredCase"], count: int, seed: int) -> list[dict[str, list["StoredCase"]]]:
    sides = _by_patient(cases, seed)
    patients = sides["train"] + sides["val"]
    if not 2 <= count <= len(patients):
        raise UsageError(f"{count} folds cannot be made of {len(patients)} patients. Ask for 2 to that many.")
    return [
        {"train": _flat(p for n, p in enumerate(patients) if n % count != k), "val": _flat(patients[k::count])}
        for k in range(count)
    ]
