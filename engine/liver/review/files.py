"""Write the files by which a person checks a case: key slices, lesion pictures, meshes and the 3-D scene."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypedDict

import numpy as np

from ....kernels.backend.vocabulary import Array
from ....storage.formats.meshes import to_glb, to_stl
from ....storage.formats.scenes import SCENE_FILE, to_scene
from ....storage.grid import Box, Grid
from ..measurements import Row
from .key_slices import WINDOW_HU, best, scores
from .meshes import surfaces_of
from .pictures import Slice, draw

GLTF_FILE = "meshes.glb"
MOST_LESION_PICTURES = 200
_MOST_TAGS = 20

Attach = Callable[[str, bytes], None]
"""Stores a file with the case, given its name and content."""


class KeySlice(TypedDict):
    """A key slice's entry in the execution record."""

    file: str
    slice: int
    s_mm: float
    score: float


class MeshFile(TypedDict):
    """A mesh's entry in the execution record."""

    file: str
    mask: str
    triangles: int
    volume_ml: float


def attach_slices(
    attach: Attach, planes: Array | None, grid: Grid, box: Box, masks: Mapping[str, Array], lesions: Array
) -> Iterator[KeySlice]:
    """Choose, draw and attach the key slices.

    `masks` and `lesions` (their numbers) fill `box`, on the host. `planes` are the scan's uncropped slices through the
    box, or None without a scan.
    """
    found = scores(masks, lesions.max(axis=(1, 2)) > 0, planes, grid.shape[1] * grid.shape[2])
    for rank, n in enumerate(best(found), 1):
        index, score = box[0].start + n, round(min(float(found[n]), 1), 3)
        level = round(float(grid.world([index, (grid.shape[1] - 1) / 2, (grid.shape[2] - 1) / 2])[0, 2]), 2)
        caption = f"key slice {index},  S {level:.1f} mm,  score {score:.2f},  {_window(planes)}"
        attach(file := f"slice_{rank}.png", draw(_slice(planes, grid, box, masks, lesions, n), caption))
        yield {"file": file, "slice": index, "s_mm": level, "score": score}


def attach_lesions(
    attach: Attach,
    planes: Array | None,
    grid: Grid,
    box: Box,
    masks: Mapping[str, Array],
    lesions: Array,
    rows: list[Row],
) -> None:
    """Attach a close view of each lesion's widest slice with its two axes, and name it in its row as "picture"."""
    for row in rows[:MOST_LESION_PICTURES]:
        shown = _slice(planes, grid, box, masks, lesions, row["widest_slice"] - box[0].start)
        size = f"{row['axial_diameter_mm']:.1f} x {row['short_axis_mm']:.1f} mm"
        caption = f"lesion {row['lesion']}: {size},  slice {row['widest_slice']},  {_window(planes)}"
        row["picture"] = f"lesion_{row['lesion']}.png"
        attach(row["picture"], draw(shown, caption, lesion_axes(row, grid)))


def lesion_axes(row: Row, grid: Grid) -> Array:
    """The ends of a lesion's long axis and then of its short axis, as rows and columns of its slice."""
    return grid.index(row["axial_diameter_ends"] + row["short_axis_ends"])[:, 1:].round(3)


def _window(planes: Array | None) -> str:
    return "no scan" if planes is None else "{} to {} HU".format(*WINDOW_HU)


def _slice(planes: Array | None, grid: Grid, box: Box, masks: Mapping[str, Array], lesions: Array, n: int) -> Slice:
    def plane(part: Array) -> Array:
        whole = np.zeros(grid.shape[1:], part.dtype)
        whole[box[1:]] = part[n]
        return whole

    cut = {name: plane(mask) for name, mask in masks.items()}
    return Slice(None if planes is None else planes[n], cut, plane(lesions), grid)


def attach_meshes(attach: Attach, grid: Grid, masks: Mapping[str, Array], lesion_rows: list[Row]) -> Iterator[MeshFile]:
    """Attach the scene, one glTF of all masks, and an STL of each."""
    if not (surfaces := surfaces_of(masks, grid)):
        return
    tags = [(str(row["lesion"]), [row[f"centre_{axis}_mm"] for axis in "lps"]) for row in lesion_rows[:_MOST_TAGS]]
    sizes = (
        f"{r['lesion']}: {r['axial_diameter_mm']:.1f} mm axial, {r['volume_ml']:,.2f} mL"
        for r in lesion_rows[:_MOST_TAGS]
    )
    title = f"The {_MOST_TAGS} largest lesions" if len(lesion_rows) > _MOST_TAGS else "Lesions"
    attach(SCENE_FILE, to_scene(surfaces, tags=tags, caption="\n".join([title, *sizes]) if tags else ""))
    attach(GLTF_FILE, to_glb(surfaces))
    for surface in surfaces:
        attach(file := f"{surface.name}.stl", to_stl(mesh := surface.mesh))
        yield {"file": file, "mask": surface.name, "triangles": len(mesh.faces), "volume_ml": round(mesh.volume_ml, 6)}
