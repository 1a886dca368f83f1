"""The 3-D page of a plan: the anatomy, each surface coloured by its distance to tumour, and the cutting path."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...storage.formats.meshes import Mesh, Surface
from ...storage.formats.scenes import Legend, Line, to_scene
from ..liver.review.meshes import surfaces_of
from .anatomy import Anatomy, nearest_mm
from .assessment import Resection
from .bezier import NODES
from .edits import POINTS
from .plan import Plan
from .sequence.cells import Step

_MARGINS_SHOWN = 5
_GREY = (170, 170, 170)


def scene(plan: Plan, anatomy: Anatomy, resections: Mapping[str, Resection], steps: Sequence[Step]) -> bytes:
    legend = Legend("Distance to tumour, mm", 0, _MARGINS_SHOWN * plan.rules.margin_mm)
    surfaces = surfaces_of({"liver": anatomy.organ, "tumor": anatomy.tumour, **anatomy.vessels}, anatomy.grid)
    for name, resection in resections.items():
        mesh = cut_mesh(resection)
        values = np.minimum(nearest_mm(anatomy.outline_tree, mesh.vertices, legend.high, 0.01), legend.high)
        surfaces.append(Surface(f"surface: {name}", mesh, _GREY, values=values, is_shown=name == plan.selected))
    selected = resections[plan.selected]
    patch, along = selected.patch, np.linspace(-1, 1, 40)
    grid = _strands(patch.sample(NODES, along).points, patch.sample(along, NODES).points.swapaxes(0, 1))
    net = _strands(patch.control_points, patch.control_points.swapaxes(0, 1))
    path = np.array([[step[f"{axis}_mm"] for axis in "lps"] for step in steps], float).reshape(-1, 3)
    lines = [
        Line("grid", grid, _GREY, not steps),
        Line("control points", net, _GREY, False),
        Line("cutting path", path),
    ]
    tags = list(zip(POINTS, patch.sample(NODES, NODES).points.reshape(-1, 3).tolist(), strict=True))
    figures = f"margin {selected.figures['margin_mm']:.2f} mm, remnant {selected.figures['remnant_ml']:.0f} mL"
    verdict = f"Not admissible: {'; '.join(selected.flaws)}" if selected.flaws else "Admissible"
    caption = f"{plan.selected.capitalize()} surface: {figures}. {verdict}."
    return to_scene(surfaces, lines, legend, [] if steps else tags, caption)


def _strands(rows: Array, columns: Array) -> Array:
    """Join four rows and four columns of points into one polyline, with a break after each."""
    return np.hstack([np.vstack([rows, columns]), np.full((8, 1, 3), np.nan)]).reshape(-1, 3)


def cut_mesh(resection: Resection) -> Mesh:
    """A mesh of the part of a surface that is cut, or of all of it if nothing is cut."""
    cut = resection.cut
    numbers = np.arange(cut.is_cut.size).reshape(cut.is_cut.shape)
    a, b, c, d = numbers[:-1, :-1], numbers[1:, :-1], numbers[1:, 1:], numbers[:-1, 1:]
    faces: Array = np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)
    faces = faces[cut.is_cut.ravel()[faces].any(axis=1)] if cut.is_cut.any() else faces
    used, faces = np.unique(faces, return_inverse=True)
    return Mesh(cut.samples.points.reshape(-1, 3)[used], faces.reshape(-1, 3))
