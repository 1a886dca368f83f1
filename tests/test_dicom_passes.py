"""Random protocols whose true volumes are known, from their headers alone."""

import numpy as np
import pytest
from ctprep.storage.dicom.parts import FRAME, Encoding, Part
from ctprep.storage.dicom.sorting.passes import split

PLANE = {"encoding": Encoding("", 8, 8, 16, 16, True, 1, ()), "orientation": (1, 0, 0, 0, 1, 0), "spacing": (1, 1)}


def rotations(kind, rng):
    """In the order of scanning: each rotation's volume, variant and positions."""
    width, stops, count = rng.choice([4, 8]), rng.integers(2, 6), rng.integers(2, 4)
    beds = np.arange(stops * width).reshape(stops, width)
    if kind in ("gated", "cine"):
        return [(n, n * (kind == "gated"), bed) for bed in beds for n in range(count)]
    if kind == "shuttle":
        return [(n, 0, bed) for n in range(count) for bed in beds[:: (-1) ** n]]
    shifts = rng.integers(width, size=count)
    return [(n, k < stops // 2, bed + shifts[n]) for n in range(count) for k, bed in enumerate(beds)]


@pytest.mark.parametrize("kind", ["gated", "cine", "shuttle", "phases"])
@pytest.mark.parametrize("numbered", ["never", "rotation", "slice"])
def test_each_stack_is_one_whole_volume(kind, numbered):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        slices = [(r, *own, z) for r, (*own, positions) in enumerate(rotations(kind, rng)) for z in positions]
        (rotation, volume, variant, z), step = np.transpose(slices), rng.choice([-2.5, 0.625, 5])
        frames = np.zeros(len(z), FRAME)
        frames["file"] = frames["instance"] = np.arange(len(z))
        frames["acquisition"] = {"never": 1, "rotation": rotation, "slice": frames["file"]}[numbered]
        frames["part"], frames["position"][:, 2] = variant, z * step
        parts = [Part("", "", thickness=abs(step), variant=str(n), **PLANE) for n in range(3)]
        found = [sorted(stack["file"].tolist()) for stack in split(rng.permutation(frames), parts)]
        assert found == [np.flatnonzero(volume == n).tolist() for n in range(volume.max() + 1)], seed
