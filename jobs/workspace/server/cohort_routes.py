"""`/api`: the list of cases, jobs on the whole cohort, and uploads."""

from typing import Any, Literal

from anyio import open_file
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from ....engine.roster import SOURCES_FILE, recorded_inputs
from ....storage.errors import UsageError
from ...api import specify
from ...spec import JobSpec
from .. import describing
from ..folders import require_plannable
from ..uploads import Ending, Role
from .responses import as_json
from .services import Served, Services, Tab

router = APIRouter(prefix="/api")


class NewJob(BaseModel):
    job: Literal["resume", "plan"]
    segmenter: Literal["totalsegmentator", "vista3d"] | None = None
    """A page can name no folder. For a bundle, the server is started with --segmenter."""


class Finish(BaseModel):
    labels: str = Field("", max_length=500)


@router.get("/cases")
def cases(served: Served) -> Response:
    own = {"can_ask": served.agent.is_configured} | ({"segmenter": served.segmenter} if served.segmenter else {})
    return as_json(describing.case_list(served.workspace) | own)


@router.get("/status")
def status(served: Served, tab: Tab = "") -> dict[str, Any]:
    """The stamp is taken last, so it covers all that any task which has left the list did."""
    return served.activity.status | {"unsaved": served.masks.unsaved(tab), "stamp": served.workspace.stamp}


@router.post("/jobs")
def start(served: Served, given: NewJob) -> None:
    if not served.workspace.is_changeable:
        raise UsageError("This folder is an export, and no job can run on it. Serve the folder that it was made from.")
    if given.job == "resume":
        served.activity.add_job("Running the cohort", lambda: _resumed(served, given.segmenter or served.segmenter))
    else:
        require_plannable(workspace := served.workspace, "liver")
        options = {} if workspace.plans is None else workspace.plans.options
        spec = specify("plan", workspace.results_folder, workspace.plans_folder, **options)
        served.activity.add_job("Planning the cohort", lambda: spec)


def _resumed(served: Services, segmenter: str | None) -> JobSpec:
    """The job that made the folder, with the same input and options."""
    workspace, cohort = served.workspace, served.workspace.cohort
    if workspace.takes_uploads and not served.uploads.manifest.exists():
        raise UsageError("There is nothing to run yet. Upload a case.")
    inputs = {"input": served.uploads.manifest} if workspace.takes_uploads else recorded_inputs(workspace.root)
    if not inputs:
        raise UsageError(f"The folder has no {SOURCES_FILE}, so its input is unknown. Run its command in a terminal.")
    options = ({} if cohort is None else cohort.options) | ({"segmenter": segmenter} if segmenter else {})
    return specify(workspace.job, **inputs, out=workspace.results_folder, **options)


@router.post("/jobs/cancel")
def cancel(served: Served) -> None:
    served.activity.cancel()


@router.post("/uploads/{name}")
def begin(served: Served, name: str) -> None:
    served.uploads.begin(name)


@router.put("/uploads/{name}/{role}")
async def receive(served: Served, request: Request, name: str, role: Role, ending: Ending) -> None:
    """A file that does not arrive whole is removed."""
    path = served.uploads.place(name, role, ending)
    try:
        async with await open_file(path, "wb") as file:
            async for part in request.stream():
                await file.write(part)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


@router.post("/uploads/{name}/finish")
def finish(served: Served, name: str, given: Finish) -> None:
    served.uploads.finish(name, given.labels)
