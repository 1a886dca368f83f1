"""`/api/cases/NAME/plan`: planning one case, and trying, saving and confirming its surfaces."""

from fastapi import APIRouter, Response
from pydantic import BaseModel

from ....engine.resection.bezier import Patch
from .responses import as_attachment, as_json, as_meshes
from .services import Served

router = APIRouter(prefix="/api/cases/{name}/plan")


class Surface(BaseModel):
    cuts: list[Patch]
    stamp: str = ""
    """To save it: that of the plan that the tab shows."""


class Confirmation(BaseModel):
    surface: str
    stamp: str
    force: bool = False


@router.get("")
def describe(served: Served, name: str) -> Response:
    return as_json(served.surfaces.describe(name))


@router.post("")
def plan(served: Served, name: str) -> None:
    served.masks.plan(name)


@router.post("/measure")
def measure(served: Served, name: str, given: Surface) -> Response:
    return as_json(served.surfaces.measure(name, given.cuts))


@router.get("/regions/{key}")
def regions(served: Served, name: str, key: str) -> Response:
    return as_meshes(served.surfaces.regions(name, key))


@router.post("/save")
def save(served: Served, name: str, given: Surface) -> None:
    served.surfaces.save(name, given.cuts, given.stamp)


@router.post("/confirm")
def confirm(served: Served, name: str, given: Confirmation) -> None:
    served.surfaces.confirm(name, given.surface, given.force, given.stamp)


@router.get("/files/{file}")
def attached(served: Served, name: str, file: str) -> Response:
    return as_attachment(served.surfaces.current(name).store, file)
