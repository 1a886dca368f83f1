"""Each kernel on a GPU, beside cupyx and, where they are installed, cuCIM and torch."""

import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import cupy as cp
import numpy as np
from ctprep import kernels
from ctprep.kernels.backend.device import get_device
from ctprep.kernels.codecs.blosc import encode_chunks
from ctprep.kernels.codecs.inflate import inflate_gzip
from ctprep.kernels.registration.points import Lattice, scatter
from ctprep.kernels.registration.pyramid import Level
from ctprep.kernels.registration.similarity import mutual_information
from isal import igzip

from ..measure import Result, call, figure, row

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
    from cupyx.scipy import ndimage

    rng = cp.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.standard_normal(SHAPE, cp.float32), 12)
    field /= field.std()
    hu = field * 500 - 400 + 20 * rng.standard_normal(SHAPE, cp.float32)
    return hu.astype(cp.int16), (field * 2).clip(0, 7).astype(cp.uint8)


def comparisons():
    from cupyx.scipy import ndimage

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


def similarity(hu):
    """One evaluation with its derivatives, at a million points."""
    level, pose, window = Level(hu, np.eye(4)), np.eye(4), (-1000, 1000)
    scan = level, Level((hu > -500).view(np.uint8), np.eye(4))
    points, _ = scatter(Lattice.of(np.zeros(3), np.array(SHAPE) - 1.0, 10**6), scan, scan, pose, window, 0, seed=0)
    return partial(mutual_information, points, level, pose, window, 48)


def beside_peers(_):
    for work, ours, peers in comparisons():
        row(work, timed(ours), {name: timed(peer) for name, peer in peers.items()}, 2)
    hu = volume()[0]  # no GPU library has this one
    row("Mutual information", timed(similarity(hu)), {"ctprep on the CPU": timed(similarity(hu.get()))}, 2)
    block = cp.zeros(2**28, cp.float32)
    figure("Copy bandwidth, read plus write", f"{2 * block.nbytes / timed(block.copy).seconds / 1e9:.0f} GB/s")


def codecs(case):
    """Inflating a case and encoding its result, each with its copy across the bus; and the cost of a launch."""
    from ctprep.kernels.backend.cuda import pinned
    from ctprep.storage.formats import nifti

    for name, path in zip(("scan", "label map"), case, strict=True):
        packed, data = path.read_bytes(), pinned(path.stat().st_size)
        data[:] = np.frombuffer(packed, np.uint8)
        ours = partial(inflate_gzip, get_device("cuda"), data, 2**31)
        assert ours().get().tobytes() == igzip.decompress(packed)
        row(f"Inflating a {name}", timed(ours), {"ISA-L on one core": call(partial(igzip.decompress, packed), 0.3)})
    hu = cp.asarray(nifti.read_volume(case[0], "the scan", "image", {}).array)
    image = kernels.map_intensity(kernels.resample(hu, (128, 256, 256)), KNOTS)
    seconds = timed(partial(encode_chunks, image, (32, 64, 64), False, False)).seconds
    figure("Encoding and fetching 34 MB", f"{seconds * 1000:.1f} ms")
    voxel = cp.zeros((1, 1, 1), np.int16)
    seconds = timed(lambda: [kernels.map_intensity(voxel, KNOTS) for _ in range(100)]).seconds
    figure("A call on one voxel", f"{seconds * 1e4:.0f} µs")
