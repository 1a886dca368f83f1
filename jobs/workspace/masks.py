"""Viewing and editing masks: the cases that are open, each browser tab's draft, and saving."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ...engine.corrections.draft import Draft, Edited
from ...engine.corrections.opened import OpenCase
from ...engine.corrections.operations import ClickSegmenter, DecideLink, DeleteLesion, Operation, step_of
from ...engine.corrections.saved import Corrections
from ...engine.hardware import Hardware
from ...storage.errors import CaseError, UsageError
from ...storage.files import stamp
from ...storage.grid import Grid
from ...storage.zarr.store import Store
from ...storage.zarr.versions import EDITS
from ..results.summary import kind_of, unapplied
from ..single_case import apply_corrections, plan_case
from .activity import Activity
from .folders import Workspace, measured_case, require_plannable

_OPEN_CASES = 3


class Conflict(UsageError):
    """What a tab showed is no longer what is saved, so its request was not carried out."""


class Masks:
    def __init__(self, workspace: Workspace, activity: Activity, segment: ClickSegmenter) -> None:
        self._workspace, self._activity, self._segment = workspace, activity, segment
        self._drafts: dict[tuple[str, str, Grid], Draft] = {}
        self._reading, self._editing = threading.Lock(), threading.Lock()
        self._read = lru_cache(_OPEN_CASES)(self._read_case)

    def open(self, name: str) -> OpenCase:
        """A case as it is saved now."""
        case = self._workspace.scanned(name)
        corrections = Corrections.read(case.path.parents[1], name)
        with self._reading:  # its three planes are asked for at once
            return self._read(case.store, stamp([case.path / "records/zarr.json"]), corrections)

    def _read_case(self, store: Store, _stamp: str, corrections: Corrections) -> OpenCase:
        """An export to share, or the input of the plans that were opened, can be seen and not changed."""
        cohort, root = self._workspace.cohort, store.path.parents[1]
        job = kind_of(cohort) if cohort is not None and cohort.path == root and self._workspace.is_changeable else None
        corrector = job.corrector(cohort, Hardware()) if job and cohort is not None else None
        return OpenCase.read(store, corrections if corrector else corrections.until(0), corrector)

    def draft(self, name: str, tab: str) -> tuple[Draft, Edited]:
        """A tab's draft of a case, and the masks with its edits. A draft fits only the grid that it was made on."""
        case = self.open(name)
        draft = self._drafts.get((name, tab, case.grid)) or Draft()
        if not draft.steps:
            draft.version = case.corrections.number
        return draft, Edited(case, draft.steps)

    def unsaved(self, tab: str) -> list[str]:
        """The cases in which a tab has unsaved edits."""
        return [name for (name, own, _), draft in list(self._drafts.items()) if own == tab and draft.steps]

    def edit(self, name: str, tab: str, operations: Sequence[Operation], is_candidate: bool, seal: str) -> None:
        """Add an edit or show a candidate. `seal` is that of the result whose lesions and links the tab lists."""
        with self._editing:
            draft, now = self.draft(name, tab)
            if seal != now.case.seal and any(isinstance(own, DeleteLesion | DecideLink) for own in operations):
                raise Conflict("This case has been measured again, and its numbers may have changed. Look again.")
            step = step_of(operations, now, self._segment)
            if is_candidate:
                draft.candidate = step
            else:
                draft.add(step)
            self._drafts[name, tab, now.case.grid] = draft

    def act(self, name: str, tab: str, action: str) -> None:
        """Call a method of the draft that takes no argument, such as "undo"."""
        with self._editing:
            getattr(self.draft(name, tab)[0], action)()

    def save(self, name: str, tab: str, note: str) -> int:
        """Save a tab's edits as a new version, queue all that depends on it, and return the latest number."""
        with self._editing:
            draft, now = self.draft(name, tab)
            if draft.steps and draft.version != (latest := now.case.corrections.number):
                draft.version = latest
                remedy = "Your edits are now shown on top of it. Check them, and save again."
                raise Conflict(f"Nothing was saved, since version {latest} was saved elsewhere meanwhile. {remedy}")
            titles = "; ".join(dict.fromkeys(step.title for step in draft.steps))
            if number := now.save(note or titles[:500]):
                self.update(name)
            self._drafts.pop((name, tab, now.case.grid), None)
            return number or now.case.corrections.number

    def update(self, name: str) -> None:
        """Queue the measuring of a case's saved masks, and then its plan if it has one."""
        workspace, root = self._workspace, self._workspace.results_folder
        self._activity.add("Measuring", name, lambda: apply_corrections(root, name), root)
        if workspace.plan_outcome(name):
            self.plan(name)

    def plan(self, name: str) -> None:
        """Queue the planning of a case."""
        workspace, root = self._workspace, self._workspace.plans_folder
        require_plannable(workspace, "liver", "plan")
        measured_case(workspace, name)  # refuses now, and not once the task has its turn
        self._activity.add("Planning", name, lambda: plan_case(measured_case(workspace, name), root), root)

    def catch_up(self) -> None:
        """Finish what a crash left undone: saves that were not measured, and plans of masks that have changed."""
        workspace, cohort = self._workspace, self._workspace.cohort
        if cohort is None or not workspace.is_changeable:
            return
        waiting = {} if cohort.job == "plan" else unapplied(cohort)
        for name in waiting:
            self.update(name)
        halted = {} if workspace.plans is None else unapplied(workspace.plans)
        for name in {*halted, *_edited(workspace.results_folder), *_edited(workspace.plans_folder)}:
            outcome = workspace.plan_outcome(name)
            is_planned = name in cohort and outcome and outcome.is_complete and not outcome.attempt
            with suppress(OSError, ValueError, LookupError, CaseError):  # damage is reported when the case is opened
                if name not in waiting and is_planned and (name in halted or not workspace.planned(name)):
                    self.plan(name)


def _edited(root: Path) -> set[str]:
    return {path.name for path in root.glob(f"{EDITS}/*")}
