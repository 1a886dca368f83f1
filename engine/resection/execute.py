"""Measure the planned surfaces, simulate the confirmed one's cutting order, and store the results."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...kernels.cutting import Simulator
from ...storage.files import Digests
from ...storage.formats.meshes import to_stl
from ...storage.formats.scenes import SCENE_FILE
from ...storage.formats.tables import to_csv
from ...storage.grid import corner
from ...storage.zarr.store import MAIN_LAYER, Store
from ..flow import Execution
from .anatomy import Anatomy
from .assessment import Assessor, Figures, Resection
from .bezier import cut_names
from .inputs import Inputs
from .plan import UNCONFIRMED, Plan
from .review.colours import CLASS_COLOURS
from .review.pictures import pictures
from .review.scene import cut_mesh, scene
from .search.propose import ALTERNATIVES, BEST
from .sequence.cells import STEP_COLUMNS, SequenceFigures, Sheet, Step, why_no_blood
from .sequence.rankers import ALLOWANCE_ML, baseline
from .supply.layers import SUPPLY_CLASSES, SUPPLY_LAYER, supply_classes, territories, territory_layer

CLASSES = {1: "remnant", 2: "tumor", 3: "resected", 4: "stranded"}
SEQUENCE_FILE = "sequence.csv"
NOT_SEQUENCED = "not sequenced: "
SURFACE_COLUMNS = [
    *("margin_mm", "remnant_ml", "surface", "admissible", "confirmed", "margin_p5_mm", "remnant_percent"),
    *("resected_ml", "tumor_left_ml", "area_cm2", "mean_curvature_per_mm", "max_curvature_per_mm"),
    *("vessel_exposure_cm2", "vessel_distance_mm", "review", "perfused_remnant_ml", "drained_remnant_ml"),
    *("functional_remnant_ml", "functional_remnant_percent", "supply", "cuts", "fragments_left"),
]
SEQUENCE_COLUMNS = ["sequence", *SequenceFigures.__annotations__]
FRAGMENT_COLUMNS = ["voxels", "volume_ml", "centre_l_mm", "centre_p_mm", "centre_s_mm", "reason", "left_by"]
_MOST_FRAGMENTS = 200
"""Only this many of the largest fragments are listed."""
_NOTABLE_LOSS = 0.1
"""A surface is marked for review if this share of its remnant is not functional."""


class SurfaceRow(Figures):
    """A row of surfaces.csv."""

    surface: str
    admissible: str
    confirmed: str
    supply: str
    review: str


class CutRow(TypedDict):
    """A row of cuts.csv."""

    surface: str
    cut: str
    lesions: str
    """Their numbers, with spaces between."""
    margin_mm: float | None
    resected_ml: float
    area_cm2: float


def execute(plan: Plan, inputs: Inputs, store: Store, threads: int) -> Execution:
    assess, digests = inputs.assessor(plan.rules, plan.method), Digests()
    anatomy, trees = assess.anatomy, assess.supply.trees
    resections = {name: assess(patches) for name, patches in plan.surfaces.items()}
    selected = resections[plan.selected]

    def write(name: str, part: Array, classes: dict[int, str]) -> None:
        store.write_layer(
            name, inputs.grid, part, classes, digests, threads, inputs.box, CLASS_COLOURS if classes else None
        )

    store.declare_no_image(inputs.grid)
    write(MAIN_LAYER, _classes(anatomy, selected), CLASSES)
    for name, resection in resections.items():
        write(name, _numbered_pieces(resection), {})
        store.attach(f"{name}.stl", to_stl(cut_mesh(resection.cuts)), digests)
    if trees:
        write(SUPPLY_LAYER, supply_classes(selected.remnant, selected.perfused, selected.drained), SUPPLY_CLASSES)
    for tree in trees:
        write(territory_layer(tree), territories(tree), {})
    sequence, steps = _sequence(plan, anatomy, selected) if plan.order else ({}, [])
    if steps:
        store.attach(SEQUENCE_FILE, to_csv(STEP_COLUMNS, steps), digests)
    store.attach(SCENE_FILE, scene(assess, resections, plan.selected, steps), digests)
    for file, content in pictures(inputs, assess, resections):
        store.attach(file, content, digests)
    rows = {name: _row(plan, assess, name, resection) for name, resection in resections.items()}
    columns = {**rows[plan.selected], "sequence": f"refused: {plan.refusal}" if plan.refusal else "done", **sequence}
    notes = [NOT_SEQUENCED + plan.refusal] if plan.refusal not in ("", UNCONFIRMED) else []
    record = {
        "surfaces": list(rows.values()),
        "cuts": [row for name, resection in resections.items() for row in _cut_rows(name, resection, anatomy)],
        "control_points": {
            name: patch.control_points.round(4).tolist()
            for surface, patches in plan.surfaces.items()
            for name, patch in zip(cut_names(surface, len(patches)), patches, strict=True)
        },
        "roots": {tree.kind: tree.points[tree.root].round(2).tolist() for tree in trees},
        "fragments": list(_fragment_rows(anatomy, resections)),
        "sequence": sequence,
    }
    signature = {name: row["admissible"] for name, row in rows.items()} | {"steps": len(steps)}
    focus = anatomy.lesions[0].centre + corner(inputs.box)
    return Execution(record, columns, tuple(notes), digests, signature, tuple(focus.tolist()))


def _classes(anatomy: Anatomy, resection: Resection) -> Array:
    """The label map of `CLASSES` for one surface. "stranded" is liver in neither the piece nor the remnant."""
    masks = anatomy.organ, anatomy.tumour, resection.piece.unpack(), resection.remnant.unpack()
    organ, tumour, piece, remnant = (mask.view(np.uint8) for mask in masks)
    return (4 * organ - piece - 3 * remnant) * (1 - tumour) + 2 * tumour


def _numbered_pieces(resection: Resection) -> Array:
    """Each removed voxel has the number of the first cut that removes it."""
    numbers = np.zeros(resection.piece.shape, np.uint8)
    for number, wedge in reversed(list(enumerate(resection.wedges, 1))):
        if box := wedge.piece.box():
            numbers[box][wedge.piece.crop(box).unpack()] = number
    return numbers


def _row(plan: Plan, assess: Assessor, name: str, resection: Resection) -> SurfaceRow:
    figures, supply = resection.figures, assess.supply
    remarks = ["no admissible surface was found"] if name == BEST and resection.flaws else []
    remarks += [*resection.flaws, *(["an alternative, not refined"] if name in ALTERNATIVES else [])]
    if supply.trees and (lost := figures["remnant_ml"] - (figures["functional_remnant_ml"] or 0)):
        remarks += [f"{lost:.0f} mL of its remnant loses inflow or outflow"] * (
            lost > _NOTABLE_LOSS * figures["remnant_ml"]
        )
    if count := figures["fragments_left"]:
        remarks.append(f"it leaves {count:,} tumour fragment{'s' * (count > 1)}")
    remarks += [f"blood supply {supply.status}"] * (not supply.is_checked)
    return {
        "surface": name,
        "admissible": _word(not resection.flaws),
        "confirmed": _word(plan.is_confirmed and name == plan.selected),
        **figures,
        "supply": supply.status,
        "review": "; ".join(remarks),
    }


def _cut_rows(surface: str, resection: Resection, anatomy: Anatomy) -> Iterator[CutRow]:
    for name, wedge, cut in zip(cut_names(surface, len(resection.cuts)), resection.wedges, resection.cuts, strict=True):
        yield {
            "surface": surface,
            "cut": name,
            "lesions": " ".join(str(lesion.number) for lesion in wedge.lesions),
            "margin_mm": wedge.margin_mm,
            "resected_ml": round(wedge.piece.count() * anatomy.grid.voxel_ml, 3),
            "area_cm2": round(float(cut.areas_mm2.sum()) / 100, 2),
        }


def _fragment_rows(anatomy: Anatomy, resections: dict[str, Resection]) -> Iterator[dict[str, object]]:
    """The rows of fragments.csv."""
    fragments, grid = anatomy.fragments, anatomy.grid
    sizes, left = np.bincount(fragments.owners), {name: fragments.left_by(r.piece) for name, r in resections.items()}
    sums = np.column_stack([np.bincount(fragments.owners, axis) for axis in fragments.voxels.T])
    for n, size in enumerate(sizes[:_MOST_FRAGMENTS].tolist()):
        centre = grid.world(sums[n] / size)[0].round(2).tolist()
        reason = "too small" if size < (anatomy.least_voxels or 0) else "apart from the liver"
        values = size, round(size * grid.voxel_ml, 6), *centre, reason, " ".join(s for s in resections if left[s][n])
        yield dict(zip(FRAGMENT_COLUMNS, values, strict=True))


def _word(truth: bool) -> str:
    return "yes" if truth else "no"


def _sequence(plan: Plan, anatomy: Anatomy, resection: Resection) -> tuple[SequenceFigures, list[Step]]:
    sheet = Sheet.of(anatomy, resection.cuts)
    assert sheet is not None
    simulator = Simulator(sheet.tissue, sheet.vessel, None if plan.method > 1 else 3)
    (minutes, blood), note = baseline(simulator), why_no_blood(simulator, anatomy.vessel_tree is not None)
    steps = sheet.steps(simulator, simulator.follow(plan.order), has_blood=not note)
    figures = SequenceFigures(
        ranker=plan.ranker,
        cells=int(sheet.tissue.sum()),
        vessel_cells=int(sheet.vessel.sum()),
        minutes=round(simulator.minutes, 3),
        blood_ml=None if note else round(simulator.blood_ml, 3),
        serpentine_minutes=round(minutes, 3),
        serpentine_blood_ml=None if note else round(blood, 3),
        budget_ml=None if note else round(blood + ALLOWANCE_ML, 3),
        blood_note=note,
    )
    return figures, steps
