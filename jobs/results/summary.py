"""A run's results as text for the terminal."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...engine.corrections.applying import VERSION_COLUMN
from ...engine.corrections.saved import Corrections
from ...engine.hardware import Hardware
from ...storage.errors import UsageError
from ...storage.zarr.versions import EDITS
from ..spec import find_job
from .cohort import REPORT_FILE, Cohort
from .slurm_state import Chain

if TYPE_CHECKING:
    from ..job import Job

_LISTED = 30
BREAK = "\0"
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


def kind_of(cohort: Cohort) -> "type[Job[Any]] | None":
    """The job that made these results, or None if it is a plug-in that is not installed here."""
    with suppress(UsageError):
        return find_job(cohort.job)
    return None


def unapplied(cohort: Cohort) -> dict[str, str]:
    """The cases whose rows are behind what a user has saved, each with the words for that."""
    remedy = "Open the folder with 'ctprep serve', or run its command again"
    halted = (o.case for o in cohort.outcomes if o.is_complete and not o.seal and not o.attempt)
    found = dict.fromkeys(halted, f"its update has not finished. {remedy}")
    edited = [name for path in cohort.path.glob(f"{EDITS}/*/versions") if (name := path.parent.name) in cohort]
    if not edited or not ((job := kind_of(cohort)) and job.corrector(cohort, Hardware())):
        return found
    applied = {outcome.case: outcome.columns.get(VERSION_COLUMN, 0) for outcome in cohort.outcomes}
    words = f"its saved corrections have not been applied. {remedy}"
    return found | {name: words for name in edited if Corrections.read(cohort.path, name).number > applied[name]}


def summarise(cohort: Cohort) -> Iterator[str]:
    counts, resumed = cohort.counts, sum(outcome.resumed for outcome in cohort.outcomes)
    states = ", ".join(f"{counts[state]} {words}" for state, words in _STATES.items() if counts[state])
    earlier = f" ({resumed} kept from an earlier run)" if resumed else ""
    doubts = [f"{o.case}: {'; '.join(o.findings)}" for o in cohort.outcomes if o.findings]
    review = f"; {len(doubts):,} to review" if doubts else ""
    yield f"{counted(len(cohort.outcomes), 'case')} in {cohort.seconds:.1f} s: {states or 'none yet'}{earlier}{review}."
    yield from settings(cohort)
    yield from cohort.notes
    for state in ("quarantined", "failed_system"):
        listed = [f"{o.case}: {o.reason}. {o.remedy}" for o in cohort.outcomes if o.latest == state]
        yield from section(_STATES[state].capitalize(), listed, "cases.csv")
    yield from section("For review", doubts, "cases.csv")
    yield from section("Notes", [f"{o.case}: {note}" for o in cohort.outcomes for note in o.routine_notes], "cases.csv")
    yield f"Results: {cohort.path}{f', with {REPORT_FILE}' * (cohort.path / REPORT_FILE).exists()}"


def settings(cohort: Cohort) -> Iterator[str]:
    """What the run chose and found, for the terminal and the top of the report."""
    if job := kind_of(cohort):
        yield from job.summary(cohort)
    if replays := Counter(o.columns["replay"] for o in cohort.outcomes if "replay" in o.columns):
        yield f"Beside the original: {', '.join(f'{n} {likeness}' for likeness, n in replays.items())}."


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
        yield f"{counted(sum(1 for _ in chain.outcomes('profile')), 'case')} surveyed so far."
    if not queue:
        yield "The submission has not finished, and no Slurm job of it is seen from here. Its logs are in slurm/."


def section(title: str, lines: Sequence[str], where: str) -> Iterator[str]:
    if lines:
        yield f"{title}:"
        yield from (f"  {part}" for line in lines[:_LISTED] for part in line.split(BREAK))
    if len(lines) > _LISTED:
        yield f"  and {len(lines) - _LISTED} more: see {where}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
