"""Rigid registration of scans in memory, pyramids included: known transforms, harder ones, and real phases.

`python -m bench.registration PART` runs one of them: known, hard or phases.
"""

import sys
import time
from collections import defaultdict
from functools import partial

import numpy as np
import SimpleITK as sitk
from ctprep.engine.hardware import one_blas_thread
from ctprep.engine.register.pyramids import Pair
from ctprep.engine.register.rigid.alignment import align
from ctprep.kernels.backend.device import get_device

from . import data, protocol
from .measure import Result, call, row
from .registration_peers import SIMPLEITK_CAREFUL, SIMPLEITK_QUICK, elastix, simpleitk

TRIALS_EACH, HARD_TRIALS_EACH = 2, 25


def ours(fixed, moving, metric="mi", reverse=False):
    """Each method gets the scans in its own form, and returns a call that finds the pose."""
    volumes = protocol.as_volume(fixed), protocol.as_volume(moving)

    def find():
        pair = Pair.of(*volumes, get_device("cpu"))
        if reverse:
            align(pair.reversed(), metric, seed=1, thorough=True)
        return align(pair, metric).pose

    return find


def peer(function, **settings):
    return lambda fixed, moving: partial(function, fixed, moving, **settings)


def scans():
    """Each full-size scan at 1.5 mm, with its body."""
    for name in data.SCANS:
        image = protocol.isotropic(sitk.ReadImage(data.series_files(name)))
        yield image, protocol.body(image)


def _mean(results):
    return Result(np.mean([result.seconds for result in results]), max(result.peak_bytes for result in results))


def known():
    methods = {
        "ctprep": ours,
        "ctprep, correlation": partial(ours, metric="correlation"),
        "ctprep, with the verifier's reverse search": partial(ours, reverse=True),
        "SimpleITK, 15,000 points": peer(simpleitk, levels=SIMPLEITK_QUICK),
        "SimpleITK, 30,000 points": peer(simpleitk, levels=SIMPLEITK_CAREFUL),
        "elastix, tuned": peer(elastix),
    }
    rng, results, scores = np.random.default_rng(protocol.SEED), defaultdict(list), defaultdict(list)
    for image, body in scans():
        targets = protocol.targets(body, rng)
        for _ in range(TRIALS_EACH):
            trial = protocol.perturb(image, targets, rng)
            judge = protocol.Judge(trial.fixed, trial.moving, body, 10**5)
            for name, method in methods.items():
                find, poses = method(trial.fixed, trial.moving), []
                results[name].append(call(lambda: poses.append(find()), budget=0))  # noqa: B023
                scores[name].append([*trial.errors(poses[0]), judge.ncc(poses[0]) - judge.ncc(np.eye(4))])
    means = {name: _mean(each) for name, each in results.items()}
    row("Registration at 1.5 mm", means["ctprep"], {n: r for n, r in means.items() if "ctprep" not in n}, 10)
    yield "| Known transforms | Mean time | Median TRE50 | Median TRE95 | Worst TRE95 | Mean ΔNCC |"
    yield "|---|--:|--:|--:|--:|--:|"
    for name, (tre50, tre95, gains) in ((name, np.transpose(each)) for name, each in scores.items()):
        errors = " | ".join(f"{mm:.3f} mm" for mm in (np.median(tre50), np.median(tre95), tre95.max()))
        yield f"| {name} | {means[name].seconds * 1000:.0f} ms | {errors} | {gains.mean():+.3f} |"


def hard():
    rng, scores = np.random.default_rng(protocol.SEED), defaultdict(list)
    for image, body in scans():
        targets = protocol.targets(body, rng)
        for _ in range(HARD_TRIALS_EACH):
            trial = protocol.harden(image, targets, rng)
            for metric in ("mi", "correlation"):
                find, start = ours(trial.fixed, trial.moving, metric), time.perf_counter()
                pose = find()
                scores[metric].append([time.perf_counter() - start, trial.errors(pose)[1]])
    yield "| Harder trials | Median time | TRE95 ≤ 0.5 mm | Median TRE95 | Worst TRE95 |\n|---|--:|--:|--:|--:|"
    for metric, (seconds, tre95) in ((metric, np.transpose(each)) for metric, each in scores.items()):
        passed, errors = f"{np.sum(tre95 <= 0.5)} of {len(tre95)}", f"{np.median(tre95):.3f} mm | {tre95.max():.3f} mm"
        yield f"| ctprep, {metric} | {np.median(seconds) * 1000:.0f} ms | {passed} | {errors} |"


def phases():
    """At the scanner's own resolution. elastix runs with and without the body mask, which is made for it untimed."""
    passes = {
        n: sitk.ReadImage(files, sitk.sitkFloat32) for n, files in data.acquisitions("hcc_011_three_phases").items()
    }
    results, lines = defaultdict(list), []
    for first, second in ("31", "32", "12"):
        fixed, moving = passes[first], passes[second]
        body = protocol.body(fixed)
        judge = protocol.Judge(fixed, moving, body, 10**6)
        values = [judge.mi(np.eye(4))]
        for name, method in {
            "ctprep": ours,
            "elastix, tuned": peer(elastix),
            "elastix, masked": peer(elastix, mask=body),
        }.items():
            find, poses = method(fixed, moving), []
            results[name].append(call(lambda: poses.append(find()), budget=0))  # noqa: B023
            values.append(judge.mi(poses[0]))
        lines.append(f"| Pass {second} onto {first} | {' | '.join(f'{value:.4f}' for value in values)} |")
    means = {name: _mean(each) for name, each in results.items()}
    row("Registration of contrast phases", means.pop("ctprep"), means, 5)
    yield f"| Mutual information | Before | {' | '.join(results)} |\n|---|--:|--:|--:|--:|"
    yield from lines


def run(parts=(known, hard, phases)):
    """The rows of the common table come first, and then a table of accuracy for each part."""
    with one_blas_thread():  # as every job runs a case; no peer uses NumPy's BLAS
        tables = [list(part()) for part in parts]
    for lines in tables:
        print("", *lines, sep="\n")


if __name__ == "__main__":
    run([{"known": known, "hard": hard, "phases": phases}[name] for name in sys.argv[1:]])
