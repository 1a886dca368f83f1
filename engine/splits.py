"""Validation sets and cross-validation folds, in which no patient is on two sides.

A patient's side and fold follow from a hash of their name and the seed, so adding or removing others moves nobody.
The first release dealt patients out in turn instead. Those that it dealt keep their places.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from ..storage.errors import UsageError
from ..storage.files import digest
from .flow import Outcome
from .results_folder import ResultsFolder
from .roster import SPLITS, latest

Dealt = Mapping[str, tuple[str, bool]]
"""The patients that a cohort had under the first release, each with their split and whether they had labels."""

_log = logging.getLogger("ctprep.splits")


class Placed(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def split(self) -> str: ...

    @property
    def group(self) -> str:
        """The same for cases that must stay together."""
        ...


Item = TypeVar("Item", bound=Placed)


def first_deal(folder: ResultsFolder, outcomes: Iterable[Outcome]) -> Dealt:
    """The patients of a cohort as the first release left it."""
    dealt: dict[str, tuple[str, bool]] = {}
    for outcome in (outcome for outcome in outcomes if outcome.is_complete):
        side, has_labels = dealt.get(patient := outcome.patient or outcome.case, ("train", False))
        has_labels |= (folder.store(outcome.case).path / "labels").exists()
        dealt[patient] = latest([side, outcome.split]), has_labels
    return dealt


def split(cases: Iterable[Item], val: float, seed: int, dealt: Dealt) -> dict[str, list[Item]]:
    """The "train", "val" and "test" cases. Each training patient goes to validation with the probability `val`."""
    if not 0 <= val < 1:
        raise UsageError(f"val is a share of the training patients, from 0 to under 1, not {val}.")
    cases, queue = sorted(cases, key=lambda case: case.name), _queue(dealt, "train", seed)
    count = min(max(round(val * len(queue)), val > 0), max(len(queue) - 1, 0))
    is_val, sides = {patient: n < count for n, patient in enumerate(queue)}, _sides(cases)
    for group, side in sides.items():
        if side == "train" and is_val.get(group, _draw(group, seed) < val * 2**128):
            sides[group] = "val"
    result: dict[str, list[Item]] = {side: [case for case in cases if sides[case.group] == side] for side in SPLITS}
    if val and not (result["train"] and result["val"]):
        _log.warning("With so few patients, val=%s and seed=%s leave one side empty. Try another seed.", val, seed)
    return result


def folds(cases: Iterable[Item], count: int, seed: int, dealt: Dealt) -> list[dict[str, list[Item]]]:
    """The "train" and "val" cases of each fold. Test cases are in neither."""
    cases = list(cases)
    sides = _sides(cases)
    if not 2 <= count <= (patients := sum(side != "test" for side in sides.values())):
        raise UsageError(f"{count} folds cannot be made of {patients} patients. Ask for 2 to that many.")
    result = _folds([case for case in cases if sides[case.group] != "test"], count, seed, dealt)
    if not all(fold["val"] for fold in result):
        _log.warning("With so few patients, seed=%s leaves one of %s folds empty. Try another seed.", seed, count)
    return result


def nnunet_folds(cases: Sequence[Item], dealt: Dealt) -> list[dict[str, list[Item]]]:
    """For labelled cases: the input's own validation set, or else those of five folds that nnU-Net can train on."""
    sides = split(cases, 0, 0, {})
    if sides["train"] and sides["val"]:
        return [{"train": sides["train"], "val": sides["val"]}]
    made = _folds(cases, 5, 0, {patient: place for patient, place in dealt.items() if place[1]})
    first = [case for case in cases if case.group == cases[0].group]
    others = [case for case in cases if case.group != cases[0].group]
    return [fold for fold in made if all(fold.values())] or [{"train": others or first, "val": first}]


def _folds(cases: Sequence[Item], count: int, seed: int, dealt: Dealt) -> list[dict[str, list[Item]]]:
    turns = {patient: n for n, patient in enumerate(_queue(dealt, "train", seed) + _queue(dealt, "val", seed))}
    cases = sorted(cases, key=lambda case: case.name)
    numbered = [(turns.get(case.group, _draw(case.group, seed)) % count, case) for case in cases]
    return [
        {"train": [case for n, case in numbered if n != fold], "val": [case for n, case in numbered if n == fold]}
        for fold in range(count)
    ]


def _sides(cases: Iterable[Placed]) -> dict[str, str]:
    """A patient with cases in several splits belongs to test, or else to validation."""
    sides: dict[str, str] = {}
    for case in cases:
        sides[case.group] = latest([case.split, sides.get(case.group, "train")])
    return sides


def _draw(patient: str, seed: int) -> int:
    return int(digest(f"{seed} {patient}"), 16)


def _queue(dealt: Dealt, side: str, seed: int) -> list[str]:
    return sorted((patient for patient, place in dealt.items() if place[0] == side), key=lambda p: _draw(p, seed))
