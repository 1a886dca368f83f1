"""Skills that give the figures of a case's saved resection plan. They plan nothing, and confirm nothing."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ....engine.resection.execute import SEQUENCE_FILE
from ....engine.stored.surfaces import Surface
from ....storage.formats.scenes import SCENE_FILE
from .declaring import key, measure, skill
from .errors import Unavailable
from .subjects import SavedCase, planning


class Resection(BaseModel):
    surface: Surface | Literal["confirmed"] = key("surface")
    margin_mm: float | None = measure("margin")
    remnant_ml: float | None = measure("remnant")
    remnant_percent: float | None = measure("remnant's share of the liver")
    functional_remnant_ml: float | None = measure("functional remnant")
    functional_remnant_percent: float | None = measure("functional remnant's share of the liver")
    resected_ml: float | None = measure("removed")
    area_cm2: float | None = measure("area cut")
    cuts: int | None = measure("cuts", ge=0)
    admissible: Literal["yes", "no"] = Field(title="admissible")
    confirmed: Literal["yes", "no"] = Field(title="confirmed")


@skill(
    "plan",
    examples={
        "How much liver is left after the resection?": {"show": ["remnant_ml"]},
        "What margin does the second surface keep?": {"surface": "second", "show": ["margin_mm"]},
    },
)
def plan_resection(
    case: SavedCase,
    surface: Annotated[
        Surface | None, Field(description="By default the confirmed one, or else the edited one, or else the best.")
    ] = None,
) -> Resection:
    """The margin, remnant and removed volume of a planned resection surface."""
    record, standing = planning(case)
    rows = {row["surface"]: row for row in standing.rows(record)}
    if not (row := rows.get(surface or standing.selected)):
        raise Unavailable("This plan has no such surface.", f"Choose from {', '.join(rows)}.")
    case.warn(row["review"])
    case.warn(standing.problem)
    case.warn("the surface has been edited since it was checked" * standing.is_edit_unchecked)
    case.link("Open the plan", tab="plan")
    case.attach(SCENE_FILE, "The plan's 3-D scene", of_plan=True)
    case.attach(f"{row['surface']}.jpg", of_plan=True)
    return Resection(**row)


class CuttingOrder(BaseModel):
    surface: Surface | Literal["confirmed"] = key("surface")
    minutes: float | None = measure("simulated time", ge=0)
    blood_ml: float | None = measure("simulated blood loss")
    cells: int = Field(title="cells to cut", ge=1)
    serpentine_minutes: float | None = measure("simulated time in serpentine order", ge=0)
    serpentine_blood_ml: float | None = measure("simulated blood loss in serpentine order")


@skill("plan", examples={"How long would the cutting take?": {"show": ["minutes"]}})
def plan_resection_sequence(case: SavedCase) -> CuttingOrder:
    """The simulated time and blood loss of cutting along the surface that a person has confirmed."""
    record, standing = planning(case)
    if standing.refusal:
        plain = "This case has no cutting order. A person must confirm a surface, and plan again."
        raise Unavailable(plain, f"At present, {standing.refusal}.")
    case.warn(record["sequence"].get("blood_note", ""))
    case.link("Play the cutting order", tab="plan")
    case.attach(SEQUENCE_FILE, "Every step", of_plan=True)
    return CuttingOrder(surface=standing.selected, **record["sequence"])  # type: ignore
