"""A plan in three dimensions: the anatomy, every surface by its distance from the tumour, and the cutting path."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...kernels.teams import Array
from ...storage.decisions import POINTS
from ...storage.meshes import Mesh, Surface
from ...storage.scenes import Legend, Line, to_scene
from ..liver.anatomy import surfaces_of
from .anatomy import Anatomy
from .assessing import Resection
from .plan import Plan

_MARGINS_SHOWN = 5
_GREY = (170, 170, 170)


def scene(
    plan: Plan, anatomy: Anatomy, resections: Mapping[str, Resection], steps: Sequence[Mapping[str, Any]]
) -> bytes:
    legend = Legend("Distance to tumour, mm", 0, _MARGINS_SHOWN * plan.rules.margin_mm)
    surfaces = surfaces_of({"liver": anatomy.organ, "tumor": anatomy.tumour, **anatomy.vessels}, anatomy.grid)
    for name, resection in resections.items():
        mesh = cut_mesh(resection)
        apart: Any = anatomy.outline_tree.query(mesh.vertices, eps=0.01, distance_upper_bound=legend.high)[0]
        values = np.minimum(apart, legend.high)
        surfaces.append(Surface(f"surface: {name}", mesh, _GREY, values=values, is_shown=name == plan.selected))
    selected = resections[plan.selected]
    net, gaps = selected.patch.control_points, np.full((8, 1, 3), np.nan)
    strands = np.hstack([np.vstack([net, net.swapaxes(0, 1)]), gaps]).reshape(-1, 3)
    path = np.array([[step[f"{axis}_mm"] for axis in "lps"] for step in steps], float).reshape(-1, 3)
    lines = [Line("control points", strands, _GREY, is_shown=not steps), Line("cutting path", path)]
    tags = list(zip(POINTS, net.reshape(-1, 3).tolist(), strict=True))
    figures = f"margin {selected.figures['margin_mm']:.2f} mm, remnant {selected.figures['remnant_ml']:.0f} mL"
    verdict = f"Not admissible: {'; '.join(selected.flaws)}" if selected.flaws else "Admissible"
    caption = f"{plan.selected.capitalize()} surface: {figures}. {verdict}."
    return to_scene(surfaces, lines, legend, [] if steps else tags, caption)


def cut_mesh(resection: Resection) -> Mesh:
    """The part of a surface that is cut, or all of it if none is."""
    cut = resection.cut
    numbers = np.arange(cut.is_cut.size).reshape(cut.is_cut.shape)
    a, b, c, d = numbers[:-1, :-1], numbers[1:, :-1], numbers[1:, 1:], numbers[:-1, 1:]
    faces: Array = np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)
    faces = faces[cut.is_cut.ravel()[faces].any(axis=1)] if cut.is_cut.any() else faces
    used, faces = np.unique(faces, return_inverse=True)
    return Mesh(cut.samples.points.reshape(-1, 3)[used], faces.reshape(-1, 3))
