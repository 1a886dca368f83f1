"""Triangle meshes, and writing them as STL and glTF."""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..grid import Array

Colour = Sequence[int]
"""Red, green and blue in sRGB, from 0 to 255."""

STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])
LPS_TO_GLTF = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]]) / 1000
"""glTF is in metres, with +Y up and the front facing +Z."""

_BLOCK = 8192
_FLOAT, _UNSIGNED_INT, _VERTICES, _INDICES = 5126, 5125, 34962, 34963


@dataclass(frozen=True)
class Mesh:
    vertices: Array
    """LPS millimetres, one a row."""
    faces: Array
    """Three vertex numbers a row, anticlockwise as seen from outside."""

    @cached_property
    def volume_ml(self) -> float:
        """The volume that the mesh encloses, if it is closed."""
        points = np.ascontiguousarray((self.vertices - self.vertices[:1]).T, np.float32)
        a, b, c = (points.take(corner, axis=1) for corner in self.faces.T)
        return float((a * _cross(b - a, c - a)).sum(dtype=float)) / 6000


@dataclass(frozen=True)
class Surface:
    """A mesh with its name and appearance."""

    name: str
    mesh: Mesh
    colour: Colour = (200, 200, 200)
    opacity: float = 1.0
    values: Array | None = None
    """One for each vertex. A scene colours them by its legend, and uses `colour` where they are NaN."""
    is_shown: bool = True
    """Whether a scene shows it at first."""


def to_stl(mesh: Mesh) -> bytes:
    """Binary STL. The header names the coordinate system, as 3D Slicer expects."""
    vertices = np.ascontiguousarray(mesh.vertices, np.float32)
    parts = [b"ctprep SPACE=LPS millimetres".ljust(80), struct.pack("<I", len(mesh.faces))]
    for faces in np.split(mesh.faces, range(_BLOCK, len(mesh.faces), _BLOCK)):
        triangles = np.zeros(len(faces), STL_TRIANGLE)
        triangles["corners"] = corners = vertices.take(faces, axis=0)
        a, b, c = np.ascontiguousarray(corners.transpose(1, 2, 0))
        normals = _cross(b - a, c - a)
        triangles["normal"] = (normals / np.maximum(np.sqrt((normals * normals).sum(axis=0)), 1e-30)).T
        parts.append(triangles.tobytes())
    return b"".join(parts)


def _cross(a: Array, b: Array) -> Array:
    """The cross product of vectors in columns. `numpy.cross` is several times slower."""
    return np.stack([a[n - 2] * b[n - 1] - a[n - 1] * b[n - 2] for n in range(3)])


def to_glb(surfaces: Sequence[Surface]) -> bytes:
    """Binary glTF 2.0. Vertices stay in LPS millimetres; the root node turns them into glTF's own space."""
    matrix = np.eye(4)
    matrix[:3, :3] = LPS_TO_GLTF
    root = {"name": "LPS millimetres", "matrix": matrix.T.ravel().tolist()}
    lists: dict[str, list[object]] = {
        "nodes": [root],
        "meshes": [],
        "materials": [],
        "accessors": [],
        "bufferViews": [],
    }
    data = bytearray()

    def add(array: Array, target: int, **accessor: object) -> int:
        lists["bufferViews"].append(
            {"buffer": 0, "byteOffset": len(data), "byteLength": array.nbytes, "target": target}
        )
        lists["accessors"].append({"bufferView": len(lists["accessors"]), "count": len(array), **accessor})
        data.extend(np.ascontiguousarray(array).data)
        return len(lists["accessors"]) - 1

    for n, surface in enumerate(surface for surface in surfaces if len(surface.mesh.faces)):
        vertices = surface.mesh.vertices.astype("<f4")
        bounds = dict(zip(("min", "max"), bounds_of(vertices).tolist(), strict=True))
        position = add(vertices, _VERTICES, componentType=_FLOAT, type="VEC3", **bounds)
        indices = add(surface.mesh.faces.astype("<u4").ravel(), _INDICES, componentType=_UNSIGNED_INT, type="SCALAR")
        primitive = {"attributes": {"POSITION": position}, "indices": indices, "material": n}
        lists["meshes"].append({"name": surface.name, "primitives": [primitive]})
        lists["materials"].append(_material(surface))
        lists["nodes"].append({"name": surface.name, "mesh": n})
        root.setdefault("children", []).append(n + 1)
    document = {"asset": {"version": "2.0", "generator": "ctprep"}, "scene": 0, "scenes": [{"nodes": [0]}]}
    document |= {key: value for key, value in lists.items() if value}
    text = json.dumps(document | ({"buffers": [{"byteLength": len(data)}]} if data else {})).encode()
    chunks = [(b"JSON", text + b" " * (-len(text) % 4)), *([(b"BIN\0", data)] if data else [])]
    parts = [part for kind, chunk in chunks for part in (struct.pack("<I4s", len(chunk), kind), chunk)]
    return b"".join([struct.pack("<4sII", b"glTF", 2, 12 + sum(map(len, parts))), *parts])


def bounds_of(points: Array) -> Array:
    """The lowest and highest corner of the points' bounding box. By column is much faster than along an axis."""
    return np.array([[column.min(), column.max()] for column in points.T]).T


def _material(surface: Surface) -> dict[str, object]:
    linear = [round((part / 255) ** 2.2, 4) for part in surface.colour[:3]]
    shading = {"baseColorFactor": [*linear, surface.opacity], "metallicFactor": 0, "roughnessFactor": 0.6}
    mode = "BLEND" if surface.opacity < 1 else "OPAQUE"
    return {"name": surface.name, "pbrMetallicRoughness": shading, "alphaMode": mode, "doubleSided": True}
