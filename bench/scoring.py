"""Scores and the spacing transform beside MONAI's, on full-size cases, with how far the results differ."""

import shutil
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from ctprep import jobs
from ctprep.kernels import resample, resample_labels
from monai import metrics, transforms
from scipy import ndimage

from . import data
from .measure import CORES, Result, call, figure, row

SHAPE, SPACING = (119, 512, 512), (1.6, 0.74, 0.74)


def many_classes():
    """Folders of one case: 41 real structures, stretched to full size, and a prediction with a model's kinds of error.

    That is the truth moved by a smooth random field of about 2 mm, with a stray piece in every fourth class.
    """
    folders = [data.CACHE / "scoring" / side for side in ("truth", "predicted")]
    if (folders[1] / "case.nii.gz").exists():
        return folders
    coarse = data.read(next((data.SHARED / "nifti/totalsegmentator").glob("*seg*")))
    truth, rng = resample_labels(coarse.astype(np.uint8), SHAPE), np.random.default_rng(0)
    lines = np.ogrid[tuple(map(slice, SHAPE))]
    shifts = (resample(rng.normal(0, 2 / step, (10, 20, 20)), SHAPE) for step in SPACING)
    moved = (
        np.rint(line + shift).astype(np.int16).clip(0, n - 1)
        for line, shift, n in zip(lines, shifts, SHAPE, strict=True)
    )
    predicted, ball = truth[tuple(moved)], ndimage.iterate_structure(ndimage.generate_binary_structure(3, 1), 4)
    for value in np.unique(coarse)[1::4]:
        z, y, x = rng.integers((10, 100, 100), (100, 400, 400))
        predicted[z : z + 9, y : y + 9, x : x + 9][ball] = value
    for folder, labels in zip(folders, (truth, predicted), strict=True):
        folder.mkdir(parents=True, exist_ok=True)
        (image := sitk.GetImageFromArray(labels)).SetSpacing(SPACING[::-1])
        sitk.WriteImage(image, folder / "case.nii.gz")
    return folders


def by_monai(folders):
    """A class at a time, so that the channels fit in memory. Only the three metrics are timed."""
    truth, predicted = (torch.from_numpy(data.read(folder / "case.nii.gz")) for folder in folders)
    scores, seconds = {}, 0
    for value in truth.unique()[1:].tolist():
        pair, options = [(labels == value)[None, None] for labels in (predicted, truth)], {"include_background": True}
        start = time.perf_counter()
        dice = metrics.compute_dice(*pair, **options)
        hd95 = metrics.compute_hausdorff_distance(*pair, percentile=95, spacing=SPACING, **options)
        surface_dice = metrics.compute_surface_dice(*pair, [2.0], spacing=SPACING, **options)
        seconds += time.perf_counter() - start
        scores[str(value)] = [float(own) for own in (dice, hd95, surface_dice)]
    return scores, Result(seconds, 0)


def scores():
    folders, rows = many_classes(), []
    with tempfile.TemporaryDirectory() as scratch:

        def ours():
            shutil.rmtree(out := Path(scratch, "out"), ignore_errors=True)
            rows[:] = jobs.evaluate(*folders, out, device="cpu", progress=False)[0].records["execution"]["scores"]

        result = call(ours)
    with warnings.catch_warnings(action="ignore"):
        theirs, peer = by_monai(folders)
    row(f"`evaluate`, from files to verified results, {len(rows)} classes", result, {"MONAI's metrics alone": peer}, 20)
    keys = ("dice", "hd95_mm", "surface_dice")
    apart = np.abs([np.subtract([own[key] for key in keys], theirs[own["class"]]) for own in rows]).max(axis=0)
    figure("Their largest difference from MONAI", "Dice {:.1g}, HD95 {:.1g} mm, surface Dice {:.1g}".format(*apart))


def spacing():
    files = dict(zip(("image", "label"), data.case("liver"), strict=True))
    sample = transforms.LoadImaged(list(files), ensure_channel_first=True)(files)
    ours, theirs = (own(list(files), 1.5, mode=["bilinear", "nearest"]) for own in (jobs.Spacingd, transforms.Spacingd))
    row("`Spacingd`, an image and its labels", call(lambda: ours(sample)), {"MONAI": call(lambda: theirs(sample))}, 10)
    first, second = ours(sample), theirs(sample)
    image, labels = ((first[key] - second[key]).as_tensor().abs() for key in files)
    figure("Its largest difference from MONAI", f"{image.max():.1g} HU, and {labels.count_nonzero()} voxels' labels")


def run():
    torch.set_num_threads(CORES)
    scores()
    spacing()
