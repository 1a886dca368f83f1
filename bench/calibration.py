"""What calibrating adds to a large cohort, of which only a sample is read twice."""

from . import data
from .cohort import CTPREP
from .measure import command, figure

CASES = 240
TARGET = 1.15


def run():
    same_job = [
        CTPREP,
        "prepare",
        data.cohort(CASES),
        "--device",
        "cpu",
        "--spacing",
        "1.5",
        "--intensity",
        "abdomen_soft_tissue",
    ]
    plain = command(lambda out: [*same_job, out, "--no-calibration"], repeats=2).seconds
    calibrated = command(lambda out: [*same_job, out], repeats=2).seconds
    verdict = f"target {TARGET}×{', missed' * (calibrated > TARGET * plain)}"
    work = f"{CASES} NIfTI cases with calibration, against {plain:.1f} s without ({verdict})"
    figure(work, f"{calibrated:.1f} s, {calibrated / plain:.2f}×")
