"""The checks that stand in for a GPU. Each needs a process of its own, in which `cupy` is the stand-in."""

import os
import subprocess
import sys
from pathlib import Path

from helpers import needs

TESTS = Path(__file__).parent

needs("numba_cuda")


def on_stand_in(*args, **environment):
    path = os.pathsep.join(filter(None, [str(TESTS / "stand_in"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "CTPREP_TEST_DEVICE": "stand-in"} | environment
    result = subprocess.run([sys.executable, *args], cwd=TESTS.parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def test_jobs_on_the_stand_in_give_the_cpus_results():
    assert " passed" in on_stand_in("-m", "pytest", "-q", "tests/gpu")


def test_every_kernel_is_right_as_a_loop_and_compiles_to_clean_ptx():
    assert "kernels compiled cleanly" in on_stand_in("tests/compile_ptx.py", "tests/kernels")


def test_every_kernel_is_right_in_the_simulator():
    simulated = {"NUMBA_ENABLE_CUDASIM": "1", "CTPREP_TEST_DEVICE": "simulator", "CTPREP_COVER_KERNELS": "1"}
    assert " passed" in on_stand_in("-m", "pytest", "-q", "tests/kernels", **simulated)


def test_inflating_damaged_streams_stays_within_its_arrays(tmp_path):
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert "1 passed" in on_stand_in("-m", "pytest", "-q", "tests/kernels/test_codecs.py", "-k", "fuzzed", **checked)
