"""A skill's result, and the cache that keeps results by their ids."""

import re
import threading
import uuid
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

_FOLDER = ".cache/skills"
_MOST_IN_MEMORY = 2000


class Link(BaseModel):
    """A place in the workspace's page, or a file that it serves."""

    title: str
    address: str


class VoxelGrid(BaseModel):
    """The voxels on which a result was measured. The affine leads from (z, y, x, 1) to LPS millimetres."""

    shape_zyx: list[int]
    spacing_zyx_mm: list[float]
    affine: list[list[float]]


class SkillResult(BaseModel):
    """What a skill found, and what it was found from."""

    id: str
    """A digest of the case's content, the skill and its parameters."""
    skill: str
    """The skill's name."""
    case: str | None = None
    """The case's name, or None for a result about the cohort."""
    parameters: dict[str, Any]
    """All of them, with the defaults filled in."""
    reused: bool = False
    """Whether it came from the cache."""
    mask_version: int | None = None
    """The number of the last save of the case's masks, or 0 before any. None for a cohort, or if it is not known."""
    grid: VoxelGrid | None = None
    """The case's voxel grid, or None for a cohort."""
    data: dict[str, Any]
    """The findings, as the skill's result schema describes them."""
    warnings: list[str] = []
    """What a person should check, such as a value outside its usual range."""
    links: list[Link] = []
    """Where to see it in the workspace's page."""
    pictures: list[str] = []
    """The addresses of pictures that show it."""


class ResultCache:
    """Results in memory, and in a file each if the results folder can be written to."""

    def __init__(self, results_folder: Path) -> None:
        self._folder = results_folder / _FOLDER
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, id: str) -> SkillResult | None:
        """A copy of the result, or None if it is absent or its file is damaged."""
        with self._lock:
            text = self._texts.get(id)
        if re.fullmatch("[0-9a-f]{8,64}", id):
            with suppress(OSError, ValueError):
                result = SkillResult.model_validate_json(text or (self._folder / f"{id}.json").read_bytes())
                return result if result.id == id else None
        return None

    def put(self, result: SkillResult) -> None:
        text = result.model_dump_json()
        with self._lock:
            self._texts[result.id] = text
            if len(self._texts) > _MOST_IN_MEMORY:
                self._texts.popitem(last=False)
        with suppress(OSError):
            for folder in (self._folder.parent, self._folder):
                folder.mkdir(exist_ok=True)
            (temporary := self._folder / f".{uuid.uuid4().hex}").write_text(text, "utf-8")
            temporary.replace(self._folder / f"{result.id}.json")
