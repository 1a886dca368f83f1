"""Read a case's pictures and meshes back, and check them against its stored masks and its scan."""

import io
import json
import struct
from collections.abc import Mapping
from functools import partial

import numpy as np
from PIL import Image
from scipy.spatial.distance import cdist

from ....storage.files import Digests
from ....storage.formats.meshes import STL_TRIANGLE
from ....storage.formats.scenes import SCENE_FILE
from ....storage.grid import Array, Grid, corner, shape_of
from ....storage.zarr.store import Store
from ...volumes.reference import read_back_file, require
from ..inputs import Inputs
from ..measurements import Row
from ..plan import Plan
from ..structures import mended
from .files import GLTF_FILE, MOST_LESION_PICTURES, KeySlice, MeshFile, lesion_axes
from .key_slices import WINDOW_HU
from .meshes import COLOURS, LINKS, LIVER_CELL_MM
from .pictures import AXES, CONTOUR_PIXELS, GREYS, INKS, LEGEND_HEIGHT, field_of_view, picture_shape

_VOLUME_TOLERANCE = 0.03
_VERTICES, _PIXELS = 48, 256
_LETTERED = 0.15
"""The share of a square picture that its letters and numbers may cover."""
_INSET_SHARE, _AXIS_PIXELS = 0.07, 2


def verify_review(
    plan: Plan,
    inputs: Inputs,
    masks: Mapping[str, Array],
    slices: list[KeySlice],
    meshes: list[MeshFile],
    lesions: list[Row],
    store: Store,
    digests: Digests,
    rng: np.random.Generator,
) -> None:
    read = partial(read_back_file, store, digests=digests)
    grid, meshed = plan.target.crop(plan.box), {name: masks[name] for name in plan.meshed}
    for name in (name for name in plan.bridged if name in meshed):
        meshed[LINKS] = meshed.get(LINKS, False) | (masks[mended(name)] ^ masks[name])
    counts = {name: count for name, mask in meshed.items() if (count := int(np.count_nonzero(mask)))}
    require([row["mask"] for row in meshes] == list(counts), "a mask has no mesh")
    require(slices or not counts, "there are no key slices")
    if counts:
        read(SCENE_FILE)
        gltf = _gltf_meshes(read(GLTF_FILE))
        for row in meshes:
            name, corners = row["mask"], np.frombuffer(read(row["file"]), STL_TRIANGLE, offset=84)["corners"]
            _mesh(name, corners, meshed[name], counts[name], grid, rng)
            (vertices, faces), some = gltf[name], rng.integers(len(corners), size=_VERTICES)
            is_same = len(faces) == len(corners) and (vertices[faces[some]] == corners[some]).all()
            require(is_same, f"the glTF and the STL of {name} differ")
    for row in slices:
        _picture(row["file"], read(row["file"]), row["slice"], None, plan, inputs, masks, rng)
    for row in lesions[:MOST_LESION_PICTURES]:
        require("picture" in row, f"lesion {row['lesion']} has no picture")
        axes = lesion_axes(row, plan.target)
        _picture(row["picture"], read(row["picture"]), row["widest_slice"], axes, plan, inputs, masks, rng)


