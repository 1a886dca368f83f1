"""What the workspace draws of a case: the masks in one plane, and their meshes."""

from collections.abc import Collection

import numpy as np

from ...kernels.masks.bits import Bits
from ...storage.errors import UsageError
from ...storage.formats.meshes import Surface
from ...storage.grid import Array, Box, Grid, intersection, relative, shape_of, whole
from ..liver.review.meshes import LINKS
from ..volumes.meshes import count_faces, mesh_of
from .draft import Edited, Step
from .opened import OpenCase

ACTIVE, TO_ADD, TO_ERASE, RESECTED = 2**15, 2**14, 2**13, 2**12
"""The flags of an overlay. Its lower bits hold the number of the topmost structure, from 1."""
_MOST_FACES, _MOST_CLEAR_FACES = 150_000, 25_000
"""A solid or a translucent structure with more voxel faces is meshed coarsely, so that the scene turns smoothly."""
_LARGE_ML, _LARGE_OPACITY = 700, 0.22


def plane(grid: Grid, axis: int, index: int) -> Box:
    if not (0 <= axis < 3 and 0 <= index < grid.shape[axis]):
        raise UsageError(f"There is no slice {index} along axis {axis} of a scan of the shape {grid.shape}.")
    return tuple(slice(index, index + 1) if n == axis else side for n, side in enumerate(whole(grid.shape)))


def overlay(
    now: Edited,
    box: Box,
    hidden: Collection[int],
    active: int,
    candidate: Step | None,
    resected: tuple[Box, Bits] | None,
) -> Array:
    """The masks in `box` as one array of numbers and flags. `hidden` and `active` are numbers of structures."""
    out, tables = np.zeros(shape_of(box), np.uint16), dict[str, Array]()
    shown = {n: structure for n, structure in enumerate(now.case.structures[: RESECTED - 1], 1) if n not in hidden}
    for number, structure in shown.items():
        tables.setdefault(structure.layers[0], np.zeros(2**16, np.uint16))[structure.value] = number
    for layer, table in tables.items():
        np.maximum(out, table.take(now.layer(layer, box)), out=out)
    if structure := shown.get(active):
        out[now.layer(structure.layers[-1], box) == structure.value] |= ACTIVE
    for change in candidate.changes if candidate else ():
        if part := change.within(box):
            place, where, value = part
            flag = TO_ADD if isinstance(value, int) and value else TO_ERASE
            out[place][where] = out[place][where] & ~np.uint16(TO_ADD | TO_ERASE) | flag
    if resected and (shared := intersection(resected[0], box)):
        out[relative(box, shared)][resected[1].crop(relative(resected[0], shared)).unpack()] |= RESECTED
    return out


def surfaces(case: OpenCase) -> list[Surface]:
    """A mesh of each saved structure that is not empty, named by its number. Large organs are translucent."""
    found, grid = [], case.grid
    for number, structure in enumerate(case.structures, 1):
        bits = Bits.of(case.layer(structure.layers[-1], whole(grid.shape)) == structure.value)
        if box := bits.box(margin=1):
            mask, size_ml = bits.crop(box).unpack(), bits.count() * grid.voxel_ml
            opacity = _LARGE_OPACITY if size_ml > _LARGE_ML or structure.name == "liver" else 1
            excess = count_faces(mask) / (_MOST_FACES if opacity == 1 else _MOST_CLEAR_FACES)
            cell_mm = float(np.cbrt(grid.voxel_ml * 1000) * np.sqrt(excess)) if excess > 1 else 0
            mesh = mesh_of(mask, grid.crop(box), 0 if structure.name == LINKS else cell_mm)
            found.append(Surface(str(number), mesh, structure.colour, opacity))
    return found
