"""Carry out a plan, and write the result a shard at a time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...kernels import map_intensity, measure_labels, sample_image, sample_labels
from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.codecs.blosc import encode_chunks
from ...kernels.resampling.images import sample_spline
from ...kernels.resampling.sampling import SPLINE_TAPS
from ...storage.errors import CaseError, Doubt
from ...storage.files import Digests
from ...storage.grid import Box, corner, within
from ...storage.volume import AIR_HU, Volume
from ...storage.zarr.shards import Layout, Shards, write_shard
from ...storage.zarr.spill import slabs, split
from ...storage.zarr.store import MAIN_LAYER, Channel, Store
from ..flow import Execution
from ..hardware import each
from ..volumes.geometry import covering, grid_columns, sampling
from ..volumes.resampling import coefficients, resampled
from . import anchors
from .derive import derive
from .inputs import Inputs
from .plan import Plan


def execute(
    plan: Plan,
    inputs: Inputs,
    store: Store,
    threads: int,
    others: Sequence[tuple[Plan, Inputs]] = (),
    channels: Sequence[Channel] = (),
) -> Execution:
    """`others` are further channels, with plans for the same target. `channels` then describes all of them."""
    recipe, digests, notes = plan.recipe, Digests(), list(inputs.notes)
    dtype = np.float32 if plan.resampled or recipe.knots else inputs.image.array.dtype
    details = {"intensity": recipe.intensity, "knots": recipe.knots}
    if others:
        first, *further = store.declare_channels(plan.target, np.float32, channels)
    else:
        first, further = store.declare_image(plan.target, dtype, details), []
    layouts: dict[str | None, Layout] = {None: first}
    names = {k: {v: recipe.classes.get(v, str(v)) for v in r.present.tolist()} for k, r in inputs.regions.items()}
    for layer, array in inputs.layers.items():
        layouts[layer] = store.declare_layer(layer, plan.target, array.dtype, names[layer])
    sizes = {layer: Counter[int]() for layer in inputs.layers}
    spline = coefficients(inputs.device_image, inputs.device) if _needs_coefficients(plan) else None
    work = partial(_write_slab, plan, inputs, spline, store, layouts, threads)
    samples: dict[int, list[tuple[int, Array]]] = defaultdict(list)
    for written, counted, sampled in each(inputs.image.array, work, layouts[None].slabs):
        digests |= written
        for value, voxels in sampled.items():
            samples[value].append((counted[MAIN_LAYER][value], voxels))
        for layer, counts in counted.items():
            sizes[layer].update(counts)
    for (own, source), layout in zip(others, further, strict=True):
        spline = coefficients(source.device_image, source.device) if _needs_coefficients(own) else None
        write = partial(_write_image, own, source, spline, store, layout, threads)
        for written in each(source.image.array, write, layout.slabs):
            digests |= written
    for layer, classes in names.items() if not plan.whole else ():
        names[layer] = {
            v: name for v, name in classes.items() if sizes[layer][v] or _is_in_view(plan, inputs, layer, v)
        }
        store.declare_layer(layer, plan.target, layouts[layer].dtype, names[layer])
    layers = {layer: _account(plan, inputs, store, layer, names[layer], sizes[layer], digests) for layer in sizes}
    for entry in layers.get(MAIN_LAYER, ()):
        parts = samples[entry["value"]] or [(1, np.array([entry["rescued_at"]]))]
        entry["anchors"] = anchors.merge(parts, plan.target.shape)
    if rescued := [entry["name"] for entries in layers.values() for entry in entries if "rescued_at" in entry]:
        notes.append(Doubt(f"too small for this spacing, and kept as one voxel each: {', '.join(rescued)}"))
    columns = {
        **grid_columns(plan.target),
        "classes": len({value for classes in names.values() for value in classes}),
    }
    record = {"device": "cuda" if inputs.device.is_gpu else "cpu", "in_slabs": inputs.is_spilled, "labels": layers}
    record["derived"] = derive(recipe, inputs.image.array, inputs.device, store, digests, threads)
    coverage = {layer: dict(counts) for layer, counts in sizes.items()}
    return Execution(record, columns, tuple(notes), digests, coverage, _focus(samples))


def _focus(samples: dict[int, list[tuple[int, Array]]]) -> tuple[int, ...] | None:
    """The labelled voxel that is most central among the classes."""
    if not (found := [voxels for parts in samples.values() for _, voxels in parts]):
        return None
    voxels = np.concatenate(found)
    return tuple(voxels[np.abs(voxels - np.median(voxels, axis=0)).sum(axis=1).argmin()].tolist())


def _needs_coefficients(plan: Plan) -> bool:
    """Where the axes align, the spline's prefilter is folded into the sampling weights."""
    is_cubic = plan.resampled and plan.recipe.interpolation == "cubic"
    return is_cubic and sampling(plan.source, plan.target).separate(plan.source.shape) is None


def _write_slab(
    plan: Plan,
    inputs: Inputs,
    spline: Array | None,
    store: Store,
    layouts: dict[str | None, Layout],
    threads: int,
    slab: Box,
) -> tuple[Digests, dict[str, dict[int, int]], dict[int, Array]]:
    """Write one shard of every array. Count each layer's classes in it, and sample the main layer's."""
    samples, sizes, encoder = {}, {}, encode_chunks if inputs.device.is_gpu else None
    digests = _write_image(plan, inputs, spline, store, layouts[None], threads, slab)
    for layer in inputs.layers:
        labels = _labels(plan, inputs, layer, slab)
        digests |= write_shard(store.array_path(layer), layouts[layer], slab, labels, threads, encoder)
        regions = measure_labels(labels)
        sizes[layer] = {value: int(regions.sizes[value]) for value in regions.present.tolist()}
        if layer == MAIN_LAYER:
            if encoder:  # decoding the shard is quicker than fetching its voxels from the GPU
                labels = Shards(store.array_path(layer)).read(slab, {})
            samples = {value: at + corner(slab) for value, at in anchors.sample_classes(labels, regions).items()}
    return digests, sizes, samples


