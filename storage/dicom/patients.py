"""Which studies are of one patient. The patient's ID is compared, and never kept, even hashed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from ..cache import DiskCache
from ..cases import Case
from ..files import digest_json
from .series import Series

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
    if (leaders := cache.get(key)) is None:
        seen: dict[str | int, int] = {}
        leaders = [seen.setdefault(patient_id(next(iter(scan.paths.values()))) or n, n) for n, scan in studies.items()]
        cache.put(key, leaders)
    patients = [case.patient or f"case {n}" for n, case in enumerate(cases)]
    aliases: dict[str, str] = {}

    def root(patient: str) -> str:
        return root(aliases[patient]) if patient in aliases else patient

    for n, leader in zip(studies, leaders, strict=True):
        if (own := root(patients[n])) != (other := root(patients[leader])):
            aliases[own] = other
    return [replace(case, patient=root(patient)) for case, patient in zip(cases, patients, strict=True)]


def patient_id(path: str | Path) -> str | None:
    reader = import_module(".headers.tags", __package__)
    with suppress(Exception), open(path, "rb") as file, reader.quietly():
        text = reader.read_tags(file, ("PatientID",))[0].text("PatientID").casefold()
        return None if text in _PLACEHOLDERS else text
    return None
