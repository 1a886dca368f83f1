"""`edit`, `confirm` and `sequence`: what a user does with one planned case."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..engine.resection.edits import SurfaceEdits
from ..engine.roster import SOURCES_FILE, recorded_inputs
from ..engine.stored.case import StoredCase, check_records
from ..engine.stored.surfaces import Surface, confirm_surface, sequence_file, start_edit, write_page
from ..storage.errors import CaseError, UsageError
from ..storage.output_folder import claim
from .api import plan
from .results.cohort import Cohort


def edit(out: str | Path, case: str, surface: Surface | None = None) -> Path:
    """Copy a surface's control points to a file that is yours to change, and return its path. Nothing is replaced.

    Args:
        out: The output folder of `plan`.
        case: The case's name, as in plans.csv.
        surface: "best", "second", "third" or "edited". By default the one that plans.csv shows.

    >>> edit("planned", "liver_31", "second").name
    'surface.csv'
    """
    with _deciding(out, case) as (stored, edits):
        return start_edit(stored, edits, surface)


def confirm(out: str | Path, case: str, surface: Surface | None = None, *, force: bool = False) -> dict[str, Any]:
    """Release a surface for sequencing, as `plan` last checked it, and return its row of surfaces.csv.

    Args:
        out: The output folder of `plan`.
        case: The case's name, as in plans.csv.
        surface: "best", "second", "third" or "edited". By default the one that plans.csv shows.
        force: Confirm it even if it is not admissible.

    >>> surface = confirm("planned", "liver_31", "best")
    """
    with _deciding(out, case) as (stored, edits):
        return confirm_surface(stored, edits, surface, force)


def sequence(out: str | Path, case: str, **options: Any) -> Path:
    """Bring `out` up to date as `plan` would, and return the path of a case's cutting sequence.

    If its surface is unconfirmed or stale, `UsageError` gives the reason.

    Args:
        out: The output folder of `plan`.
        case: The case's name, as in plans.csv.
        **options: Keywords of `plan`, such as `workers`. By default those of the last run.

    >>> surface = confirm("planned", "liver_31", "best")
    >>> sequence("planned", "liver_31").name
    'sequence.csv'
    """
    cohort = _planned(out)
    if not any(outcome.case == case for outcome in cohort.outcomes):
        _stored(cohort, case)
    if not (inputs := recorded_inputs(cohort.path)):
        raise UsageError(f"{cohort.path / SOURCES_FILE} is missing, so the input is unknown. Run 'ctprep plan' again.")
    return sequence_file(_stored(plan(**inputs, out=out, **cohort.options | options), case))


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


@contextmanager
def _deciding(out: str | Path, case: str) -> Iterator[tuple[StoredCase, SurfaceEdits]]:
    """No run may change the folder meanwhile. Afterwards the case's page shows what was decided."""
    with claim(root := _planned(out).path, "plan"):
        stored = _stored(cohort := Cohort(root), case)
        try:
            yield stored, SurfaceEdits(root, case)
        except CaseError as error:
            raise UsageError(str(error)) from None
        write_page(stored, next(o for o in cohort.outcomes if o.case == case), root, cohort.options)
