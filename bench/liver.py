"""The liver job on a full-size case: its analysis once loaded, and whole cohorts through the command."""

import shutil

import numpy as np
import SimpleITK as sitk
from ctprep.engine.liver.measurements import analyse
from ctprep.storage.grid import Grid
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from . import data
from .cohort import CTPREP
from .measure import call, command, row

TARGET_SECONDS = 0.3
FOLDER = data.SHARED / "masks" / "msd_liver_vessel"


def case(lesions):
    """A real liver, with its own whole vessel tree and another patient's, and lumpy lesions of 4 to 60 mm."""
    image = sitk.ReadImage(FOLDER / "305" / "liver.nii.gz")
    liver, spacing = sitk.GetArrayFromImage(image) > 0, np.array(image.GetSpacing()[::-1])
    portal, other = (data.read(FOLDER / name / "vessel.nii.gz") > 0 for name in ("305", "255"))
    voxels, hepatic = np.argwhere(other), np.zeros_like(portal)
    voxels += np.rint(np.argwhere(portal).mean(axis=0) - voxels.mean(axis=0)).astype(int)
    hepatic[tuple(voxels[((voxels >= 0) & (voxels < liver.shape)).all(axis=1)].T)] = True
    rng, tumor, inside, placed = np.random.default_rng(0), np.zeros_like(liver), np.argwhere(liver), []
    for radius in np.geomspace(30, 2, lesions):
        while True:
            centre = rng.choice(inside)
            if all(np.linalg.norm((centre - c) * spacing) > 1.3 * (radius + r) + 2 for c, r in placed):
                break
        placed.append((centre, radius))
        reach = (1.3 * radius / spacing).astype(int) + 1
        box = tuple(map(slice, np.maximum(centre - reach, 0), np.minimum(centre + reach + 1, liver.shape)))
        squares = sum(((line - c) * s) ** 2 for line, c, s in zip(np.ogrid[box], centre, spacing, strict=True))
        lumps = ndimage.gaussian_filter(rng.normal(size=squares.shape), radius / 4 / spacing)
        tumor[box] |= np.sqrt(squares) <= radius * (1 + 0.25 * lumps / np.abs(lumps).max())
    masks = {"liver": liver, "tumor": tumor, "portal": portal, "hepatic": hepatic & ~portal}
    return masks, spacing


def with_scipy(masks, spacing):
    """The measurements alone, cropped as a careful script would crop them."""
    (box,) = ndimage.find_objects((masks["tumor"] | masks["portal"] | masks["hepatic"]).view(np.uint8))
    labels, count = ndimage.label(masks["tumor"][box])
    for number, own in enumerate(ndimage.find_objects(labels), 1):
        points = np.argwhere(labels[own] == number) * spacing
        pdist(points[ConvexHull(points, qhull_options="QJ").vertices]).max()
    for name in ("portal", "hepatic"):
        field = ndimage.distance_transform_edt(~masks[name][box], spacing)
        ndimage.minimum(field[labels > 0], labels[labels > 0], range(1, count + 1))
    return [np.count_nonzero(mask) for mask in masks.values()]


def analysis(lesions, copies=1):
    masks, spacing = case(lesions)
    masks = {name: np.tile(mask, (copies, 1, 1)) for name, mask in masks.items()}
    grid = Grid.of(masks["liver"].shape, np.diag(spacing), np.zeros(3))
    ours = call(lambda: analyse(masks, grid, ("portal", "hepatic"), 10))
    work = f"Bridging and measuring {grid.describe()}, {lesions * copies} lesions"
    if copies > 1:
        print(f"| {work} | {ours.seconds:.2f} s | {ours.peak_bytes / 1e6:.0f} MB |")
    else:
        work += f" (target {TARGET_SECONDS} s{' missed' * (ours.seconds > TARGET_SECONDS)})"
        row(work, ours, {"SciPy, measuring only": call(lambda: with_scipy(masks, spacing), 0)})


def folder_of(count):
    folder = data.CACHE / f"livers-{count}"
    if not (folder / f"case_{count - 1:03}").exists():
        (first := folder / "case_000").mkdir(parents=True, exist_ok=True)
        masks, spacing = case(5)
        for name, mask in masks.items():
            image = sitk.GetImageFromArray(mask.view(np.uint8))
            image.SetSpacing(spacing[::-1])
            sitk.WriteImage(image, first / f"{name}.nii.gz")
        for number in range(1, count):
            shutil.copytree(first, folder / f"case_{number:03}", dirs_exist_ok=True)
    return folder


def cohort(count):
    folder = folder_of(count)
    result = command(lambda out: [CTPREP, "liver", folder, out], repeats=2)
    print(f"| `ctprep liver`, {count} such cases | {result.seconds:.2f} s | {result.peak_bytes / 1e6:.0f} MB |")


def run():
    analysis(3)
    analysis(30)
    analysis(30, copies=10)
    for count in (1, 4, 40):
        cohort(count)
