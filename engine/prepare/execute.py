"""Carry out a plan, and write the result."""

from typing import Any

import numpy as np

from ...kernels import map_intensity, measure_labels, sample_image, sample_labels
from ...kernels.device import to_host
from ...kernels.teams import Array
from ...storage.errors import CaseError
from ...storage.files import Digests
from ...storage.store import Store
from ...storage.volume import AIR_HU, Volume
from ..flow import Execution
from ..geometry import covering, sampling
from .inputs import Inputs
from .plan import Plan


def execute(plan: Plan, inputs: Inputs, store: Store, threads: int) -> Execution:
    recipe, digests, notes = plan.recipe, Digests(), list(inputs.notes)
    details = {"intensity": recipe.intensity, "knots": recipe.knots}
    store.write_image(Volume(_image(plan, inputs), plan.target), details, digests, threads)
    layers = {}
    for layer in inputs.layers:
        labels, layers[layer] = _labels(plan, inputs, layer)
        classes = {entry["value"]: entry["name"] for entry in layers[layer]}
        store.write_layer(layer, Volume(labels, plan.target), classes, digests, threads)
        if rescued := [entry["name"] for entry in layers[layer] if "rescued_at" in entry]:
            notes.append(f"too small for this spacing, and kept as one voxel each: {', '.join(rescued)}")
    columns = {
        "shape_zyx": "x".join(map(str, plan.target.shape)),
        "spacing_zyx_mm": "x".join(f"{s:.4g}" for s in plan.target.spacing),
        "classes": len({entry["value"] for entries in layers.values() for entry in entries}),
    }
    record = {"device": "cuda" if inputs.device.is_gpu else "cpu", "labels": layers}
    return Execution(record, columns, tuple(notes), digests)


def _own_voxels(plan: Plan, array: Array) -> Array:
    return Volume(array[plan.box], plan.source.crop(plan.box)).reorient().array


def _image(plan: Plan, inputs: Inputs) -> Array:
    knots = plan.recipe.knots
    if plan.resampled:
        order = 1 if plan.recipe.interpolation == "linear" else 3
        return to_host(sample_image(inputs.device_image, sampling(plan.source, plan.target), order, knots, AIR_HU))
    if knots is None:
        return _own_voxels(plan, inputs.image.array)
    return to_host(map_intensity(_own_voxels(plan, inputs.device_image), knots))


def _labels(plan: Plan, inputs: Inputs, layer: str) -> tuple[Array, list[dict[str, Any]]]:
    """A layer on the target grid, and each class's volume before and after."""
    before = inputs.regions[layer]
    if plan.resampled:
        labels = sample_labels(inputs.device_layers[layer], sampling(plan.source, plan.target))
        labels, sizes = to_host(labels), measure_labels(labels).sizes
    else:
        labels, sizes = _own_voxels(plan, inputs.layers[layer]), before.sizes
    kept = [v for v in before.present.tolist() if plan.whole or sizes[v] or _is_in_view(plan, inputs, layer, v)]
    entries = {v: {"value": v, "name": plan.recipe.classes.get(v, str(v))} for v in kept}
    for value, entry in entries.items():
        if not sizes[value]:
            entry["rescued_at"] = _rescue(plan, inputs, layer, value, labels, sizes)
    for value, entry in entries.items():
        entry["voxels"] = int(sizes[value])
        entry["ml_before"] = _source_ml(plan, inputs, layer, value)
        entry["ml_after"] = int(sizes[value]) * plan.target.voxel_ml
    return labels, list(entries.values())


def _source_ml(plan: Plan, inputs: Inputs, layer: str, value: int) -> float:
    regions = inputs.regions[layer]
    if plan.source.slices is None:
        return int(regions.sizes[value]) * plan.source.voxel_ml
    box = regions.box(value)
    counts = np.count_nonzero(inputs.layers[layer][box] == value, axis=(1, 2))
    return float(counts @ np.gradient(plan.source.slices)[box[0]]) * plan.source.voxel_ml


def _middle(plan: Plan, inputs: Inputs, layer: str, value: int) -> Array:
    """The position of a voxel in the middle of a class."""
    box = inputs.regions[layer].box(value)
    voxels = np.argwhere(inputs.layers[layer][box] == value) + [side.start for side in box]
    return plan.source.world(voxels[len(voxels) // 2])


def _is_in_view(plan: Plan, inputs: Inputs, layer: str, value: int) -> bool:
    index = plan.target.index(_middle(plan, inputs, layer, value))
    return bool((np.abs(index - (np.array(plan.target.shape) - 1) / 2) <= np.array(plan.target.shape) / 2).all())


def _rescue(plan: Plan, inputs: Inputs, layer: str, value: int, labels: Array, sizes: Array) -> list[int]:
    """Give a class that would vanish the voxel where its weight is highest, or else the nearest one.

    No other class loses its last voxel.
    """
    source_box = inputs.regions[layer].box(value)
    box = covering(plan.target, plan.source, source_box)
    near = plan.target.crop(box)
    weights = to_host(sample_image(inputs.device_layers[layer] == value, sampling(plan.source, near)))
    middle = near.index(_middle(plan, inputs, layer, value))[0]
    region = labels[box]
    free = (region == 0) | (sizes > 1)[region]
    if not free.any():
        cause = f"at this spacing there is no room for label {value} beside its neighbours"
        raise CaseError(inputs.subject, cause, "Choose a finer --spacing.", "resources")
    best = np.argwhere(free & (weights == weights[free].max()))
    at = best[np.linalg.norm(best - middle, axis=1).argmin()]
    sizes[region[tuple(at)]] -= 1
    region[tuple(at)], sizes[value] = value, 1
    return (at + np.array([side.start for side in box])).tolist()
