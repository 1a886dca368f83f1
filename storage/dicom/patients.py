"""Find the studies that are of one patient. Of all results, only sources.csv holds the patient's ID."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..cache import DiskCache
from ..cases import Case, Scan, SetAside, volume_stem
from ..files import digest_json
from .series import Series
from .sorting.grouping import leaders

_PLACEHOLDERS = {"", "0", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "n/a", "na", "removed"}


def with_patients(cases: Sequence[Case], cache: DiskCache) -> list[Case]:
    """Give studies that share a patient ID the same `patient`, whatever else was said of them.

    That takes one header of each, on the first run.
    """
    firsts = [next((scan for scan in case.scans if isinstance(scan, Series)), None) for case in cases]
    studies = {n: scan for n, scan in enumerate(firsts) if scan}
    if len(studies) < 2:
        return list(cases)
    key = digest_json([(n, cases[n].name, scan.traits.key, scan.traits.content) for n, scan in studies.items()])
    if (earliest := cache.get(key)) is None:
        seen: dict[str | int, int] = {}
        earliest = [seen.setdefault(patient_id(next(iter(scan.paths.values()))) or n, n) for n, scan in studies.items()]
        cache.put(key, earliest)
    patients = [case.patient or f"case {n}" for n, case in enumerate(cases)]
    same = leaders((patients[first], patients[n]) for n, first in zip(studies, earliest, strict=True) if n != first)
    return [replace(case, patient=same.get(patient, patient)) for case, patient in zip(cases, patients, strict=True)]


def stated_patient(scan: Scan) -> str:
    """The PatientID of a DICOM series, even of one that was set aside. A volume file has none."""
    if isinstance(scan, Series):
        return _stated_id(next(iter(scan.paths.values())))
    files = scan.files if isinstance(scan, SetAside) else ()
    return next((_stated_id(file) for file in files[:1] if file.is_file() and not volume_stem(file.name)), "")


def _stated_id(path: str | Path) -> str:
    """The PatientID of a DICOM file as it is written, or nothing if the file cannot be read."""
    from .headers.tags import quietly, read_start

    with suppress(Exception), quietly():
        return read_start(path, ("PatientID",)).text("PatientID")
    return ""


def patient_id(path: str | Path) -> str | None:
    """The ID to compare patients by. None for a placeholder, which many patients may share."""
    text = _stated_id(path).casefold()
    return None if text in _PLACEHOLDERS else text
