"""nnU-Net 2.8's raw and preprocessed folders."""

import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ...engine import splits
from ...engine.corrections.saved import Corrections
from ...engine.corrections.source_grid import corrected_on
from ...engine.prepare.recipe import Recipe
from ...engine.restore import VALUES_KEY, nnunet_classes
from ...engine.roster import recorded_inputs
from ...engine.stored.case import StoredCase
from ...engine.stored.nnunet_case import training_files, write_training_case
from ...engine.stored.nnunet_plans import fingerprint, plans
from ...engine.stored.writer import Files, Writer, channel_files
from ...storage.destination import Destination
from ...storage.errors import CaseError, UsageError
from ...storage.grid import Array
from ...storage.zarr.store import MAIN_LAYER
from .. import driver
from ..api import specify
from ..kinds.prepare import PrepareJob
from ..progress import Display
from ..results.cohort import Cohort
from .folder import write_cases

_DESCRIPTIONS = ("dataset.json", "splits_final.json")
_ON_READING = ("task", "phase", "all_series", "orientation", "images", "masks", "channels", "transform")


def check(cohort: Cohort, root: Path, is_raw: bool) -> None:
    if cohort.job != "prepare" or not (recipe := cohort.recipe):
        raise UsageError(f"nnU-Net's formats are made from the output of prepare, and {cohort.path} is not that.")
    if is_raw and not _training(cohort):
        raise UsageError(f"{cohort.path} has no training case with labels, and nnU-Net needs some.")
    if not re.match(r"Dataset\d{3}_.", root.name):
        raise UsageError(f"nnU-Net finds a data set by its folder's name. Name it like {root.parent}/Dataset001_Name.")
    if is_raw:
        return
    if recipe["spacing"] == "native" or not recipe["knots"]:
        raise UsageError(
            "nnU-Net trains on one spacing and normalised values. Use --format nnunet-raw for this cohort."
        )
    if not find_spec("blosc2"):
        raise UsageError("--format nnunet needs blosc2, which comes with nnU-Net. Run: pip install blosc2")


def _training(cases: Iterable[StoredCase]) -> list[StoredCase]:
    sides = splits.split(cases, 0, 0, {})
    return [case for case in sides["train"] + sides["val"] if case.store.layers]


def _numbering(cohort: Cohort) -> tuple[dict[int, str], Array]:
    """The classes in nnU-Net's order, and a table from the cohort's values to nnU-Net's numbers."""
    classes = nnunet_classes(cohort.classes)
    table = np.zeros(2**16, np.uint8 if len(classes) < 256 else np.uint16)
    table[list(classes)] = np.arange(1, len(classes) + 1)
    return classes, table


def _write_description(folder: Destination, cohort: Cohort, training: Sequence[StoredCase], is_raw: bool) -> None:
    """nnU-Net normalises a channel by its name. One that it does not know is standardised case by case."""
    kinds = [(own.kind, own.name) for own in Recipe.model_validate(cohort.recipe).channels] or [("ct", "")]
    names = [{"ct": "CT", "plain": "noNorm"}.get(kind, name) if is_raw else "noNorm" for kind, name in kinds]
    classes, labels = nnunet_classes(cohort.classes), {"background": 0}
    for number, (value, name) in enumerate(classes.items(), 1):
        labels[f"{name}_{value}" if name in labels else name] = number
    facts = {"channel_names": dict(enumerate(names)), "labels": labels}
    facts |= {"numTraining": len(training), "file_ending": ".nii.gz"}
    folder.write_json("dataset.json", facts | {VALUES_KEY: [0, *classes]})
    folds = splits.nnunet_folds(training, cohort.dealt, cohort.arrivals)
    folder.write_json("splits_final.json", [{k: [case.name for case in v] for k, v in fold.items()} for fold in folds])


