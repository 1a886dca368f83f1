"""`inspect`: what `prepare` would do, from headers alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..engine.flow import Flow
from ..engine.policy.custom import find_policy
from ..engine.policy.series import candidates, chosen, every_series
from ..engine.prepare.kind import Prepare
from ..engine.prepare.options import Options
from ..engine.prepare.plan import keeps_voxels, uncropped
from ..engine.prepare.recipe import is_calibrated, patch_size, resolve_spacing
from ..storage.cases import Case, ImageFile, Scan
from ..storage.dicom.index import Index
from ..storage.discovery.find import discover
from ..storage.discovery.layouts import with_lone_masks_named
from ..storage.errors import UsageError
from .executors.indexing import header_readers
from .executors.resources import Resources
from .executors.runner import Runner
from .kinds.prepare import Preview, contained, decide
from .progress import Display

# From the cohort benchmark. They are meant to be right within a factor of two.
_START_SECONDS = 1.0
_SOURCE_VOXEL_SECONDS = 6e-9
_TARGET_VOXEL_SECONDS = 9e-9
_COMPRESSED_SHARE = 0.65
_POLICY: dict[str, Any] = {"policy": "auto", "llm_url": None, "llm_model": None}


@dataclass(frozen=True)
class Forecast:
    cases: list[dict[str, Any]]
    """For each case: name, split, and its grid and masks, or its problem. A study also lists its candidates."""
    notes: tuple[str, ...]
    policy: str
    choice: dict[str, str]
    spacing: float | str | None
    patch_size: list[int] | None
    calibrated: bool
    device: str
    workers: int
    seconds: float
    memory_bytes: int
    """The largest case's peak, in one worker."""
    disk_bytes: int
    """Before cropping."""


def inspect(input: str | Path, *, paths: bool = False, progress: bool = True, **options: Any) -> Forecast:
    """Describe the cases at `input` and forecast `prepare` with the same options. Nothing is written.

    With `paths`, each DICOM candidate is listed with its first file, whose path may name a patient.
    """
    machine = {"device": "auto", "workers": None, "memory_limit": None, "scheduler": None}
    resources = Resources.parse(**{name: options.pop(name, default) for name, default in machine.items()})
    policy = contained(find_policy(*(options.pop(k, v) for k, v in _POLICY.items())), None)
    asked = Options.parse(**options, policy=policy.name)
    display = Display(progress)
    with Runner(resources, display) as runner:
        dataset = with_lone_masks_named(discover(Path(input), Index(spread=header_readers(runner, display))))
    dataset = every_series(dataset, asked.preference) if asked.all_series else dataset
    kind = Prepare(dataset.structure_values(), resources.hardware, asked.preference)
    preview = Preview.of(dataset, kind)
    choice = decide(asked, policy, preview.profile)[0]
    spacing, notes = None, dataset.notes
    try:
        spacing = resolve_spacing(asked, choice, preview.profile) if preview.scans else None
    except UsageError as error:  # the list of cases shows why
        notes += (str(error),)
    calibrated = is_calibrated(asked, choice)
    surveyed = calibrated or choice["geometry"] == "planner_isotropic"
    rows, seconds, disk = [], 0.0, 0.0
    for case in dataset.cases:
        row: dict[str, Any] = {"case": case.name, "split": case.split}
        outcome = Flow(kind, policy).foresee(case)
        taken = chosen(case, outcome.columns) if outcome.is_complete else None
        if any(not isinstance(scan, ImageFile) for scan in case.scans):
            row["candidates"] = _candidates(kind, case, taken, paths)
        if taken:
            grid, masks = taken.header()[0], taken.masks
            target = uncropped(grid, spacing or "native")
            row |= {"source": grid.describe(), "target": target.describe()}
            row["masks"] = sum(max(len(mask.structures), 1) for mask in masks)
            reads = 2 if surveyed and case.split == "train" else 1
            seconds += reads * grid.voxels * _SOURCE_VOXEL_SECONDS + target.voxels * _TARGET_VOXEL_SECONDS
            is_int16 = choice["intensity"] == "hu" and keeps_voxels(grid, spacing or "native")
            disk += target.voxels * (2 if is_int16 else 4) * _COMPRESSED_SHARE
        else:
            row |= {"reason": outcome.reason, "remedy": outcome.remedy}
        rows.append(row)
    memory = max(preview.peaks(kind, spacing)[0].values(), default=0)
    team = resources.team(len(rows))
    return Forecast(
        cases=rows,
        notes=notes,
        policy=asked.policy,
        choice=choice,
        spacing=spacing,
        patch_size=patch_size(spacing) if isinstance(spacing, float) else None,
        calibrated=calibrated,
        device=resources.device,
        workers=team.processes,
        seconds=_START_SECONDS + seconds / (team.processes * team.cases_each),
        memory_bytes=memory,
        disk_bytes=int(disk),
    )


def _candidates(kind: Prepare, case: Case, taken: Scan | None, paths: bool) -> list[dict[str, Any]]:
    """Every scan of a study, best first, with why it won or lost."""
    inspection, scans, rows = kind.inspect(case), candidates(case), []
    for name in (*inspection.catalog.choices["series"], *inspection.catalog.excluded):
        scan, facts = scans[name], inspection.profile["candidates"][name]
        if error := inspection.catalog.excluded.get(name):
            row: dict[str, Any] = {"series": error.subject, "state": "set aside", "why": error.cause}
        else:
            grid, notes = scan.header()
            row = {"series": scan.subject, "state": "chosen" if scan is taken else "eligible", "why": facts["verdict"]}
            row |= {"source": grid.describe(), "phase": facts["phase"], "phase_from": facts["phase_from"]}
            row |= {"labels": [n for mask in scan.masks for n in mask.structures], "notes": list(notes)}
        rows.append(row | {"path": str(scan.files[0])} if paths else row)
    return rows
