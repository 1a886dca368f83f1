"""Store the moving scan and its labels on the fixed grid, through `prepare`'s resampling with the pose applied."""

from dataclasses import replace

import numpy as np

from ...storage.errors import Doubt
from ...storage.volume import Volume
from ...storage.zarr.store import Store
from ..flow import Execution
from ..prepare import execute as resampling
from ..prepare.inputs import Inputs as Source
from .inputs import Inputs
from .plan import Plan
from .poses import degrees, move

_ODD_DEGREES = 60


def execute(plan: Plan, inputs: Inputs, store: Store, threads: int) -> Execution:
    moved = Volume(inputs.moving.array, plan.moved.source)
    source = Source(inputs.subject, moved, inputs.layers, inputs.notes, inputs.device)
    execution = resampling.execute(plan.moved, source, store, threads)
    centre, turn = inputs.fixed.grid.corners().mean(axis=0), degrees(plan.matrix)
    columns = {
        "match": plan.match,
        "shift_mm": round(float(np.linalg.norm(move(plan.matrix, centre[None]) - centre)), 2),
        "rotation_degrees": round(turn, 2),
    }
    for name in ("ncc", "mi"):
        for when, scores in (("before", plan.before), ("after", plan.after)):
            columns[f"{name}_{when}"] = round(getattr(scores, name), 4) if scores else ""
    notes = list(execution.notes)
    stored = {entry["value"] for entries in execution.record["labels"].values() for entry in entries}
    if lost := sorted({value for regions in source.regions.values() for value in regions.present.tolist()} - stored):
        names = ", ".join(plan.moved.recipe.classes.get(value, str(value)) for value in lost)
        notes.append(f"labels outside the fixed scan's field of view: {names}")
    if turn > _ODD_DEGREES:
        notes.append(Doubt(f"it was turned by {turn:.0f}°, so one header has the wrong orientation"))
    return replace(execution, columns=columns | execution.columns, notes=tuple(notes))
