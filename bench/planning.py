"""Resection planning: surfaces on full-size and real livers, and cutting orders on generated sheets."""

import runpy
import shutil
import time
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from ctprep import jobs
from ctprep.engine.hardware import one_blas_thread
from ctprep.engine.resection.anatomy import Anatomy
from ctprep.engine.resection.assessment import Assessor
from ctprep.engine.resection.rules import Rules
from ctprep.engine.resection.search.propose import BEST, propose
from ctprep.engine.resection.sequence.cells import Sheet
from ctprep.engine.resection.sequence.rankers import ALLOWANCE_ML, baseline, nearest_first, shielded
from ctprep.engine.resection.supply.trees import Supply
from ctprep.kernels.backend.device import get_device
from ctprep.kernels.cutting import Simulator
from ctprep.kernels.masks.bits import Bits
from ctprep.storage.grid import Grid

from . import data, liver
from .cohort import CTPREP
from .measure import call, command, figure

TARGET_SECONDS = 3
SCENES = 256


def surfaces(lesions):
    masks, spacing = liver.case(lesions)
    masks["liver"] |= masks["tumor"]
    box = Bits.of(masks["liver"]).box(margin=8)
    masks = {name: mask[box].copy() for name, mask in masks.items()}
    grid = Grid.of(masks["liver"].shape, np.eye(3)[::-1] * spacing, np.zeros(3))
    anatomy, found = Anatomy(grid, masks.pop("liver"), masks.pop("tumor"), masks, get_device("cpu")), []

    def plan():
        assess = Assessor(fresh := replace(anatomy), Rules(), Supply.of(fresh))
        found[:] = [assess(propose(assess)[BEST]), assess]

    def drag(lifts=count(1)):  # noqa: B008
        first, *others = best.patches
        found[1]((first.lifted(next(lifts) / 10), *others))

    with one_blas_thread():  # as every job runs a case
        result, best = call(plan), found[0]
        dragged = call(drag)
    missed = " missed" * (result.seconds > TARGET_SECONDS)
    work = f"Three surfaces, {lesions} lesions in {grid.describe()} (target {TARGET_SECONDS} s{missed})"
    outcome = f"{len(best.cuts)} cuts, functional remnant {best.figures['functional_remnant_percent']}%"
    outcome += ", flagged" * bool(best.flaws)
    figure(work, f"{result.seconds:.2f} s; {outcome}")
    figure("Its figures after one cut has moved (target 0.2 s)", f"{dragged.seconds:.3f} s")
    sheet = Sheet.of(anatomy, best.cuts)
    before, after = order(Simulator(sheet.tissue, sheet.vessel), nearest_first)
    outcome = f"{before[0]:.1f} to {after[0]:.1f} min"
    figure(f"Its cutting order, {sheet.tissue.sum()} cells", f"{after[2]:.2f} s; {outcome}")


def order(start, ordered=shielded):
    """The serpentine's minutes and blood; and the search's, with the seconds that it took."""
    began = time.perf_counter()
    cells = ordered(start)
    seconds, end = time.perf_counter() - began, start.copy()
    end.follow(cells)
    return baseline(start), (end.minutes, end.blood_ml, seconds)


def scenes():
    scene = runpy.run_path(Path(__file__).parents[1] / "tests" / "sheets.py")["scene"]
    before, after = map(np.transpose, zip(*(order(Simulator(*scene(seed))) for seed in range(SCENES)), strict=True))
    saved = before - after[:2]
    figure(f"{SCENES} scenes: serpentine", f"{before[0].mean():.2f} min, {before[1].mean():.0f} mL")
    figure("Time saved (target 1.2 min)", f"{saved[0].mean():.2f} min; slower in {(saved[0] < -1e-9).sum()} scenes")
    figure("Blood saved (target 50%)", f"{saved[1].mean():.0f} mL, {saved[1].sum() / before[1].sum():.0%}")
    figure("Budget overruns (target 0)", str((saved[1] < -ALLOWANCE_ML).sum()))
    figure("Median plan (target 0.2 s)", f"{np.median(after[2]):.3f} s; slowest {after[2].max():.3f} s")


def cohort(title, source, **options):
    measured = data.CACHE / f"measured-{source.name}"
    jobs.liver(source, measured, review=False, progress=False, **options)
    margins = {}

    def look(out):
        for case in jobs.open_cohort(out):
            found, rows = case.records["verification"]["true_margin_mm"], case.records["execution"]["surfaces"]
            margins[case.name] = [found[row["surface"]] for row in rows if row["admissible"] == "yes"]

    result = command(lambda out: [CTPREP, "plan", measured, out], 2, look)
    least = min(margin for own in margins.values() for margin in own)
    outcome = f"admissible in {sum(map(bool, margins.values()))} of {len(margins)}, least true margin {least:.3f} mm"
    figure(f"`ctprep plan`, {title}", f"{result.seconds:.2f} s, {result.peak_bytes / 1e6:.0f} MB; {outcome}")


def real_livers():
    (folder := data.CACHE / "tumour-labels").mkdir(parents=True, exist_ok=True)
    for source in ("masks/msd_liver_tumour", "nifti/msd_liver_small/labelsTr"):
        shutil.copytree(data.SHARED / source, folder, dirs_exist_ok=True)
    cohort("the Decathlon's liver and tumour masks", folder, labels="liver=1,tumor=2")


def real_trees():
    """On each real tree: remove a ball around a main branch, and the outermost 2% of the liver on three sides."""
    real = runpy.run_path(Path(__file__).parents[1] / "tests" / "trees.py")["real_anatomy"]
    for case, file in (("011", "vessel_tumour"), *((f.name, "vessel") for f in sorted(liver.FOLDER.iterdir()))):
        anatomy = real(liver.FOLDER / case, file)
        trees, voxels = Supply.of(anatomy).trees, anatomy.organ_bits.voxels()
        points, tree = anatomy.grid.world(voxels), trees[-1]
        is_branch = (tree.shares > 0.15) & (np.linalg.norm(tree.points - tree.points[tree.root], axis=1) > 20)
        branch = np.argmax(tree.radii * is_branch)
        edges = (height < np.percentile(height, 2) for height in (points[:, 2], points[:, 0], -points[:, 0]))
        lost = []
        for is_removed in (np.linalg.norm(points - tree.points[branch], axis=1) < 10, *edges):
            (piece := np.zeros_like(anatomy.organ))[tuple(voxels[is_removed].T)] = True
            kept = rest = Bits.of(anatomy.organ > piece)
            for own in trees:
                kept = own.served(kept, own.severed(Bits.of(piece)))
            lost.append((rest.count() - kept.count()) / len(voxels))
        outcome = f"a branch that serves {tree.shares[branch]:.0%}: {lost[0]:.0%}; an edge: at most {max(lost[1:]):.1%}"
        figure(f"Liver disconnected in {case}/{file}, {len(trees)} trees", outcome)


def run():
    scenes()
    real_trees()
    for lesions in (1, 5, 30):
        surfaces(lesions)
    real_livers()
    for cases in (1, 4):
        cohort(f"{cases} full-size cases", liver.folder_of(cases))
