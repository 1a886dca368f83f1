"""Carry out a plan, and write the result."""

import numpy as np

from ...kernels.device import Device, to_host
from ...kernels.teams import Array
from ...storage.files import Digests
from ...storage.grid import Box, within
from ...storage.store import MAIN_LAYER, NO_IMAGE, Store
from ...storage.volume import Volume
from ..flow import Execution
from .analysis import analyse
from .inputs import Inputs
from .plan import Plan
from .structures import LESION_LAYER, VALUES


def execute(plan: Plan, inputs: Inputs, store: Store, device: Device, threads: int) -> Execution:
    digests, source = Digests(), inputs.grid.crop(inputs.box)
    originals = {
        name: np.ascontiguousarray(Volume(inputs.masks[name], source).reorient().array) for name in inputs.masks
    }
    on_device = {name: device.xp.asarray(originals[name]) for name in plan.structures}
    result = analyse(on_device, plan.target.crop(plan.box), plan.bridged, plan.min_lesion_voxels)

    def write(layer: str, part: Array, box: Box, classes: dict[int, str]) -> None:
        array = np.zeros(plan.target.shape, part.dtype)
        array[box] = part
        store.write_layer(layer, Volume(array, plan.target), classes, digests, threads)

    if inputs.image is None:
        image = Volume(np.zeros(plan.target.shape, np.uint8), plan.target)
    else:
        image = Volume(inputs.image, plan.source).reorient()
    store.write_image(image, {"intensity": "hu" if plan.has_image else NO_IMAGE, "knots": None}, digests, threads)
    write(MAIN_LAYER, _combined(originals), plan.box, {VALUES[name]: name for name in plan.structures})
    for name, mask in result.masks.items():
        write(name, to_host(mask).view(np.uint8), plan.box, {})
    if result.lesions:
        numbers = to_host(result.lesions.runs.labels()).astype(np.min_scalar_type(len(result.lesion_rows)))
        write(LESION_LAYER, numbers, within(plan.box, result.lesions.box), {})
    record = {"measurements": result.summary, "lesions": result.lesion_rows, "links": result.link_rows}
    columns = {
        "shape_zyx": "x".join(map(str, plan.target.shape)),
        "spacing_zyx_mm": "x".join(f"{s:.4g}" for s in plan.target.spacing),
        **result.summary,
    }
    signature = {key: value for key, value in result.summary.items() if isinstance(value, int)}
    record["device"] = "cuda" if device.is_gpu else "cpu"
    return Execution(record, columns, tuple(inputs.notes), digests, signature)


def _combined(masks: dict[str, Array]) -> Array:
    first, *others = (mask.view(np.uint8) * np.uint8(VALUES[name]) for name, mask in masks.items())
    for other in others:
        np.maximum(first, other, out=first)
    return first
