"""`serve`: start the workspace on a folder."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ...engine.segmenting.choosing import settled
from ...engine.segmenting.clicks import segment_clicks
from ...storage.errors import UsageError
from .activity import Activity
from .folders import Workspace
from .masks import Masks
from .surfaces import Surfaces
from .uploads import Uploads

if TYPE_CHECKING:
    from .server.running import Server


def serve(
    folder: str | Path,
    *,
    port: int | None = None,
    plans: str | Path | None = None,
    segmenter: str | Path | None = None,
    sam2: str | Path | None = None,
    llm_url: str | None = None,
    llm_model: str | None = None,
) -> "Server":
    """Start the [workspace](workspace.md) on this machine's loopback address, and return at once.

    Args:
        folder: The output folder of any job, or an empty one for uploads.
        port: Where to listen. By default the first free port from 8642; with 0, any free one.
        plans: The output folder of `plan`, for a folder of `liver`. By default `planned` inside `folder`.
        segmenter: For uploaded scans that have no masks, as for `liver`.
        sam2: A SAM 2 model's name or folder. Clicks then use it in place of the built-in method.
        llm_url: An OpenAI-compatible endpoint, for the agent. By default `CTPREP_LLM_URL`.
        llm_model: Its model. By default `CTPREP_LLM_MODEL`.

    >>> with serve("measured", port=0) as server:
    ...     address = server.url
    """
    require_extra()
    from .agent.ask import Agent
    from .server.running import Server
    from .server.services import Services
    from .skills.registry import Skills

    workspace, segment = Workspace(folder, plans), segment_clicks
    if sam2:
        from ...engine.segmenting.sam2 import Sam2

        segment = Sam2(str(sam2))
    agent = Agent(skills := Skills(workspace), llm_url, llm_model)
    masks = Masks(workspace, activity := Activity(), segment)
    surfaces, model = Surfaces(workspace, activity, masks), settled(segmenter) if segmenter else None
    services = Services(workspace, activity, masks, surfaces, Uploads(workspace), skills, agent, model)
    try:
        masks.catch_up()
        return Server(services, port)
    except BaseException:
        activity.close()
        raise


def require_extra() -> None:
    if missing := [name for name in ("fastapi", "uvicorn", "nicegui") if not find_spec(name)]:
        raise UsageError(f"The workspace needs {', '.join(missing)}. Run: pip install 'ctprep[serve]'")
