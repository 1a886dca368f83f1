"""Deformable registration: a real lung pair beside Greedy, known warps, and real contrast phases.

`python -m bench.deformable PART` runs one of them: lungs, known or phases. SimpleITK applies every transform.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from ctprep.engine.flow import Flow
from ctprep.engine.hardware import Hardware, one_blas_thread
from ctprep.engine.policy.rules import POLICIES
from ctprep.engine.register.alignment import find_alignment
from ctprep.engine.register.inputs import Scans
from ctprep.engine.register.kind import Register
from ctprep.engine.register.options import Options
from ctprep.engine.register.verify import verify_alignment
from ctprep.engine.results_folder import ResultsFolder
from ctprep.kernels.backend.device import get_device
from ctprep.storage.dicom.index import Index
from ctprep.storage.discovery.pairs import pair_up
from ctprep.storage.formats.transforms import TransformFile

from . import data, protocol, warps
from .measure import Result, call, command, row

LUNGS = data.SHARED / "pairs" / "lung_followup"
TUMOUR_LPS, TUMOUR_RADIUS_MM = (-100, -50, -180), 20
"""A ball over the tumour of HCC_011, beside the gallbladder. It is model-labelled: the study has no mask."""


def aligned(fixed, moving, freedom="deformable", device="cpu"):
    """Find and verify a transform between two `Volume`s."""
    scans = Scans(("fixed", "moving"), fixed, moving, get_device(device))
    verify_alignment(alignment := find_alignment(scans, freedom), scans)
    return alignment


def _read_field(path):
    return sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))


def _timed(fixed, moving):
    """The seconds that finding and verifying take, and the transform as SimpleITK reads it from its file."""
    volumes, start = (protocol.as_volume(fixed), protocol.as_volume(moving)), time.perf_counter()
    transform, seconds = aligned(*volumes).transform, time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        file = TransformFile.of_field(Path(folder), "case", transform.displacement(), transform.field.grid)
        file.write()
        return seconds, _read_field(file.path)


def _jacobian(transform, like):
    """At each voxel of `like` but the outer ones, where ITK takes half a difference."""
    space = like.GetSize(), like.GetOrigin(), like.GetSpacing(), like.GetDirection()
    field = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat32, *space)
    return sitk.GetArrayFromImage(sitk.DisplacementFieldJacobianDeterminant(field))[1:-1, 1:-1, 1:-1]


def _lung_scores(transform):
    marks = np.loadtxt(LUNGS / "landmarks.csv", delimiter=",", skiprows=1)
    error = np.linalg.norm(warps.apply(transform, marks[:, :3]) - marks[:, 3:], axis=1).mean()
    fixed, moving = (sitk.ReadImage(LUNGS / f"{role}_mask.mha") for role in ("fixed", "moving"))
    moved = sitk.Resample(moving, fixed, transform, sitk.sitkNearestNeighbor)
    a, b = (sitk.GetArrayFromImage(mask) > 0 for mask in (fixed, moved))
    return (
        f"{error:.3f} mm | {2 * (a & b).sum() / (a.sum() + b.sum()):.4f} | {np.sum(_jacobian(transform, fixed) <= 0)}"
    )


def lungs():
    """From the two files to the stored scan and transform: once the process has started, and as a whole command."""
    paths, scores, inside = (LUNGS / "fixed.mha", LUNGS / "moving.mha"), {}, []
    flow = Flow(Register(Options(transform="deformable"), {}, Hardware()), POLICIES["auto"])

    def one_case():
        with tempfile.TemporaryDirectory() as folder:
            results = ResultsFolder(Path(folder))
            outcome = flow.run(results, pair_up(*paths, None, Index())[0].cases[0])
            assert outcome.is_complete, outcome
            TransformFile.of_field(Path(folder), "moving", *results.store("moving").read_displacement()).write()

    def after_ours(out):
        scores["ctprep"] = scores.get("ctprep") or _lung_scores(_read_field(out / "transforms" / "moving.nii.gz"))

    def after_greedy(out):
        matrix = np.diag([-1, -1, 1, 1]) @ np.loadtxt(out / "affine.mat") @ np.diag([-1, -1, 1, 1])
        affine = sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())
        scores["Greedy"] = _lung_scores(sitk.CompositeTransform([affine, _read_field(out / "warp.nii")]))
        inside.append(float((out / "seconds").read_text()))

    warm, program = call(one_case, budget=0), [sys.executable, "-m", "ctprep.jobs.cli", "register", *paths]
    ours = command(lambda out: [*program, out, "--transform", "deformable", "--device", "cpu"], 2, after_ours)
    greedy = command(lambda out: [sys.executable, "-m", "bench.greedy", *paths, out], 1, after_greedy)
    row("Deformable registration, a lung pair", warm, {"Greedy": Result(inside[0], 0)}, 5)
    row("The same as a command, with start-up", ours, {"Greedy": greedy})
    yield "| Lung pair | Mean landmark error | Lung Dice | Folded voxels |\n|---|--:|--:|--:|"
    yield from (f"| {name} | {cells} |" for name, cells in scores.items())


def known():
    rng = np.random.default_rng(protocol.SEED)
    yield "| Known warps | Knots apart | Time | Mean error before | Mean error | 95th percentile |"
    yield "|---|--:|--:|--:|--:|--:|"
    for name, knots_mm in zip(data.SCANS, (60, 100, 80, 120), strict=True):
        moving = sitk.ReadImage(data.series_files(name), sitk.sitkInt16)
        fixed, points, truth = warps.warped(moving, rng, knots_mm)
        seconds, transform = _timed(fixed, moving)
        before, after = (np.linalg.norm(found - truth, axis=1) for found in (points, warps.apply(transform, points)))
        errors = " | ".join(f"{mm:.2f} mm" for mm in (before.mean(), after.mean(), np.percentile(after, 95)))
        yield f"| {name} | {knots_mm} mm | {seconds:.2f} s | {errors} |"


def phases():
    """Agreement is ITK's mutual information, which the deformable stage does not optimise, in the body."""
    passes = {n: sitk.ReadImage(f, sitk.sitkInt16) for n, f in data.acquisitions("hcc_011_three_phases").items()}
    side = 2 * TUMOUR_RADIUS_MM + 3
    cube = sitk.Image([side] * 3, sitk.sitkUInt8)
    cube.SetOrigin(np.subtract(TUMOUR_LPS, side // 2).tolist())
    ball = np.linalg.norm(np.indices([side - 2] * 3) - TUMOUR_RADIUS_MM, axis=0) <= TUMOUR_RADIUS_MM
    yield "| Phases | Time | Mutual information, rigid | Deformable | Tumour's volume |\n|---|--:|--:|--:|--:|"
    for first, second in ("31", "32", "12"):
        fixed, moving = passes[first], passes[second]
        pose = np.array(aligned(protocol.as_volume(fixed), protocol.as_volume(moving), "rigid").pose)
        rigid = sitk.AffineTransform(pose[:3, :3].ravel().tolist(), pose[:3, 3].tolist())
        seconds, transform = _timed(fixed, moving)
        small, judge = sitk.Cast(fixed[::3, ::3, :], sitk.sitkFloat32), sitk.ImageRegistrationMethod()
        judge.SetMetricAsMattesMutualInformation(64)
        judge.SetMetricFixedMask(small > -500)
        judge.SetMetricUseFixedImageGradientFilter(False)
        judge.SetMetricUseMovingImageGradientFilter(False)
        nats = []
        for each in (rigid, transform):
            judge.SetMovingInitialTransform(each)
            nats.append(f"{-judge.MetricEvaluate(small, sitk.Cast(moving, sitk.sitkFloat32)):.3f}")
        change = 1 / _jacobian(transform, cube)[ball].mean() - 1
        yield f"| Pass {second} onto {first} | {seconds:.2f} s | {' | '.join(nats)} | {change:+.1%} |"


def run(parts=(lungs, known, phases)):
    """The rows of the common table come first, and then a table of accuracy for each part."""
    with one_blas_thread():
        tables = [list(part()) for part in parts]
    for lines in tables:
        print("", *lines, sep="\n")


if __name__ == "__main__":
    run([{"lungs": lungs, "known": known, "phases": phases}[name] for name in sys.argv[1:]])
