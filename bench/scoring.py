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
from ctprep.engine.volumes.geometry import union
from ctprep.kernels import measure_labels, resample, resample_labels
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


def by_monai(truth, predicted, value):
    """The three scores of one class, and the seconds that they took."""
    pair = [torch.from_numpy(labels == value)[None, None] for labels in (predicted, truth)]
    start, options = time.perf_counter(), {"include_background": True}
    dice = metrics.compute_dice(*pair, **options)
    hd95 = metrics.compute_hausdorff_distance(*pair, percentile=95, spacing=SPACING, **options)
    surface_dice = metrics.compute_surface_dice(*pair, [2.0], spacing=SPACING, **options)
    return float(dice), float(hd95), float(surface_dice), time.perf_counter() - start


def scores():
    """ctprep is timed from the files to verified results, and MONAI only inside its three functions."""
    folders, rows = many_classes(), []
    with tempfile.TemporaryDirectory() as scratch:

        def ours():
            shutil.rmtree(out := Path(scratch, "out"), ignore_errors=True)
            rows[:] = jobs.evaluate(*folders, out, device="cpu", progress=False)[0].records["execution"]["scores"]

        result = call(ours)
    maps, values = [data.read(folder / "case.nii.gz") for folder in folders], [int(own["class"]) for own in rows]
    boxes = [union([measure_labels(labels).box(value) for labels in maps]) for value in values]
    with warnings.catch_warnings(action="ignore"):
        cropped = np.array([by_monai(*(m[box] for m in maps), value) for value, box in zip(values, boxes, strict=True)])
        whole = np.mean([by_monai(*maps, value)[3] for value in values[3::6]]) * len(values)
    work = f"`evaluate`, {len(values)} classes"
    row(work, result, {"MONAI, timed on every sixth class": Result(whole, 0)}, 20)
    row(work, result, {"MONAI, given each class already cropped": Result(cropped[:, 3].sum(), 0)})
    apart = np.abs([[own[key] for key in ("dice", "hd95_mm", "surface_dice")] for own in rows] - cropped[:, :3]).max(0)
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
