"""Run the GPU's benchmarks and tests, the most valuable first. One that fails does not stop the others."""

import argparse
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import cupy as cp

from ..measure import heading
from . import cohorts, kernels, registration


def tests(_):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/kernels", "tests/gpu"]
    subprocess.run(command, env=os.environ | {"CTPREP_TEST_DEVICE": "cuda"}, check=True)


STEPS = {
    "cohort": cohorts.on_all_cores,
    "codecs": kernels.codecs,
    "deformable": registration.full_size_pair,
    "four-cores": cohorts.on_four_cores,
    "jpeg2000": cohorts.jpeg2000,
    "kernels": kernels.beside_peers,
    "tests": tests,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; by default all")
    parser.add_argument("--scan", type=Path, help="a real CT as .nii.gz; by default a phantom")
    given, failed = parser.parse_args(), []
    if unknown := set(given.steps) - set(STEPS):
        parser.error(f"no such step: {', '.join(unknown)}")
    heading(("numba-cuda", "cupy-cuda12x", "cupy-cuda13x", "cucim-cu13", "torch"), f"{cohorts.card(cp)}; ")
    with tempfile.TemporaryDirectory() as folder:
        case = cohorts.make_case(Path(folder), given.scan)
        for step in given.steps or STEPS:
            try:
                STEPS[step](case)
            except Exception:
                traceback.print_exc()
                failed.append(step)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


main()
