"""The web application: its routes, its page, and how errors become answers."""

from importlib.util import find_spec
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

from ....storage.errors import CaseError, UsageError
from ...results.summary import as_text
from ..masks import Conflict
from . import case_routes, cohort_routes, plan_routes, skill_routes
from .access import Access
from .services import Services

_PAGES = Path(__file__).parents[1] / "pages"
_THREE = "elements/scene/dist/index.js"
"""Where NiceGUI keeps its build of three.js. Nothing else of it is used, so it is not imported."""


def make_app(services: Services, token: str) -> Access:
    app = FastAPI(openapi_url=None)
    app.state.services = services
    for module in (cohort_routes, case_routes, plan_routes, skill_routes):
        app.include_router(module.router)
    for kind in (UsageError, CaseError, OSError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _explain)
    nicegui = find_spec("nicegui")
    assert nicegui and nicegui.origin
    three = Path(nicegui.origin).parent / _THREE
    app.get("/three.js")(lambda: FileResponse(three, headers={"cache-control": "max-age=86400"}))
    app.mount("/", StaticFiles(directory=_PAGES, html=True))
    return Access(app, token)


def _explain(_: Request, error: Exception) -> Response:
    status, message = 409 if isinstance(error, Conflict) else 400, str(error)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        message = f"The request's {'.'.join(map(str, first['loc']))[:80]} is not right: {first['msg'][:200]}."
    elif isinstance(error, OSError):
        cause = error.strerror or error
        status, message = 500, f"A file cannot be used ({cause}). Check the disk, and run 'ctprep verify'."
    return JSONResponse({"error": as_text([message])}, status)
