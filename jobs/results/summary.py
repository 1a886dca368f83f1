"""Results and forecasts as text for the terminal."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ...engine.flow import Outcome
from ...storage.errors import UsageError
from .cohort import REPORT_FILE, Cohort
from .slurm_state import Chain

if TYPE_CHECKING:
    from ..benchmark import Throughput
    from ..inspection import Forecast

_LISTED = 30
_BREAK = "\0"
"""Divides the lines of one entry. No name can hold it."""
_STATES = {
    "complete_agent": "complete",
    "complete_fallback": "complete by fallback",
    "quarantined": "quarantined",
    "failed_system": "failed",
    "pending": "pending",
}


def as_text(lines: Iterable[str]) -> str:
    """Join lines. Control characters in a user's names must not reach the terminal."""
    return "\n".join(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", line) for line in lines)


def summarise(cohort: Cohort) -> Iterator[str]:
    counts, resumed = cohort.counts, sum(outcome.resumed for outcome in cohort.outcomes)
    states = ", ".join(f"{counts[state]} {words}" for state, words in _STATES.items() if counts[state])
    earlier = f" ({resumed} kept from an earlier run)" if resumed else ""
    yield f"{_count(len(cohort.outcomes), 'case')} in {cohort.seconds:.1f} s: {states or 'none yet'}{earlier}."
    yield from settings(cohort)
    yield from cohort.notes
    for state in ("quarantined", "failed_system"):
        listed = [f"{o.case}: {o.reason}. {o.remedy}" for o in cohort.outcomes if o.state == state]
        yield from _section(_STATES[state].capitalize(), listed, "cases.csv")
    yield from _section("Notes", [f"{o.case}: {note}" for o in cohort.outcomes for note in o.notes], "cases.csv")
    yield f"Results: {cohort.path}{f', with {REPORT_FILE}' * (cohort.path / REPORT_FILE).exists()}"


def settings(cohort: Cohort) -> Iterator[str]:
    if recipe := cohort.recipe:
        decision = cohort.records["decision"]
        yield from _choices(decision["policy"], decision["choice"], recipe["spacing"], cohort.patch_size)
        if fit := recipe["calibration"]:
            where = f"the {fit['foreground']} of {_count(fit['cases'], 'training case')}"
            clip = f"clipped to {recipe['knots'][0][0]:g} to {recipe['knots'][-1][0]:g} HU"
            yield f"  calibration  {clip}; mean {fit['mean']:.4g} and SD {fit['std']:.4g}, from {where}"
        yield f"  resampling   {recipe['interpolation']}, {'cropped to the body' if recipe['crop'] else 'not cropped'}"
    if replays := Counter(o.columns["replay"] for o in cohort.outcomes if "replay" in o.columns):
        yield f"Beside the original: {', '.join(f'{n} {likeness}' for likeness, n in replays.items())}."
    if cohort.job == "liver":
        yield from _measured([o for o in cohort.outcomes if o.is_complete])
    if cohort.job == "plan":
        yield from _planned([o for o in cohort.outcomes if o.is_complete])


def on_slurm(cohort: Cohort) -> Iterator[str]:
    chain = Chain(cohort.path)
    if not chain.facts:
        return
    if error := chain.facts.get("error"):
        yield error
        return
    try:
        queue = chain.queue()
    except UsageError as error:
        yield str(error)
        return
    for step, states in queue.items():
        yield f"Slurm step {step}: {', '.join(f'{n} {state}' for state, n in Counter(states).items())}"
    if "profile" in queue:
        yield f"{_count(sum(1 for _ in chain.outcomes('profile')), 'case')} surveyed so far."
    if not queue:
        yield "The submission has not finished, and no Slurm job of it is seen from here. Its logs are in slurm/."


def _measured(outcomes: Sequence[Outcome]) -> Iterator[str]:
    if counts := [o.columns["lesions"] for o in outcomes if "lesions" in o.columns]:
        yield f"  lesions      {sum(counts):,} in {_count(len(counts), 'case')} with a tumour mask: see lesions.csv"
    if links := [count for o in outcomes for name, count in o.columns.items() if name.endswith("_links")]:
        yield f"  links        {sum(links):,} made in {_count(len(links), 'vessel mask')}: see bridges.csv"
    yield from _for_review(outcomes)


def _planned(outcomes: Sequence[Outcome]) -> Iterator[str]:
    admissible = sum(o.columns["admissible"] == "yes" for o in outcomes)
    sequenced = sum(o.columns["sequence"] == "done" for o in outcomes)
    yield f"  surfaces     admissible in {admissible:,} of {_count(len(outcomes), 'case')}: see plans.csv"
    yield f"  sequences    {sequenced:,}; a surface needs 'ctprep confirm' first"
    yield from _for_review(outcomes)


def _for_review(outcomes: Sequence[Outcome]) -> Iterator[str]:
    marked = [f"{o.case}: {o.columns['review']}" for o in outcomes if o.columns["review"]]
    yield from _section("For review", marked, "cases.csv")


def describe(forecast: "Forecast") -> Iterator[str]:
    usable = [row for row in forecast.cases if "source" in row]
    splits = ", ".join(f"{n} {split}" for split, n in Counter(row["split"] for row in forecast.cases).items())
    yield f"{_count(len(forecast.cases), 'case')} ({splits}); {sum(row['masks'] > 0 for row in usable)} with labels."
    yield from forecast.notes
    lines = [f"{r['case']}: {r['source']} to {r['target']}, {_count(r['masks'], 'mask')}{_series(r)}" for r in usable]
    yield from _section("Usable, going by their headers", lines, "--json")
    lines = [f"{r['case']}: {_failure(r)}" for r in forecast.cases if "reason" in r]
    yield from _section("Would be quarantined", lines, "--json")
    if forecast.spacing:
        yield "Would choose:"
        yield from _choices(forecast.policy, forecast.choice, forecast.spacing, forecast.patch_size)
        yield f"  calibration  {'on the training cases' if forecast.calibrated else 'none'}"
        yield "Would need, roughly:"
        yield f"  time         {_duration(forecast.seconds)} on {_count(forecast.workers, f'{forecast.device} worker')}"
        yield f"  memory       {_size(forecast.memory_bytes)} a worker"
        yield f"  disk         {_size(forecast.disk_bytes)} before cropping"


def tabulate(speed: "Throughput") -> Iterator[str]:
    yield f"{speed.machine}, on {speed.device}: {_count(speed.cases, 'case')} in {speed.seconds:.1f} s, with start-up."
    yield f"  {speed.cases_per_hour:,.0f} cases an hour"
    yield f"  {speed.voxels_per_second / 1e6:,.0f} million source voxels a second"
    yield f"  {'stage':<10}{'ms a case':>10}{'share':>8}"
    for stage, seconds in speed.stage_seconds.items():
        yield f"  {stage:<10}{1000 * seconds:>10,.0f}{seconds / sum(speed.stage_seconds.values()):>8.0%}"
    yield f"Bottleneck: {speed.bottleneck}, which is {speed.advice}."


def _failure(row: Mapping[str, Any]) -> str:
    """The candidates are listed in place of a reason that would only repeat them."""
    repeats = "candidates" in row and row["reason"].startswith(row["candidates"][0]["series"])
    return f"{'no usable series' if repeats else row['reason']}. {row['remedy']}{_series(row)}"


def _series(row: Mapping[str, Any]) -> str:
    lines = []
    for scan in row.get("candidates", ()):
        phase = scan.get("phase") and f"{scan['phase']} by {scan['phase_from']}"
        facts = ", ".join(filter(None, [scan.get("source"), phase, *scan.get("labels", [])[:5]]))
        lines.append(f"{scan['state']:<9}  {scan['series']}{facts and f' ({facts})'}: {scan['why']}")
        lines += [f"{'':<11}{note}" for note in filter(None, [scan.get("path"), *scan.get("notes", ())])]
    return "".join(f"{_BREAK}  {line}" for line in lines)


def _choices(policy: str, choice: Mapping[str, str], spacing: Any, patch: Sequence[int] | None) -> Iterator[str]:
    yield f"  policy       {policy}"
    yield f"  spacing      {spacing if spacing == 'native' else f'{spacing:g} mm'} ({choice['geometry']})"
    if patch:
        yield f"  patch        {'×'.join(map(str, patch))} voxels"
    yield f"  intensity    {choice['intensity']}"


def _section(title: str, lines: Sequence[str], where: str) -> Iterator[str]:
    if lines:
        yield f"{title}:"
        yield from (f"  {part}" for line in lines[:_LISTED] for part in line.split(_BREAK))
    if len(lines) > _LISTED:
        yield f"  and {len(lines) - _LISTED} more: see {where}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):.0f} MB"
