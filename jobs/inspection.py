"""`inspect`: what `prepare` would do, from the headers, and from the voxels of the first few scans."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..engine.channels.choosing import check_channels
from ..engine.channels.preparing import preparing
from ..engine.flow import Flow
from ..engine.options import checked, narrowed, takes
from ..engine.outcome import Outcome
from ..engine.policy.custom import find_policy
from ..engine.prepare.options import Options
from ..engine.prepare.recipe import is_calibrated, resolve_spacing
from ..engine.prepare.selection import Selection
from ..engine.prepare.spacing import as_json, patch_size
from ..engine.prepare.survey.decision import contained, decide, needs_voxels
from ..engine.prepare.survey.forecast import forecast_case
from ..engine.prepare.survey.headers import Preview
from ..storage.dicom.index import Index
from ..storage.discovery.find import Search, discover
from ..storage.discovery.manifest import write_manifest
from ..storage.errors import UsageError
from ..storage.formats.volume_files import assuming_orientation
from .arguments import InspectArguments
from .config import configured
from .executors.indexing import header_readers, unpacking_archives
from .executors.resources import Resources
from .executors.runner import Runner
from .kinds.prepare import cases_to_prepare, describe_choices
from .progress import Display
from .results.summary import BREAK, counted, section

_START_SECONDS = 1.0


@dataclass(frozen=True)
class Forecast:
    """What `inspect` found, and what `prepare` would choose and need."""

    cases: list[dict[str, Any]]
    """For each case: name, split, and its grid, masks and body region, or its problem. A study lists its candidates."""
    notes: tuple[str, ...]
    """Remarks on the input as a whole."""
    policy: str
    """The name of the policy that chose."""
    choice: dict[str, str]
    """The option that it chose for "geometry" and for "intensity"."""
    spacing: float | str | dict[str, float] | None
    """The voxel size in mm, as one number or by the names of the axes; or "native". None if it cannot be planned."""
    patch_size: list[int] | None
    """The suggested size of a training patch, in voxels along z, y and x."""
    calibrated: bool
    """Whether intensities would be standardised by the training cases' statistics."""
    device: str
    """Where the cases would run: "cpu" or "cuda"."""
    workers: int
    """The number of worker processes."""
    seconds: float
    """A rough estimate of the whole run's time."""
    memory_bytes: int
    """The largest case's peak, in one worker."""
    disk_bytes: int
    """Before cropping."""


@takes(InspectArguments)
def inspect(*given_paths: str | Path, **options: Any) -> Forecast:
    """Describe the cases at `input`, and forecast what `prepare` would do with the same options.

    >>> inspect("scans", task="abdomen").spacing
    2.0
    """
    given = checked(InspectArguments, configured("prepare", InspectArguments, given_paths, options))
    resources = Resources.of(given)
    with unpacking_archives(None, display := Display(given.progress, given.cancel)):
        return _forecast(given, resources, display)


