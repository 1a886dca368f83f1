"""A small generated cohort, so that ctprep can be tried without patient data."""

import shutil
from pathlib import Path

import numpy as np

from ...storage.files import write_json
from ...storage.formats import nifti
from ...storage.grid import ZYX_TO_LPS, Array, Grid
from ...storage.volume import AIR_HU, Volume

CLASSES = {1: "liver", 2: "tumor", 3: "spleen", 4: "spine"}
_FIELD_MM = np.array([150.0, 260.0, 340.0])

# Label, HU, then the centre and the half axes in LPS millimetres. Later parts lie over earlier ones.
_PARTS = [
    (0, -90, (0, 0, 0), (155, 110, 900)),
    (0, 40, (0, 0, 0), (135, 92, 900)),
    (0, -850, (60, 5, 85), (50, 65, 45)),
    (1, 105, (-55, -10, 0), (70, 62, 58)),
    (2, 55, (-62, -15, 8), (14, 12, 13)),
    (3, 125, (85, 30, -5), (28, 38, 40)),
    (4, 650, (0, 62, 0), (19, 19, 900)),
]


def phantom(grid: Grid, seed: int) -> tuple[Array, Array]:
    """An abdomen of ellipsoids on any evenly spaced grid: int16 HU with noise, and its labels."""
    rng = np.random.default_rng(seed)
    index = np.ogrid[: grid.shape[0], : grid.shape[1], : grid.shape[2]]
    world = [(sum(row[a] * index[a] for a in range(3)) + row[3]).astype(np.float32) for row in grid.matrix[:3]]
    image, labels = np.full(grid.shape, AIR_HU, np.float32), np.zeros(grid.shape, np.uint8)
    size = rng.uniform(0.85, 1.0)
    for label, hu, centre, half in _PARTS:
        inside = sum(((w - c * size) / (h * size)) ** 2 for w, c, h in zip(world, centre, half, strict=True)) < 1
        image[inside], labels[inside] = hu, label
    return np.rint(image + 12 * rng.standard_normal(grid.shape, np.float32)).astype(np.int16), labels


def write_cohort(folder: Path) -> None:
    """Five training cases and a test case in the Decathlon's layout, each with other spacing and axes."""
    cos, sin = np.cos(np.radians(8)), np.sin(np.radians(8))
    tilted = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
    turns = [np.eye(3), np.diag([-1, -1, 1]), np.diag([1, -1, 1]), np.diag([1, 1, -1]), tilted, np.eye(3)]
    for number, turn in enumerate(turns, 1):
        spacing = np.array([2.0 + number / 2, 1.6 + number / 20, 1.6 + number / 20])
        shape, steps = np.rint(_FIELD_MM / spacing), turn @ ZYX_TO_LPS * spacing
        grid = Grid.of(shape, steps, -steps @ (shape - 1) / 2)
        split = "Ts" if number == len(turns) else "Tr"
        for role, array in zip(("images", "labels"), phantom(grid, number), strict=True):
            path = folder / f"{role}{split}" / f"phantom_{number}.nii.gz"
            if not path.exists():
                nifti.write_volume(path, Volume(array, grid))
    write_json(folder / "dataset.json", {"name": "phantoms", "labels": {0: "background", **CLASSES}})


def write_full_size(folder: Path, count: int) -> Path:
    """Copies of one labelled phantom, of the size of a usual abdominal scan."""
    shape, steps = np.array([120, 512, 512]), ZYX_TO_LPS * (1.6, 0.74, 0.74)
    grid = Grid.of(shape, steps, -steps @ (shape - 1) / 2)
    for role, array in zip(("imagesTr", "labelsTr"), phantom(grid, 0), strict=True):
        nifti.write_volume(first := folder / role / "phantom_0.nii.gz", Volume(array, grid))
        for number in range(1, count):
            shutil.copy(first, folder / role / f"phantom_{number}.nii.gz")
    return folder
