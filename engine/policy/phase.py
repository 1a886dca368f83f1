"""Name the phase of DICOM series whose headers are silent, from their enhancement, and say how sure that is."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from ...storage.cases import Scan
from ...storage.dicom.series import Series
from ...storage.errors import CaseError
from ...storage.phases import PHASES
from ..quality.enhancement import Enhancement, measure, sample_slices

CLEAR, BORDERLINE = "clear enhancement", "borderline enhancement"
_WASHOUT_HU = 15
"""A series whose aorta is this much darker than that of the study's portal venous one was scanned later."""

Readings = tuple[float | None, ...]
_read: dict[str, Readings] = {}
"""By the series' content. A case is inspected several times in a run."""


def is_phase(found: str | None, wanted: str) -> bool:
    return found == wanted or (wanted, found) == ("arterial", "late_arterial")


def to_be_told(scans: Sequence[Scan], wanted: str | None) -> list[Series]:
    """The silent series of a study. None, unless a phase is wanted and no header gives it."""
    if wanted not in PHASES or any(is_phase(scan.traits.phase, wanted) for scan in scans):
        return []
    return [s for s in scans if isinstance(s, Series) and not s.traits.phase and s.traits.modality == "CT"]


def read_enhancement(series: Series) -> Readings:
    """The fields of its `Enhancement`. Raises CaseError if its slices cannot be read."""
    if not series.traits.enhancement and series.traits.content not in _read:
        _read[series.traits.content] = astuple(measure(sample_slices(series)))
    return series.traits.enhancement or _read[series.traits.content]


def phase_of(found: Enhancement) -> tuple[str | None, bool]:
    """The phase, and whether the values lie well inside its usual range.

    Blood is about 40 HU without contrast. In the arterial phase the aorta is far brighter than the liver's veins, and
    in the portal venous phase they are alike, which holds for a fatty liver too. Later, both fade to the liver's level.
    """
    aorta, liver, veins = found.aorta, found.liver, found.veins
    if aorta is None:  # without contrast, it can be hard to tell from the muscle around it
        return ("non_contrast" if liver and veins and liver < 70 and veins < 90 else None), False
    if aorta < 65:
        return ("non_contrast", aorta < 55 and liver is not None) if (liver or 0) < 80 else (None, False)
    if liver is None or veins is None:
        return ("arterial" if aorta >= 250 else None), False
    if aorta >= 150 and aorta - veins >= 70:
        return "arterial", aorta >= 230 and aorta - veins >= 110 and liver < 90
    if aorta >= 180 and aorta - liver >= 100:
        return "late_arterial", False
    if min(aorta, veins) >= 110 and veins - liver >= 25:
        return "portal_venous", 130 <= aorta <= 180 and veins >= aorta - 25 and veins - liver >= 35
    return ("delayed" if aorta - liver < 60 and aorta < 150 else None), False


def with_told_phases(scans: Sequence[Scan], wanted: str | None) -> list[Scan | CaseError]:
    """The scans, each silent one with its enhancement and any phase that this shows, or why it cannot be read."""
    told: dict[int, Scan | CaseError] = {}
    found: dict[Series, Enhancement] = {}
    for series in to_be_told(scans, wanted):
        try:
            found[series] = Enhancement(*read_enhancement(series))
        except CaseError as error:
            told[id(series)] = error
    brightest = max((own.aorta or 0 for own in found.values() if phase_of(own)[0] == "portal_venous"), default=0)
    for series, own in found.items():
        phase, is_clear = phase_of(own)
        if phase == "portal_venous" and (own.aorta or 0) <= brightest - _WASHOUT_HU:
            phase, is_clear = "delayed", False
        source = phase and (CLEAR if is_clear else BORDERLINE)
        traits = replace(series.traits, phase=phase, phase_from=source, enhancement=astuple(own))
        told[id(series)] = replace(series, traits=traits)
    return [told.get(id(scan), scan) for scan in scans]
