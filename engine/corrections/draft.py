"""Edits that have not been saved: a list of small changes that lie over a case's saved masks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...storage.errors import UsageError
from ...storage.grid import Array, Box, intersection, relative, whole
from .opened import OpenCase
from .saved import LinkDecision, Voxel

MOST_STEPS = 2000
"""No more edits are taken until these are saved."""


@dataclass(frozen=True)
class Change:
    """New values for some voxels of one layer."""

    layer: str
    box: Box
    where: Array
    """Booleans, of the box's shape."""
    value: int | Array
    """One for all, or an array of the box's shape."""

    def within(self, window: Box) -> tuple[Box, Array, int | Array] | None:
        """The part in `window`: its box from the window's corner, where it changes voxels, and to what."""
        if (shared := intersection(self.box, window)) is None:
            return None
        own = relative(self.box, shared)
        return relative(window, shared), self.where[own], self.value if isinstance(self.value, int) else self.value[own]


@dataclass(frozen=True)
class Step:
    """One thing that a user did, which is undone as a whole."""

    title: str
    changes: Sequence[Change] = ()
    links: Sequence[LinkDecision] = ()
    """Each replaces any earlier decision on the same link."""
    forgets_links: bool = False
    """Whether all earlier decisions are dropped first."""
    focus: Voxel | None = None
    """Where to look."""


@dataclass(frozen=True)
class Edited:
    """A case's masks after some steps."""

    case: OpenCase
    steps: Sequence[Step]

    def layer(self, name: str, box: Box | None = None) -> Array:
        """A label layer, or part of it. The array must not be changed."""
        box = box or whole(self.case.grid.shape)
        changes = (change for step in self.steps for change in step.changes if change.layer == name)
        parts, voxels = [part for change in changes if (part := change.within(box))], self.case.layer(name, box)
        if parts:
            voxels = voxels.astype(np.result_type(voxels, *(np.min_scalar_type(np.max(p[2])) for p in parts)))
        for place, where, value in parts:
            np.copyto(voxels[place], value, "unsafe", where)
        return voxels

    @property
    def links(self) -> list[LinkDecision]:
        decisions = self.case.corrections.links
        for step in self.steps:
            decisions = _latest([*([] if step.forgets_links else decisions), *step.links])
        return decisions

    def save(self, note: str) -> int | None:
        """Save a new version and return its number, or None if nothing differs from the last one."""
        case, names = self.case, dict.fromkeys(change.layer for step in self.steps for change in step.changes)
        if not case.corrections.lead_to(case.records):
            cause = "Nothing was saved, since this case has corrections that are no longer among its saved versions."
            raise UsageError(f"{cause} Put those back, or run the cohort again, and then save.")
        layers = {name: self.layer(name) for name in names}
        layers = {name: new for name, new in layers.items() if not np.array_equal(new, Edited(case, ()).layer(name))}
        if not layers and self.links == case.corrections.links:
            return None
        classes = {structure.value: structure.name for structure in case.structures}
        return case.corrections.save(case.store, case.editable, layers, self.links, note, classes)


def _latest(decisions: Iterable[LinkDecision]) -> list[LinkDecision]:
    return list({(link.vessel, link.start, link.stop): link for link in decisions}.values())


@dataclass
class Draft:
    """One editor's work on one case. It holds no masks, so it can be laid over a newer version of them."""

    steps: list[Step] = field(default_factory=list)
    """The unsaved edits."""
    undone: list[Step] = field(default_factory=list)
    candidate: Step | None = None
    """A suggestion that is shown, and is no edit until it is kept."""
    version: int = 0
    """The saved version on which the edits were begun."""

    def add(self, step: Step) -> None:
        if len(self.steps) >= MOST_STEPS:
            raise UsageError(f"There are {MOST_STEPS:,} unsaved edits. Save them, and go on.")
        self.steps, self.undone, self.candidate = [*self.steps, step], [], None

    def keep(self) -> None:
        if self.candidate:
            self.add(self.candidate)

    def dismiss(self) -> None:
        self.candidate = None

    def undo(self) -> None:
        self.steps, self.undone, self.candidate = self.steps[:-1], self.undone + self.steps[-1:], None

    def redo(self) -> None:
        self.steps, self.undone, self.candidate = self.steps + self.undone[-1:], self.undone[:-1], None

    def discard(self) -> None:
        """Undo every edit. They can still be redone."""
        self.steps, self.undone, self.candidate = [], self.undone + self.steps[::-1], None
