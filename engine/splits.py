"""Validation sets and cross-validation folds, in which no patient is on two sides.

A patient's side and fold follow from a hash of their name and the seed, so adding or removing others moves nobody.
Only where that would leave a side empty does a patient go there instead, and then stays as others join or leave.
The first release dealt patients out in turn. Those that it dealt keep their places.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from ..storage.errors import UsageError
from ..storage.files import digest
from .outcome import Outcome
from .results_folder import ResultsFolder
from .roster import SPLITS, latest

Dealt = Mapping[str, tuple[str, bool]]
"""Patients, each with their split and whether they had labels."""
Arrivals = Sequence[Dealt]
"""The patients that each run added to a cohort, oldest first."""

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


def patients_of(folder: ResultsFolder, outcomes: Iterable[Outcome]) -> Dealt:
    """The patients of the complete cases. Those who share a scan count as one."""
    dealt: dict[str, tuple[str, bool]] = {}
    for outcome in (outcome for outcome in outcomes if outcome.is_complete):
        side, has_labels = dealt.get(patient := outcome.same_scan or outcome.patient or outcome.case, ("train", False))
        has_labels |= (folder.store(outcome.case).path / "labels").exists()
        dealt[patient] = latest([side, outcome.split]), has_labels
    return dealt


def with_newcomers(arrivals: Arrivals, patients: Dealt) -> Arrivals:
    """`arrivals`, followed by those of `patients` who are not among them."""
    known = {patient for wave in arrivals for patient in wave}
    new = {patient: place for patient, place in patients.items() if patient not in known}
    return [*arrivals, new] if new else arrivals


def split(cases: Iterable[Item], val: float, seed: int, dealt: Dealt, arrivals: Arrivals = ()) -> dict[str, list[Item]]:
    """The "train", "val" and "test" cases. Each training patient goes to validation with the probability `val`."""
    if not 0 <= val < 1:
        raise UsageError(f"val is a share of the training patients, from 0 to under 1, not {val}.")
    cases, queue = sorted(cases, key=lambda case: case.name), _queue(dealt, "train", seed)
    count, sides = min(max(round(val * len(queue)), val > 0), max(len(queue) - 1, 0)), _sides(cases)
    if val:
        training = [group for group, side in sides.items() if side == "train"]
        waves = [*(_queue(wave, "train", seed) for wave in arrivals), training]
        fixed = {patient: int(n < count) for n, patient in enumerate(queue)}
        is_val = _place(waves, fixed, 2, lambda patient: int(_draw(patient, seed) < val * 2**128), seed)
        sides |= {group: "val" for group in training if is_val[group]}
    result: dict[str, list[Item]] = {side: [case for case in cases if sides[case.group] == side] for side in SPLITS}
    if val and not (result["train"] and result["val"]):
        _log.warning("With so few patients, val=%s and seed=%s leave one side empty. Try another seed.", val, seed)
    return result


def folds(
    cases: Iterable[Item], count: int, seed: int, dealt: Dealt, arrivals: Arrivals = ()
) -> list[dict[str, list[Item]]]:
    """The "train" and "val" cases of each fold. Test cases are in neither."""
    cases = list(cases)
    sides = _sides(cases)
    if not 2 <= count <= (patients := sum(side != "test" for side in sides.values())):
        raise UsageError(f"{count} folds cannot be made of {patients} patients. Ask for 2 to that many.")
    result = _folds([case for case in cases if sides[case.group] != "test"], count, seed, dealt, arrivals)
    if not all(fold["val"] for fold in result):
        _log.warning("With so few patients, seed=%s leaves one of %s folds empty. Try another seed.", seed, count)
    return result


def nnunet_folds(cases: Sequence[Item], dealt: Dealt, arrivals: Arrivals = ()) -> list[dict[str, list[Item]]]:
    """For labelled cases: the input's own validation set, or else those of five folds that nnU-Net can train on."""
    sides = split(cases, 0, 0, {})
    if sides["train"] and sides["val"]:
        return [{"train": sides["train"], "val": sides["val"]}]
    dealt, *arrivals = ({who: place for who, place in wave.items() if place[1]} for wave in (dealt, *arrivals))
    made = _folds(cases, 5, 0, dealt, arrivals)
    first = [case for case in cases if case.group == cases[0].group]
    others = [case for case in cases if case.group != cases[0].group]
    return [fold for fold in made if all(fold.values())] or [{"train": others or first, "val": first}]


def _folds(
    cases: Sequence[Item], count: int, seed: int, dealt: Dealt, arrivals: Arrivals
) -> list[dict[str, list[Item]]]:
    first, *waves = (_queue(wave, "train", seed) + _queue(wave, "val", seed) for wave in (dealt, *arrivals))
    fixed, now = {patient: n % count for n, patient in enumerate(first)}, {case.group for case in cases}
    places = _place([*waves, now], fixed, count, lambda patient: _draw(patient, seed) % count, seed)
    numbered = [(places[case.group], case) for case in sorted(cases, key=lambda case: case.name)]
    return [
        {"train": [case for n, case in numbered if n != fold], "val": [case for n, case in numbered if n == fold]}
        for fold in range(count)
    ]


def _place(
    waves: Iterable[Collection[str]], fixed: Mapping[str, int], count: int, home: Callable[[str], int], seed: int
) -> dict[str, int]:
    """Put each patient on one of `count` sides: their `home`, unless it can spare them for a side that is empty.

    A wave is placed without regard to those after it, and moves nobody who came before.
    """
    places, sizes = dict(fixed), Counter(fixed.values())
    for wave in waves:
        new = {patient: home(patient) for patient in wave if patient not in places}
        sizes.update(new.values())
        empty = [side for side in range(count) if not sizes[side]]
        for patient in sorted(new, key=lambda patient: _draw(patient, seed)) if empty else ():
            if empty and sizes[new[patient]] > 1:
                sizes[new[patient]] -= 1
                new[patient] = side = empty.pop(0)
                sizes[side] = 1
        places |= new
    return places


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
