"""Viewing and editing resection surfaces: trying, saving and confirming them."""

import csv
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ...engine.resection.bezier import Patch, Patches
from ...engine.resection.edits import SurfaceEdits
from ...engine.resection.execute import SEQUENCE_FILE
from ...engine.resection.review.standing import Standing
from ...engine.resection.rules import Rules
from ...engine.resection.trial import Trials, patches_of
from ...engine.stored.case import StoredCase
from ...engine.stored.surfaces import confirm_surface, plan_of
from ...kernels.masks.bits import Bits
from ...storage.files import digest
from ...storage.formats.meshes import Surface
from ...storage.grid import Box
from ...storage.output_folder import claim
from .activity import Activity
from .folders import Workspace, measured_case
from .masks import Conflict, Masks

_READY_CASES, _REMEMBERED_SURFACES = 2, 256


class Surfaces:
    def __init__(self, workspace: Workspace, activity: Activity, masks: Masks) -> None:
        self._workspace, self._activity, self._masks = workspace, activity, masks
        self._tried: OrderedDict[str, Patches] = OrderedDict()
        self._lock, self._load = threading.Lock(), lru_cache(_READY_CASES)(self._load_case)

    def _edits(self, name: str) -> SurfaceEdits:
        return SurfaceEdits(self._workspace.plans_folder, name)

    def describe(self, name: str) -> dict[str, Any]:
        """A case's plan for the page. One that no longer fits its masks or its edit is "void", and has no figures."""
        outcome, stored = self._workspace.plan_outcome(name), self._workspace.planned(name)
        if outcome is None or outcome.state == "pending":
            return {"state": "absent"}
        if stored is None:
            is_refused = not outcome.is_complete or outcome.attempt not in (None, "pending")
            reason = f"{outcome.reason}. {outcome.remedy}" if is_refused else ""
            return {"state": "refused" if is_refused else "void", "reason": reason}
        plan, record, edits = plan_of(stored), stored.records["execution"], self._edits(name)
        standing = Standing.of(plan, edits)
        return {
            "state": "current",
            "stamp": digest(stored.seal + edits.stamp),
            "rules": plan.rules.model_dump(),
            "selected": standing.selected,
            "is_confirmed": standing.is_confirmed,
            "was_confirmed": edits.confirmations.exists(),
            "refusal": standing.refusal,
            "surfaces": [row | {"patches": _patches(plan.surfaces[row["surface"]])} for row in standing.rows(record)],
            "sequence": None if standing.refusal else record["sequence"] | {"steps": _steps(stored)},
            "files": stored.store.attachments,
        }

    def current(self, name: str) -> StoredCase:
        if not (stored := self._workspace.planned(name)):
            raise Conflict("This case's masks or surface have changed since it was planned. Plan it again.")
        return stored

    def _trials(self, name: str) -> Trials:
        """What measures surfaces on a case's saved masks."""
        stored, measured = self.current(name), measured_case(self._workspace, name)
        with self._lock:
            return self._load(measured, plan_of(stored).rules.model_dump_json())

    def _load_case(self, measured: StoredCase, rules: str) -> Trials:
        return Trials(measured.store, self._edits(measured.name), Rules.model_validate_json(rules))

    def measure(self, name: str, cuts: Sequence[Patch]) -> dict[str, Any]:
        """A surface's figures, with a key for `removed` and `regions`."""
        key = digest(repr(patches := patches_of(cuts)))
        with self._lock:
            self._tried[key] = self._tried.pop(key, patches)
            while len(self._tried) > _REMEMBERED_SURFACES:
                self._tried.popitem(last=False)
        return {"key": key, **self._trials(name).measure(patches)}

    def removed(self, name: str, key: str) -> tuple[Box, Bits] | None:
        """What a surface that has been measured removes. None once it is forgotten, or its plan is void."""
        with suppress(Conflict):
            return self._trials(name).removed(patches) if (patches := self._tried.get(key)) else None
        return None

    def regions(self, name: str, key: str) -> list[Surface]:
        """Meshes of what a surface that has been measured removes, and of what loses its supply."""
        return self._trials(name).regions(patches) if (patches := self._tried.get(key)) else []

    def save(self, name: str, cuts: Sequence[Patch], stamp: str) -> None:
        """Make a surface the case's edit, and queue its plan."""
        patches = patches_of(cuts)
        self._decide(name, stamp, lambda stored, edits: edits.save_edit(patches, plan_of(stored).masks))

    def confirm(self, name: str, surface: Any, force: bool, stamp: str) -> None:
        """Confirm a planned surface, and queue the ordering of its cuts."""
        self._decide(name, stamp, lambda stored, edits: confirm_surface(stored, edits, surface, force))

    def _decide(self, name: str, stamp: str, write: Callable[[StoredCase, SurfaceEdits], object]) -> None:
        """`stamp` is from `describe`. Unless the tab has seen the latest plan and decisions, nothing is written."""

        def decide() -> None:
            with claim(self._workspace.plans_folder, "plan"):
                stored, edits = self.current(name), self._edits(name)
                if stamp != digest(stored.seal + edits.stamp):
                    raise Conflict("Nothing was saved, since this plan was changed elsewhere meanwhile. Look again.")
                write(stored, edits)
            self._masks.plan(name)

        self._trials(name)  # refuses if it could not be planned again
        self._activity.wait_for("Saving", name, decide)


def _patches(surface: Patches) -> list[dict[str, Any]]:
    """Each cut as it is stored, with the base of each control point and the direction of its height."""
    return [
        {**vars(patch), "bases": patch.table[..., :3].round(3).tolist(), "normal": patch.frame.axes[2].tolist()}
        for patch in surface
    ]


def _steps(stored: StoredCase) -> list[dict[str, Any]]:
    """The rows of sequence.csv, with numbers as numbers."""
    with stored.store.attachment(SEQUENCE_FILE).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    numbers = ("minutes", "l_mm", "p_mm", "s_mm", "blood_ml")
    return [{"action": row["action"]} | {key: float(row[key]) if row[key] else None for key in numbers} for row in rows]
