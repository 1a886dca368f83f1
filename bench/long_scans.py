"""`register` and `evaluate` as commands, at the usual size and at ten times it, in memory and under a memory limit."""

import sys

import numpy as np
import SimpleITK as sitk
from ctprep.jobs import open_cohort
from ctprep.kernels import resample, resample_labels

from . import data
from .measure import command, figure
from .scoring import many_classes


def longer(path, name, times, is_labels=False):
    """A copy with `times` as many slices, which are 0.6 as far apart."""
    if times == 1:
        return path
    if not (target := data.CACHE / "long" / name / "case.nii").exists():
        source = sitk.ReadImage(path)
        voxels = sitk.GetArrayFromImage(source)
        shape = (times * len(voxels), *voxels.shape[1:])
        voxels = resample_labels(voxels, shape) if is_labels else np.rint(resample(voxels, shape)).astype(np.int16)
        image = sitk.GetImageFromArray(voxels)
        image.SetSpacing(np.multiply(source.GetSpacing(), (1, 1, 0.6)).tolist())
        target.parent.mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(image, target)
    return target


def timed(work, job, inputs, options, limit):
    for limited in ([], ["--memory-limit", limit]) if limit else ([],):
        predicted = []
        result = command(
            lambda out, own=limited: [sys.executable, "-m", "ctprep.jobs.cli", job, *inputs, out, *options, *own],
            2,
            lambda out, own=predicted: own.append(open_cohort(out)[0].records["execution"]["predicted_bytes"]["host"]),
        )
        memory = f"{result.peak_bytes / 1e6:,.0f} MB of a predicted {predicted[0] / 1e6:,.0f} MB"
        figure(" ".join([work, *limited]), f"{result.seconds:.1f} s, {memory}")


def run():
    (fixed, _), (moving, labels) = data.case("delayed"), data.case("arterial")
    for times in (1, 10):
        pair = longer(fixed, "fixed", times), longer(moving, "moving", times)
        for transform in ("rigid", "deformable"):
            options = ["--transform", transform, "--labels", longer(labels, "labels", times, True)]
            timed(f"`register`, {transform}, {87 * times} slices", "register", pair, options, times > 1 and "1300MB")
        maps = [longer(folder / "case.nii.gz", folder.name, times, True) for folder in many_classes()]
        timed(f"`evaluate`, 41 classes, {119 * times} slices", "evaluate", maps, [], times > 1 and "1GB")
