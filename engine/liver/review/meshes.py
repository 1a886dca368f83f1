"""The colours and 3-D meshes of a liver case's structures."""

from collections.abc import Mapping

from ....kernels.backend.vocabulary import Array
from ....storage.formats.meshes import Surface
from ....storage.grid import Grid
from ...volumes.meshes import mesh_of

LINKS = "links"
"""The name under which the voxels added by bridging are shown, for all vessels together."""
COLOURS = {
    "liver": (214, 146, 112),
    "tumor": (255, 224, 40),
    "portal": (232, 96, 208),
    "hepatic": (64, 156, 255),
    "vessel": (56, 208, 200),
    LINKS: (255, 255, 255),
}
LIVER_CELL_MM = 1.5
"""The liver is meshed at about this resolution, which keeps its files small."""
_LIVER_OPACITY = 0.2


def surfaces_of(masks: Mapping[str, Array], grid: Grid) -> list[Surface]:
    """Mesh each boolean mask that is not empty and has a colour. The liver is translucent."""
    surfaces = []
    for name in (name for name in COLOURS if name in masks):
        cell_mm, opacity = (LIVER_CELL_MM, _LIVER_OPACITY) if name == "liver" else (0, 1)
        surfaces.append(Surface(name, mesh_of(masks[name], grid, cell_mm), COLOURS[name], opacity))
    return [surface for surface in surfaces if len(surface.mesh.faces)]
