"""`edit`, `confirm` and `sequence`: what a user does with one planned case."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..engine.resection.edits import Confirmation, SurfaceEdits
from ..engine.resection.execute import SEQUENCE_FILE
from ..engine.resection.plan import EDITED, Plan
from ..engine.roster import SOURCES_FILE, recorded_inputs
from ..storage.errors import CaseError, UsageError
from ..storage.formats.scenes import SCENE_FILE
from ..storage.output_folder import claim
from .api import plan
from .results.cohort import Cohort, StoredCase
from .results.verify import check_records


def edit(out: str | Path, case: str, surface: str | None = None) -> Path:
    """Copy a surface's control points to a file that is yours to change, and return its path. Nothing is replaced.

    Args:
        out: The output folder of `plan`.
        case: The case's name, as in plans.csv.
        surface: "best", "second", "third" or "edited". By default the one that plans.csv shows.

    >>> edit("planned", "liver_31", "second")
    """
    with _deciding(out, case) as (_, planned, edits):
        edits.start_edit(planned.surfaces[_named(planned, surface)])
        return edits.edit


def confirm(out: str | Path, case: str, surface: str | None = None, *, force: bool = False) -> dict[str, Any]:
    """Release a surface for sequencing, as `plan` last checked it, and return its row of surfaces.csv.

    Args:
        out: The output folder of `plan`.
        case: The case's name, as in plans.csv.
        surface: "best", "second", "third" or "edited". By default the one that plans.csv shows.
        force: Confirm it even if it is not admissible.

    >>> confirm("planned", "liver_31", "edited")
    """
    with _deciding(out, case) as (stored, planned, edits):
        if (edited := edits.read_edit()) != planned.surfaces.get(EDITED):
            raise UsageError(
                f"{edits.edit} has changed since it was checked. Run 'ctprep plan' again, and look at the result."
            )
        name = _named(planned, surface)
        (row,) = (row for row in stored.records["execution"]["surfaces"] if row["surface"] == name)
        if row["admissible"] != "yes" and not force:
            raise UsageError(
                f"The {name} surface of {case} is not admissible: {row['review']}. Edit it, or give --force."
            )
        time, patch = datetime.now(UTC).isoformat(timespec="seconds"), planned.surfaces[name]
        word = Confirmation(name=name, patch=patch, masks=planned.masks, rules=planned.rules, edit=edited, time=time)
        edits.confirm(word)
        return row | {"confirmed": "yes"}


def sequence(out: str | Path, case: str, **options: Any) -> Path:
    """Bring `out` up to date as `plan` would, and return the path of a case's cutting sequence.

    If its surface is unconfirmed or stale, `UsageError` gives the reason.

    Args:
        out: The output folder of `plan`.
        case: The case's name, as in plans.csv.
        **options: Keywords of `plan`, such as `workers`. By default those of the last run.

    >>> steps = pandas.read_csv(sequence("planned", "liver_31"))
    """
    cohort = _planned(out)
    if not any(outcome.case == case for outcome in cohort.outcomes):
        _stored(cohort, case)
    if not (inputs := recorded_inputs(cohort.path)):
        raise UsageError(f"{cohort.path / SOURCES_FILE} is missing, so the input is unknown. Run 'ctprep plan' again.")
    stored = _stored(plan(**inputs, out=out, **cohort.options | options), case)
    if (planned := _plan_of(stored)).refusal:
        remedy = (
            "Confirm another"
            if planned.is_confirmed
            else f"Look at {stored.store.attachment(SCENE_FILE)}, then run 'ctprep confirm'"
        )
        raise UsageError(f"{case} is not sequenced: {planned.refusal}. {remedy}.")
    return stored.store.attachment(SEQUENCE_FILE)


def _planned(out: str | Path) -> Cohort:
    if (cohort := Cohort(out)).job != "plan":
        raise UsageError(f"{cohort.path} holds the output of '{cohort.job}'. Name the OUT of 'ctprep plan'.")
    return cohort


def _stored(cohort: Cohort, case: str) -> StoredCase:
    if not any(o.case == case and o.is_complete and not o.attempt for o in cohort.outcomes):
        why = (f"has no plan: {o.reason or o.latest}. {o.remedy}" for o in cohort.outcomes if o.case == case)
        raise UsageError(f"{case!r} {next(why, 'is not a case of this run. See its cases.csv.')}".strip())
    if finding := check_records(cohort[case]):
        raise UsageError(f"{case!r} cannot be used: {finding}. Run 'ctprep plan' again.")
    return cohort[case]


def _plan_of(case: StoredCase) -> Plan:
    return Plan.model_validate(case.records["decision"]["plan"])


def _named(planned: Plan, surface: str | None) -> str:
    name = planned.selected if surface is None else surface.strip().casefold()
    if name not in planned.surfaces:
        raise UsageError(f"This case has no surface {surface!r}. Choose from {', '.join(planned.surfaces)}.")
    return name


@contextmanager
def _deciding(out: str | Path, case: str) -> Iterator[tuple[StoredCase, Plan, SurfaceEdits]]:
    """No run may change the folder meanwhile."""
    with claim(root := _planned(out).path, "plan"):
        stored = _stored(Cohort(root), case)
        try:
            yield stored, _plan_of(stored), SurfaceEdits(root, case)
        except CaseError as error:
            raise UsageError(str(error)) from None
