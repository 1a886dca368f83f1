"""One case's plan: with the source, all that execution needs."""

import math
from typing import Literal

from pydantic import BaseModel, ConfigDict

from ...kernels import body_box
from ...storage.errors import CaseError
from ...storage.grid import Box, Grid
from ...storage.volume import MAX_VOXELS
from ..geometry import covering, spacing_zyx, union, upright
from ..hardware import PROCESS_BYTES
from .inputs import Inputs
from .recipe import Recipe


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True)

    recipe: Recipe
    source: Grid
    target: Grid
    kept: tuple[tuple[int, int], ...]
    """The start and stop, on each source axis, of what the target must cover."""
    resampled: bool
    """If not, the target's voxels are the source's own."""
    whole: bool = True
    """If not, the target is another scan's grid, and the body and labels may reach beyond it."""

    @property
    def box(self) -> Box:
        return tuple(slice(*ends) for ends in self.kept)


def keeps_voxels(source: Grid, spacing: float | Literal["native"]) -> bool:
    return spacing == "native" and source.is_regular


def uncropped(source: Grid, spacing: float | Literal["native"]) -> Grid:
    if keeps_voxels(source, spacing):
        return source.reorient()
    return upright(source, spacing_zyx(source) if spacing == "native" else spacing)


def peak_bytes(source: Grid, target: Grid | None) -> int:
    """A worker's memory: a float32 source with its labels and masks, and a float32 result with its labels."""
    return PROCESS_BYTES + 6 * source.voxels + 5 * (target.voxels if target else 0)


def resolve(recipe: Recipe, inputs: Inputs) -> Plan:
    source = inputs.image.grid
    box = tuple(slice(0, n) for n in source.shape)
    target = uncropped(source, recipe.spacing)
    resampled = not keeps_voxels(source, recipe.spacing)
    if recipe.crop and (body := body_box(inputs.device_image)):
        labelled = [regions.box(regions.present) for regions in inputs.regions.values() if len(regions.present)]
        box = union([body, *labelled])
        target = target.crop(covering(target, source, box)) if resampled else source.crop(box).reorient()
    if math.prod(target.shape) > MAX_VOXELS:
        cause = f"the result would be {target.describe()}, and the limit is {MAX_VOXELS:,} voxels"
        raise CaseError(inputs.subject, cause, "Choose a coarser --spacing.", "resources")
    kept = tuple((side.start, side.stop) for side in box)
    return Plan(recipe=recipe, source=source, target=target, kept=kept, resampled=resampled)
