"""What `prepare` would do with one case, and what that would cost."""

from collections.abc import Container
from typing import Any, NamedTuple

from ....storage.archives.scratch import origins
from ....storage.cases import Case, ImageFile, Scan
from ....storage.errors import CaseError
from ...outcome import Outcome
from ...policy.guard import Choice
from ...policy.series import candidates, chosen, inspect_series
from ..kind import Prepare
from ..plan import keeps_voxels, uncropped
from ..spacing import Spacing

# From the cohort benchmark. They are meant to be right within a factor of two.
_SOURCE_VOXEL_SECONDS = 6e-9
_TARGET_VOXEL_SECONDS = 9e-9
_COMPRESSED_SHARE = 0.65


class CaseForecast(NamedTuple):
    row: dict[str, Any]
    """Its entry in `Forecast.cases`."""
    seconds: float = 0
    disk_bytes: float = 0


def forecast_case(
    kind: Prepare,
    surveyed: Container[str],
    choice: Choice,
    spacing: Spacing,
    case: Case,
    outcome: Outcome,
    paths: bool,
) -> CaseForecast:
    """`choice` and `spacing` are the cohort's, and `outcome` is from `Flow.foresee`. With `paths`, files are named."""
    row: dict[str, Any] = {"case": case.name, "split": case.split}
    taken = chosen(case, outcome.columns) if outcome.is_complete else None
    if not (case.problem and len(case.scans) == 1) and any(not isinstance(s, ImageFile) for s in case.scans):
        row["candidates"] = _candidates(kind, case, taken, paths)
    if not taken:
        return CaseForecast(row | {"reason": outcome.reason, "remedy": outcome.remedy})
    grid, masks = taken.header()[0], taken.masks
    target = uncropped(grid, spacing)
    row |= {"source": grid.describe(), "target": target.describe()}
    row |= {"region": ", ".join(taken.traits.regions), "review": []} | outcome.columns
    del row["series"]
    row["masks"] = sum(max(len(mask.structures), 1) for mask in masks)
    reads = 2 if case.name in surveyed else 1
    seconds = reads * grid.voxels * _SOURCE_VOXEL_SECONDS + target.voxels * _TARGET_VOXEL_SECONDS
    is_int16 = choice["intensity"] == "hu" and keeps_voxels(grid, spacing)
    return CaseForecast(row, seconds, target.voxels * (2 if is_int16 else 4) * _COMPRESSED_SHARE)


def _candidates(kind: Prepare, case: Case, taken: Scan | None, paths: bool) -> list[dict[str, Any]]:
    """Every scan of a study, best first, with why it won or lost."""
    scans, rows = candidates(case), []
    try:
        inspection = kind.inspect(case)
    except CaseError:  # a channel is missing, and the list shows what there is
        inspection = inspect_series(case, kind.preference)
    for name in (*inspection.catalog.choices["series"], *inspection.catalog.excluded):
        scan, facts = scans[name], inspection.profile["candidates"][name]
        if error := inspection.catalog.excluded.get(name):
            row: dict[str, Any] = {"series": error.subject, "state": "set aside", "why": error.cause}
        else:
            grid, notes = scan.header()
            row = {"series": scan.subject, "state": "chosen" if scan is taken else "eligible", "why": facts["verdict"]}
            row |= {"source": grid.describe(), "phase": facts["phase"], "phase_from": facts["phase_from"]}
            row |= {"labels": [n for mask in scan.masks for n in mask.structures], "notes": list(notes)}
        rows.append(row | {"path": str(origins()(scan.files[0]))} if paths else row)
    return rows
