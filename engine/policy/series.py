"""Decide which of a case's scans are eligible, and rank them. Every kind of job uses this."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...storage.cases import Case, Dataset, Scan
from ...storage.errors import CaseError, Doubt, UsageError
from ...storage.grid import Grid
from ...storage.phases import PHASES, phase_called
from ..flow import Inspection
from ..quality.enhancement import Enhancement
from .guard import Catalog, Choice
from .phase import BORDERLINE, is_phase, with_told_phases

_TASK_REGIONS = {"abdomen": "abdomen", "lung": "chest", "mediastinum": "chest"}
_SLAB_SLICES = 10
_CONVENTIONAL_KEV = 70
"""A monoenergetic image at this energy looks most like a scan at 120 kV."""
_HARMLESS = ("excluded_candidate", "modality_mismatch")
"""Scans set aside for these reasons were never CT volumes, so leaving them out loses nothing."""

# The criteria in order, each with what is said of a scan that loses by it.
_CRITERIA = (
    "has no labels",
    "has under 10 slices",
    "covers another part of the body than the task's",
    "is not of the preferred phase",
    "has a filter that suits the task less",
    "is not axial",
    "is computed from spectral data, or at a less usual energy",
    "is derived or lossy",
    "has fewer slices",
    "has thicker slices",
    "has larger pixels",
)


@dataclass(frozen=True)
class SeriesPreference:
    """What the user's flags say about the scan to take."""

    task: str | None = None
    phase: str | None = None
    """A phase, or as digits the number of a pass within its series. No other scan is eligible."""


def parse_phase(text: str) -> str:
    word = re.sub(r"[\W_]|phase", "", text.casefold())
    if word.isascii() and word.isdigit() and int(word[:9]) > 0:
        return word.lstrip("0")
    if phase := phase_called(text):
        return phase
    raise UsageError(f"{text!r} is not a phase. Choose {', '.join(PHASES)}, or the number of a pass.")


def candidates(case: Case) -> dict[str, Scan]:
    """In canonical order, which breaks ties."""
    return {f"s{number}": scan for number, scan in enumerate(case.scans, 1)}


def chosen(case: Case, choice: Choice) -> Scan:
    return candidates(case)[choice["series"]]


def chosen_files(case: Case, choice: Choice) -> list[Path]:
    scan = chosen(case, choice)
    return [file for part in (scan, *scan.masks) for file in part.files]


def _facts(scan: Scan, grid: Grid) -> dict[str, Any]:
    """Numbers and fixed words only: this is what a policy may see."""
    traits, spacing = scan.traits, grid.spacing.round(3).tolist()
    normal = np.cross(*(grid.steps / grid.spacing).T[1:])
    return {
        "labels": bool(scan.masks),
        "slices": grid.shape[0],
        "spacing_mm": spacing,
        "thickness_mm": round(traits.thickness or spacing[0], 3),
        "axial": bool(abs(normal[2]) > 0.7),
        **{
            name: getattr(traits, name)
            for name in ("original", "phase", "phase_from", "order", "filter", "regions", "kev")
        },
    }


def _demerits(facts: dict[str, Any], preference: SeriesPreference) -> tuple[Any, ...]:
    """One value for each of the criteria; lower is better."""
    region = _TASK_REGIONS.get(preference.task or "")
    phase = preference.phase or ("portal_venous" if preference.task == "abdomen" else None)
    sharp = preference.task if preference.task in ("lung", "bone") else None
    return (
        not facts["labels"],
        facts["slices"] < _SLAB_SLICES,
        bool(region and facts["regions"] and region not in facts["regions"]),
        0 if phase in (None, facts["phase"]) else 2 if facts["phase"] == "non_contrast" else 1,
        0 if not preference.task or facts["filter"] == sharp else 1 if facts["filter"] else 2,
        not facts["axial"],
        0 if facts["kev"] is None else 1 + abs(facts["kev"] - _CONVENTIONAL_KEV),
        not facts["original"],
        -facts["slices"],
        facts["thickness_mm"],
        round(facts["spacing_mm"][1] * facts["spacing_mm"][2], 3),
    )


def _check_phase(scan: Scan, wanted: str | None) -> None:
    """A volume file is taken as the user gave it, unless a manifest declares its phase."""
    traits = scan.traits
    if wanted is None or not (traits.key or traits.phase) or wanted == str(traits.order or 1):
        return
    if not is_phase(traits.phase, wanted):
        asked = f"{'pass ' * wanted.isdigit()}{wanted}"
        cause = f"its phase is {traits.phase or 'unknown'}{_evidence(scan)}, and {asked} was asked for"
        remedy = "Drop --phase, or declare its phase in a manifest. 'ctprep inspect' lists this study's series."
        raise CaseError(scan.subject, cause, remedy, "excluded_candidate")


def _evidence(scan: Scan) -> str:
    traits = scan.traits
    source = f" by {traits.phase_from}" if traits.phase else ""
    return f"{source} ({Enhancement(*traits.enhancement)})" if traits.enhancement else ""


