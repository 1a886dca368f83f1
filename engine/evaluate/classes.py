"""Decide which numbers in the truth and which in the predictions make up each class."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...storage.errors import CaseError, UsageError
from ..restore import IGNORE, nnunet_classes
from .options import Options, parse_entry
from .sides import Side

_PLACEHOLDER = re.compile(r"((label|class)[ _]?)?\d+")
"""Such a name only repeats a number."""


@dataclass(frozen=True)
class ScoredClass:
    """One row of a case's scores: the voxels with any of these numbers on each side."""

    name: str
    truth: tuple[int, ...]
    predicted: tuple[int, ...]


@dataclass(frozen=True)
class Classes:
    """The class of each number, on each side. A number that is not listed is a class named by that number."""

    truth: dict[int, str]
    predicted: dict[int, str]
    chosen: tuple[ScoredClass, ...] = ()
    """Those of --labels, which then replace the others."""
    highest: int | None = None
    """The highest number that nnU-Net can have written, if the predictions are its own."""

    @property
    def ignored(self) -> list[int]:
        """The truth's numbers for voxels that nobody labelled."""
        return [number for number, name in self.truth.items() if name == IGNORE]

    def of_case(self, true: Collection[int], predicted: Collection[int], subject: str) -> list[ScoredClass]:
        """The classes that either side of a case holds, given the numbers in its two maps."""
        if self.highest is not None and (top := max(predicted, default=0)) > self.highest:
            remedy = "If it holds the truth's own values, give --numbering cohort."
            raise CaseError(subject, f"its label {top} is not one of nnU-Net's numbers", remedy)
        sides = [_by_number(names, held) for names, held in ((self.truth, true), (self.predicted, predicted))]
        names = dict.fromkeys(name for side in sides for name in side.values() if name != IGNORE)
        every = self.chosen or [ScoredClass(name, *(_numbers(side, {name}) for side in sides)) for name in names]
        held = (replace(c, truth=_among(c.truth, true), predicted=_among(c.predicted, predicted)) for c in every)
        return [c for c in held if c.truth or c.predicted]


def _by_number(names: Mapping[int, str], held: Collection[int]) -> dict[int, str]:
    if list(held) == [255] and 255 not in names:  # a binary mask, as `prepare` reads it
        return {255: names.get(1, "1")}
    return {number: names.get(number, str(number)) for number in sorted(held)}


def _numbers(names: Mapping[int, str], wanted: Collection[str]) -> tuple[int, ...]:
    return tuple(number for number, name in names.items() if name in wanted)


def _among(numbers: Iterable[int], held: Collection[int]) -> tuple[int, ...]:
    return tuple(number for number in numbers if number in held)


def match_classes(truth: Side, predictions: Side, options: Options) -> tuple[Classes, list[str]]:
    """Match by name where both sides name a class, and else by the cohort's value. Also returns notes for the user."""
    entries = [parse_entry(entry) for entry in options.labels]
    if not (is_explicit := bool(entries) and all(predicted for _, _, predicted in entries)):
        predictions = _numbered(truth, predictions, options.numbering)
    true_names, own_names = _real_names(truth), _real_names(predictions)
    true_values, own_values = _values(truth), _values(predictions)
    by_name = {name.casefold(): name for name in true_names.values()}
    true = {number: true_names.get(number, str(value)) for number, value in true_values.items()}
    predicted = {n: by_name[name.casefold()] for n, name in own_names.items() if name.casefold() in by_name}
    taken, by_value = set(predicted.values()), {value: number for number, value in true_values.items()}
    unmatched = [name for name in true_names.values() if name not in taken and name != IGNORE]
    strangers = [name for number, name in own_names.items() if number not in predicted and name != IGNORE]
    for number in sorted({*own_values, *(() if predictions.values else true)} - {*predicted}):
        value = own_values.get(number, true_values.get(number, number))
        twin = by_value.get(value, value)
        if number in own_names:
            predicted[number] = own_names[number]
            if twin not in true_names:
                true[twin] = own_names[number]
        else:
            name = true.get(twin, str(value))
            predicted[number] = f"{number} (predicted)" if name in taken else name
    chosen = tuple(_chosen(*entry, true, predicted, own_names) for entry in entries)
    pairs = zip(chosen, entries, strict=True)
    needed = {true.get(n) for c, (_, _, given) in pairs if not given for n in c.truth} if entries else set(unmatched)
    if strangers and (lost := [name for name in unmatched if name in needed]):
        cause = f"The truth has the class '{lost[0]}', and the predictions have '{strangers[0]}' but not that"
        raise UsageError(f"{cause}. Say which are the same with --labels, as in '{lost[0]}={lost[0]}:{strangers[0]}'.")
    if is_explicit:
        return Classes(true, predicted, chosen), []
    notes = []
    if moved := {n: name for n, name in predicted.items() if true.get(n, str(n)) != name and n in own_values}:
        notes.append(f"In the predictions, by {predictions.named_by}: {_listed(moved)}.")
    if guessed := {n: name for n, name in true.items() if n not in true_names and name in own_names.values()}:
        remedy = "If prepare's --labels renumbered them, give --labels here too, as in tumor=2:tumor"
        notes.append(f"The truth's values have no names, and are taken to be: {_listed(guessed)}. {remedy}.")
    return Classes(true, predicted, chosen, len(predictions.values) - 1 if predictions.values else None), notes


