"""Each job as a command and as a Python program, at the usual size and at ten times it, and under a memory limit."""

import shutil
import sys

import numpy as np
import pydicom
import SimpleITK as sitk
from ctprep import jobs
from ctprep.kernels import resample, resample_labels

from . import data, liver
from .cohort import CTPREP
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


def study(image, times):
    """A volume as a DICOM series, with the header of a real slice, and a zip archive of that."""
    folder = data.CACHE / "long" / f"study-{times}"
    if not folder.with_suffix(".zip").exists():
        folder.mkdir(parents=True, exist_ok=True)
        d, volume = pydicom.dcmread(data.series_files("arterial")[0]), sitk.ReadImage(image)
        d.PixelSpacing, d.SliceThickness = [f"{step:.6f}" for step in volume.GetSpacing()[:2]], volume.GetSpacing()[2]
        d.PixelRepresentation, d.RescaleIntercept = 1, -1024
        for n, plane in enumerate(sitk.GetArrayViewFromImage(volume)):
            d.ImagePositionPatient = [f"{at:.4f}" for at in volume.TransformIndexToPhysicalPoint((0, 0, n))]
            d.InstanceNumber, d.SOPInstanceUID, d.PixelData = n + 1, f"2.25.{n + 1}", (plane + 1024).tobytes()
            d.save_as(folder / f"{n}.dcm")
        shutil.make_archive(str(folder), "zip", folder)
    return folder, folder.with_suffix(".zip")


def manifest(name, **columns):
    path = data.CACHE / "long" / f"{name}.csv"
    path.write_text(f"case,{','.join(columns)}\nlong,{','.join(map(str, columns.values()))}\n")
    return path


def timed(work, job, inputs, limit=None, **options):
    inputs = list(map(str, inputs))
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    given = {name: str(value) for name, value in options.items()}
    program = f"import sys, ctprep.jobs; ctprep.jobs.{job}(*{inputs!r}, sys.argv[1], **{given!r})"
    ways = {
        "command": lambda out: [CTPREP, job, *inputs, out, *flags],
        "Python": lambda out: [sys.executable, "-c", program, out],
    }
    if limit:
        ways[f"--memory-limit {limit}"] = lambda out: [*ways["command"](out), "--memory-limit", limit]
    results = {way: command(arguments, 2) for way, arguments in ways.items()}
    figure(work, "; ".join(f"{way} {r.seconds:.1f} s, {r.peak_bytes / 1e6:,.0f} MB" for way, r in results.items()))


def scans(times):
    (fixed, _), (moving, labels) = data.case("delayed"), data.case("arterial")
    fixed, moving = longer(fixed, "fixed", times), longer(moving, "moving", times)
    labels, size, limit = longer(labels, "labels", times, True), f"{87 * times} slices", times > 1 and "1300MB"
    for transform in ("rigid", "deformable"):
        timed(
            f"`register`, {transform}, {size}", "register", (fixed, moving), limit, transform=transform, labels=labels
        )
    maps = [longer(folder / "case.nii.gz", folder.name, times, True) for folder in many_classes()]
    timed(f"`evaluate`, 41 classes, {119 * times} slices", "evaluate", maps, times > 1 and "1GB")
    folder, archive = study(moving, times)
    timed(f"`prepare`, a zipped study, {size}", "prepare", [archive], times > 1 and "700MB", spacing=1.5)
    phases = manifest(f"phases-{times}", arterial=moving, delayed=fixed, label=labels)
    timed(f"`prepare`, two phases, {size}", "prepare", [phases], channels="arterial,delayed", spacing=1.5)
    prepared = data.CACHE / "long" / f"prepared-{times}"
    jobs.prepare(manifest(f"study-{times}", image=folder, label=labels), prepared, spacing=1.5, progress=False)
    for format in ("dicom-seg", "rtstruct"):
        timed(f"`export`, {format}, 7 classes, {size}", "export", [prepared], format=format)


def livers(count):
    source, measured = liver.folder_of(count), data.CACHE / "long" / f"measured-{count}"
    timed(f"`liver`, {count} of 121 slices", "liver", [source])
    jobs.liver(source, measured, progress=False)
    timed(f"`plan`, {count} of 121 slices", "plan", [measured])


def run():
    for times in (1, 10):
        scans(times)
        livers(times)