def _forecast(given: InspectArguments, resources: Resources, display: Display) -> Forecast:
    policy = contained(find_policy(given.policy, given.llm_url, given.llm_model), None)
    asked = replace(narrowed(given, Options), policy=policy.name)
    with Runner(replace(resources, device="cpu"), display) as runner:
        search = Search(given.images, given.masks, channels=None if given.all_series else tuple(given.channels))
        with assuming_orientation(given.orientation):
            found = discover(Path(given.input), Index(spread=header_readers(runner)), search)
        if given.manifest:
            write_manifest(Path(given.manifest), found)
        dataset = cases_to_prepare(found, asked)
        check_channels(dataset, asked)
        kind = preparing(dataset, asked, replace(resources, device="cpu").hardware, Selection.of(asked, dataset))
        look = partial(Flow(kind, policy).foresee, check=kind.glance)
        first = [case for case in dataset.cases if not case.problem][: given.voxels]
        seen = {case.name: found for case, found in runner.map(look, first) if isinstance(found, Outcome)}
    resources = resources.for_job("prepare", dataset.cases)[0]
    kind = replace(kind, hardware=resources.hardware)
    preview = Preview.of(dataset, kind)
    is_surveyed = needs_voxels(asked, policy, preview.profile)
    profile = preview.surveyed(dataset.cases, kind, seen) if is_surveyed else preview.profile
    choice = decide(asked, policy, profile)[0]
    spacing, notes = None, dataset.notes
    if 0 < given.voxels < len(dataset.cases):
        notes += (f"Only the first {given.voxels} had their voxels checked: see --voxels.",)
    try:
        spacing = resolve_spacing(asked, choice, profile) if preview.scans else None
    except UsageError as error:  # the list of cases shows why
        notes += (str(error),)
    surveyed = {case.name for case in preview.sample(dataset.cases, kind)[0] if is_surveyed}
    forecast, flow = partial(forecast_case, kind, surveyed, choice, spacing or "native"), Flow(kind, policy)
    each = [forecast(case, seen.get(case.name) or flow.foresee(case), given.paths) for case in dataset.cases]
    memory = max((preview.peak(case, kind, spacing)[0] for case in dataset.cases), default=0)
    team = resources.team(len(each))
    return Forecast(
        cases=[case.row for case in each],
        notes=notes,
        policy=policy.name,
        choice=choice,
        spacing=spacing and as_json(spacing),
        patch_size=patch_size(spacing) if spacing and spacing != "native" else None,
        calibrated=is_calibrated(asked, choice),
        device=resources.device,
        workers=team.processes,
        seconds=_START_SECONDS + sum(case.seconds for case in each) / team.processes,
        memory_bytes=memory,
        disk_bytes=int(sum(case.disk_bytes for case in each)),
    )


def describe(forecast: Forecast) -> Iterator[str]:
    usable = [row for row in forecast.cases if "source" in row]
    splits = ", ".join(f"{n} {split}" for split, n in Counter(row["split"] for row in forecast.cases).items())
    yield f"{counted(len(forecast.cases), 'case')} ({splits}); {sum(row['masks'] > 0 for row in usable)} with labels."
    yield from forecast.notes
    if usable:
        yield "Sizes and spacings are columns × rows × slices. After 'to', that is left-right × front-back × head-foot."
    yield from section("Usable", list(map(_usable, usable)), "--json")
    yield from section("For review", [f"{r['case']}: {doubt}" for r in usable for doubt in r["review"]], "--json")
    lines = [f"{r['case']}: {_failure(r)}" for r in forecast.cases if "reason" in r]
    yield from section("Would be quarantined", lines, "--json")
    if forecast.spacing:
        yield "Would choose:"
        yield from describe_choices(forecast.policy, forecast.choice, forecast.spacing, forecast.patch_size)
        yield f"  calibration  {'on the training cases' if forecast.calibrated else 'none'}"
        yield "Would need, roughly:"
        workers = counted(forecast.workers, f"{forecast.device} worker")
        yield f"  time         {_duration(forecast.seconds)} on {workers}"
        yield f"  memory       {_size(forecast.memory_bytes)} a worker"
        yield f"  disk         {_size(forecast.disk_bytes)} before cropping"


def _usable(row: Mapping[str, Any]) -> str:
    facts = filter(None, [f"{row['source']} to {row['target']}", counted(row["masks"], "mask"), row["region"]])
    return f"{row['case']}: {', '.join(facts)}{_series(row)}"


def _failure(row: Mapping[str, Any]) -> str:
    """The candidates are listed in place of a reason that would only repeat them."""
    best = row.get("candidates", [{}])[0]
    repeats = best.get("state") == "set aside" and row["reason"].startswith(best["series"])
    return f"{'no usable series' if repeats else row['reason']}. {row['remedy']}{_series(row)}"


def _series(row: Mapping[str, Any]) -> str:
    lines = []
    for scan in row.get("candidates", ()):
        phase = scan.get("phase") and f"{scan['phase']} by {scan['phase_from']}"
        facts = ", ".join(filter(None, [scan.get("source"), phase, *scan.get("labels", [])[:5]]))
        lines.append(f"{scan['state']:<9}  {scan['series']}{facts and f' ({facts})'}: {scan['why']}")
        lines += [f"{'':<11}{note}" for note in filter(None, [scan.get("path"), *scan.get("notes", ())])]
    return "".join(f"{BREAK}  {line}" for line in lines)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):.0f} MB"