def _phase_notes(scan: Scan) -> list[str]:
    note = f"{scan.subject} was taken as {scan.traits.phase}{_evidence(scan)}"
    return [Doubt(note) if scan.traits.phase_from == BORDERLINE else note] if scan.traits.enhancement else []


def _columns(scan: Scan, grid: Grid) -> dict[str, Any]:
    """Its cells in cases.csv. The spacing is head-foot, front-back and left-right, whatever the file's axis order."""
    traits, axes = scan.traits, np.abs(grid.steps / grid.spacing).argmax(axis=1)[::-1]
    cells = {"series": scan.subject} if traits.key else {}
    cells |= {"phase": traits.phase or "", "phase_from": traits.phase_from or ""} if traits.key or traits.phase else {}
    numbers = {"kvp": traits.kvp or "", "kernel": traits.kernel, "slice_thickness_mm": traits.thickness or ""}
    spacing = "x".join(f"{grid.spacing[axis]:.4g}" for axis in axes)
    return cells | ({"maker": traits.maker, **numbers} if traits.key else {}) | {"source_spacing_zyx_mm": spacing}


def inspect_series(case: Case, preference: SeriesPreference = SeriesPreference()) -> Inspection:
    """The catalog has one question, "series". Its options are the eligible scans, best first."""
    scans, profile, view, excluded, columns = candidates(case), {}, {}, {}, {}
    for name, scan in zip(list(scans), with_told_phases(case.scans, preference.phase), strict=True):
        try:
            if isinstance(scan, CaseError):
                raise scan
            grid = scan.header()[0]
            _check_phase(scan, preference.phase)
        except CaseError as error:
            excluded[name] = error
            profile[name] = {"set_aside": error.reason, "category": error.category} if len(scans) > 1 else {}
            continue
        scans[name], view[name], columns[name] = scan, _facts(scan, grid), _columns(scan, grid)
        profile[name] = {"grid": asdict(grid), "masks": [m.structures for m in scan.masks], **view[name]}
        profile[name] |= {"series": scan.subject, "key": scan.traits.key} if scan.traits.key else {}
    demerits = {name: _demerits(facts, preference) for name, facts in view.items()}
    ranked = sorted(view, key=demerits.__getitem__)
    twins: dict[str, str] = {}
    for name in ranked:
        view[name]["rank"] = 1 + sum(other < demerits[name] for other in demerits.values())
        view[name]["same_as"] = twins.setdefault(scans[name].traits.content or name, name)
        profile[name]["verdict"] = _verdict(name, ranked, demerits, view, scans)
    lost = [Doubt(f"set aside {error}") for error in excluded.values() if error.category not in _HARMLESS]
    notes = {name: (*lost, *_phase_notes(scans[name]), *_tie(name, view, scans)) for name in ranked}
    excluded = dict(sorted(excluded.items(), key=lambda item: item[1].category in _HARMLESS))
    catalog = Catalog({"series": tuple(ranked)}, excluded)
    shown = {"task": preference.task, "phase": preference.phase, "series": view}
    return Inspection({"candidates": profile}, shown, catalog, notes, columns)


def _verdict(
    name: str, ranked: list[str], demerits: dict[str, Any], view: dict[str, Any], scans: dict[str, Scan]
) -> str:
    if len(ranked) == 1:
        return "the only eligible scan"
    other = ranked[1] if name == ranked[0] else name
    pairs = zip(_CRITERIA, demerits[ranked[0]], demerits[other], strict=True)
    loss = next((words for words, best, own in pairs if best != own), None)
    if name == ranked[0]:
        return f"ranks first: the next best {loss}" if loss else "ranks first: tied, and earlier in canonical order"
    if view[name]["same_as"] != name:
        return f"is identical to {scans[view[name]['same_as']].subject}"
    return loss or "is tied, and later in canonical order"


def _tie(name: str, view: dict[str, Any], scans: dict[str, Scan]) -> Iterator[str]:
    own = view[name]
    if tied := [n for n, other in view.items() if other["rank"] == own["rank"] and other["same_as"] != own["same_as"]]:
        yield Doubt(f"{scans[name].subject} was taken in a tie with {' and '.join(scans[n].subject for n in tied)}")


def every_series(dataset: Dataset, preference: SeriesPreference = SeriesPreference()) -> Dataset:
    """A case for each eligible scan of a study, and one for each CT volume or label file that has a fault."""
    cases = []
    for case in dataset.cases:
        if case.problem or not any(scan.traits.key for scan in case.scans):
            cases.append(case)
            continue
        case = replace(case, patient=case.patient or case.name)
        inspection, scans = inspect_series(case, preference), candidates(case)
        view = inspection.view["series"]
        kept = [scans[name] for name in view if view[name]["same_as"] == name]
        cases += [replace(case, name=f"{case.name}-{s.traits.key}", scans=(s,)) for s in kept] or [case]
        faulty = [scans[name] for name, error in inspection.catalog.excluded.items() if error.category not in _HARMLESS]
        cases += [replace(case, name=f"{case.name}-fault-{n}", scans=(s,)) for n, s in enumerate(faulty, 1) if kept]
    return replace(dataset, cases=cases)