def _write_image(
    plan: Plan, inputs: Inputs, spline: Array | None, store: Store, layout: Layout, threads: int, slab: Box
) -> Digests:
    voxels = _image(plan, inputs, spline, slab).astype(layout.dtype, copy=False)
    encoder = encode_chunks if inputs.device.is_gpu else None
    return write_shard(store.array_path(), layout, slab, voxels, threads, encoder)


def _own_voxels(plan: Plan, array: Array, slab: Box) -> Array:
    window = plan.source.reorient().window(plan.target, 0.01)
    assert window is not None
    return Volume(array, plan.source).turned(within(window, slab))


def _image(plan: Plan, inputs: Inputs, spline: Array | None, slab: Box) -> Array:
    knots, part = plan.recipe.knots, plan.target.crop(slab)
    if spline is not None:
        source = Volume(spline, plan.source)
        return resampled(source, part, lambda a, s: sample_spline(a, s, knots, AIR_HU), inputs.device, 2)
    if plan.resampled:
        order, halo = (1, 1) if plan.recipe.interpolation == "linear" else (3, SPLINE_TAPS // 2 + 1)
        source = Volume(inputs.device_image, plan.source)
        return resampled(source, part, lambda a, s: sample_image(a, s, order, knots, AIR_HU), inputs.device, halo)
    voxels = inputs.device.xp.asarray(_own_voxels(plan, inputs.device_image, slab))
    return voxels if knots is None else map_intensity(voxels, knots)


def _labels(plan: Plan, inputs: Inputs, layer: str, slab: Box) -> Array:
    if not plan.resampled:
        return inputs.device.xp.asarray(_own_voxels(plan, inputs.device_layers[layer], slab))
    source = Volume(inputs.device_layers[layer], plan.source)
    return resampled(source, plan.target.crop(slab), sample_labels, inputs.device)


def _account(
    plan: Plan, inputs: Inputs, store: Store, layer: str, names: dict[int, str], sizes: Counter[int], digests: Digests
) -> list[dict[str, Any]]:
    """Rescue the classes of a layer that vanished, and give each class's volume before and after."""
    entries: dict[int, dict[str, Any]] = {value: {"value": value, "name": name} for value, name in names.items()}
    for value, entry in entries.items():
        if not sizes[value]:
            stored = Shards(store.array_path(layer))
            entry["rescued_at"] = at = _refuge(plan, inputs, layer, value, stored, sizes)
            slab = stored.layout.slabs[at[0] // stored.layout.shard[0]]
            labels, own = stored.read(slab, {}), tuple(at - corner(slab))
            sizes.subtract([int(labels[own])] if labels[own] else [])
            labels[own], sizes[value] = value, 1
            digests |= write_shard(stored.path, stored.layout, slab, labels)
    for value, entry in entries.items():
        entry["voxels"] = sizes[value]
        entry["ml_before"] = _source_ml(plan, inputs, layer, value)
        entry["ml_after"] = sizes[value] * plan.target.voxel_ml
    return list(entries.values())


def _source_ml(plan: Plan, inputs: Inputs, layer: str, value: int) -> float:
    regions, labels = inputs.regions[layer], inputs.layers[layer]
    if plan.source.slices is None:
        return int(regions.sizes[value]) * plan.source.voxel_ml
    box = regions.box(value)
    counts = np.concatenate(
        [to_host(np.count_nonzero(labels[part] == value, axis=(1, 2))) for part in slabs(labels, box)]
    )
    return float(counts @ np.gradient(plan.source.slices)[box[0]]) * plan.source.voxel_ml


def _middle(plan: Plan, inputs: Inputs, layer: str, value: int) -> Array:
    """Where on the target a voxel in the middle of a class lies."""
    box, labels = inputs.regions[layer].box(value), inputs.layers[layer]
    voxels = np.concatenate([to_host(np.argwhere(labels[part] == value)) + corner(part) for part in slabs(labels, box)])
    return plan.target.index(plan.source.world(voxels[len(voxels) // 2]))[0]


def _is_in_view(plan: Plan, inputs: Inputs, layer: str, value: int) -> bool:
    shape = np.array(plan.target.shape)
    return bool((np.abs(_middle(plan, inputs, layer, value) - (shape - 1) / 2) <= shape / 2).all())


def _refuge(plan: Plan, inputs: Inputs, layer: str, value: int, stored: Shards, sizes: Counter[int]) -> list[int]:
    """For a class that would vanish: the voxel where its weight is highest, or else the nearest one.

    No other class loses its last voxel.
    """
    box, middle = inputs.regions[layer].box(value), _middle(plan, inputs, layer, value)
    source, taken = Volume(inputs.device_layers[layer], plan.source), [v for v, size in sizes.items() if size == 1]
    offers = []
    for part in split(covering(plan.target, plan.source, box)):
        weights = resampled(source, plan.target.crop(part), lambda a, s: sample_image(a == value, s), inputs.device)
        weights = to_host(weights)
        free = ~np.isin(stored[part], taken)
        if free.any():
            top = weights[free].max()
            best = np.argwhere(free & (weights == top)) + corner(part)
            apart = np.linalg.norm(best - middle, axis=1)
            offers.append((-top, apart.min(), best[apart.argmin()].tolist()))
    if not offers:
        cause = f"at this spacing there is no room for label {value} beside its neighbours"
        raise CaseError(inputs.subject, cause, "Choose a finer --spacing.", "resources")
    return min(offers)[2]
