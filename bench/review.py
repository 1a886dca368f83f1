"""What `liver` makes for review, on a full-size case: key slices, meshes and the scene."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import trimesh
from ctprep.engine.liver.review.files import attach_meshes, attach_slices
from ctprep.engine.liver.review.meshes import surfaces_of
from ctprep.kernels import connected_components
from ctprep.kernels.masks.bits import Bits
from ctprep.storage.grid import ZYX_TO_LPS, Grid
from ctprep.storage.zarr.store import Store
from scipy import ndimage
from skimage.measure import marching_cubes

from . import data, liver
from .cohort import CTPREP
from .measure import call, command, figure, row

SLICES_SECONDS, MESHES_SECONDS, VOLUME_SHARE = 0.3, 1.5, 0.03


def with_libraries(masks, spacing, folder):
    """Cropped marching cubes and ten passes of Taubin's filter, saved as STL and glTF. It makes no scene."""
    scene = trimesh.Scene()
    for name, mask in masks.items():
        (box,) = ndimage.find_objects(mask.view(np.uint8))
        mesh = trimesh.Trimesh(*marching_cubes(np.pad(mask[box], 1), 0.5, spacing=spacing)[:2], process=False)
        trimesh.smoothing.filter_taubin(mesh).export(folder / f"{name}.stl")
        scene.add_geometry(mesh)
    scene.export(folder / "meshes.glb")


def against(target, seconds):
    return f"(target {target} s{' missed' * (seconds > target)})"


def once_loaded(copies, folder):
    masks, spacing = liver.case(10)
    scan = data.read(data.case("liver")[0])
    scan = np.tile(scan[np.linspace(0, len(scan) - 1, len(masks["liver"])).astype(int)], (copies, 1, 1))
    grid, box = Grid.of(scan.shape, ZYX_TO_LPS * spacing, np.zeros(3)), Bits.of(masks["liver"]).box(8)
    masks = {name: np.tile(mask[:, box[1], box[2]], (copies, 1, 1)) for name, mask in masks.items()}
    box, attach = (slice(0, len(scan)), *box[1:]), partial(Store(folder).attach, digests={})
    lesions = connected_components(masks["tumor"], 6)[0].astype(np.uint8)
    slices = call(lambda: list(attach_slices(attach, scan[box[0]], grid, box, masks, lesions)))
    meshes = call(lambda: list(attach_meshes(attach, grid.crop(box), masks, [])))
    work = f"Meshes of four structures as STL, glTF and a scene, {grid.describe()}"
    if copies > 1:
        figure(f"Key slices, {grid.describe()}", f"{slices.seconds * 1000:.0f} ms")
        figure(work, f"{meshes.seconds:.2f} s, {meshes.peak_bytes / 1e6:.0f} MB")
        return
    figure(
        f"Key slices, {grid.describe()} {against(SLICES_SECONDS, slices.seconds)}", f"{slices.seconds * 1000:.0f} ms"
    )
    figure("Its files", f"{sum(file.stat().st_size for file in Store(folder).files) / 1e6:.0f} MB")
    peer = call(lambda: with_libraries(masks, spacing, folder), 0)
    row(f"{work} {against(MESHES_SECONDS, meshes.seconds)}", meshes, {"scikit-image and trimesh": peer})


def volumes():
    """Measured by trimesh, on every shared mask of a liver, a vessel tree or tumours."""
    errors = {}
    for path in sorted((data.SHARED / "masks").glob("msd_liver_*/**/*.nii.gz")):
        image = sitk.ReadImage(path)
        array, spacing = sitk.GetArrayFromImage(image), np.array(image.GetSpacing()[::-1])
        masks = {"vessel": array == 1} if path.name.startswith("vessel") else {"liver": array > 0}
        masks["tumor"] = array == 2
        for surface in surfaces_of(masks, Grid.of(array.shape, ZYX_TO_LPS * spacing, np.zeros(3))):
            volume = trimesh.Trimesh(surface.mesh.vertices, surface.mesh.faces, process=False).volume
            errors.setdefault(surface.name, []).append(abs(volume / (masks[surface.name].sum() * spacing.prod()) - 1))
    for name, found in errors.items():
        verdict = f"target {VOLUME_SHARE:.0%}{' missed' * int(max(found) > VOLUME_SHARE)}"
        figure(f"Largest error in the mesh's volume, {len(found)} {name} masks ({verdict})", f"{max(found):.2%}")


def cohort(count):
    start = [CTPREP, "liver", liver.folder_of(count)]
    for flag in ("--review", "--no-review"):
        result = command(lambda out, flag=flag: [*start, out, flag], repeats=2)
        figure(f"`ctprep liver {flag}`, {count} cases", f"{result.seconds:.2f} s, {result.peak_bytes / 1e6:.0f} MB")


def run():
    for copies in (1, 8):
        with tempfile.TemporaryDirectory() as folder:
            once_loaded(copies, Path(folder))
    volumes()
    cohort(12)
