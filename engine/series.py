"""Which of a case's scans may be used, for every kind of job."""

from dataclasses import asdict
from pathlib import Path

from ..storage.cases import Case, Scan
from ..storage.errors import CaseError
from .flow import Inspection
from .guard import Catalog, Choice


def candidates(case: Case) -> dict[str, Scan]:
    return {f"s{number}": scan for number, scan in enumerate(case.scans, 1)}


def inspect_series(case: Case) -> Inspection:
    """The catalog has one question, "series". Its options are the eligible scans, best first."""
    profile, excluded = {}, {}
    for name, scan in candidates(case).items():
        try:
            profile[name] = {"grid": asdict(scan.header()[0]), "masks": [m.structures for m in scan.masks]}
        except CaseError as error:
            excluded[name] = error
    return Inspection({"candidates": profile}, {}, Catalog({"series": tuple(profile)}, excluded))


def chosen(case: Case, choice: Choice) -> Scan:
    return candidates(case)[choice["series"]]


def chosen_files(case: Case, choice: Choice) -> list[Path]:
    scan = chosen(case, choice)
    return [file for part in (scan, *scan.masks) for file in part.files]