def _listed(names: Mapping[int, str]) -> str:
    return ", ".join(f"{number} is {name}" for number, name in list(names.items())[:8]) + " and so on" * (
        len(names) > 8
    )


def _real_names(side: Side) -> dict[int, str]:
    return {number: name for number, name in side.names.items() if not _PLACEHOLDER.fullmatch(name)}


def _values(side: Side) -> dict[int, int]:
    """The cohort's value for each number that a side lists."""
    return {number: number for number in side.names} | dict(list(enumerate(side.values or ()))[1:])


def _numbered(truth: Side, predictions: Side, numbering: str) -> Side:
    """The predictions with what --numbering says of them. Raises UsageError where `auto` cannot tell."""
    order = [0, *nnunet_classes(truth.names)]
    if numbering == "cohort":
        return Side(predictions.cases)
    if numbering == "nnunet" and not predictions.values:
        if not truth.names:
            raise UsageError(
                "--numbering nnunet needs the truth's list of classes. Add a dataset.json, or use --labels."
            )
        values = [_values(truth).get(number, 0) for number in order]
        return Side(predictions.cases, values=values, named_by="--numbering nnunet")
    if predictions.named_by or order == list(range(len(order))):
        return predictions
    found: set[int] = set()
    for numbers in predictions.numbers():
        if max(found := found | numbers, default=0) >= len(order):  # nnU-Net cannot have written this
            return predictions
    if unclear := sorted(number for number in found if order[number] != number):
        raise UsageError(
            f"The predictions may hold nnU-Net's class numbers, in which {unclear[0]} stands for the truth's "
            f"{order[unclear[0]]}, and no dataset.json is beside them. Copy the export's there, or give "
            "--numbering nnunet or --numbering cohort."
        )
    return predictions


def _chosen(
    name: str,
    members: Sequence[str],
    predicted_members: Sequence[str],
    true: Mapping[int, str],
    predicted: Mapping[int, str],
    own_names: Mapping[int, str],
) -> ScoredClass:
    numbers = _looked_up(members, true, "truth")
    if predicted_members:
        return ScoredClass(name, numbers, _looked_up(predicted_members, {**predicted, **own_names}, "predictions"))
    same = _numbers(predicted, {true.get(number, str(number)) for number in numbers})
    return ScoredClass(name, numbers, (*same, *(n for n in numbers if n not in true and n not in predicted)))


def _looked_up(members: Sequence[str], names: Mapping[int, str], role: str) -> tuple[int, ...]:
    numbers = set()
    for word in members:
        named = {number for number, name in names.items() if name.casefold() == word.casefold()}
        numbers |= (own := {int(word)} - {0} if word.isdecimal() and len(word) < 6 else named)
        if not own:
            listed = f"one of {', '.join(list(names.values())[:20])}, or " if names else ""
            raise UsageError(f"{word!r} is not a class of the {role}. Give {listed}a label's number.")
    return tuple(sorted(numbers))