def write_raw(cohort: Cohort, folder: Destination, display: Display) -> dict[str, str]:
    """nnU-Net resamples and normalises for itself, so a cohort that is not plain HU is read from its source again."""
    recipe = cohort.recipe or {}
    is_plain = recipe["spacing"] == "native" and not recipe["knots"]
    plain = cohort if is_plain else _plain(cohort, folder.scratch / "native", display)
    by_source = {} if is_plain else {_source(case): case for case in plain}
    training, table = {case.name for case in _training(cohort)}, _numbering(cohort)[1]

    def files(case: StoredCase) -> Files:
        side = "Tr" if case.name in training else "Ts"
        labels = {f"labels{side}/{case.name}.nii.gz": MAIN_LAYER} if case.store.layers else {}
        return {**channel_files(case, f"images{side}"), **labels}

    def write(writer: Writer) -> None:
        if not (same := writer.case if is_plain else by_source.get(_source(writer.case))):
            cause = "its source has changed, or is not the series that the usual rules choose"
            raise CaseError(writer.case.name, cause, "Run prepare again, with --spacing native --intensity hu.")
        if not is_plain and (corrections := Corrections.read(cohort.path, writer.case.name)).versions:
            corrections.check(None)
            writer.correct = corrected_on(same.store.grid(), writer.case.store.grid(), corrections)
        writer.case = same
        writer.niftis(table)

    problems = write_cases(folder, cohort, files, write, display, _DESCRIPTIONS)
    _write_description(folder, cohort, [case for case in _training(cohort) if case.name not in problems], is_raw=True)
    return problems


def _plain(cohort: Cohort, folder: Path, display: Display) -> Cohort:
    if not (inputs := recorded_inputs(cohort.path)):
        remedy = "Restore it, or prepare with --spacing native --intensity hu."
        raise UsageError(f"The raw format needs the source scans, and sources.csv is missing. {remedy}")
    if not Path(inputs["input"]).exists():
        remedy = f"Put them back, or correct the first row of {cohort.path / 'sources.csv'}."
        raise UsageError(f"The raw format needs the source scans, and {inputs['input']} is gone. {remedy}")
    options = {name: cohort.options.get(name) for name in _ON_READING}
    job = PrepareJob(specify("prepare", **inputs, out=folder, spacing="native", intensity="hu", crop=False, **options))
    job.labelled_as = Recipe.model_validate(cohort.recipe)
    return driver.run(job, Display(display.enabled))


def _source(case: StoredCase) -> tuple[str, ...]:
    """What a case was made from. Names cannot tell, since a cohort keeps its own when namesakes are added."""
    records = case.records
    return records["execution"]["input"]["digest"], *records["profile"]["structures"]


def write_preprocessed(cohort: Cohort, folder: Destination, display: Display) -> dict[str, str]:
    training, (classes, table) = {case.name: case for case in _training(cohort)}, _numbering(cohort)
    shapes, samples = {}, {}

    def files(case: StoredCase) -> Files:
        return training_files(case.name) if case.name in training else channel_files(case, "imagesTs")

    def write(writer: Writer) -> None:
        writer.niftis(table)
        if (name := writer.case.name) in training:
            shapes[name], samples[name] = writer.case.shape, write_training_case(writer, classes, table)

    if clashing := [name for name in training if name.endswith("_seg")]:
        raise UsageError(f"nnU-Net would take the case {clashing[0]} for a label map. Rename it in a manifest.")
    descriptions = [*_DESCRIPTIONS, "dataset_fingerprint.json", "nnUNetPlans.json"]
    problems = write_cases(folder, cohort, files, write, display, descriptions)
    if written := [name for name in training if name not in problems]:
        spacing = np.broadcast_to(Recipe.model_validate(cohort.recipe).spacing, 3).tolist()
        facts = fingerprint([shapes[name] for name in written], spacing, np.hstack([samples[n] for n in written]))
        folder.write_json("dataset_fingerprint.json", facts)
        folder.write_json("nnUNetPlans.json", plans(folder.root.name, facts, cohort.patch_size or []))
        _write_description(folder, cohort, [training[name] for name in written], is_raw=False)
    return problems
