"""Recognise copies of one scan, whatever their file format, compression, data type and axis order."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import permutations, product

import numpy as np

from ...kernels.backend.vocabulary import Array
from ...storage.cases import Case, Scan
from ...storage.files import digest
from ...storage.volume import AIR_HU
from ..volumes.sample import gather

_POINTS = 16
"""Along each half of an axis. The noise in 32×32×32 voxels tells any two scans apart."""


def voxel_digest(image: Array) -> str:
    """A digest of a scan's shape and of a lattice of its voxels in whole HU, the same for any flip or transposition."""
    halves = (np.linspace(0, (n - 1) // 2, _POINTS).round().astype(int) for n in image.shape)
    steps = (np.union1d(half, n - 1 - half) for half, n in zip(halves, image.shape, strict=True))
    lattice = np.stack(np.meshgrid(*steps, indexing="ij"), axis=-1)
    sample = np.nan_to_num(gather(image, lattice)).clip(AIR_HU, 2**15 - 1).round().astype("<i2")
    shape = sorted(image.shape)
    turns = [sample.transpose(axes) for axes in permutations(range(3)) if [image.shape[a] for a in axes] == shape]
    views = (turn[::z, ::y, ::x] for turn in turns for z, y, x in product((1, -1), repeat=3))
    return digest(f"{shape} {min(digest(view.tobytes()) for view in views)}")


def lookalikes(cases: Sequence[Case], scans: Mapping[str, Scan]) -> set[str]:
    """The cases whose scan has the size and spacing of one in another split. Only these can be a leak."""
    groups = defaultdict(list)
    for case in (case for case in cases if case.name in scans):
        grid = scans[case.name].header()[0]
        groups[tuple(sorted(grid.shape)), tuple(sorted(grid.spacing.round(2).tolist()))].append(case)
    return {case.name for alike in groups.values() if len({case.split for case in alike}) > 1 for case in alike}
