"""The whole `prepare` command on 24 full-size cases, start-up and verification included."""

import sys
from pathlib import Path

from . import data
from .measure import command, row

CASES = 24
CTPREP = Path(sys.executable).with_name("ctprep")


def run():
    source = data.cohort(CASES)

    def prepare(*options):
        return command(lambda out: [CTPREP, "prepare", source, out, "--device", "cpu", *options])

    script = Path(__file__).with_name("simpleitk_cohort.py")
    peers = {"SimpleITK script": command(lambda out: [sys.executable, script, source, out])}
    same_job = ("--spacing", "1.5", "--intensity", "abdomen_soft_tissue")
    row(f"{CASES} NIfTI cases", prepare(*same_job, "--no-calibration"), peers, 6)
    row(f"{CASES} NIfTI cases, with calibration that the peer lacks", prepare(*same_job), peers)
