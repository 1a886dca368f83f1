"""How often bridging joins two vessels, on drawn tubes and on cuts made in real trees. Nothing here is timed."""

import numpy as np
import SimpleITK as sitk
from ctprep.kernels import bridge_gaps, connected_components
from scipy import ndimage
from skimage.morphology import skeletonize

from tests import vessels

from . import data

SCENES = {
    "Cut tube": vessels.cut_tube,
    "Branch cut at its parent": vessels.cut_fork,
    "8 mm gap": vessels.wide_gap,
    "Side by side": vessels.side_by_side,
    "Side by side, rounded ends": vessels.rounded_side_by_side,
    "Right angle": vessels.right_angle,
    "Crossing": vessels.crossing,
}
SEED, CUTS = 2024, 150


def drawn():
    grids = [*vessels.GRIDS, (3.0, 0.8, 0.8), (5.0, 0.8, 0.8)]
    print("\n| Joined, of 250 |", " | ".join("×".join(f"{s:g}" for s in grid[::-1]) for grid in grids), "|")
    print("|---|" + "--:|" * len(grids))
    for name, draw in SCENES.items():
        counts = []
        for grid in grids:
            sets = vessels.pairs(draw, grid, 200, SEED), vessels.pairs(draw, grid, 50, SEED, upright=True)
            counts.append(sum(vessels.are_joined(bridge_gaps(a | b, grid)[0], a, b) for s in sets for a, b in s))
        print(f"| {name} |", " | ".join(map(str, counts)), "|", flush=True)


def real():
    print(f"\n| Tree | Slices | Mended, of {CUTS} cuts |\n|---|--:|--:|")
    paths = sorted((data.SHARED / "masks" / "msd_liver_vessel").glob("*/vessel.nii.gz"))
    for path in [*paths, data.SHARED / "masks" / "msd_vessel_tumour" / "hepaticvessel_001.nii.gz"]:
        image = sitk.ReadImage(path)
        tree, spacing, mended = sitk.GetArrayFromImage(image) == 1, image.GetSpacing()[::-1], []
        tree = tree[ndimage.find_objects(tree.view(np.uint8))[0]].copy()
        for cut, a, b in vessels.cut_trees(tree, spacing, skeletonize(tree), CUTS, SEED):
            labels = connected_components(bridge_gaps(cut, spacing)[0])[0]
            mended.append(labels[a] == labels[b])
        name = path.parent.name if path in paths else path.name.partition(".")[0]
        print(f"| {name} | {spacing[0]:g} mm | {np.mean(mended):.0%} |", flush=True)


def run():
    drawn()
    real()
