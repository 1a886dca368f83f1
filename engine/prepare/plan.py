"""The plan for preparing one case, and the memory that it needs."""

import math

from pydantic import BaseModel, ConfigDict

from ...storage.cases import Scan
from ...storage.errors import CaseError
from ...storage.grid import Grid
from ...storage.volume import MAX_VOXELS
from ...storage.zarr.shards import SHARD_VOXELS
from ...storage.zarr.spill import SLAB_VOXELS
from ..hardware import PROCESS_BYTES
from ..quality.result_size import check_result_size
from ..volumes.geometry import covering, spacing_zyx, union, upright
from ..volumes.resampling import PIECE_BYTES
from .inputs import Inputs, with_margin
from .recipe import Recipe
from .spacing import Spacing


class Plan(BaseModel):
    """Every decision about one case. Execution and replay need only this and the input."""

    model_config = ConfigDict(frozen=True)

    recipe: Recipe
    source: Grid
    target: Grid
    resampled: bool
    """False if the target's voxels are the source's own, only reordered and cropped."""
    whole: bool = True
    """False if the body and labels may reach beyond the target: it is another scan's grid, or cropped to a class."""


def keeps_voxels(source: Grid, spacing: Spacing) -> bool:
    return spacing == "native" and source.is_regular


def uncropped(source: Grid, spacing: Spacing) -> Grid:
    """The output grid before cropping."""
    if keeps_voxels(source, spacing):
        return source.reorient()
    return upright(source, spacing_zyx(source) if spacing == "native" else spacing)


def peak_bytes(scan: Scan, target: Grid | None, derives: bool = False) -> tuple[int, int]:
    """A worker's memory with the source in memory, and with it spilled. The result is always made in slabs.

    In memory, the worst source is float32 with 16-bit labels, while a mask is being turned; or with the
    coefficients of a cubic spline, which take the place of that mask.
    """
    source = scan.header()[0]
    result = target.voxels if target else 0
    slab = min(result, max(SHARD_VOXELS, result // target.shape[0] if target else 0))
    sampling = min(PIECE_BYTES, 8 * source.voxels) + (14 if derives else 8) * slab
    scanning = 12 * max(SLAB_VOXELS, 22 * source.voxels // source.shape[0])
    base = PROCESS_BYTES + scan.traits.held_bytes * source.voxels
    return base + 10 * source.voxels + sampling + 8 * result * derives, base + max(sampling, scanning)


def resolve(recipe: Recipe, inputs: Inputs) -> Plan:
    source = inputs.image.grid
    target = field = uncropped(source, recipe.spacing)
    resampled = not keeps_voxels(source, recipe.spacing)
    if (box := inputs.crop_box) and resampled:
        around = with_margin(covering(target, source, box, reach=0.5), target, recipe.margin)
        target = target.crop(union([around, covering(target, source, box)]))
    elif box:
        target = source.crop(with_margin(box, source, recipe.margin)).reorient()
    elif recipe.crop and (body := inputs.body_box()):
        labelled = [regions.box(regions.present) for regions in inputs.regions.values() if len(regions.present)]
        box = union([body, *labelled])
        target = target.crop(covering(target, source, box)) if resampled else source.crop(box).reorient()
    if math.prod(target.shape) > MAX_VOXELS:
        cause = f"the result would be {target.describe()}, and the limit is {MAX_VOXELS:,} voxels"
        raise CaseError(inputs.subject, cause, "Choose a coarser --spacing.", "resources")
    check_result_size(source, field if inputs.crop_box else target, inputs.subject)
    return Plan(recipe=recipe, source=source, target=target, resampled=resampled, whole=not inputs.crop_box)
