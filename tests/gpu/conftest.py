"""Jobs on a GPU. test_cuda_without_gpu.py runs these tests on the stand-in device, and `make gpu-check` on a card."""

import os

import pytest

DEVICE = os.environ.get("CTPREP_TEST_DEVICE", "cpu")
collect_ignore_glob = ["test_*"] if DEVICE == "cpu" else []


@pytest.fixture
def stand_in():
    """The stand-in for CuPy, with its counts at zero."""
    if DEVICE != "stand-in":
        pytest.skip("only the stand-in device counts its work and takes planted faults")
    import cupy

    cupy.counts.clear()
    return cupy
