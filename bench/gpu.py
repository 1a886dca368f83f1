"""Each kernel on a GPU, beside cupyx and, where they are installed, cuCIM and torch. It needs no data."""

import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import cupy as cp
import numpy as np
from ctprep import kernels
from ctprep.kernels.registration.points import Lattice, scatter
from ctprep.kernels.registration.pyramid import Level
from ctprep.kernels.registration.similarity import mutual_information
from cupyx.scipy import ndimage

from .measure import Result, heading, row

SHAPE, NEW_SHAPE = (400, 512, 512), (330, 266, 266)
KNOTS = [(-200, 0), (300, 1)]


def timed(function):
    """The best of several synchronised calls, and what they draw from CuPy's pool, if they use it."""
    pool, times = cp.get_default_memory_pool(), []
    function()
    pool.free_all_blocks()
    before = pool.total_bytes()
    for _ in range(10):
        cp.cuda.Device().synchronize()
        start = time.perf_counter()
        function()
        cp.cuda.Device().synchronize()
        times.append(time.perf_counter() - start)
    return Result(min(times), pool.total_bytes() - before)


def volume():
    """Smooth random blobs with noise, as HU and as eight labels."""
    rng = cp.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.standard_normal(SHAPE, cp.float32), 12)
    field /= field.std()
    hu = field * 500 - 400 + 20 * rng.standard_normal(SHAPE, cp.float32)
    return hu.astype(cp.int16), (field * 2).clip(0, 7).astype(cp.uint8)


def comparisons():
    hu, labels = volume()
    mask, floats = hu > -500, hu.astype(cp.float32)

    def zoom(array, order):
        factors = [new / old for new, old in zip(NEW_SHAPE, SHAPE, strict=True)]
        return ndimage.zoom(array, factors, cp.float32, order, "nearest", grid_mode=True)

    linear = {"cupyx": lambda: zoom(hu, 1)}
    components = {"cupyx": lambda: ndimage.label(mask, cp.ones((3, 3, 3)))}
    if find_spec("torch") and (torch := import_module("torch")).cuda.is_available():
        tensor = torch.from_dlpack(floats)[None, None]
        linear["torch"] = lambda: torch.nn.functional.interpolate(tensor, NEW_SHAPE, mode="trilinear")
    if find_spec("cucim"):
        components["cuCIM"] = lambda: import_module("cucim.skimage.measure").label(mask, connectivity=3)
    one_hot = {"cupyx": lambda: cp.stack([zoom(labels == value, 1) for value in range(8)]).argmax(0)}
    yield "Linear resampling", lambda: kernels.resample(hu, NEW_SHAPE), linear
    yield "Cubic resampling", lambda: kernels.resample(hu, NEW_SHAPE, 3), {"cupyx": lambda: zoom(floats, 3)}
    yield "Label resampling", lambda: kernels.resample_labels(labels, NEW_SHAPE), one_hot
    yield "HU map", lambda: kernels.map_intensity(hu, KNOTS), {"CuPy": lambda: (floats.clip(-200, 300) + 200) / 500}
    counted = {"CuPy": lambda: cp.bincount(hu[mask].astype(cp.int32) + 32768)}
    yield "Histogram", lambda: kernels.histogram(hu, mask), counted
    yield "Connected components", lambda: kernels.connected_components(mask), components
    cube, spacing = cp.ascontiguousarray(mask[:, :400, :400]), (1.5, 0.8, 0.8)  # the peers pad to a cube
    distance = {"cupyx": lambda: ndimage.distance_transform_edt(cube, spacing, float64_distances=False)}
    if find_spec("cucim"):
        operations = import_module("cucim.core.operations.morphology")
        distance["cuCIM"] = lambda: operations.distance_transform_edt(cube, spacing)
    yield "Distance transform", lambda: kernels.distance_transform(cube, spacing), distance
    ball = cp.square(cp.indices((7, 7, 7)) - 3).sum(axis=0) <= 9
    yield (
        "Ball dilation",
        lambda: kernels.ball_dilation(mask, 3),
        {"cupyx": lambda: ndimage.binary_dilation(mask, ball)},
    )


def without_peers():
    """No GPU library has these, so they stand beside our own CPU version."""
    rng = cp.random.default_rng(1)
    fields = (ndimage.gaussian_filter(rng.standard_normal((120, 256, 256), cp.float32), 10) for _ in range(2))
    tubes = sum((field / field.std()) ** 2 for field in fields) < 0.02
    tubes[20::20] = False
    on_host = tubes.get()
    for work, function in (
        ("Skeleton", kernels.skeletonize),
        ("Gap bridging", partial(kernels.bridge_gaps, spacing=1)),
    ):
        row(work, timed(partial(function, tubes)), {"ctprep on the CPU": timed(partial(function, on_host))})
    hu = volume()[0]
    row("Mutual information", timed(similarity(hu)), {"ctprep on the CPU": timed(similarity(hu.get()))})


def similarity(hu):
    """One evaluation with its derivatives, at a million points."""
    level, pose, window = Level(hu, np.eye(4)), np.eye(4), (-1000, 1000)
    scan = level, Level((hu > -500).view(np.uint8), np.eye(4))
    points, _ = scatter(Lattice.of(np.zeros(3), np.array(SHAPE) - 1.0, 10**6), scan, scan, pose, window, 0, seed=0)
    return partial(mutual_information, points, level, pose, window, 48)


def main():
    card = cp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    heading(("numba", "numba-cuda", "cupy-cuda12x", "cupy-cuda13x", "cucim-cu13", "torch"), f"{card}; ")
    for work, ours, peers in comparisons():
        row(work, timed(ours), {name: timed(peer) for name, peer in peers.items()}, 2)
    without_peers()
    block = cp.zeros(2**28, cp.float32)
    print(f"\nCopy bandwidth, read plus write: {2 * block.nbytes / timed(block.copy).seconds / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
