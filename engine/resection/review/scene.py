"""The 3-D scene of a plan: the anatomy and, for one surface at a time, its cuts and what they remove or disconnect."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ....kernels.backend.vocabulary import Array
from ....kernels.masks.bits import Bits
from ....kernels.masks.surfaces import surface_mesh
from ....storage.formats.meshes import Mesh, Surface
from ....storage.formats.scenes import Legend, Line, Variant, to_scene
from ....storage.grid import Grid, corner
from ...liver.review.meshes import COLOURS, surfaces_of
from ...volumes.meshes import mesh_of
from ..anatomy import nearest_mm, without
from ..assessment import Assessor, Resection
from ..cuts import Cut
from ..edits import POINTS
from ..sequence.cells import Step
from ..supply.layers import NEITHER, NO_INFLOW, NO_OUTFLOW
from ..supply.trees import Tree
from .colours import LOSSES, REMOVED, TRUNK

PATH = "cutting path"
MARGINS_SHOWN = 5
_GREY = (190, 190, 190)
_LIVER_CELL_MM, _LIVER_OPACITY = 2.5, 0.2
_REGION_CELL_MM, _PIECE_OPACITY, _LOSS_OPACITY = 3.0, 0.5, 0.3


def scene(assess: Assessor, resections: Mapping[str, Resection], selected: str, steps: Sequence[Step]) -> bytes:
    anatomy, supply = assess.anatomy, assess.supply
    legend = Legend("Distance to tumour, mm", 0, MARGINS_SHOWN * assess.rules.margin_mm)
    vessels = {tree.kind: _mask_of(tree, slice(None)) for tree in supply.trees} if supply.is_split else anatomy.vessels
    liver = Surface("liver", mesh_of(anatomy.organ, anatomy.grid, _LIVER_CELL_MM), COLOURS["liver"], _LIVER_OPACITY)
    surfaces = [liver, *surfaces_of({"tumor": anatomy.tumour, **vessels}, anatomy.grid)]
    for tree in (tree for tree in supply.trees if tree.trunk.any()):
        trunk = Bits.of(_mask_of(tree, tree.trunk)).dilate(np.array([(0, y, 1) for y in (-1, 0, 1)])).unpack()
        surfaces.append(Surface(tree.trunk_name, mesh_of(trunk, anatomy.grid), TRUNK, 0.6))
    is_net_shown = not steps and len(resections[selected].cuts) == 1
    variants = [
        _variant(assess, name, resection, legend, steps if name == selected else (), is_net_shown)
        for name, resection in resections.items()
    ]
    return to_scene(surfaces, (), legend, (), f"Blood supply {supply.status}.", variants, selected)


def _mask_of(tree: Tree, which: Array | slice) -> Array:
    mask = np.zeros(tree.mask.shape, bool)
    mask[tuple(tree.voxels[which].T)] = True
    return mask


def _variant(
    assess: Assessor, name: str, resection: Resection, legend: Legend, steps: Sequence[Step], is_net_shown: bool
) -> Variant:
    mesh, figures = cut_mesh(resection.cuts), resection.figures
    values = np.minimum(nearest_mm(assess.anatomy.outline_tree, mesh.vertices, legend.high, 0.05), legend.high)
    surfaces = [
        Surface("cut", mesh, _GREY, values=values),
        *regions(resection, assess.anatomy.grid),
    ]
    nets = [patch.control_points for patch in resection.patches]
    strands = np.hstack(
        [np.vstack([*nets, *(net.swapaxes(0, 1) for net in nets)]), np.full((8 * len(nets), 1, 3), np.nan)]
    )
    lines = [Line("control points", strands.reshape(-1, 3), _GREY, is_net_shown)]
    prefixes = [f"{n + 1}:" * (len(nets) > 1) for n in range(len(nets))]
    labels = [prefix + point for prefix in prefixes for point in POINTS]
    tags = {
        "control points": list(zip(labels, np.reshape(nets, (-1, 3)).tolist(), strict=True)),
        "roots": [(f"{tree.kind} root", tree.points[tree.root].tolist()) for tree in assess.supply.trees],
    }
    if steps:
        path = np.array([[step[key] for key in ("l_mm", "p_mm", "s_mm", "minutes")] for step in steps], float)
        is_new = np.array([step["action"] != "travel" for step in steps])
        is_drawn = is_new | np.append(is_new[1:], False)
        path[~is_drawn, :3] = np.nan  # travel would paint a later time over what was cut before
        lines.append(Line(PATH, path[:, :3], values=path[:, 3], title="Simulated time, min"))
    remnant = f"remnant {figures['remnant_ml']:,.0f} mL"
    if (functional := figures["functional_remnant_ml"]) is not None:
        remnant += f", of which {functional:,.0f} mL is functional"
    verdict = f"Not admissible: {'; '.join(resection.flaws)}" if resection.flaws else "Admissible"
    caption = f"{name.capitalize()} surface: margin {figures['margin_mm']:.2f} mm, {remnant}. {verdict}."
    return Variant(name, caption, bool(resection.flaws), surfaces, lines, tags)


def regions(resection: Resection, grid: Grid) -> Iterator[Surface]:
    """Coarse, translucent meshes of what is removed and of what loses its supply."""
    unfed, undrained = (without(resection.remnant, kept) for kept in (resection.perfused, resection.drained))
    losses = {
        NO_INFLOW: without(unfed, undrained),
        NO_OUTFLOW: without(undrained, unfed),
        NEITHER: without(unfed, resection.drained),
    }
    strides = np.maximum(np.rint(_REGION_CELL_MM / grid.spacing), 1).astype(int)
    for (name, colour), bits in [(("removed", REMOVED), resection.piece), *((LOSSES[n], losses[n]) for n in losses)]:
        if box := bits.box():
            cells = bits.crop(box).unpack()[tuple(slice(None, None, stride) for stride in strides)]
            index, faces = surface_mesh(np.ascontiguousarray(cells))
            faces = faces if np.linalg.det(grid.steps) > 0 else faces[:, ::-1]
            mesh = Mesh(grid.world(index * strides + corner(box)), faces)
            yield Surface(name, mesh, colour, _PIECE_OPACITY if bits is resection.piece else _LOSS_OPACITY)


def cut_mesh(cuts: Sequence[Cut]) -> Mesh:
    """A mesh of the part of each patch that is cut, or of all of a patch that cuts nothing."""
    vertices, triangles = [], []
    for cut in cuts:
        numbers = np.arange(cut.is_cut.size).reshape(cut.is_cut.shape)
        a, b, c, d = numbers[:-1, :-1], numbers[1:, :-1], numbers[1:, 1:], numbers[:-1, 1:]
        faces: Array = np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)
        faces = faces[cut.is_cut.ravel()[faces].any(axis=1)] if cut.is_cut.any() else faces
        used, faces = np.unique(faces, return_inverse=True)
        triangles.append(faces.reshape(-1, 3) + sum(map(len, vertices)))
        vertices.append(cut.samples.points.reshape(-1, 3)[used])
    return Mesh(np.vstack(vertices), np.vstack(triangles))
