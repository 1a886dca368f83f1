"""What the page is told about the cohort and about one case, as plain JSON."""

from typing import Any

import numpy as np

from ...engine.corrections.draft import Draft, Edited
from ...engine.corrections.opened import OpenCase, Picture
from ...engine.corrections.operations import voxel_of
from ...engine.corrections.saved import Applied
from ...engine.corrections.showing import plane
from ...engine.corrections.verdicts import VerdictRecord
from ...engine.outcome import Outcome
from ...kernels.masks.bits import Bits
from ...kernels.vessels.bridging import KEPT_APART
from ...storage.grid import whole
from ...storage.zarr.store import MAIN_LAYER
from .folders import Workspace

_MOST_ROWS = 500
"""A case's lesions and links past this many are only counted."""
_SOFT_TISSUE, _LIVER = (50, 400), (80, 240)
"""A window's level and width, in HU."""


def case_list(workspace: Workspace) -> dict[str, Any]:
    """A short row for every case: its name, state, verdict, number of review flags, and a few words."""
    stamp, cohort, verdicts = workspace.stamp, workspace.cohort, workspace.verdicts
    rows = [
        [o.case, o.latest, _verdict(o, verdicts.get(o.case)), len(o.findings), _summary(o)]
        for o in (() if cohort is None else cohort.outcomes)
    ]
    return {
        "stamp": stamp,
        "folder": workspace.root.name,
        "job": workspace.job,
        "takes_uploads": workspace.takes_uploads,
        "is_changeable": workspace.is_changeable,
        "segmenter": None if cohort is None else cohort.options.get("segmenter"),
        "cases": rows,
    }


def _verdict(outcome: Outcome, record: VerdictRecord | None) -> str | None:
    return record and (record.verdict if record.holds_for(outcome) else "changed")


def _summary(outcome: Outcome) -> str:
    columns = outcome.columns
    if "lesions" in columns and "tumor_ml" in columns:
        return f"{columns['lesions']:,} lesion{'s' * (columns['lesions'] != 1)}, {columns['tumor_ml']:,.1f} mL"
    return outcome.reason[:80] or " · ".join(str(columns[key]) for key in ("shape_zyx",) if key in columns)


def standing(workspace: Workspace, name: str) -> dict[str, Any]:
    """What every case has, whether or not it has a result."""
    outcome = workspace.outcome(name)
    return {
        "name": name,
        "state": outcome.latest,
        "reason": outcome.reason,
        "remedy": outcome.remedy,
        "split": outcome.split,
        "review": outcome.findings,
        "notes": outcome.routine_notes,
        "verdict": _verdict(outcome, workspace.verdicts.get(name)),
    }


def contents(case: OpenCase) -> dict[str, Any]:
    """A case's grid, masks and measurements, and its saved versions."""
    grid, files = case.grid, case.store.attachments
    lesions, links = (case.results.get(key, []) for key in ("lesions", "links"))
    made_first = sorted(enumerate(links), key=lambda entry: (not entry[1]["accepted"], entry[1]["gap_mm"]))
    return {
        "seal": case.seal,
        "shape": grid.shape,
        "spacing": grid.spacing.tolist(),
        "affine": grid.affine,
        "focus": _focus(case),
        "channels": [_channel(case, picture) for picture in case.pictures],
        "structures": [
            {"name": own.name, "colour": own.colour, "is_editable": own.layers[0] in case.editable}
            for own in case.structures
        ],
        "columns": {key: value for key, value in case.records.run.columns.items() if key != "review"},
        "lesions": [row | {"voxel": _lesion_voxel(case, row)} for row in lesions[:_MOST_ROWS] if "centre_l_mm" in row],
        "links": [
            row
            | {"link": n, "is_by_rule": row["accepted"] or row["reason"] == KEPT_APART}
            | {"start": voxel_of(grid, row, "start"), "stop": voxel_of(grid, row, "stop")}
            for n, row in made_first[:_MOST_ROWS]
        ],
        "counts": {"lesions": len(lesions), "links": len(links)},
        "files": files,
        "measured_version": Applied.of(case.records).version,
        "saved_version": case.corrections.number,
        "versions": [
            {"number": version.number, **version.record.model_dump(include={"time", "note"})}
            for version in case.corrections.versions
        ],
    }


def draft_state(draft: Draft, now: Edited) -> dict[str, Any]:
    candidate = draft.candidate
    return {
        "steps": [step.title for step in draft.steps],
        "undone": len(draft.undone),
        "candidate": candidate and {"title": candidate.title, "focus": candidate.focus},
        "links": [decision.model_dump() for decision in now.links],
    }


def _lesion_voxel(case: OpenCase, row: dict[str, Any]) -> list[int]:
    """The middle of its longest axial diameter, in its widest slice."""
    if "axial_diameter_ends" not in row:
        return list(voxel_of(case.grid, row, "centre"))
    return np.rint(case.grid.index(np.mean(row["axial_diameter_ends"], axis=0))[0]).astype(int).tolist()


def _focus(case: OpenCase) -> list[int]:
    """The largest lesion, or else the middle of the masks."""
    if (lesions := case.results.get("lesions")) and "centre_l_mm" in lesions[0]:
        return _lesion_voxel(case, lesions[0])
    labels = case.layers.get(MAIN_LAYER)
    box = (isinstance(labels, np.ndarray) and Bits.of(labels).box()) or whole(case.grid.shape)
    return [(side.start + side.stop) // 2 for side in box]


def _channel(case: OpenCase, picture: Picture) -> dict[str, Any]:
    """With its first window: one for HU if it has them, or else one that spans most values of its middle slice."""
    is_hu = picture.channel.intensity not in ("zscore", "plain")
    low, high = np.percentile(picture[plane(case.grid, 0, case.grid.shape[0] // 2)], [0.5, 99.5]).tolist()
    window = (_LIVER if "liver" in case.layers else _SOFT_TISSUE) if is_hu else ((low + high) / 2, high - low or 1)
    return {"name": picture.channel.name, "is_hu": is_hu, "window": window}
