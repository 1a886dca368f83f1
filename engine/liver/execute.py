"""Measure one case as planned, and store its image, masks, lesions and review files."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np

from ...kernels.backend.device import Device, to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.vessels.pairing import UNCLEAR
from ...storage.files import Digests
from ...storage.grid import Box, shape_of, within
from ...storage.volume import Volume
from ...storage.zarr.shards import write_shard
from ...storage.zarr.store import MAIN_LAYER, Store
from ..flow import Execution
from ..volumes.geometry import grid_columns
from .inputs import ALL_HU, Inputs
from .measurements import Analysis, Attenuation, Row, analyse
from .plan import Plan
from .review.files import MOST_LESION_PICTURES, attach_lesions, attach_meshes, attach_slices
from .review.meshes import COLOURS, LINKS
from .structures import LESION_LAYER, VALUES, mended

_NO_HU = "lesions have no HU, since the scan was clipped to a window"
_LEFT_OPEN = f"gaps in vessels that were left open, since {UNCLEAR}"
_FEW_PICTURES = f"only the {MOST_LESION_PICTURES} largest lesions have a picture"
_TOO_ROUGH = "is too rough to be meshed"


def is_remark_on_masks(note: str) -> bool:
    """Whether `execute` made a note, so that it may not hold for other masks."""
    return any(words in note for words in (_NO_HU, _LEFT_OPEN, _FEW_PICTURES, _TOO_ROUGH))


def execute(
    plan: Plan,
    inputs: Inputs,
    store: Store,
    device: Device,
    threads: int,
    apart: Mapping[str, Sequence[Array]] | None = None,
) -> Execution:
    """`apart` has, for each vessel, the pairs of voxels in the plan's box whose pieces must not be linked."""
    digests, source = Digests(), inputs.grid.crop(inputs.box)
    originals = {
        name: np.ascontiguousarray(Volume(inputs.masks[name], source).reorient().array) for name in inputs.masks
    }
    on_device = {name: device.xp.asarray(originals[name]) for name in plan.structures}
    grid = plan.target.crop(plan.box)
    image = None if inputs.image is None else Volume(inputs.image, plan.source)
    scan = image and Attenuation(lambda box: image.turned(within(plan.box, box)), inputs.trusted_hu)
    result = analyse(on_device, grid, plan.bridged, plan.min_lesion_voxels, scan, plan.box[0].start, apart)

    def write(layer: str, part: Array, box: Box, classes: dict[int, str]) -> None:
        colours = {value: COLOURS[name] for value, name in classes.items()}
        store.write_layer(layer, plan.target, part, classes, digests, threads, box, colours)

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
    notes, rows = list(inputs.notes), result.lesion_rows
    if image and (clipped := sum(row["mean_hu"] is None for row in rows)):
        notes.append(f"{clipped} of {len(rows)} {_NO_HU}")
    if unclear := sum(row["reason"] == UNCLEAR for row in result.link_rows):
        notes.append(f"{_LEFT_OPEN}: {unclear}")
    if plan.review:
        attach, planes = partial(store.attach, digests=digests), image.turned(plan.planes) if image else None
        record["key_slices"] = list(attach_slices(attach, planes, plan.target, plan.box, originals, numbers))
        attach_lesions(attach, planes, plan.target, plan.box, originals, numbers, rows)
        if len(rows) > MOST_LESION_PICTURES:
            notes.append(_FEW_PICTURES)
        record["meshes"] = list(attach_meshes(attach, grid, _meshed(plan, originals, result), result.lesion_rows))
        notes += (f"{name} {_TOO_ROUGH}" for name in plan.structures if name not in plan.meshed)
    columns = {
        **grid_columns(plan.target),
        **({"segmenter": inputs.segmenter} if inputs.segmenter else {}),
        **result.summary,
    }
    signature = {key: value for key, value in result.summary.items() if isinstance(value, int)}
    record["device"] = "cuda" if device.is_gpu else "cpu"
    record["trusted_hu"] = None if inputs.trusted_hu == ALL_HU else list(inputs.trusted_hu)
    return Execution(record, columns, tuple(notes), digests, signature, _focus(plan, rows))


def _focus(plan: Plan, lesion_rows: list[Row]) -> tuple[int, ...]:
    """The voxel that the report's three planes pass through: the middle of the largest lesion, or else of the masks."""
    if not lesion_rows:
        return tuple((side.start + side.stop) // 2 for side in plan.box)
    centre = plan.target.index([lesion_rows[0][f"centre_{axis}_mm"] for axis in "lps"])[0]
    return tuple(np.rint(centre).astype(int).tolist())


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
