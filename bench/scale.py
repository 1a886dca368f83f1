"""Volumes over the memory limit, ten thousand small cases, and two workers against one."""

import os
import shutil
import subprocess
import tempfile
import time
from collections import Counter

import nibabel as nib
import numpy as np
import psutil
from ctprep.jobs import open_cohort
from ctprep.storage.formats import nifti
from ctprep.storage.grid import ZYX_TO_LPS, Grid

from . import data
from .cohort import CTPREP
from .measure import command, figure

JOB = ("--spacing", "1.5", "--intensity", "abdomen_soft_tissue", "--no-calibration", "--device", "cpu")


def tall(depth):
    """A real scan and its labels, mirrored back and forth along z at 0.6 mm."""
    folder = data.CACHE / f"tall-{depth}"
    grid = Grid.of((depth, 512, 512), ZYX_TO_LPS * (0.6, 0.78, 0.78), (0, 0, 0))
    for role, path in zip(("imagesTr", "labelsTr"), data.case("liver"), strict=True):
        if not (target := folder / role / "tall.nii.gz").exists():
            array = data.read(path)
            order = np.pad(np.arange(len(array)), (0, depth - len(array)), "reflect")
            nifti.write_slabs(target, grid, (array[z : z + 1] for z in order), 2)
    return folder


def in_slabs(depth, *options):
    source, seen = tall(depth), []

    def prepare(limit):
        arguments = [*JOB, *options, "--memory-limit", limit]
        look = lambda out: seen.append(open_cohort(out)[0].records["execution"])  # noqa: E731
        return command(lambda out: [CTPREP, "prepare", source, out, *arguments], 2, look), seen[-1]

    (held, whole), (spilled, slabs) = prepare("20GB"), prepare("700MB")
    assert (whole["in_slabs"], slabs["in_slabs"]) == (False, True)
    assert whole["output"]["digest"] == slabs["output"]["digest"]
    peaks = [
        f"{result.peak_bytes / 1e6:.0f} of {record['predicted_bytes']['host'] / 1e6:.0f} MB predicted"
        for result, record in ((spilled, slabs), (held, whole))
    ]
    text = f"{spilled.seconds:.1f} s, {peaks[0]}; in memory {held.seconds:.1f} s, {peaks[1]}"
    figure(
        f"512×512×{depth} under 700 MB {' '.join(options)}", f"{text}; {spilled.seconds / held.seconds:.2f}× its time"
    )


def small_cases(count):
    folder = data.CACHE / f"small-{count}"
    if not (folder / "labelsTr" / f"c{count - 1}.nii.gz").exists():
        for role, name in (("imagesTr", "example_ct_sm"), ("labelsTr", "example_seg")):
            (folder / role).mkdir(parents=True, exist_ok=True)
            image = nib.load(data.SHARED / f"nifti/totalsegmentator/{name}.nii.gz").slicer[60:84, 40:64, 8:20]
            nib.save(image, folder / role / "c0.nii.gz")
            for n in range(1, count):
                shutil.copy(folder / role / "c0.nii.gz", folder / role / f"c{n}.nii.gz")
    return folder


def many(count):
    """The client's memory is sampled while cases run."""
    source = small_cases(count)
    with tempfile.TemporaryDirectory() as out:
        start, memory = time.perf_counter(), []
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([CTPREP, "prepare", source, out, *JOB, "--spacing", "3"], **quiet)
        while process.poll() is None:
            if os.path.isdir(f"{out}/cases"):
                memory.append(psutil.Process(process.pid).memory_info().rss / 1e6)
            time.sleep(0.2)
        seconds, cohort = time.perf_counter() - start, open_cohort(out)
        assert len(cohort) == count
        files = sum(len(names) for _, _, names in os.walk(out)) / count
    text = f"{1000 * seconds / count:.1f} ms a case in all; {files:.1f} files a case"
    figure(
        f"{count:,} cases of 24×24×12", f"{text}; client {memory[0]:.0f} MB at the first, {max(memory):.0f} MB at most"
    )


def workers(count=100):
    source, cores, stages = data.cohort(count), sorted(os.sched_getaffinity(0)), Counter()

    def add_stages(out):
        for outcome in open_cohort(out).outcomes:
            stages.update(outcome.run["seconds"])

    def on(n, after=None):
        pin = ["taskset", "-c", ",".join(map(str, cores[:n]))]
        return command(lambda out: [*pin, CTPREP, "prepare", source, out, *JOB, "--workers", n], 1, after).seconds

    one, two = on(1), on(2, add_stages)
    figure(f"{count} cases, a core a worker", f"one {one:.1f} s, two {two:.1f} s: {one / two:.2f}×")
    figure("Mean stage of those", ", ".join(f"{name} {1000 * total / count:.0f} ms" for name, total in stages.items()))


def run():
    for depth in (1200, 4000):
        in_slabs(depth)
    in_slabs(1200, "--distances", "5", "--instances", "6")
    for count in (1000, 10_000):
        many(count)
    workers()
