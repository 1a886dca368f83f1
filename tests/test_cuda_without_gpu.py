"""The two checks that stand in for a GPU. Each needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

from helpers import needs

TESTS = Path(__file__).parent

needs("numba_cuda")


def python(*args, **environment):
    result = subprocess.run(
        [sys.executable, *args], cwd=TESTS.parent, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def test_every_kernel_is_right_in_the_simulator():
    simulated = {"NUMBA_ENABLE_CUDASIM": "1", "CTPREP_TEST_DEVICE": "simulator", "CTPREP_COVER_KERNELS": "1"}
    assert " passed" in python("-m", "pytest", "-q", "tests/kernels", "tests/test_cuda_cohort.py", **simulated)


def test_every_kernel_compiles_to_clean_ptx():
    assert "kernels compiled cleanly" in python("tests/compile_ptx.py")
