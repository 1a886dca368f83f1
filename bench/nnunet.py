"""The cohort job with statistics and cubic interpolation, beside nnU-Net. Its network planning is not charged."""

import sys
from dataclasses import replace
from pathlib import Path

from ctprep.storage.formats import nifti
from ctprep.storage.grid import Grid

from . import data
from .cohort import CASES, CTPREP
from .measure import command, row

LARGE = (96, 240)


def thin_cohort(cases):
    """The same voxels, declared 1.6 mm apart. On slices over three times its pixels, nnU-Net is not cubic along z."""
    folder, thick = data.CACHE / f"cohort-thin-{cases}", data.cohort(cases)
    for path in sorted(thick.glob("*/*.nii.gz")):
        if not (target := folder / path.relative_to(thick)).exists():
            volume = nifti.read_volume(path, path.name, "image" if "images" in path.parent.name else "labels", {})
            grid = volume.grid
            nifti.write_slabs(
                target, Grid.of(grid.shape, grid.steps * (1.6 / grid.spacing[0], 1, 1), grid.origin), [volume.array]
            )
    return folder


def compare(source, slices, cases, repeats):
    script, planning = Path(__file__).with_name("nnunet_cohort.py"), []
    options = ("--spacing", "1.5", "--intensity", "abdomen_soft_tissue", "--interpolation", "cubic", "--device", "cpu")
    ours = command(lambda out: [CTPREP, "prepare", source, out, *options], repeats)

    def note(out):
        planning.append(float((out / "planning_seconds").read_text()))

    peer = command(lambda out: [sys.executable, script, source, out, 1.5], repeats, note)
    peers = {"nnU-Net": replace(peer, seconds=peer.seconds - min(planning))}
    row(f"{cases} cases of {slices} slices, statistics and cubic", ours, peers, 30)


def run():
    for cases in LARGE:
        compare(thin_cohort(cases), "1.6 mm", cases, 1)
    compare(data.cohort(CASES), "2.5 mm", CASES, 3)
