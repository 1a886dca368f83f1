"""Which scan of a case is taken for each channel."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ...storage.cases import Case, ChannelKind, Dataset, Scan, SetAside
from ...storage.errors import CaseError, UsageError
from ..policy.series import PHASES, SeriesPreference, candidates, inspect_series, parse_phase
from ..prepare.options import Options


class Taken(NamedTuple):
    name: str
    scan: Scan
    notes: tuple[str, ...]
    """On a tie with another scan."""


def check_channels(dataset: Dataset, options: Options) -> None:
    """Refuse a channel that no case could have, and a first channel that is not a CT."""
    if options.transform and len(dataset.channels) < 2:
        raise UsageError("--transform says how channels are registered. Name two or more in --channels.")
    for n, name in enumerate(dataset.channels):
        is_study = any(scan.traits.key or scan.traits.phase for case in dataset.cases for scan in case.scans)
        is_given = any(case.channels.get(name) for case in dataset.cases)
        is_own = (name in ("ct", "image") or phase_of(name)) and any(name not in c.channels for c in dataset.cases)
        if not (is_given or (is_study and phase_of(name)) or (n == 0 and is_own)):
            raise UsageError(
                f"No case has the channel {name!r}. --channels takes the phases of DICOM studies ({', '.join(PHASES)}, "
                "or a pass's number), pet, mr, a manifest's columns, or the names or numbers in nnU-Net's dataset.json."
            )
    for name, kind in list(dataset.channels.items())[:1]:
        if kind != "ct":
            raise UsageError(f"The first channel must be a CT, and {name} is not. Name a CT first in --channels.")
        if options.phase and phase_of(name):
            raise UsageError(f"--channels already says that the first phase is {name}. Drop --phase.")


def phase_of(name: str) -> str | None:
    with suppress(UsageError):
        return parse_phase(name)
    return None


def preference_for(case: Case, name: str, usual: SeriesPreference) -> SeriesPreference:
    """A channel's name is its phase, unless the input itself names one scan for it."""
    given = [scan for scan in case.channels.get(name, ()) if not isinstance(scan, SetAside)]
    return replace(usual, phase=None if len(given) == 1 else phase_of(name) or usual.phase)


def further_scans(case: Case, first: Scan, channels: Mapping[str, ChannelKind], task: str | None) -> Iterator[Taken]:
    """The best scan for each channel after the first. Raises CaseError if one is missing. No scan serves twice."""
    used = [first]
    for name, kind in list(channels.items())[1:]:
        own = case.channels.get(name, case.scans if (first.traits.key or first.traits.phase) and phase_of(name) else ())
        pool = replace(case, scans=tuple(scan for scan in own if not any(_is_same(scan, other) for other in used)))
        inspection = inspect_series(pool, preference_for(case, name, SeriesPreference(task)))
        if not (ranked := inspection.catalog.choices["series"]):
            raise missing(name, list(inspection.catalog.excluded.values()), bool(own) and not pool.scans)
        scans = [candidates(pool)[option] for option in ranked]
        if kind != "ct" and len({scan.traits.content for scan in scans}) > 1:
            cause = f"it could be {' or '.join(scan.subject for scan in scans[:5])}"
            raise CaseError(f"channel {name}", cause, "Name its folder in a manifest's column of that name.")
        if scans[0].masks and not first.masks:
            cause = f"the labels were drawn on it, and not on the first channel ({first.subject})"
            raise CaseError(f"channel {name}", cause, f"Name {name} first in --channels.")
        used.append(scans[0])
        yield Taken(name, scans[0], tuple(note for note in inspection.notes[ranked[0]] if " tie " in note))


def _is_same(scan: Scan, other: Scan) -> bool:
    if scan.traits.key or other.traits.key:
        return scan.traits.content == other.traits.content
    return scan.files == other.files


def missing(name: str, excluded: Sequence[CaseError] = (), is_used: bool = False) -> CaseError:
    reasons = ["its scan is another channel's"] * is_used + [error.reason for error in excluded[:4]]
    remedy = "Add that scan, or drop the channel. 'ctprep inspect' lists each study's phases and passes."
    return CaseError(f"channel {name}", "; ".join(["it is missing", *reasons]), remedy)
