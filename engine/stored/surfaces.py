"""What a user does with one stored plan: edit a surface, confirm one, and fetch its cutting sequence."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from ...storage.errors import UsageError
from ...storage.formats.scenes import SCENE_FILE
from ..resection.edits import Confirmation, SurfaceEdits
from ..resection.execute import SEQUENCE_FILE
from ..resection.plan import EDITED, Plan
from .case import StoredCase

Surface = Literal["best", "second", "third", "edited"]


def start_edit(stored: StoredCase, edits: SurfaceEdits, surface: Surface | None) -> Path:
    planned = _plan_of(stored)
    edits.start_edit(planned.surfaces[_named(planned, surface)])
    return edits.edit


def confirm_surface(stored: StoredCase, edits: SurfaceEdits, surface: Surface | None, force: bool) -> dict[str, Any]:
    """Returns the surface's row of surfaces.csv."""
    planned = _plan_of(stored)
    if (edited := edits.read_edit()) != planned.surfaces.get(EDITED):
        raise UsageError(
            f"{edits.edit} has changed since it was checked. Run 'ctprep plan' again, and look at the result."
        )
    name = _named(planned, surface)
    (row,) = (row for row in stored.records["execution"]["surfaces"] if row["surface"] == name)
    if row["admissible"] != "yes" and not force:
        raise UsageError(
            f"The {name} surface of {stored.name} is not admissible: {row['review']}. Edit it, or give --force."
        )
    time, patch = datetime.now(UTC).isoformat(timespec="seconds"), planned.surfaces[name]
    word = Confirmation(name=name, patch=patch, masks=planned.masks, rules=planned.rules, edit=edited, time=time)
    edits.confirm(word)
    return row | {"confirmed": "yes"}


def sequence_file(stored: StoredCase) -> Path:
    """Raises UsageError, with the reason, if the case has no sequence."""
    if (planned := _plan_of(stored)).refusal:
        remedy = (
            "Confirm another"
            if planned.is_confirmed
            else f"Look at {stored.store.attachment(SCENE_FILE)}, then run 'ctprep confirm'"
        )
        raise UsageError(f"{stored.name} is not sequenced: {planned.refusal}. {remedy}.")
    return stored.store.attachment(SEQUENCE_FILE)


def _plan_of(case: StoredCase) -> Plan:
    return Plan.model_validate(case.records["decision"]["plan"])


def _named(planned: Plan, surface: str | None) -> str:
    name = planned.selected if surface is None else surface.strip().casefold()
    if name not in planned.surfaces:
        raise UsageError(f"This case has no surface {surface!r}. Choose from {', '.join(planned.surfaces)}.")
    return name
