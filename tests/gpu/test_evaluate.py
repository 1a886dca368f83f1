"""`evaluate` on CUDA gives the CPU's scores, and CUDA tensors stay on their card."""

import numpy as np
import pytest
from ctprep import jobs, kernels
from ctprep.engine.evaluate.kind import Evaluate
from ctprep.storage.zarr import spill
from helpers import needs, save, scan, table


@pytest.mark.parametrize("is_spilled", [False, True])
def test_cuda_gives_the_cpus_scores(tmp_path, inline, monkeypatch, is_spilled):
    if is_spilled:
        monkeypatch.setattr(spill, "SLAB_VOXELS", 30_000)
        monkeypatch.setattr(Evaluate, "peak", lambda *_: (4 * 10**8, True))
    truth = scan(shape=(90, 70, 20))[1]
    predicted = np.roll(np.where(truth == 3, 4, truth), 2, axis=0)
    predicted[:12, :12, :5] = 2  # far enough to need the distance transform
    sides = [save(tmp_path / name / "a.nii.gz", labels) for name, labels in (("t", truth), ("p", predicted))]
    found = []
    for device in ("cpu", "cuda"):
        assert jobs.evaluate(*sides, tmp_path / device, device=device, progress=False).exit_code == 0
        found.append(
            [float(cell or 0) for row in table(tmp_path / device / "scores.csv") for cell in list(row.values())[1:]]
        )
    assert found[1] == pytest.approx(found[0], abs=1e-4) and len(found[0]) == 4 * 12


def test_a_cuda_tensor_stays_on_its_card():
    import cupy

    if hasattr(cupy, "counts") or not (torch := needs("torch")).cuda.is_available():
        pytest.skip("PyTorch has no GPU here")
    masks = torch.rand(2, 20, 30, 70, device="cuda") < 0.9
    result = kernels.distance_transform(masks, (2, 1, 1))
    assert result.device == masks.device
    torch.testing.assert_close(result.cpu(), kernels.distance_transform(masks.cpu(), (2, 1, 1)))
