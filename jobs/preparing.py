"""`prepare`: survey the training cases, freeze one recipe, and run every case."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from ..engine.flow import Flow, Outcome, Recovery, Trail, settle
from ..engine.geometry import spacing_zyx
from ..engine.guard import Choice
from ..engine.policies import POLICIES, Policy
from ..engine.prepare.inputs import survey
from ..engine.prepare.kind import Prepare
from ..engine.prepare.options import Options
from ..engine.prepare.plan import peak_bytes, uncropped
from ..engine.prepare.recipe import Profile, inspect_cohort, is_calibrated, patch_size, resolve_recipe
from ..engine.records import link, versions
from ..engine.series import chosen, every_series
from ..storage.cases import Case, Dataset, Scan
from ..storage.errors import CaseError
from ..storage.files import digest_json, stamp
from ..storage.grid import Grid
from ..storage.ledger import Ledger
from .batch import Batch, open_batch
from .cohort import Cohort
from .resources import Resources


def prepare(
    input: str | Path,
    out: str | Path,
    *,
    task: str | None = None,
    policy: str = "auto",
    spacing: float | str | None = None,
    intensity: str | None = None,
    interpolation: str = "linear",
    crop: bool = True,
    calibration: bool = True,
    phase: str | int | None = None,
    all_series: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory_limit: int | str | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Cohort:
    """Prepare the scans at `input` into the folder `out`, or resume doing so.

    The arguments are the options of `ctprep prepare`. A bad case is quarantined in the result; only a request
    that cannot be carried out at all raises, with `UsageError`.

    >>> cohort = prepare("Task03_Liver", "prepared", task="abdomen")
    """
    options = Options.parse(
        task=task,
        policy=policy,
        spacing=spacing,
        intensity=intensity,
        interpolation=interpolation,
        crop=crop,
        calibration=calibration,
        phase=phase,
        all_series=all_series,
    )
    resources = Resources.parse(device, workers, memory_limit, scheduler)
    with open_batch("prepare", out, resources, progress) as batch:
        dataset = batch.discover(Path(input))
        dataset = every_series(dataset, options.wish) if options.all_series else dataset
        batch.enrol(dataset.cases)
        _run(batch, dataset, options, Prepare(dataset.structure_values(), resources.hardware, options.wish))
        return batch.finish()


@dataclass(frozen=True)
class Preview:
    """What the headers say, before any voxel is read."""

    scans: dict[str, Scan]
    """The scan that each usable case would start with."""
    grids: dict[str, Grid]
    profile: Profile
    choice: Choice
    trail: Trail

    @staticmethod
    def of(dataset: Dataset, options: Options, kind: Prepare) -> "Preview":
        scans, grids, profile, trail = {}, {}, Profile(), Trail()
        for case in dataset.cases:
            if scan := _first_choice(kind, POLICIES[options.policy], case):
                scans[case.name] = scan
                grids[case.name] = grid = scan.header()[0]
                if case.split == "train":
                    profile.add({"spacing": spacing_zyx(grid).tolist()})
        choice = settle(inspect_cohort(options, profile), POLICIES[options.policy], Recovery(), trail, lambda c: c)
        return Preview(scans, grids, profile, choice, trail)

    def peaks(self, spacing: float | Literal["native"] | None) -> dict[str, int]:
        """Each case's memory: to prepare it at `spacing` or, with None, to survey it."""
        return {name: peak_bytes(g, uncropped(g, spacing) if spacing else None) for name, g in self.grids.items()}


def _first_choice(kind: Prepare, policy: Policy, case: Case) -> Scan | None:
    try:
        return None if case.problem else settle(kind.inspect(case), policy, Recovery(), Trail(), partial(chosen, case))
    except (CaseError, OSError):
        return None


def _run(batch: Batch, dataset: Dataset, options: Options, kind: Prepare) -> None:
    flow = Flow(kind, POLICIES[options.policy])
    preview = Preview.of(dataset, options, kind)
    profile, choice = preview.profile, preview.choice
    if is_calibrated(options, choice) or choice["geometry"] == "planner_isotropic":
        training = [case for case in dataset.cases if case.split == "train" or case.name not in preview.grids]
        profile = _survey(batch, flow, options, training, preview.peaks(None))
        if not any(outcome.state == "pending" for outcome in batch.outcomes.values()):
            return
    recipe = resolve_recipe(options, choice, profile, dataset.classes, kind.structures)
    typical = np.median(profile.spacings or [[1.0] * 3], axis=0) if recipe.spacing == "native" else recipe.spacing
    decision = {"policy": options.policy, "choice": choice, **preview.trail.audit}
    decision |= {"run": preview.trail.record(preview.trail.state), "patch_size": patch_size(typical)}
    decision["recipe"] = recipe.model_dump(mode="json")
    batch.records = link({"profile": inspect_cohort(options, profile).profile, "decision": decision})
    flow = replace(flow, kind=replace(kind, recipe=recipe))
    batch.run("Preparing", flow, dataset.cases, preview.peaks(recipe.spacing))


def _survey(batch: Batch, flow: Flow, options: Options, cases: Sequence[Case], peaks: dict[str, int]) -> Profile:
    """Read the voxels of each case that has not been read before. One that fails stays out of the profile."""
    ledger, profile = Ledger(batch.workspace.root / ".cache" / "survey"), Profile()
    keys, todo = {}, []
    for case in cases:
        masks = [[mask.structures for mask in scan.masks] for scan in case.scans]
        files = stamp(file for file in case.files if file.exists())
        keys[case.name] = digest_json([versions()["ctprep"], flow.policy.name, asdict(options.wish), files, masks])
        if not case.problem and (known := ledger.get(keys[case.name])):
            profile.add(known)
        else:
            todo.append(case)
    outcome: Outcome
    for case, outcome in batch.each("Surveying", partial(flow.survey, survey), todo, peaks):
        if not outcome.is_complete:
            batch.report(outcome)
        elif case.split == "train":
            ledger.put(keys[case.name], outcome.columns)
            profile.add(outcome.columns)
    return profile
