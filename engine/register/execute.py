"""Store the moving scan and its labels on the fixed grid, through `prepare`'s resampling with the transform applied."""

from dataclasses import replace

import numpy as np

from ...storage.volume import Volume
from ...storage.zarr.store import Store
from ..flow import Execution
from ..prepare import execute as resampling
from ..prepare.inputs import Inputs as Source
from .inputs import Inputs
from .pictures import PICTURE, comparison, verdict
from .plan import Plan
from .poses import degrees


def execute(plan: Plan, inputs: Inputs, store: Store, threads: int) -> Execution:
    moved = Volume(inputs.moving.array, plan.applied.source)
    source = Source(inputs.subject, moved, inputs.layers, inputs.notes, inputs.device)
    execution = resampling.execute(plan.applied, source, store, threads)
    transform, digests = plan.transform, dict(execution.digests)
    store.attach(PICTURE, comparison(inputs, transform), digests)
    if transform.field:
        store.write_displacement(transform.displacement(), transform.field.grid, digests, threads)
    centre = inputs.fixed.grid.corners().mean(axis=0, keepdims=True)
    columns = {
        "verdict": verdict(plan),
        "match": plan.match,
        "shift_mm": round(float(np.linalg.norm(transform.to_moving(centre) - centre)), 2),
        "rotation_degrees": round(degrees(plan.rigid), 2),
    }
    for name in ("ncc", "mi"):
        for when, scores in (("before", plan.before), ("after", plan.after)):
            columns[f"{name}_{when}"] = round(getattr(scores, name), 4) if scores else ""
    notes = list(execution.notes)
    stored = {entry["value"] for entries in execution.record["labels"].values() for entry in entries}
    if lost := sorted({value for regions in source.regions.values() for value in regions.present.tolist()} - stored):
        names = ", ".join(plan.moved.recipe.classes.get(value, str(value)) for value in lost)
        notes.append(f"labels outside the fixed scan's field of view: {names}")
    return replace(execution, columns=columns | execution.columns, notes=(*notes, *plan.notes), digests=digests)
