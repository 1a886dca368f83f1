"""Measure the planned surfaces, simulate the confirmed one's cutting order, and store the results."""

import numpy as np

from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.cutting import Simulator
from ...storage.files import Digests
from ...storage.formats.meshes import to_stl
from ...storage.formats.scenes import SCENE_FILE
from ...storage.formats.tables import to_csv
from ...storage.grid import corner
from ...storage.zarr.store import MAIN_LAYER, Store
from ..flow import Execution
from .assessment import Figures, Resection
from .inputs import Inputs
from .plan import UNCONFIRMED, Plan
from .scene import cut_mesh, scene
from .search.propose import ALTERNATIVES, BEST
from .sequence.cells import STEP_COLUMNS, SequenceFigures, Sheet, Step
from .sequence.rankers import ALLOWANCE_ML, baseline

CLASSES = {1: "remnant", 2: "tumor", 3: "resected", 4: "stranded"}
SEQUENCE_FILE = "sequence.csv"

SURFACE_COLUMNS = [
    *("margin_mm", "remnant_ml", "surface", "admissible", "confirmed", "margin_p5_mm", "remnant_percent"),
    *("resected_ml", "tumor_left_ml", "area_cm2", "mean_curvature_per_mm", "max_curvature_per_mm"),
    *("vessel_exposure_cm2", "vessel_distance_mm", "review"),
]
SEQUENCE_COLUMNS = [
    *("sequence", "ranker", "cells", "vessel_cells", "minutes", "blood_ml"),
    *("serpentine_minutes", "serpentine_blood_ml", "budget_ml"),
]


class SurfaceRow(Figures):
    """A row of surfaces.csv."""

    surface: str
    admissible: str
    confirmed: str
    review: str


def execute(plan: Plan, inputs: Inputs, store: Store, threads: int) -> Execution:
    anatomy, digests = inputs.anatomy, Digests()
    resections = {name: inputs.assessor(plan.rules)(patch) for name, patch in plan.surfaces.items()}
    selected = resections[plan.selected]

    def write(name: str, part: Array, classes: dict[int, str]) -> None:
        store.write_layer(name, inputs.grid, part.view(np.uint8), classes, digests, threads, inputs.box)

    store.declare_no_image(inputs.grid)
    write(MAIN_LAYER, _classes(inputs, selected), CLASSES)
    for name, resection in resections.items():
        write(name, resection.piece, {})
        store.attach(f"{name}.stl", to_stl(cut_mesh(resection)), digests)
    sequence, steps = _sequence(plan, inputs, selected) if plan.order else ({}, [])
    if steps:
        store.attach(SEQUENCE_FILE, to_csv(STEP_COLUMNS, steps), digests)
    store.attach(SCENE_FILE, scene(plan, anatomy, resections, steps), digests)
    rows = {name: _row(plan, name, resection) for name, resection in resections.items()}
    columns = {**rows[plan.selected], "sequence": f"refused: {plan.refusal}" if plan.refusal else "done", **sequence}
    notes = [f"not sequenced: {plan.refusal}"] if plan.refusal not in ("", UNCONFIRMED) else []
    if anatomy.vessel_tree is None:
        notes.append("planned with no vessel mask, so vessels are neither avoided nor counted")
    points = {name: patch.control_points.round(4).tolist() for name, patch in plan.surfaces.items()}
    record = {"surfaces": list(rows.values()), "control_points": points, "sequence": sequence}
    signature = {name: row["admissible"] for name, row in rows.items()} | {"steps": len(steps)}
    focus = np.rint(anatomy.grid.index(anatomy.outline[len(anatomy.outline) // 2])[0]) + corner(inputs.box)
    focus = np.clip(focus, 0, np.subtract(inputs.grid.shape, 1)).astype(int)
    return Execution(record, columns, tuple(notes), digests, signature, tuple(focus.tolist()))


def _classes(inputs: Inputs, resection: Resection) -> Array:
    """The label map of `CLASSES` for one surface. "stranded" is liver in neither the piece nor the remnant."""
    organ, tumour, piece, remnant = (
        mask.view(np.uint8)
        for mask in (inputs.anatomy.organ, inputs.anatomy.tumour, resection.piece, to_host(resection.remnant.unpack()))
    )
    return (4 * organ - piece - 3 * remnant) * (1 - tumour) + 2 * tumour


def _row(plan: Plan, name: str, resection: Resection) -> SurfaceRow:
    remarks = ["no admissible surface was found"] if name == BEST and resection.flaws else []
    remarks += [*resection.flaws, *(["an alternative, not refined"] if name in ALTERNATIVES else [])]
    is_confirmed = plan.is_confirmed and name == plan.selected
    return {
        "surface": name,
        "admissible": _word(not resection.flaws),
        "confirmed": _word(is_confirmed),
        **resection.figures,
        "review": "; ".join(remarks),
    }


def _word(truth: bool) -> str:
    return "yes" if truth else "no"


def _sequence(plan: Plan, inputs: Inputs, resection: Resection) -> tuple[SequenceFigures, list[Step]]:
    sheet = Sheet.of(inputs.anatomy, resection)
    assert sheet is not None
    simulator = Simulator(sheet.tissue, sheet.vessel)
    minutes, blood = baseline(simulator)
    steps = sheet.steps(simulator, simulator.follow(plan.order))
    figures = SequenceFigures(
        ranker=plan.ranker,
        cells=int(sheet.tissue.sum()),
        vessel_cells=int(sheet.vessel.sum()),
        minutes=round(simulator.minutes, 3),
        blood_ml=round(simulator.blood_ml, 3),
        serpentine_minutes=round(minutes, 3),
        serpentine_blood_ml=round(blood, 3),
        budget_ml=round(blood + ALLOWANCE_ML, 3),
    )
    return figures, steps
