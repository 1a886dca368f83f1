"""Which of the input's labels make each stored class (--labels), and which the crop is made around (--crop-to)."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from ...storage.cases import Dataset
from ...storage.errors import UsageError
from .options import Options
from .parsing import MAX_CLASSES, label_groups

Groups = tuple[tuple[str, tuple[str, ...]], ...]
"""The stored classes from 1 up: each one's name, and the input's values, names or patterns that it is made of."""


@dataclass(frozen=True)
class Selection:
    """Patterns are matched anew for each input, so that a structure which only added cases have joins its class."""

    names: Mapping[int, str] = field(default_factory=dict)
    """The input's name for each label value."""
    groups: Groups = ()
    """Without any, labels are stored as they come."""
    crop_to: tuple[str, ...] = ()
    margin: float = 0.0

    @staticmethod
    def of(options: Options, dataset: Dataset) -> "Selection":
        """Raises UsageError for a name, value or pattern that matches nothing in the data set."""
        names, groups = class_names(dataset.classes, dataset.structure_values()), []
        unnamed = not dataset.classes and dataset.map_values > 0  # its values are not known until the maps are read
        for name, parts in label_groups(options.labels) if options.labels else ():
            found = [_required(part, names, unnamed, "--labels") for part in parts]
            own = [(names[v], (names[v].casefold(),)) if v in names else (str(v), (str(v),)) for v in found[0]]
            groups += [(name, parts)] if name else own
        if len(groups) > MAX_CLASSES:
            raise UsageError(f"--labels makes {len(groups)} classes, and the limit is {MAX_CLASSES}. Merge some.")
        if twice := [name for name, uses in Counter(name.casefold() for name, _ in groups).items() if uses > 1]:
            raise UsageError(f"--labels has two classes called {twice[0]}. To merge labels, write {twice[0]}=A+B.")
        selection = Selection(names, tuple(groups), tuple(options.crop_to), options.margin)
        selection.check()
        for word in options.crop_to:
            if not groups or _is_value(word):
                _required(word, selection.classes, unnamed and not groups, "--crop-to")
            else:
                _required(word, dict(enumerate({*selection.classes.values(), *names.values()})), False, "--crop-to")
        return selection

    def check(self) -> None:
        """Refuse a label that would be in two classes."""
        for number, (name, parts) in enumerate(self.groups, 1):
            for value in (value for part in parts for value in matching(part, self.names)):
                if (other := self.values[value]) != number:
                    cause = f"--labels puts {self.names.get(value, value)} in both {name} and {self.classes[other]}"
                    raise UsageError(f"{cause}, and a voxel has one class. Narrow one of them.")

    @property
    def classes(self) -> dict[int, str]:
        """The name of each stored value."""
        return dict(enumerate((name for name, _ in self.groups), 1)) if self.groups else dict(self.names)

    @cached_property
    def values(self) -> dict[int, int]:
        """With --labels: the stored value of each input value that is kept."""
        numbered = enumerate(self.groups, 1)
        return {value: n for n, (_, parts) in numbered for part in parts for value in matching(part, self.names)}

    @cached_property
    def crop_classes(self) -> list[int]:
        """The stored classes to crop to."""
        return sorted({value for word in self.crop_to for value in matching(word, self.classes)})

    @cached_property
    def crop_inputs(self) -> list[int]:
        """The input's labels to crop to, for names that no stored class has."""
        others = (word for word in self.crop_to if not matching(word, self.classes))
        return sorted({value for word in others for value in matching(word, self.names)})


def _is_value(word: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,5}", word)) and 0 < int(word) < 2**16


def matching(word: str, names: Mapping[int, str]) -> list[int]:
    """The values that a word in lower case stands for: a name, or else a value, or else a pattern with * and ?."""
    if exact := [value for value, name in names.items() if name.casefold() == word]:
        return exact
    if _is_value(word):
        return [int(word)]
    return [value for value, name in names.items() if fnmatchcase(name.casefold(), word.replace("[", "[[]"))]


def _required(word: str, names: Mapping[int, str], any_value: bool, option: str) -> list[int]:
    if (found := matching(word, names)) and (any_value or {*found} <= {*names}):
        return found
    known = sorted(names.values())
    listed = ", ".join(known[:30]) + (f" and {len(known) - 30} more" if len(known) > 30 else "")
    remedy = "Its label maps name no values: give a value, or name them in a dataset.json." if any_value else ""
    remedy = f"It has {listed}. {remedy}" if known else remedy or "It has no labels."
    raise UsageError(f"{word!r} in {option} matches no label of this cohort. {remedy}".strip())


def class_names(classes: Mapping[int, str], structures: Mapping[str, int]) -> dict[int, str]:
    return dict(sorted({**{value: name for name, value in structures.items()}, **classes}.items()))


def class_values(asked: Sequence[str], names: Mapping[int, str]) -> tuple[int, ...]:
    """The label values of classes that were given by name, by pattern or by number."""
    for word in asked:
        if not matching(word, names):
            listed = f"one of {', '.join(list(names.values())[:20])}, or " if names else ""
            raise UsageError(f"{word!r} is not a class of this cohort. Give {listed}a label's number.")
    return tuple(sorted({value for word in asked for value in matching(word, names)}))
