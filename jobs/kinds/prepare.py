"""`prepare`: survey the training cases, freeze one recipe, and run every case."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from ...engine.flow import Flow, Outcome, Recovery, Trail, settle
from ...engine.policy.custom import Absent, CustomPolicy, find_policy
from ...engine.policy.guard import Choice
from ...engine.policy.rules import POLICIES, Policy, Rules
from ...engine.policy.series import candidates, every_series
from ...engine.prepare.inputs import survey
from ...engine.prepare.kind import Prepare
from ...engine.prepare.options import Options
from ...engine.prepare.recipe import (
    Profile,
    Recipe,
    class_names,
    class_values,
    inspect_cohort,
    is_calibrated,
    patch_size,
    resolve_recipe,
)
from ...engine.prepare.stash import Stash
from ...engine.records import link, versions
from ...engine.results_folder import ResultsFolder
from ...engine.volumes.geometry import spacing_zyx
from ...storage.cache import DiskCache
from ...storage.cases import Case, Dataset, Scan
from ...storage.discovery.layouts import with_lone_masks_named
from ...storage.errors import CaseError, UsageError
from ...storage.files import digest_json, stamp
from ..driver import ORIGINAL, Batch, Request, open_batch
from ..executors.resources import Resources
from ..results.cohort import Cohort

_STASHED_BYTES = 5
"""For each voxel of a float32 scan with its labels."""
_SMALLEST_STASH = 2**24


def prepare(
    input: str | Path,
    out: str | Path,
    *,
    task: str | None = None,
    policy: str | Policy = "auto",
    llm_url: str | None = None,
    llm_model: str | None = None,
    spacing: float | str | None = None,
    intensity: str | None = None,
    interpolation: str = "linear",
    crop: bool = True,
    calibration: bool = True,
    phase: str | int | None = None,
    all_series: bool = False,
    distances: str | Sequence[str | int] | None = None,
    instances: str | Sequence[str | int] | None = None,
    recipe: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    memory_limit: int | str | None = None,
    time_limit: float | str | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Cohort:
    """Prepare the scans at `input` into the folder `out`, or resume doing so.

    The arguments are the options of `ctprep prepare`. A bad case is quarantined in the result; only a request
    that cannot be carried out at all raises, with `UsageError`.

    >>> cohort = prepare("Task03_Liver", "prepared", task="abdomen")
    """
    chooser = Absent(str(policy)) if ORIGINAL.get() is not None else find_policy(policy, llm_url, llm_model)
    options = Options.parse(
        task=task,
        policy=chooser.name,
        spacing=spacing,
        intensity=intensity,
        interpolation=interpolation,
        crop=crop,
        calibration=calibration,
        phase=phase,
        all_series=all_series,
        distances=distances,
        instances=instances,
    )
    resources = Resources.parse(device, workers, memory_limit, scheduler, time_limit)
    frozen = ORIGINAL.get() if recipe is None else _frozen(recipe)
    if frozen is not None:
        is_same = frozen.path.resolve() == Path(out).resolve()
        series = {} if is_same else {"phase": None, "all_series": False}
        options = options.under(Options.model_validate(frozen.options | series))
    if options.policy != chooser.name:
        if options.policy not in POLICIES:
            raise UsageError(f"The recipe was made with the policy {options.policy}. Give that --policy again.")
        chooser = POLICIES[options.policy]
    request = Request("prepare", {"input": input}, options.model_dump(mode="json"), surveys=frozen is None)
    with open_batch(request, out, resources, progress) as batch:
        dataset = with_lone_masks_named(batch.discover(Path(input)))
        dataset = every_series(dataset, options.preference) if options.all_series else dataset
        kind = Prepare(
            dataset.structure_values(), resources.hardware, options.preference, named=frozenset(dataset.classes)
        )
        flow = Flow(kind, contained(chooser, batch.workspace))
        if frozen is None:
            class_values([*options.distances, *options.instances], class_names(dataset.classes, kind.structures))
            _run(batch, dataset, options, kind, flow)
        else:
            _run_frozen(batch, dataset, kind, flow, frozen)
        return batch.finish()


@dataclass(frozen=True)
class Preview:
    """What the headers say, before any voxel is read. No policy is asked."""

    scans: dict[str, Scan]
    """The best scan of each usable case."""
    profile: Profile

    @staticmethod
    def of(dataset: Dataset, kind: Prepare) -> "Preview":
        scans, profile = {}, Profile()
        for case in dataset.cases:
            with suppress(CaseError, OSError):
                if not case.problem and (ranked := kind.inspect(case).catalog.choices["series"]):
                    scans[case.name] = scan = candidates(case)[ranked[0]]
                    if case.split == "train":
                        profile.add({"spacing": spacing_zyx(scan.header()[0]).tolist()})
        return Preview(scans, profile)

    def peaks(self, kind: Prepare, spacing: float | Literal["native"] | None) -> tuple[dict[str, int], bool]:
        """Each case's memory, to prepare it at `spacing` or with None to survey it; and whether any is spilled."""
        peaks, splits = {}, False
        for name, scan in self.scans.items():
            with suppress(CaseError, OSError):
                peaks[name], is_spilled = kind.peak(scan, spacing)
                splits |= is_spilled
        return peaks, splits


def contained(policy: Policy, workspace: ResultsFolder | None) -> Policy:
    return policy if isinstance(policy, Rules) else CustomPolicy(policy, workspace)


def decide(options: Options, policy: Policy, profile: Profile) -> tuple[Choice, Trail]:
    trail = Trail()
    try:
        return settle(inspect_cohort(options, profile), policy, Recovery(), trail, lambda choice: choice), trail
    except CaseError as error:
        raise UsageError(f"The policy refused the whole cohort: {error.cause}. Use another --policy.") from None


