"""Choose which series is the fixed scan and which is the moving one."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...storage.cases import Dataset, Scan
from ...storage.discovery.pairs import ROLES, PairCase, in_role
from ...storage.errors import CaseError, UsageError
from ..flow import Inspection
from ..policy.guard import Catalog, Choice
from ..policy.series import SeriesPreference, candidates, every_series, inspect_series, parse_phase
from .options import Options


def inspect_pair(case: PairCase, options: Options) -> Inspection:
    """List the eligible scans of each side, best first, as the questions "fixed" and "moving".

    If both sides are the same study, they get different series of it where it has several.
    """
    sides, scans = dict(zip(ROLES, _inspect_sides(case, options), strict=True)), _scans(case)
    choices = {role: [f"{role} {name}" for name in side.catalog.choices["series"]] for role, side in sides.items()}
    for role, other in (ROLES[::-1], ROLES):
        if choices[other] and len(choices[role]) > 1:
            choices[role] = [name for name in choices[role] if not _is_same(scans[name], scans[choices[other][0]])]
    excluded, notes, columns = {}, {}, {}
    for role, side in sides.items():
        for name, error in () if choices[role] else side.catalog.excluded.items():
            excluded[f"{role} {name}"] = replace(
                in_role(role, error), remedy=error.remedy.replace("--phase", f"--{role}-phase")
            )
        notes |= {f"{role} {name}": notes_in_role(role, told) for name, told in side.notes.items()}
        for name in side.catalog.choices["series"]:
            columns[f"{role} {name}"] = {role: scans[f"{role} {name}"].subject}
            if phase := side.columns.get(name, {}).get("phase"):
                columns[f"{role} {name}"][f"{role}_phase"] = phase
    if all(choices.values()) and _is_same(*(scans[names[0]] for names in choices.values())):
        notes[choices["moving"][0]] = (*notes.get(choices["moving"][0], ()), "the two sides are one and the same scan")
    profile = {role: {**side.profile, "eligible": choices[role]} for role, side in sides.items()}
    return Inspection(
        profile,
        {role: side.view for role, side in sides.items()},
        Catalog({role: tuple(names) for role, names in choices.items()}, excluded),
        notes,
        columns,
    )


def notes_in_role(role: str, notes: Iterable[str]) -> tuple[str, ...]:
    """Prefix each note with "fixed" or "moving". A `Doubt` stays one."""
    return tuple(type(note)(f"{role}: {note}") for note in notes)


def chosen_scans(case: PairCase, choice: Choice) -> tuple[Scan, Scan]:
    scans = _scans(case)
    return scans[choice["fixed"]], scans[choice["moving"]]


def first_choice(case: PairCase, options: Options) -> tuple[Scan, Scan] | None:
    """The scans that the case would run with, going by their headers; None if it would be quarantined."""
    try:
        catalog = None if case.problem else inspect_pair(case, options).catalog
    except (CaseError, OSError):
        return None
    return (
        chosen_scans(case, {r: names[0] for r, names in catalog.choices.items()})
        if catalog and catalog.is_open
        else None
    )


def every_phase(case: PairCase, options: Options) -> Iterator[PairCase]:
    """If a study is registered to itself with no moving phase named, make a case of each of its other series."""
    fixed, moving = case.sides
    is_one_study = len(fixed.scans) == len(moving.scans) > 1 and all(map(_is_same, fixed.scans, moving.scans))
    chosen = first_choice(case, options) if is_one_study and not options.moving_phase else None
    if chosen is None or _is_same(*chosen):
        yield case
        return
    for part in every_series(Dataset([moving])).cases:
        if not _is_same(part.scans[0], chosen[0]):
            yield replace(
                case, name=part.name, scans=(chosen[0], *part.scans), fixed_count=1, patient=case.patient or case.name
            )


def _inspect_sides(case: PairCase, options: Options) -> Iterator[Inspection]:
    defaults = options.fixed_phase, options.moving_phase
    for role, side, written, default in zip(ROLES, case.sides, case.phases, defaults, strict=True):
        try:
            phase = parse_phase(written) if written else default
        except UsageError as error:
            cause, _, remedy = str(error).rpartition(". ")
            raise CaseError(f"the {role}_phase cell", cause, remedy) from None
        yield inspect_series(side, SeriesPreference(phase=phase))


def _scans(case: PairCase) -> dict[str, Scan]:
    sides = zip(ROLES, case.sides, strict=True)
    return {f"{role} {name}": scan for role, side in sides for name, scan in candidates(side).items()}


def _is_same(first: Scan, second: Scan) -> bool:
    """Whether two scans are the same series in the same files, by whatever paths they were found."""
    if first.traits.key != second.traits.key:
        return False
    a, b = first.files, second.files
    return len(a) == len(b) and (not a or os.path.realpath(a[0]) == os.path.realpath(b[0]))
