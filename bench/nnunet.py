"""The cohort job with statistics and cubic interpolation, beside nnU-Net. Its network planning is not charged."""

import sys
from dataclasses import replace
from pathlib import Path

from . import data
from .cohort import CASES, CTPREP
from .measure import command, row


def run():
    source, script, planning = data.cohort(CASES), Path(__file__).with_name("nnunet_cohort.py"), []
    options = ("--spacing", "1.5", "--interpolation", "cubic", "--no-crop", "--device", "cpu")
    ours = command(lambda out: [CTPREP, "prepare", source, out, *options])

    def note(out):
        planning.append(float((out / "planning_seconds").read_text()))

    peer = command(lambda out: [sys.executable, script, source, out, 1.5], 1, note)
    row(
        f"{CASES} cases, statistics and cubic", ours, {"nnU-Net": replace(peer, seconds=peer.seconds - planning[0])}, 20
    )
