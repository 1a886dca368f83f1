"""`/api/skills` and `/api/ask`."""

import json
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from ....storage.errors import UsageError
from .responses import as_json
from .services import Served

router = APIRouter(prefix="/api")


class SkillCall(BaseModel):
    skill: str
    case: str | None = None
    parameters: dict[str, Any] = {}


class Question(BaseModel):
    question: str
    case: str | None = None
    history: list[dict[str, str]] = Field([], max_length=20)


@router.get("/skills/list")
def skills(served: Served) -> Response:
    return as_json(served.skills.list())


@router.post("/skills/run")
def run(served: Served, call: SkillCall) -> Response:
    return as_json(served.skills.run(call.skill, call.case, call.parameters).model_dump(mode="json"))


@router.get("/skills/results/{id}")
def result(served: Served, id: str) -> Response:
    return as_json(served.skills.result(id).model_dump(mode="json"))


@router.post("/ask")
def ask(served: Served, given: Question) -> Response:
    """A line of JSON for each `call` as it ends, and a last one with the `answer` or an `error`."""
    lines = SimpleQueue[dict[str, Any]]()

    def answer() -> None:
        last = {"error": "The agent failed. The terminal has the details, for a report."}
        try:
            found = served.agent.ask(given.question, given.case, given.history, lambda call: lines.put({"call": call}))
            last = {"answer": found}
        except UsageError as error:
            last = {"error": str(error)}
        finally:
            lines.put(last)

    def stream() -> Iterator[str]:
        line: dict[str, Any] = {"call": None}
        while "call" in line:
            yield json.dumps(line := lines.get(), default=lambda model: model.model_dump(mode="json")) + "\n"

    threading.Thread(target=answer, daemon=True).start()
    return StreamingResponse(stream(), media_type="application/x-ndjson")