def _gltf_meshes(content: bytes) -> dict[str, tuple[Array, Array]]:
    (length,) = struct.unpack_from("<I", content, 12)
    document = json.loads(content[20 : 20 + length])

    def rows(accessor: int, dtype: str) -> Array:
        view = document["bufferViews"][document["accessors"][accessor]["bufferView"]]
        return np.frombuffer(content, dtype, view["byteLength"] // 4, 28 + length + view["byteOffset"]).reshape(-1, 3)

    parts = {mesh["name"]: mesh["primitives"][0] for mesh in document["meshes"]}
    return {name: (rows(p["attributes"]["POSITION"], "<f4"), rows(p["indices"], "<u4")) for name, p in parts.items()}


def _mesh(name: str, corners: Array, mask: Array, voxels: int, grid: Grid, rng: np.random.Generator) -> None:
    """A mesh encloses its mask's volume, and sampled vertices lie at the mask's boundary.

    The volume is summed from the columns under the triangles, so it is wrong if they leave a hole or face inwards.
    """
    x, y, z = ([corners[:, n, axis] for n in range(3)] for axis in range(3))
    shadows = (x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0])
    volume_ml = (shadows * (z[0] + (z[1] + (z[2] - 3 * z[0][0])))).sum(dtype=float) / 6000
    require(
        abs(volume_ml / (voxels * grid.voxel_ml) - 1) <= _VOLUME_TOLERANCE, f"the mesh of {name} has another volume"
    )
    reach = 1.5 * np.maximum(LIVER_CELL_MM / grid.spacing, 1) + 1 if name == "liver" else 1.45
    for index in grid.index(corners[rng.integers(len(corners), size=_VERTICES), 0]):
        low, high = np.ceil(index - reach).astype(int), np.floor(index + reach).astype(int) + 1
        inside = np.count_nonzero(mask[tuple(map(slice, np.maximum(low, 0), np.maximum(high, 0)))])
        require(0 < inside < np.prod(high - low), f"the mesh of {name} leaves its mask's boundary")


def _picture(
    subject: str,
    png: bytes,
    index: int,
    axes: Array | None,
    plan: Plan,
    inputs: Inputs,
    masks: Mapping[str, Array],
    rng: np.random.Generator,
) -> None:
    """Sampled contour pixels lie beside their masks, and sampled greys lie between those of the nearest voxels."""
    size = np.array(picture_shape(plan.target, field := field_of_view(plan.target, axes)))
    pixels = np.asarray(Image.open(io.BytesIO(png)))[:-LEGEND_HEIGHT, : size[1]]
    scale = shape_of(field) / size
    if axes is not None:
        drawn, ends = np.argwhere(pixels == INKS[AXES]), (axes - corner(field) + 0.5) / scale - 0.5
        is_reached = len(drawn) and (cdist(ends, drawn).min(axis=1) <= _AXIS_PIXELS).all()
        require(is_reached, f"the axes in {subject} do not reach their ends")

    def around(where: Array, reach: Array) -> tuple[Array, Array]:
        """For some of the pixels: their values, and the indices of the voxels near each."""
        at = np.flatnonzero(where)
        at = np.transpose(np.unravel_index(at[rng.integers(len(at), size=_PIXELS)], where.shape))
        steps = np.mgrid[tuple(slice(-n, n + 1) for n in np.ceil(reach).astype(int))].reshape(2, -1).T
        near = np.clip(((at + 0.5) * scale).astype(int)[:, None] + steps, 0, np.array(shape_of(field)) - 1)
        return pixels[tuple(at.T)], near + corner(field)

    for name in COLOURS:
        if (contour := pixels == INKS[name]).any():
            plane = np.zeros(plan.target.shape[1:], bool)
            plane[plan.box[1:]] = masks[name][index - plan.box[0].start]
            near = around(contour, CONTOUR_PIXELS * scale + 0.01)[1]
            require(plane[near[..., 0], near[..., 1]].any(axis=1).all(), f"a contour of {subject} is off its mask")
    if inputs.image is not None and (pixels < GREYS).any():
        found, near = around(pixels < GREYS, scale)
        world = plan.target.world(np.insert(near.reshape(-1, 2), 0, index, axis=1))
        hu = inputs.image[tuple(np.rint(inputs.grid.index(world)).astype(int).T)].reshape(_PIXELS, -1)
        grey = np.interp(hu, WINDOW_HU, (0, GREYS - 1))
        is_off = (found < grey.min(axis=1) - 2) | (found > grey.max(axis=1) + 2)
        covered = _LETTERED * max(size) / min(size) + _INSET_SHARE * (axes is not None)
        require(is_off.mean() <= covered, f"{subject} does not show its slice")
