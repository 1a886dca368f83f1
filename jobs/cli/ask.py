"""The commands that put questions to a folder: in words, or from another agent."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ...storage.errors import UsageError
from .common import show

if TYPE_CHECKING:
    from ..workspace.agent.answers import Call
    from ..workspace.skills.registry import Skills

Folder = Annotated[Path, Argument(metavar="FOLDER", help="The output folder of an earlier command, or a workspace.")]
Plans = Annotated[
    Path | None,
    Option(metavar="OUT", help="The output of plan, if FOLDER is that of liver. By default FOLDER/planned."),
]
LlmUrl = Annotated[
    str | None, Option(metavar="URL", help="An OpenAI-compatible endpoint, for the agent. By default CTPREP_LLM_URL.")
]
LlmModel = Annotated[
    str | None, Option(metavar="NAME", help="Its model. By default CTPREP_LLM_MODEL. Any key goes in CTPREP_LLM_KEY.")
]


def _skills(folder: Path, plans: Path | None) -> "Skills":
    from ..workspace.folders import Workspace
    from ..workspace.skills.registry import Skills

    return Skills(Workspace(folder, plans))


def _describe(call: "Call") -> str:
    given = [*filter(None, [call.case]), *(f"{name}={value}" for name, value in call.parameters.items())]
    ending = f"failed: {call.error}" if call.error else f"{'reused' if call.reused else 'computed'}, {call.result}"
    return f"  {call.skill}({', '.join(given)}): {ending}"


def ask(
    folder: Folder,
    question: Annotated[str, Argument(metavar="QUESTION", help="In quotes.")],
    case: Annotated[str | None, Option(metavar="NAME", help="The case that it is about, unless it names one.")] = None,
    plans: Plans = None,
    llm_url: LlmUrl = None,
    llm_model: LlmModel = None,
    as_json: Annotated[bool, Option("--json", help="Print the answer with its parts and calls, as JSON.")] = False,
) -> None:
    from ..workspace.agent.ask import Agent

    answer = Agent(_skills(folder, plans), llm_url, llm_model).ask(question, case)
    if as_json:
        typer.echo(answer.model_dump_json(indent=1))
        return
    proposals = [link.address for call in answer.calls for link in call.links if "&propose=" in link.address]
    show(answer.text.splitlines())
    if answer.calls:
        show(["", *map(_describe, answer.calls)])
    for address in proposals:
        show(["", f"To review the edit, run 'ctprep serve' and add this to its address: {address}"])


def mcp(folder: Folder, plans: Plans = None) -> None:
    if not find_spec("mcp"):
        raise UsageError("This command needs the MCP SDK. Install ctprep with its 'serve' extra.")
    from ..workspace.mcp_server import serve_on_stdio

    serve_on_stdio(_skills(folder, plans))
