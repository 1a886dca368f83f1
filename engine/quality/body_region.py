"""Which parts of the body a scan shows, from a coarse sample of its axial slices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...storage.errors import CaseError, Doubt
from ...storage.grid import Array
from ...storage.volume import Volume
from ..volumes.sample import lattice

TASK_REGIONS = {"abdomen": "abdomen", "lung": "chest", "mediastinum": "chest"}

_PLANES = 20
_PIXEL_MM = 6.0
_NARROWEST_FIELD_MM = 120
"""A smaller field is a crop or a small animal."""
_GAS_HU, _BONE_HU = -400, 200
_LEAST_BODY_MM2 = 2000
_LUNG_FILLED = 0.3
"""With this share of lung, a plane is above the abdomen."""
_TRUNK_MM = 220
"""Wider than any head."""
_FACE_MM = 150
"""How far the face and neck reach from the brain."""
_ENOUGH = 1 / 3
"""A region counts if it takes this share of the scan's length, or is as long as this share of the body's width."""


@dataclass(frozen=True)
class Regions:
    shown: tuple[str, ...] = ()
    """Of head, chest, abdomen (with the pelvis) and legs."""
    has_room: bool = True
    """Whether enough of the scan is unrecognised to hold another region."""
    is_life_size: bool = False
    """Whether it is wide enough to judge, and has bones."""
    is_empty_couch: bool = False


def find_regions(volume: Volume) -> Regions:
    """Sort a few axial planes by what they hold: a brain within a skull, lungs, a trunk without lungs, or two legs."""
    planes, (apart_mm, *pixel_mm) = _axial_planes(volume)
    if (field_mm := min(np.multiply(planes.shape[1:], pixel_mm))) < _NARROWEST_FIELD_MM:
        return Regions()
    tissue, bone = planes > _GAS_HU, planes > _BONE_HU
    solid = _eroded(tissue)  # without the couch and the head rest
    if not (solid.any() and bone.any()):
        is_couch = field_mm > 2 * _NARROWEST_FIELD_MM and max(pixel_mm) < 1.5 * _PIXEL_MM and _count(tissue).all()
        return Regions(is_empty_couch=bool(is_couch and not solid.any()))
    if np.count_nonzero(solid & (planes > -200) & (planes < 80)) < 0.25 * np.count_nonzero(solid):
        return Regions(is_life_size=True)  # a phantom or a specimen
    gas = _eroded(~tissue) & _between(solid, 1)
    depth = (solid | gas).sum(axis=1, dtype=np.int32)
    area, width_mm = np.maximum(depth.sum(axis=1), 1), np.count_nonzero(depth, axis=1) * pixel_mm[1]
    is_body, gas_share, level = area * np.prod(pixel_mm) > _LEAST_BODY_MM2, _count(gas) / area, np.arange(len(planes))

    has_brain = is_body & _has_brain(planes, bone, area)
    denser_than_air = _count(gas & (planes > -950)) / np.maximum(_count(gas), 1)  # unlike the bowel and the sinuses
    has_lung = is_body & ~has_brain & (gas_share > 0.06) & (denser_than_air > np.where(gas_share > 0.25, 0.15, 0.4))
    near_brain = (np.abs(level[:, None] - level[has_brain]) * apart_mm <= _FACE_MM).any(axis=1)
    has_lung &= ~(near_brain & (gas_share < 0.15))
    head = is_body & near_brain & ~has_lung & (width_mm < 1.25 * width_mm[has_brain].max(initial=0))
    middle = (depth @ np.arange(depth.shape[1]) / area).astype(int)
    legs = is_body & ~near_brain & ~has_lung & (width_mm > _TRUNK_MM) & (depth[level, middle] < 0.4 * depth.max(axis=1))
    legs &= np.cumsum(has_lung) == 0
    rest = is_body & ~head & ~legs
    if has_lung.any():
        chest, abdomen = _around_lungs(gas_share * has_lung, has_brain.any())
    else:
        chest, abdomen = has_lung, (width_mm > _TRUNK_MM) & (gas_share < _LUNG_FILLED) & ~has_brain.any()

    enough = max(_ENOUGH * min(is_body.sum(), width_mm.max() / apart_mm), 1)
    found = {"head": head, "chest": rest & chest, "abdomen": rest & abdomen, "legs": legs}
    shown = tuple(name for name, where in found.items() if where.sum() >= enough or (where & has_brain).sum() > 1)
    unknown = rest & ~chest & ~abdomen & ~near_brain
    return Regions(shown, bool(unknown.sum() >= enough), True)


def _has_brain(planes: Array, bone: Array, area: Array) -> Array:
    """Where bone surrounds much of the body, and what it surrounds has no fat."""
    inside = _between(bone, 1) & _between(bone, 2) & ~bone
    if not (is_ringed := _count(inside) > 0.45 * area).any():
        return is_ringed
    smooth = sum(np.roll(planes, shift, axis) * np.float32(0.25) for shift in (-1, 1) for axis in (1, 2))
    is_soft = ((planes > -20) & (planes < 90)) | ((smooth > -20) & (smooth < 90))  # the second, despite noise
    brain = _count(inside & is_soft)
    return (brain > 0.45 * area) & (brain > 0.8 * _count(inside))


def _around_lungs(lung_share: Array, has_head: bool) -> tuple[Array, Array]:
    """The planes of the chest and of the abdomen. Those that hold the lung bases belong to both."""
    level, fullest = np.arange(len(lung_share)), lung_share.argmax()
    run = np.cumsum(lung_share == 0)
    lowest = level[(lung_share > 0) & (run == run[fullest])].min()
    are_bases = not has_head and lung_share[fullest] < (_LUNG_FILLED if lung_share[-1] else 0.2)
    return level >= lowest, (lung_share < _LUNG_FILLED) & ((level < fullest) | are_bases)


def _axial_planes(volume: Volume) -> tuple[Array, Array]:
    """Planes from the feet up, each with rows from front to back, and their spacing."""
    grid = volume.grid
    axes, flips = grid.axes_along()
    spacing = grid.spacing * [1 if grid.slices is None else np.ptp(grid.slices) / (grid.shape[0] - 1), 1, 1]
    steps = np.maximum(np.rint(_PIXEL_MM / spacing), 1).astype(int)
    steps[axes[0]] = -(-grid.shape[axes[0]] // _PLANES)
    planes = lattice(volume.array, tuple(slice(step // 2, None, step) for step in steps.tolist())).transpose(axes)
    return planes[:: -1 if flips[0] else 1], (steps * spacing)[axes]


def _count(mask: Array) -> Array:
    return np.bitwise_count(np.packbits(mask.reshape(len(mask), -1), axis=1)).sum(axis=1, dtype=int)


def _eroded(mask: Array) -> Array:
    """Within each plane, by one pixel."""
    flat, row = mask.reshape(-1), mask.shape[2]
    out = (flat & np.roll(flat, 1) & np.roll(flat, -1) & np.roll(flat, row) & np.roll(flat, -row)).reshape(mask.shape)
    out[:, [0, -1]] = out[:, :, [0, -1]] = False
    return out


def _between(mask: Array, axis: int) -> Array:
    """Where the mask lies on both sides along an axis."""
    lines = np.ascontiguousarray(np.moveaxis(mask, axis, 0))
    before, after, step = lines.copy(), lines.copy(), 1
    while step < len(lines):
        before[step:] |= before[:-step]
        after[:-step] |= after[step:]
        step *= 2
    return np.moveaxis(before & after, 0, axis)


def check_region(found: Regions, stated: Sequence[str], task: str | None, subject: str) -> list[Doubt]:
    """Refuse a scan that plainly shows another part of the body than the task's. `stated` is what its header says."""
    wanted = TASK_REGIONS.get(task or "")
    if wanted is None or wanted in found.shown:
        return []
    shown = found.shown or tuple(stated)
    cause = f"it shows the {' and '.join(shown)}, and --task {task} is for the {wanted}"
    is_plain = (not found.has_room and tuple(stated) != (wanted,)) if found.shown else shown == ("head",)
    if is_plain:
        remedy = "Remove it from the input or, to keep every scan, give --intensity in place of --task."
        raise CaseError(subject, cause, remedy)
    if shown:
        return [] if wanted in shown else [Doubt(cause.replace("it shows", "it seems to show"))]
    return [Doubt(f"no {wanted} was recognised in it, which --task {task} is for")] * found.is_life_size
