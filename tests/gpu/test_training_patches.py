"""Patches that are made on CUDA equal the CPU's, and a case that is kept there crosses the bus once."""

import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.stored.decoded import OnGpu
from ctprep.engine.stored.patches import Augmentation, PatchReader, stored_arrays
from ctprep.kernels.backend.device import to_host
from helpers import add_case, needs, prepare


@pytest.fixture
def cohort(inline, source, out):
    add_case(source, "a")
    return prepare(source, out, spacing=1.5, intensity="hu", distances="2,9", instances=2)


def test_cuda_gives_the_cpus_patches(cohort):
    import cupy

    arrays = [shards for channels in stored_arrays(cohort[0].store, True).values() for shards in channels if shards]
    on_cpu, rng = PatchReader.of(cohort[0], True, np.uint8), np.random.default_rng(0)
    turning, counts = Augmentation(np.full(3, 30), np.array([0.7, 1.4]), 0.5), getattr(cupy, "counts", {})
    for limit in (0, 10**9):
        on_gpu = PatchReader.of(cohort[0], True, np.uint8, OnGpu(arrays, limit))
        for number in range(6):
            patch = on_cpu.draw(np.array([12, 16, 60]), 0.5, rng, turning)
            counts.clear()
            found = on_gpu.read(patch)[1]
            assert not counts.get("waits") and (not (limit and number) or counts.get("bytes to device", 0) < 1000)
            for key, expected in on_cpu.read(patch)[1].items():
                assert isinstance(found[key], cupy.ndarray) and found[key].dtype == expected.dtype
                np.testing.assert_allclose(to_host(found[key]), expected, atol=0.01)


def test_a_batch_is_on_the_card(cohort):
    import cupy

    if hasattr(cupy, "counts") or not (torch := needs("torch")).cuda.is_available():
        pytest.skip("PyTorch has no GPU here")
    batches = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        patches = jobs.PatchDataset(cohort, size=16, rotate=30, device=device)
        batches.append(next(iter(torch.utils.data.DataLoader(patches, batch_size=4)))["image"].as_tensor())
    assert batches[1].is_cuda
    torch.testing.assert_close(batches[1].cpu(), batches[0], atol=0.01, rtol=0)
