"""An interactive 3-D scene, as one web page that needs no network."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.resources import files

import numpy as np
from isal import isal_zlib

from ..grid import Array
from .meshes import Colour, Surface, bounds_of
from .pages import embedded

SCENE_FILE = "scene.html"
"""The name under which a case stores its scene."""
_STEPS = 2**16 - 1


@dataclass(frozen=True)
class Line:
    """A path, drawn in front of every surface, with a dot at its start."""

    name: str
    points: Array
    """LPS millimetres, one a row. A row of NaN breaks the line."""
    colour: Colour = (255, 255, 255)
    is_shown: bool = True
    values: Array | None = None
    """One for each point. The line is then coloured by them, from dark to bright, in place of `colour`."""
    title: str = ""
    """What the values are."""


@dataclass(frozen=True)
class Legend:
    """The colours of the values of surfaces: red at `low` and below, through yellow, to blue at `high` and above."""

    title: str
    low: float
    high: float


Tag = tuple[str, Sequence[float]]
"""A text at a point in LPS."""


@dataclass(frozen=True)
class Variant:
    """One of several sets of things to show, of which the viewer picks one. The address `scene.html#name` picks too."""

    name: str
    caption: str
    is_alert: bool = False
    surfaces: Sequence[Surface] = ()
    lines: Sequence[Line] = ()
    tags: Mapping[str, Sequence[Tag]] = field(default_factory=dict)
    """By the name of their switch."""


def to_scene(
    surfaces: Sequence[Surface],
    lines: Sequence[Line] = (),
    legend: Legend | None = None,
    tags: Sequence[Tag] = (),
    caption: str = "",
    variants: Sequence[Variant] = (),
    first: str = "",
) -> bytes:
    """The HTML page, which starts with the variant named `first`.

    Surfaces, lines and tags with the same name share one switch. No text is interpreted as HTML.
    """
    sets = [Variant("", caption, False, surfaces, lines, {"numbers": tags}), *variants]
    for surface in (surface for own in sets for surface in own.surfaces):
        if surface.values is not None and (legend is None or surface.values.shape != (len(surface.mesh.vertices),)):
            raise ValueError(f"the values of {surface.name!r} need a legend, and one value for each vertex")
    scene = {
        "surfaces": [_surface(s) | {"variant": own.name} for own in sets for s in own.surfaces if len(s.mesh.faces)],
        "lines": [_line(line) | {"variant": own.name} for own in sets for line in own.lines if len(line.points)],
        "legend": legend and asdict(legend),
        "tags": [
            {"name": name, "text": text, "point": list(map(float, point)), "variant": own.name}
            for own in sets
            for name, listed in own.tags.items()
            for text, point in listed
        ],
        "caption": caption,
        "variants": [{"name": own.name, "caption": own.caption, "alert": own.is_alert} for own in variants],
        "first": first,
    }
    page, script = (files(__package__ or "").joinpath(name).read_text("utf-8") for name in ("scene.html", "scene.js"))
    data = f'<script type="application/json" id="scene">{embedded(scene)}</script>\n<script>{script}</script>'
    return page.replace("<!-- data -->", data).encode()


def _line(line: Line) -> dict[str, object]:
    values = None if line.values is None else _packed(np.asarray(line.values, "<f4"))
    return _look(line) | {"points": _packed(line.points.astype("<f4")), "values": values, "title": line.title}


def _look(item: Surface | Line) -> dict[str, object]:
    return {"name": item.name, "colour": list(map(int, item.colour[:3])), "shown": bool(item.is_shown)}


def _surface(surface: Surface) -> dict[str, object]:
    """A surface as the page's script reads it.

    Positions are 16-bit fractions of the mesh's bounding box. They and the faces are stored as differences, which
    compress well.
    """
    low, high = bounds_of(surface.mesh.vertices).astype(float)
    scale = np.maximum(high - low, 1e-6) / _STEPS
    steps = np.rint((surface.mesh.vertices - low) / scale).astype("<u2")
    return _look(surface) | {
        "opacity": float(surface.opacity),
        "low": low.tolist(),
        "scale": scale.tolist(),
        "vertices": _packed(_differences(steps)),
        "faces": _packed(_differences(surface.mesh.faces.astype("<u4"))),
        "values": None if surface.values is None else _packed(np.asarray(surface.values, "<f4")),
    }


def _differences(rows: Array) -> Array:
    return np.diff(rows, axis=0, prepend=np.zeros_like(rows[:1]))


def _packed(array: Array) -> str:
    return base64.b64encode(isal_zlib.compress(array.tobytes(), 1)).decode()
