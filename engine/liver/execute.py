"""Measure one case as planned, and store its image, masks, lesions and review files."""

from functools import partial, reduce

import numpy as np

from ...kernels.backend.device import Device, to_host
from ...kernels.backend.vocabulary import Array
from ...storage.files import Digests
from ...storage.grid import Box, shape_of, within
from ...storage.volume import Volume
from ...storage.zarr.shards import write_shard
from ...storage.zarr.store import MAIN_LAYER, Store
from ..flow import Execution
from ..volumes.geometry import grid_columns
from .inputs import Inputs
from .measurements import Analysis, analyse
from .plan import Plan
from .review.files import attach_meshes, attach_slices
from .review.meshes import LINKS
from .structures import LESION_LAYER, VALUES, mended


def execute(plan: Plan, inputs: Inputs, store: Store, device: Device, threads: int) -> Execution:
    digests, source = Digests(), inputs.grid.crop(inputs.box)
    originals = {
        name: np.ascontiguousarray(Volume(inputs.masks[name], source).reorient().array) for name in inputs.masks
    }
    on_device = {name: device.xp.asarray(originals[name]) for name in plan.structures}
    grid = plan.target.crop(plan.box)
    result = analyse(on_device, grid, plan.bridged, plan.min_lesion_voxels)

    def write(layer: str, part: Array, box: Box, classes: dict[int, str]) -> None:
        store.write_layer(layer, plan.target, part, classes, digests, threads, box)

    image = None if inputs.image is None else Volume(inputs.image, plan.source)
    if image is None:
        store.declare_no_image(plan.target)
    else:
        layout = store.declare_image(plan.target, image.array.dtype, {"intensity": "hu", "knots": None})
        for slab in layout.slabs:
            digests.update(write_shard(store.array_path(), layout, slab, image.turned(slab), threads))
    write(MAIN_LAYER, _combined(originals), plan.box, {VALUES[name]: name for name in plan.structures})
    for name, mask in result.masks.items():
        write(name, to_host(mask).view(np.uint8), plan.box, {})
    numbers = np.zeros(shape_of(plan.box), np.min_scalar_type(len(result.lesion_rows)))
    if result.lesions:
        numbers[result.lesions.box] = to_host(result.lesions.runs.labels())
        write(LESION_LAYER, numbers[result.lesions.box], within(plan.box, result.lesions.box), {})
    record = {"measurements": result.summary, "lesions": result.lesion_rows, "links": result.link_rows}
    notes = list(inputs.notes)
    if plan.review:
        attach, planes = partial(store.attach, digests=digests), image.turned(plan.planes) if image else None
        record["key_slices"] = list(attach_slices(attach, planes, plan.target, plan.box, originals, numbers))
        record["meshes"] = list(attach_meshes(attach, grid, _meshed(plan, originals, result), result.lesion_rows))
        notes += (f"{name} is too rough to be meshed" for name in plan.structures if name not in plan.meshed)
    columns = {
        **grid_columns(plan.target),
        **({"segmenter": inputs.segmenter} if inputs.segmenter else {}),
        **result.summary,
    }
    signature = {key: value for key, value in result.summary.items() if isinstance(value, int)}
    record["device"] = "cuda" if device.is_gpu else "cpu"
    return Execution(record, columns, tuple(notes), digests, signature)


def _meshed(plan: Plan, originals: dict[str, Array], result: Analysis) -> dict[str, Array]:
    """The masks to mesh, with the links. They are on the host, so that the files are the same on every device."""
    masks = {name: originals[name] for name in plan.meshed}
    linked = [name for name in plan.bridged if name in masks and result.summary[f"{name}_links"]]
    added = [to_host(result.masks[mended(name)]) > masks[name] for name in linked]
    return masks | ({LINKS: reduce(np.logical_or, added)} if added else {})


def _combined(masks: dict[str, Array]) -> Array:
    """One label map of all structures, in which a higher value covers a lower one."""
    first, *others = (mask.view(np.uint8) * np.uint8(VALUES[name]) for name, mask in masks.items())
    for other in others:
        np.maximum(first, other, out=first)
    return first
