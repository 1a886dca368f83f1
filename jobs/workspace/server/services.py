"""Everything that the routes of one server share."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request

from ..activity import Activity
from ..agent.ask import Agent
from ..folders import Workspace
from ..masks import Masks
from ..skills.registry import Skills
from ..surfaces import Surfaces
from ..uploads import Uploads


@dataclass(frozen=True)
class Services:
    workspace: Workspace
    activity: Activity
    masks: Masks
    surfaces: Surfaces
    uploads: Uploads
    skills: Skills
    agent: Agent
    segmenter: str | None
    """For uploaded scans that have no masks, if the server was started with one."""


async def _services(request: Request) -> Services:
    return request.app.state.services


Served = Annotated[Services, Depends(_services)]
Tab = Annotated[str, Query(max_length=64)]
"""Whose unsaved edits are meant. Each browser tab makes up a name for itself."""
