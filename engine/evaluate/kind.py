"""The steps of `evaluate` for one case, which `Flow` runs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
from pydantic import BaseModel

from ...storage.cases import Case
from ...storage.errors import Doubt
from ...storage.files import Digests
from ...storage.grid import whole
from ...storage.zarr.spill import spilling
from ...storage.zarr.store import Store
from ..flow import Execution, Inspection
from ..hardware import CASE_RESOURCES, Hardware
from ..options import settings
from ..policy.guard import Catalog, Choice
from ..volumes.reference import read_back_file, require, verifying
from .classes import Classes, ScoredClass
from .doubts import doubts
from .inputs import Inputs, load
from .memory import peak_bytes, verifying_bytes
from .options import Options
from .picture import PICTURE_FILE, PICTURED_CLASSES, draw, error_map, store_errors
from .scores import Masks, Score, score
from .sides import LabelMap
from .verify import numbered_runs, stored_errors, verify_class


class Plan(BaseModel):
    """The classes that either side of the case holds, and how they are scored."""

    classes: list[ScoredClass]
    tolerance_mm: float
    lesion_overlap: float


@dataclass(frozen=True)
class Scored(Execution):
    """An execution, with the distances that its verifier checks."""

    scores: tuple[Score, ...] = ()


def maps_of(case: Case) -> tuple[LabelMap, ...]:
    return cast(tuple[LabelMap, ...], case.scans)


@dataclass(frozen=True)
class Evaluate:
    """Implements `Kind` for `evaluate`. A case's scans are its true `LabelMap` and, if it has one, the predicted."""

    options: Options
    classes: Classes
    hardware: Hardware

    @property
    def identity(self) -> object:
        return [settings(self.options), asdict(self.classes)]

    def inspect(self, case: Case) -> Inspection:
        profile = {
            role: asdict(scan.header()[0]) for role, scan in zip(("truth", "prediction"), case.scans, strict=False)
        }
        return Inspection(profile, {}, Catalog({"prediction": ("given" if len(case.scans) > 1 else "empty",)}))

    def files(self, case: Case, choice: Choice) -> list[Path]:
        return case.files

    def peak(self, maps: Sequence[LabelMap]) -> tuple[int, bool]:
        """The memory that a case needs unless its maps are noisy, and whether they are spilled."""
        return self.hardware.fit(*peak_bytes(maps, self.hardware.uses_gpu))

    def load(self, case: Case, choice: Choice, digests: Digests) -> Inputs:
        peak, is_spilled = self.peak(maps := maps_of(case))
        self.hardware.admit(peak, maps[0].subject)
        with spilling(CASE_RESOURCES.get().scratch() if is_spilled else None):
            return load(maps, self.classes.ignored, self.options.resample, self.hardware.device, digests)

    def resolve(self, inputs: Inputs) -> Plan:
        classes = self.classes.of_case(inputs.truth.numbers, inputs.prediction.numbers, inputs.maps[-1].subject)
        return Plan(classes=classes, tolerance_mm=self.options.tolerance, lesion_overlap=self.options.lesion_overlap)

    def execute(self, plan: Plan, inputs: Inputs, store: Store) -> Execution:
        if (peak := verifying_bytes(inputs, plan.classes)) > self.peak(inputs.maps)[0]:
            self.hardware.admit(peak, inputs.maps[-1].subject)
        scores = tuple(score(scored, inputs, plan.tolerance_mm, plan.lesion_overlap) for scored in plan.classes)
        rows, digests = [own.row for own in scores], Digests()
        notes = [*inputs.notes, *doubts(inputs, plan.classes, [row["dice"] for row in rows])]
        worst = sorted(zip(plan.classes, rows, strict=True), key=lambda pair: pair[1]["dice"])[:PICTURED_CLASSES]
        box, errors, focus = whole((1, 1, 1)), np.zeros((1, 1, 1), np.uint8), None
        columns: dict[str, Any] = {"classes": len(rows)}
        if worst:
            with spilling(inputs.folder):
                box, errors, voxel = error_map(Masks.of(worst[0][0], inputs))
            focus = tuple(np.rint(inputs.grid.reorient().index(inputs.grid.world(voxel))[0]).astype(int).tolist())
            columns |= {f"mean_{key}": round(fmean(row[key] for row in rows), 6) for key in ("dice", "surface_dice")}
            columns |= {"worst_class": worst[0][1]["class"], "worst_dice": worst[0][1]["dice"]}
        else:
            notes.append(Doubt("neither side holds any of the classes, so it has no score"))
        store_errors(store, inputs.grid, box, errors, digests, self.hardware.threads)
        if worst:
            store.attach(PICTURE_FILE, draw(inputs, worst), digests)
        signature = {row["class"]: [row["dice"], row["lesions_found"]] for row in rows}
        record = {"scores": rows, "in_slabs": bool(inputs.folder)}
        return Scored(record, columns, tuple(notes), digests, signature, focus, scores=scores)

    def verify(self, plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, Any]:
        assert isinstance(execution, Scored)
        sides = [numbered_runs(side.host) for side in (inputs.truth, inputs.prediction)]
        with verifying(inputs.maps[-1].subject):
            for scored, own in zip(plan.classes, execution.scores, strict=True):
                verify_class(scored, own, sides, inputs.grid, plan.tolerance_mm, plan.lesion_overlap)
            missed, extra, both = stored_errors(store, inputs.grid, execution.digests)
            if plan.classes:
                is_same = abs(2 * both / (2 * both + missed + extra) - execution.columns["worst_dice"]) < 1e-6
                require(is_same, "the stored map of errors has another Dice")
                read_back_file(store, PICTURE_FILE, execution.digests)
        return {}
