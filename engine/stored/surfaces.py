"""What a user does with one stored plan: edit a surface, confirm one, fetch its cutting sequence, see its page."""

import os
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from ...storage.errors import UsageError
from ...storage.files import replacing
from ..outcome import Outcome
from ..resection.edits import Confirmation, SurfaceEdits
from ..resection.execute import NOT_SEQUENCED, SEQUENCE_FILE
from ..resection.options import Options
from ..resection.plan import EDITED, Plan
from ..resection.review.page import PAGES, to_page
from ..resection.review.standing import Standing
from ..roster import recorded_inputs
from .case import StoredCase

Surface = Literal["best", "second", "third", "edited"]


def start_edit(stored: StoredCase, edits: SurfaceEdits, surface: Surface | None) -> Path:
    planned = plan_of(stored)
    edits.start_edit(planned.surfaces[_named(planned, surface, edits)])
    return edits.edit


def confirm_surface(stored: StoredCase, edits: SurfaceEdits, surface: Surface | None, force: bool) -> dict[str, Any]:
    """Returns the surface's row of surfaces.csv."""
    planned = plan_of(stored)
    if (edited := edits.read_edit()) != planned.surfaces.get(EDITED):
        raise UsageError(
            f"{edits.edit} has changed since it was checked. Run 'ctprep plan' again, and look at the result."
        )
    name = _named(planned, surface, edits)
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
    if (planned := plan_of(stored)).refusal:
        remedy = (
            "Confirm another"
            if planned.is_confirmed
            else f"Look at {stored.path.parents[1] / _page_name(stored)}, then run 'ctprep confirm'"
        )
        raise UsageError(f"{stored.name} is not sequenced: {planned.refusal}. {remedy}.")
    return stored.store.attachment(SEQUENCE_FILE)


def write_page(stored: StoredCase, outcome: Outcome, root: Path, options: Mapping[str, Any]) -> tuple[Outcome, str]:
    """Write a case's page as its edit and confirmation now stand. Returns its outcome likewise, and the page's name."""
    records = stored.records
    planned, record = Plan.model_validate(records["decision"]["plan"]), records["execution"]
    standing = Standing.of(planned, SurfaceEdits(root, stored.name))
    if outcome.attempt == "quarantined" and not standing.problem:
        problem = f"The latest run could not plan this case: {outcome.reason}. {outcome.remedy}"
        standing = Standing(standing.selected, False, "this plan is out of date", True, problem)
    source = (given := recorded_inputs(root).get("input")) and os.path.relpath(given, root.absolute())
    changed = {name: options[name] for name, usual in vars(Options()).items() if options.get(name, usual) != usual}
    words = [word for name, value in changed.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    (path := root / _page_name(stored)).parent.mkdir(exist_ok=True)
    with replacing(path, durable=False) as temporary:
        temporary.write_bytes(to_page(stored.name, planned, record, standing, stored.store.attachments, source, words))
    notes = [note for note in outcome.notes if not note.startswith(NOT_SEQUENCED)]  # `sequence` has the present reason
    return replace(outcome, columns=outcome.columns | standing.columns(record), notes=notes), _page_name(stored)


def _page_name(stored: StoredCase) -> str:
    return f"{PAGES}/{stored.name}.html"


def plan_of(case: StoredCase) -> Plan:
    return Plan.model_validate(case.records["decision"]["plan"])


def _named(planned: Plan, surface: str | None, edits: SurfaceEdits) -> str:
    name = Standing.of(planned, edits).selected if surface is None else surface.strip().casefold()
    if name not in planned.surfaces:
        raise UsageError(f"This case has no surface {surface!r}. Choose from {', '.join(planned.surfaces)}.")
    return name
