"""`register`: find the pairs, run each, and write the transforms of those that are complete."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ...engine.flow import CORRECT_ONLY, Flow
from ...engine.options import parsed
from ...engine.policy.rules import POLICIES
from ...engine.records import unlink
from ...engine.register.kind import Register
from ...engine.register.options import Options
from ...engine.register.pairing import every_phase, first_choice
from ...engine.register.plan import peak_bytes
from ...engine.results_folder import ResultsFolder
from ...storage.cases import Dataset
from ...storage.discovery.pairs import ROLES, PairCase, pair_up, read_pairs
from ...storage.errors import UsageError
from ...storage.formats.transforms import transform_file, write_transform
from ..driver import Batch, Request, open_batch
from ..executors.resources import Resources
from ..results.cohort import Cohort


def register(
    *paths: str | Path,
    fixed: str | Path | None = None,
    moving: str | Path | None = None,
    out: str | Path | None = None,
    pairs: str | Path | None = None,
    labels: str | Path | None = None,
    metric: str = "mi",
    patients: str = "auto",
    fixed_phase: str | int | None = None,
    moving_phase: str | int | None = None,
    spacing: float | str = "native",
    interpolation: str = "linear",
    device: str = "auto",
    workers: int | None = None,
    memory_limit: int | str | None = None,
    time_limit: float | str | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Cohort:
    """Align moving scans rigidly to fixed ones, into the folder `out`, or resume doing so.

    The arguments are those of `ctprep register`: `fixed`, `moving` and `out`, or `out` and `pairs`. A pair that
    cannot be aligned is quarantined in the result; only a request that cannot be carried out raises `UsageError`.

    >>> cohort = register("baseline.nii.gz", "follow_up.nii.gz", "aligned")
    >>> cohort = register("aligned", pairs="pairs.csv")
    """
    *sources, root = _complete(paths, [fixed, moving, out], pairs, labels)
    given = {"metric": metric, "patients": patients, "fixed_phase": fixed_phase, "moving_phase": moving_phase}
    options = parsed(Options, given | {"spacing": spacing, "interpolation": interpolation})
    resources = Resources.parse(device, workers, memory_limit, scheduler, time_limit)
    inputs = dict(zip(ROLES if pairs is None else ["pairs"], sources, strict=True))
    request = Request("register", {**inputs, "labels": labels}, options.model_dump(mode="json"))
    with open_batch(request, root, resources, progress) as batch:
        dataset, has_template = _discover(batch, sources, None if labels is None else _absolute(labels), options)
        if options.patients == "auto":
            options = options.model_copy(update={"patients": "different" if has_template else "same"})
        _run(batch, dataset, Register(options, dataset.structure_values(), resources.hardware))
        if rough := sum(outcome.columns.get("match") == "outline" for outcome in batch.outcomes.values()):
            batch.notes.append(
                f"Matched by outline only, as different patients: {rough}. --patients same refuses those."
            )
        return batch.finish()


def write_transforms(workspace: ResultsFolder, cases: Iterable[str]) -> None:
    """Write the transforms of complete cases, from their records."""
    for case in cases:
        pose = unlink(workspace.store(case).records)["decision"]["plan"]["pose"]
        write_transform(transform_file(workspace.root, case), np.array(pose))


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


def _complete(
    paths: Sequence[str | Path], named: list[str | Path | None], pairs: str | Path | None, labels: object
) -> list[Path]:
    """FIXED, MOVING and OUT, or the CSV file and OUT, whether they came by position or by name."""
    places, left = named if pairs is None else [pairs, named[2]], list(paths)
    if places.count(None) != len(left) or (pairs is not None and named[:2] != [None, None]):
        raise UsageError("Give FIXED MOVING OUT, or --pairs CSV OUT.")
    if pairs is not None and labels is not None:
        raise UsageError("--labels does not go with --pairs. Add a labels column to the CSV file.")
    return [_absolute(left.pop(0) if place is None else place) for place in places]


def _discover(batch: Batch, sources: list[Path], labels: Path | None, options: Options) -> tuple[Dataset, bool]:
    root, index = batch.workspace.root, batch.index
    if len(sources) == 1:
        dataset, has_template = read_pairs(sources[0], index), False
    else:
        dataset, has_template = pair_up(sources[0], sources[1], labels, index)
        cases = [part for case in dataset.cases if isinstance(case, PairCase) for part in every_phase(case, options)]
        dataset = Dataset(cases, dataset.classes, dataset.notes)
    stores = root.resolve() / "cases"
    if any(file.resolve().is_relative_to(stores) for case in dataset.cases for s in case.scans for file in s.files[:1]):
        raise UsageError(f"{root} holds some of the input, which the results would replace. Choose another OUT.")
    batch.notes += dataset.notes
    return dataset, has_template


def _run(batch: Batch, dataset: Dataset, kind: Register) -> None:
    """A transform goes before its case can change, and comes back once the case is complete."""
    workspace, flow = batch.workspace, Flow(kind, POLICIES["auto"], CORRECT_ONLY)
    peaks, outdated = {}, set(workspace.stored_cases())
    for case in dataset.cases:
        assert isinstance(case, PairCase)
        if flow.resume(workspace, case):
            outdated.discard(case.name)
            continue
        outdated.add(case.name)
        if scans := first_choice(case, kind.options):
            peaks[case.name] = peak_bytes(scans, kind.options)
    for name in outdated:
        transform_file(workspace.root, name).unlink(missing_ok=True)
    batch.enrol(dataset.cases)
    try:
        batch.run("Registering", flow, dataset.cases, peaks)
    finally:
        write_transforms(workspace, [name for name, outcome in batch.outcomes.items() if outcome.is_complete])
