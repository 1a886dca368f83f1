"""An answer, and the calls that led to it."""

from typing import Any

from pydantic import BaseModel

from ..skills.results import Link


class Part(BaseModel):
    """A piece of an answer's text."""

    text: str
    """The words. A line ends with a line feed."""
    result: str | None = None
    """The id of the skill's result that they were taken from. Without one, they are ctprep's own fixed words."""
    field: str | None = None
    """The field of that result, if the words are its value."""


class Call(BaseModel):
    """One run of a skill that the model asked for."""

    skill: str
    """The skill's name."""
    case: str | None = None
    """The case's name, for a skill that is about one."""
    parameters: dict[str, Any] = {}
    """Those that the model gave."""
    reused: bool = False
    """Whether its result came from the cache."""
    result: str | None = None
    """The id of its result, unless it failed."""
    error: str | None = None
    """Why it failed, if it did."""
    links: list[Link] = []
    """Where to see its result in the workspace's page."""


class Answer(BaseModel):
    """The agent's answer to a question."""

    text: str
    """All of its parts, joined."""
    parts: list[Part]
    """Its text in pieces, each with the result that it was taken from."""
    calls: list[Call]
    """Every call that was made, in order."""
