"""Smoothed meshes of masks, in world coordinates."""

import numpy as np

from ...kernels import resample_labels, surface_mesh
from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.bits import Bits
from ...storage.formats.meshes import Mesh
from ...storage.grid import Grid

VOLUME_TOLERANCE = 0.025
MOST_FACES = 2 * 10**6
"""A mask with more voxel faces than this is noise, and is not meshed. Its STL would take 200 MB."""
BYTES_PER_FACE = 300


def count_faces(mask: Array) -> int:
    """About how many voxel faces bound a mask."""
    words = to_host(Bits.of(mask).words)
    changes = (words[1:] ^ words[:-1], words[:, 1:] ^ words[:, :-1], words ^ words << np.uint64(1))
    return sum(int(np.bitwise_count(change).sum()) for change in changes)


def mesh_of(mask: Array, grid: Grid, coarsest_mm: float = 0) -> Mesh:
    """Mesh a boolean mask on either device. The mesh encloses the mask's volume to within `VOLUME_TOLERANCE`.

    A mask finer than `coarsest_mm` is first resampled to about that size, which suits an organ. If that changes the
    volume too much, the mask's own voxels are used. If smoothing does too, as for specks, the mesh is left unsmoothed.
    """
    bits = Bits.of(mask)
    if (box := bits.box(margin=1)) is None:
        return Mesh(np.zeros((0, 3), np.float32), np.zeros((0, 3), np.int32))
    mask, grid, volume_ml = bits.crop(box).unpack(), grid.crop(box), bits.count() * grid.voxel_ml
    coarse = tuple(
        np.minimum(np.ceil(grid.spacing * grid.shape / max(coarsest_mm, 1e-9)), grid.shape).astype(int).tolist()
    )
    for shape in dict.fromkeys([coarse, grid.shape]):
        voxels = mask if shape == grid.shape else resample_labels(mask.view(np.uint8), shape).view(bool)
        mesh = _placed(*surface_mesh(voxels), shape, grid)
        if abs(mesh.volume_ml - volume_ml) <= VOLUME_TOLERANCE * volume_ml:
            return mesh
    return _placed(*surface_mesh(mask, smooth=False), grid.shape, grid)


def _placed(indices: Array, faces: Array, shape: tuple[int, ...], grid: Grid) -> Mesh:
    """A mesh in LPS, from vertices that are indices into an array of `shape` that spans `grid`."""
    scale, faces = np.divide(grid.shape, shape), to_host(faces)
    steps, origin = (grid.steps * scale).astype(np.float32), grid.world((scale - 1) / 2)[0].tolist()
    z, y, x = np.ascontiguousarray(to_host(indices).T)
    vertices = np.stack([a * z + b * y + c * x + start for (a, b, c), start in zip(steps, origin, strict=True)], axis=1)
    return Mesh(vertices, faces if np.linalg.det(grid.steps) > 0 else faces[:, ::-1].copy())
