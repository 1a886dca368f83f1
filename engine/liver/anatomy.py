"""A liver case's structures as they are shown, in slices and in three dimensions."""

from collections.abc import Mapping

from ...kernels.backend.vocabulary import Array
from ...storage.formats.meshes import Surface
from ...storage.grid import Grid
from ..volumes.meshes import mesh_of

LINKS = "links"
"""The voxels that bridging added, to any vessel."""
COLOURS = {
    "liver": (214, 146, 112),
    "tumor": (255, 224, 40),
    "portal": (232, 96, 208),
    "hepatic": (64, 156, 255),
    "vessel": (56, 208, 200),
    LINKS: (255, 255, 255),
}
LIVER_CELL_MM = 1.5
_LIVER_OPACITY = 0.2


def surfaces_of(masks: Mapping[str, Array], grid: Grid) -> list[Surface]:
    """A surface for each boolean mask that is not empty and has a colour. The liver is seen through."""
    surfaces = []
    for name in (name for name in COLOURS if name in masks):
        cell_mm, opacity = (LIVER_CELL_MM, _LIVER_OPACITY) if name == "liver" else (0, 1)
        surfaces.append(Surface(name, mesh_of(masks[name], grid, cell_mm), COLOURS[name], opacity))
    return [surface for surface in surfaces if len(surface.mesh.faces)]