def _run(batch: Batch, dataset: Dataset, options: Options, kind: Prepare, flow: Flow) -> None:
    """Our rules can do without the voxels' statistics. Any other policy is shown them."""
    batch.enrol(dataset.cases)
    preview = Preview.of(dataset, kind)
    profile = preview.profile
    early = decide(options, flow.policy, profile)[0] if isinstance(flow.policy, Rules) else None
    if not early or is_calibrated(options, early) or early["geometry"] == "planner_isotropic":
        training = [case for case in dataset.cases if case.split == "train" or case.name not in preview.scans]
        kind = replace(kind, stash=_stash(batch, training, preview))
        profile = _survey(batch, replace(flow, kind=kind), options, training, *preview.peaks(kind, None))
        if not any(outcome.state == "pending" for outcome in batch.outcomes.values()):
            if batch.has_earlier_results and not batch.earlier_records:
                raise _explained("No case is usable with these options, so the earlier results were kept.", batch)
            return
    choice, trail = decide(options, flow.policy, profile)
    if trail.fell_back:
        again = "Run the command again to ask it afresh; to discard its earlier answers too, delete .cache/decisions."
        batch.notes.append(f"The expert rules decided, since the policy failed: {trail.failures[-1].cause}. {again}")
    try:
        recipe = resolve_recipe(options, choice, profile, dataset)
    except UsageError as error:
        raise _explained(str(error), batch) from None
    typical = np.median(profile.spacings or [[1.0] * 3], axis=0) if recipe.spacing == "native" else recipe.spacing
    decision = {"policy": options.policy, "choice": choice, **trail.audit}
    decision |= {"run": trail.record(trail.state), "patch_size": patch_size(typical)}
    decision["recipe"] = recipe.model_dump(mode="json")
    batch.records = link({"profile": inspect_cohort(options, profile).profile, "decision": decision})
    earlier = batch.earlier_records.get("decision", {}).get("payload", decision)
    if earlier["recipe"]["knots"] != decision["recipe"]["knots"]:
        batch.notes.append(
            "The training cases or the policy changed the recipe, so every case was redone. --recipe OUT prevents that."
        )
    kind = replace(kind, recipe=recipe)
    flow = replace(flow, kind=kind, after_fallback=trail.fell_back)
    batch.run("Preparing", flow, dataset.cases, *preview.peaks(kind, recipe.spacing))


def _explained(message: str, batch: Batch) -> UsageError:
    lost = [f"{o.case} was set aside: {o.reason}. {o.remedy}" for o in batch.outcomes.values() if o.reason]
    return UsageError(" ".join([message, *batch.notes, *lost[:3]]))


def _stash(batch: Batch, training: Sequence[Case], preview: Preview) -> Stash:
    """As many cases as the page cache has room for."""
    room, names = batch.spare_bytes, []
    for case in training:
        with suppress(KeyError, CaseError, OSError):
            size = _STASHED_BYTES * preview.scans[case.name].header()[0].voxels if room else 0
            if _SMALLEST_STASH <= size <= room:
                room, names = room - size, [*names, case.name]
    return Stash(batch.workspace.scratch / "stash", frozenset(names))


def _frozen(folder: str | Path) -> Cohort:
    cohort = Cohort(folder)
    if cohort.job != "prepare" or not cohort.recipe:
        raise UsageError(f"{cohort.path} has no recipe. Name the OUT folder of a prepare run that has finished.")
    return cohort


def _run_frozen(batch: Batch, dataset: Dataset, kind: Prepare, flow: Flow, frozen: Cohort) -> None:
    recipe = Recipe.model_validate(frozen.recipe).extended(dataset)
    decision = frozen.records["decision"] | {"recipe": recipe.model_dump(mode="json")}
    if batch.original is None:
        with suppress(OSError):  # a recipe may travel without its cases
            decision["inherited_classes"] = list(map(list, frozen.classes.items()))
    batch.records = link(frozen.records | {"decision": decision})
    batch.enrol(dataset.cases)
    kind = replace(kind, recipe=recipe, structures=recipe.structures)
    peaks = Preview.of(dataset, kind).peaks(kind, recipe.spacing)
    flow = replace(flow, kind=kind, after_fallback="fallback" in decision["run"]["transitions"])
    batch.run("Preparing", flow, dataset.cases, *peaks)


def _survey_key(flow: Flow, options: Options, case: Case) -> str:
    masks = [[mask.structures for mask in scan.masks] for scan in case.scans]
    files = stamp(file for file in case.files if file.exists())
    return digest_json([versions()["ctprep"], flow.policy.name, asdict(options.preference), files, masks])


def _survey_case(flow: Flow, options: Options, case: Case) -> Outcome:
    """The key is taken first, so that a file which changes meanwhile is read again next time."""
    key = _survey_key(flow, options, case)
    return replace(flow.survey(survey, case), seal=key)


def _survey(
    batch: Batch, flow: Flow, options: Options, cases: Sequence[Case], peaks: dict[str, int], splits: bool
) -> Profile:
    """Read the voxels of each case that has not been read before. One that fails stays out of the profile."""
    cache, profile, todo = DiskCache(batch.workspace.cache / "survey"), Profile(), []
    for case in cases:
        if not case.problem and (known := cache.get(_survey_key(flow, options, case))):
            profile.add(known)
        else:
            todo.append(case)
    for case, outcome in batch.each("Surveying", partial(_survey_case, flow, options), todo, peaks, splits):
        if not outcome.is_complete:
            batch.report(replace(outcome, seal=""))
        elif case.split == "train":
            cache.put(outcome.seal, outcome.columns)
            profile.add(outcome.columns)
    return profile
