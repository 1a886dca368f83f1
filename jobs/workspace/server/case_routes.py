"""`/api/cases/NAME`: looking at one case, giving a verdict on it, and editing its masks."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from ....engine.corrections import showing
from ....engine.corrections.operations import Operation
from ....engine.corrections.verdicts import Verdict, add_verdict
from ....storage.errors import UsageError
from .. import describing
from .responses import as_array, as_attachment, as_json, as_meshes
from .services import Served, Services, Tab

router = APIRouter(prefix="/api/cases/{name}")


class NewVerdict(BaseModel):
    verdict: Verdict | None
    seal: str = Field("", max_length=64)
    """Of the result that the reviewer saw. By default, the present one."""


class Edit(BaseModel):
    operations: list[Operation] = Field(min_length=1, max_length=50)
    is_candidate: bool = False
    seal: str = ""


class Save(BaseModel):
    note: str = Field("", max_length=500)


def _draft(served: Services, name: str, tab: str) -> dict[str, Any]:
    return describing.draft_state(*served.masks.draft(name, tab))


@router.get("")
def case(served: Served, name: str, tab: Tab = "") -> Response:
    facts = describing.standing(served.workspace, name)
    if served.workspace.outcome(name).is_complete:
        facts |= describing.contents(served.masks.open(name)) | {"draft": _draft(served, name, tab)}
    return as_json(facts)


@router.get("/image/{axis}/{index}")
def image(served: Served, name: str, axis: int, index: int, channel: int = 0) -> Response:
    opened = served.masks.open(name)
    if not 0 <= channel < len(opened.pictures):
        raise UsageError(f"This case has no channel {channel}. It has {len(opened.pictures)}, numbered from 0.")
    return as_array(opened.pictures[channel][showing.plane(opened.grid, axis, index)])


@router.get("/overlay/{axis}/{index}")
def overlay(
    served: Served,
    name: str,
    axis: int,
    index: int,
    hidden: Annotated[list[int], Query(default_factory=list)],
    tab: Tab = "",
    active: int = 0,
    surface: str = "",
) -> Response:
    draft, now = served.masks.draft(name, tab)
    removed = served.surfaces.removed(name, surface) if surface else None
    box = showing.plane(now.case.grid, axis, index)
    return as_array(showing.overlay(now, box, hidden, active, draft.candidate, removed))


@router.get("/meshes")
def meshes(served: Served, name: str) -> Response:
    return as_meshes(showing.surfaces(served.masks.open(name)))


@router.get("/files/{file}")
def attached(served: Served, name: str, file: str) -> Response:
    return as_attachment(served.workspace.scanned(name).store, file)


@router.post("/verdict")
def verdict(served: Served, name: str, given: NewVerdict) -> dict[str, Any]:
    seal = served.workspace.outcome(name).seal
    add_verdict(served.workspace.results_folder, name, given.verdict, given.seal or seal)
    return describing.standing(served.workspace, name)


@router.post("/edits")
def edit(served: Served, name: str, given: Edit, tab: Tab = "") -> dict[str, Any]:
    served.masks.edit(name, tab, given.operations, given.is_candidate, given.seal)
    return _draft(served, name, tab)


@router.post("/draft/{action}")
def act(
    served: Served, name: str, action: Literal["keep", "dismiss", "undo", "redo", "discard"], tab: Tab = ""
) -> dict[str, Any]:
    served.masks.act(name, tab, action)
    return _draft(served, name, tab)


@router.post("/save")
def save(served: Served, name: str, given: Save, tab: Tab = "") -> dict[str, Any]:
    return {"version": served.masks.save(name, tab, given.note)}


@router.post("/measure")
def measure(served: Served, name: str) -> None:
    """Try again to apply the saved corrections, as after another run held the folder."""
    if served.masks.open(name).corrections.number:
        served.masks.update(name)
