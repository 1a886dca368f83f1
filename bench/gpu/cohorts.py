"""`prepare` on the GPU beside the same machine's cores, as whole commands with verification.

A small and a large cohort give the rate once running, and the start-up.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
from ctprep.engine.volumes.phantoms import write_full_size
from ctprep.jobs import open_cohort
from ctprep.storage.formats import nifti
from ctprep.storage.volume import Volume
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from scipy import ndimage

from ..measure import CORES, Result, command, figure, row

RECIPE = ("--spacing", "1.5", "--intensity", "abdomen_soft_tissue", "--no-calibration")


def card(cupy):
    return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()


def make_case(folder, scan):
    """The paths of one scan and its labels. A real scan gets six labels, cut from its smoothed values."""
    if scan is None:
        return sorted(write_full_size(folder, 1).glob("*/*.nii.gz"))
    image = nifti.read_volume(scan, scan.name, "image", {})
    labels = np.digitize(ndimage.uniform_filter(image.array, (3, 15, 15)), [-200, -50, 20, 60, 100, 200])
    nifti.write_volume(folder / "labels.nii.gz", Volume(labels.astype(np.uint8), image.grid))
    return Path(shutil.copy(scan, folder / "scan.nii.gz")), folder / "labels.nii.gz"


def _add_nifti(case, folder, number):
    for role, path in zip(("imagesTr", "labelsTr"), case, strict=True):
        (folder / role).mkdir(exist_ok=True)
        os.link(path, folder / role / f"case_{number}.nii.gz")


def _timed(source, count, device, cores, repeats=1):
    """The seconds of a command in which every case completed on that device, and a typical case's stages."""
    stages = {}

    def check(out):
        cohort = open_cohort(out)
        assert [case.records["execution"]["device"] for case in cohort] == [device] * count, cohort.outcomes
        seconds = [outcome.run["seconds"] for outcome in cohort.outcomes]
        stages.update({name: round(1000 * np.median([s[name] for s in seconds])) for name in seconds[0]})

    start = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores])), sys.executable]
    job = ["-m", "ctprep.jobs.cli", "prepare", source]
    return command(lambda out: [*start, *job, out, *RECIPE, "--device", device], repeats, check).seconds, stages


def _compare(encoding, add_case, cores, cases_a_core, target):
    import cupy

    sizes, seconds, title = (max(cores, 2), cases_a_core * cores), {}, f"{encoding} on {cores} cores"
    with tempfile.TemporaryDirectory() as folder:
        for done, count in zip((0, sizes[0]), sizes, strict=True):
            for number in range(done, count):
                add_case(Path(folder), number)
            for device in ("cuda", "cpu"):  # the first run may compile
                seconds[device, count], stages = _timed(folder, count, device, cores, repeats=1 if done else 2)
                figure(f"{count} cases, {title}, {device}", f"{seconds[device, count]:.2f} s; ms: {json.dumps(stages)}")
    each = {on: (seconds[on, sizes[1]] - seconds[on, sizes[0]]) / (sizes[1] - sizes[0]) for on in ("cuda", "cpu")}
    row(f"A case once running, {title}", Result(each["cuda"], 0), {"the CPU": Result(each["cpu"], 0)}, target)
    later = seconds["cuda", sizes[0]] - seconds["cpu", sizes[0]] + sizes[0] * (each["cpu"] - each["cuda"])
    figure(f"Start-up, {title}", f"{later:+.1f} s beside the CPU (target: at most +2 s)")
    if 0 < each["cuda"] < each["cpu"]:
        cases = max(int(later / (each["cpu"] - each["cuda"])) + 1, 2)
        figure("For MEASURED_WINS", f"`Win('prepare', {encoding!r}, {cases}, {cores}, {card(cupy)!r})`")


def on_all_cores(case):
    _compare(".nii.gz", lambda folder, number: _add_nifti(case, folder, number), CORES, 15, 2)


def on_four_cores(case):
    _compare(".nii.gz", lambda folder, number: _add_nifti(case, folder, number), min(CORES, 4), 20, 3)


def jpeg2000(case):
    image = nifti.read_volume(case[0], "the scan", "image", {}).reorient()
    frames = [
        imagecodecs.jpeg2k_encode(p.astype(np.int16, "C"), reversible=True, codecformat="j2k") for p in image.array
    ]
    step, *spacing = image.grid.spacing.round(4).tolist()
    d = Dataset()
    d.ensure_file_meta()
    d.file_meta.TransferSyntaxUID, d.SOPClassUID, d.Modality = uid.JPEG2000Lossless, uid.CTImageStorage, "CT"
    d.ImageType, d.ImageOrientationPatient = ["ORIGINAL", "PRIMARY", "AXIAL"], [1, 0, 0, 0, 1, 0]
    d.Rows, d.Columns, d.PixelSpacing, d.RescaleSlope, d.RescaleIntercept = *image.grid.shape[1:], spacing, 1, 0
    d.SamplesPerPixel, d.PhotometricInterpretation = 1, "MONOCHROME2"
    d.BitsAllocated, d.BitsStored, d.HighBit, d.PixelRepresentation = 16, 16, 15, 1

    def add_study(folder, number):
        (folder / str(number)).mkdir()
        d.StudyInstanceUID, d.SeriesInstanceUID, d.PatientID = f"2.25.{number + 1}", f"2.25.{number + 1}.1", str(number)
        for n, frame in enumerate(frames):
            d.SOPInstanceUID, d.InstanceNumber = f"{d.SeriesInstanceUID}.{n + 1}", n + 1
            d.ImagePositionPatient = [0, 0, round(n * step, 4)]
            d.add_new("PixelData", "OB", encapsulate([bytes(frame)]))
            d.save_as(folder / str(number) / f"{n}.dcm", enforce_file_format=True)

    _compare("JPEG 2000", add_study, CORES, 4, 3)
