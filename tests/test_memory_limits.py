"""`register` and `evaluate` keep to the memory that they predict, and give the same bytes when they must spill."""

import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from anatomy import error_mm, moved, write
from ctprep import jobs
from ctprep.engine.evaluate import verify
from ctprep.engine.hardware import PROCESS_BYTES
from ctprep.engine.register import pyramids
from ctprep.storage.zarr import shards, spill
from helpers import AFFINE, contents, save
from test_evaluate import blobs, describe
from test_register import IMAGE, LABELS, TRUTH, found

pytestmark = pytest.mark.usefixtures("inline")
TABLES_BYTES = 10**7
"""What does not grow with a case, and so counts as the process's."""


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_VOXELS", 2**18)
    monkeypatch.setattr(spill, "SLAB_VOXELS", 2**18)
    monkeypatch.setattr(verify, "_RUNS", 2**10)


def held_and_spilled(job, inputs, folder, **options):
    """Run a job in memory, and then with a byte less than it asked for."""
    runs, limit = [], None
    for name in ("held", "spilled"):
        if limit:  # the first run has loaded the libraries and kernels
            tracemalloc.start()
        try:
            (case,) = job(*inputs, folder / name, memory_limit=limit, device="cpu", progress=False, **options)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        predicted = case.records["execution"]["predicted_bytes"]["host"]
        assert case.records["execution"]["in_slabs"] == bool(limit) and predicted <= (limit or predicted)
        assert peak < predicted - PROCESS_BYTES + TABLES_BYTES
        runs.append((contents(folder / name), case.records["execution"].get("scores")))
        limit = predicted - 1
    assert runs[0] == runs[1] and not (folder / "spilled/.staging").exists()


def test_a_pair_over_the_limit_is_spilled(source, tmp_path):
    scans = write(source / "base.nii", IMAGE), write(source / "later.nii", moved(IMAGE, TRUTH))
    labels = write(source / "organs.nii", moved(LABELS, TRUTH))
    held_and_spilled(jobs.register, scans, tmp_path, labels=labels, transform="deformable")


def test_a_large_scan_is_aligned_by_some_of_its_voxels(source, tmp_path, monkeypatch):
    monkeypatch.setattr(pyramids, "MOST_VOXELS", IMAGE.GetNumberOfPixels() // 3)
    scans = write(source / "base.nii", IMAGE), write(source / "later.nii", moved(IMAGE, TRUTH, 30))
    held_and_spilled(jobs.register, scans, tmp_path, interpolation="cubic")
    assert error_mm(found(tmp_path / "spilled", "later"), TRUTH, IMAGE) < 0.6


@pytest.mark.parametrize("grid", ["turned", "coarser"])
def test_maps_over_the_limit_are_spilled(tmp_path, grid):
    truth, predicted = (np.kron(side, np.ones((2, 3, 5), np.uint16)) * 100 for side in blobs(0))
    save(tmp_path / "truth/a.nii", truth)
    describe(tmp_path / "truth", a=100, b=200, ignore=300, c=400, far=500)
    if grid == "turned":
        image = nib.Nifti1Image(predicted, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
        save(tmp_path / "predicted/a.nii", np.asarray(image.dataobj), image.affine)
    else:
        save(tmp_path / "predicted/a.nii", predicted[::2], AFFINE @ np.diag([2, 1, 1, 1]))
    sides = tmp_path / "truth", tmp_path / "predicted"
    held_and_spilled(jobs.evaluate, sides, tmp_path, resample=True, numbering="cohort")


def test_a_noisy_map_is_refused_before_it_is_scored(tmp_path):
    noise = np.random.default_rng(0).integers(2, size=(128, 128, 64), dtype=np.uint8)
    sides = [save(tmp_path / side / "a.nii", noise) for side in ("truth", "predicted")]
    (outcome,) = jobs.evaluate(*sides, tmp_path / "out", memory_limit="330MB", device="cpu", progress=False).outcomes
    assert "the prediction a.nii: it needs about" in outcome.reason
