"""A manifest's `phase` column: give each row's scan its phase, and join the rows that are phases of one case."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..cases import Case, ImageFile, Scan
from ..dicom.series import Series
from ..errors import CaseError, Doubt
from ..formats.tables import Row
from ..phases import PHASES, phase_called

_NOT_STATED = ("", "unknown", "na", "n/a", "nan", "-", "?")


def with_declared_phase(case: Case, rows: Sequence[Row], where: str) -> Case:
    """In a study of several series, the phase picks out those whose headers agree, or else the only silent one."""
    cells = {cell for row in rows if (cell := row.cells["phase"]).casefold() not in _NOT_STATED}
    if case.problem or not cells:
        return case
    phases, series = {phase_called(cell) for cell in cells}, [scan for scan in case.scans if isinstance(scan, Series)]
    if len(phases) > 1 or not (phase := phases.pop()):
        cause = "its phase cell is not one phase"
        return replace(case, problem=CaseError(where, cause, f"Write one of {', '.join(PHASES)}, or empty the cell."))
    meant = series if len(series) == 1 else [scan for scan in series if scan.traits.phase == phase]
    if series and not meant and len(meant := [scan for scan in series if not scan.traits.phase]) != 1:
        cause = f"its study has {len(series)} series, and their headers do not say which is {phase}"
        return replace(case, problem=CaseError(where, cause, "Name that series' folder, or empty the phase cell."))

    def declared(scan: Scan) -> Scan:
        if isinstance(scan, Series):
            told = scan.traits.phase not in (None, phase)
            doubt = Doubt(f"{scan.subject} is {phase} in the manifest, but {scan.traits.phase} by its own header")
            traits = replace(scan.traits, phase=phase, phase_from="manifest")
            return replace(scan, traits=traits, notes=scan.notes + (doubt,) * told)
        return replace(scan, phase=phase) if isinstance(scan, ImageFile) else scan

    return replace(case, scans=tuple(declared(s) for s in case.scans if s in meant or not isinstance(s, Series)))


def join_phases(rows: Sequence[Row], cases: Sequence[Case]) -> tuple[list[Row], list[Case]]:
    """Rows that have one case name, and each another phase, become one case with a scan for each."""
    named: dict[object, list[int]] = defaultdict(list)
    for n, row in enumerate(rows):
        named[row.cells["case"] or n].append(n)
    joined = dict(enumerate(cases))
    for numbers in (numbers for numbers in named.values() if len(numbers) > 1):
        if len({phase_called(rows[n].cells["phase"]) for n in numbers} - {None}) == len(numbers):
            own = [joined.pop(n) for n in numbers]
            splits = {cases[n].split for n in numbers if rows[n].cells["split"]} or {own[0].split}
            mixed = CaseError(own[0].name, "its rows give different splits", "Give its phases one split.")
            joined[numbers[0]] = replace(
                own[0],
                scans=tuple(scan for case in own for scan in case.scans),
                split=min(splits),
                problem=next((case.problem for case in own if case.problem), mixed if len(splits) > 1 else None),
                patient=next((case.patient for case in own if case.patient), ""),
                columns={name: cell for case in reversed(own) for name, cell in case.columns.items()},
            )
    return [rows[n] for n in sorted(joined)], [joined[n] for n in sorted(joined)]
