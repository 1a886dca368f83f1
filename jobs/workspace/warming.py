"""Load the kernels that clicks, saves and plans need, so that the first of each is as quick as the second."""

import tempfile
from pathlib import Path

import numpy as np

from ...engine.segmenting.clicks import Click, segment_clicks
from ...engine.volumes.strokes import stroke
from ...storage.grid import ZYX_TO_LPS, Grid
from ...storage.volume import AIR_HU, Volume
from ..api import liver, plan
from .folders import Workspace
from .uploads import Uploads


def warm_up() -> None:
    """Click, measure and plan a tiny generated case, in a temporary folder."""
    grid = Grid.of((24, 40, 40), ZYX_TO_LPS * 1.5, np.zeros(3))
    masks = {name: np.zeros(grid.shape, bool) for name in ("liver", "tumor", "portal")}
    masks["liver"][2:22, 2:38, 2:38] = masks["portal"][6:9, 6:9, 1:18] = masks["portal"][6:9, 6:9, 19:36] = True
    box, ball = stroke(grid, np.array([(16, 30, 30)]), 4)
    masks["tumor"][box] = ball
    noise = np.random.default_rng(0).normal(0, 15, grid.shape)
    image = (np.where(masks["liver"], 100, AIR_HU) - 60 * masks["tumor"] + noise).astype(np.int16)
    segment_clicks(image, grid.spacing, [Click((16, 30, 30), True), Click((16, 30, 20), False)])
    with tempfile.TemporaryDirectory() as folder:
        (uploads := Uploads(Workspace(folder))).add("warm", Volume(image, grid), masks)
        measured = liver(uploads.manifest, Path(folder, "measured"), device="cpu", progress=False)
        plan(measured.path, Path(folder, "planned"), device="cpu", progress=False)
