"""The `liver` job: find or make the masks, run every case, and gather the lesions and links of all into tables."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...engine.flow import CORRECT_ONLY, Flow
from ...engine.hardware import Hardware
from ...engine.liver.cases import to_measure, value_of
from ...engine.liver.correct import LiverCorrector
from ...engine.liver.kind import Liver, lacks_masks
from ...engine.liver.measurements import LESION_COLUMNS, LINK_COLUMNS
from ...engine.liver.options import Options
from ...engine.options import narrowed, recorded
from ...engine.outcome import Outcome
from ...engine.policy.rules import POLICIES
from ...engine.segmenting.choosing import choose
from ...engine.segmenting.model_process import end_kept_models
from ...engine.segmenting.segmenter import MODEL_BYTES, Model
from ...engine.stored.case import StoredCase
from ...storage.cases import Case, Dataset
from ...storage.discovery.find import Search
from ...storage.discovery.prepared import find_prepared, is_prepared
from ...storage.errors import CaseError, UsageError
from ..arguments import LiverArguments
from ..batch import Batch
from ..executors.resources import Resources
from ..job import Job, Plot, Row
from ..results.cohort import Cohort
from ..results.summary import counted
from ..spec import JobSpec

_MODEL_SECONDS = 4 * 3600
_SEVERAL_WORKERS = "the CPU, since there are several workers; --device cuda shares the GPUs among them"


class LiverJob(Job[LiverArguments]):
    Arguments = LiverArguments
    title = "Measuring"
    tables = {"lesions.csv": LESION_COLUMNS, "bridges.csv": LINK_COLUMNS}  # noqa: RUF012
    plots = (Plot("Liver and lesions", "liver_ml", "lesions", x_tolerance=150),)
    listed = ("lesions",)

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        self.options, named = narrowed(self.arguments, Options), self.arguments.segmenter
        self.segmenter = None if named is None else choose(named, self.options.wanted)
        self.model: Model | None = None

    def discover(self, batch: Batch) -> Dataset:
        source, options = Path(self.arguments.input), self.options
        if source.resolve().is_relative_to(root := self.out.resolve()):
            raise UsageError(f"{source} is part of {root}, which the results would replace. Choose another OUT.")
        search = Search(self.arguments.images, self.arguments.masks, partial(value_of, options))
        dataset = find_prepared(source) if is_prepared(source) else batch.find_cases(source, search)
        if not (dataset := to_measure(dataset, options, self.segmenter is not None)).cases:
            raise UsageError(f"{source} holds no case with masks. Check the path.")
        if self.segmenter and any(map(lacks_masks, dataset.cases)):
            batch.display.once(f"Getting the weights of {self.segmenter.name} ready.")
            is_auto = self.arguments.device == "auto"
            self.model = Model.fetched(self.segmenter, is_auto and self.arguments.workers in (None, 1))
            if is_auto:
                where = "a GPU if torch sees one" if self.model.may_use_gpu else _SEVERAL_WORKERS
                batch.display.once(f"{self.segmenter.name} will run on {where}. Each case's notes say where it ran.")
        return dataset

    def adjust(self, resources: Resources) -> Resources:
        """One model can use every core, or a whole GPU, and it takes far longer than a measurement."""
        if self.segmenter is None:
            return resources
        return replace(resources, one_worker_per_device=True, time_limit=resources.time_limit or _MODEL_SECONDS)

    def freeze(self, batch: Batch) -> Flow:
        self.kind = Liver(self.options, batch.dataset.classes, batch.resources.hardware, self.model)
        corrector = LiverCorrector(self.options, batch.resources.hardware)
        return Flow(self.kind, POLICIES["auto"], CORRECT_ONLY, corrector=corrector)

    def peak(self, case: Case) -> tuple[int, bool]:
        peaks = [MODEL_BYTES if self.model and lacks_masks(case) else 0]
        for scan in (scan for scan in case.scans if scan.masks):
            with suppress(CaseError, OSError):
                peaks.append(self.kind.peak(scan)[0])
        return max(peaks), False

    def after_cases(self, batch: Batch) -> None:
        end_kept_models()

    @staticmethod
    def rows(case: StoredCase, outcome: Outcome) -> Mapping[str, Iterable[Row]]:
        found, shared = case.records["execution"], {"spacing_zyx_mm": outcome.columns.get("spacing_zyx_mm")}
        return {"lesions.csv": (shared | row for row in found["lesions"]), "bridges.csv": found["links"]}

    @staticmethod
    def corrector(cohort: Cohort, hardware: Hardware) -> LiverCorrector:
        return LiverCorrector(recorded(Options, cohort.options), hardware)

    @staticmethod
    def summary(cohort: Cohort) -> Iterator[str]:
        outcomes = [outcome for outcome in cohort.outcomes if outcome.is_complete]
        if counts := [o.columns["lesions"] for o in outcomes if "lesions" in o.columns]:
            cases = counted(len(counts), "case")
            yield f"  lesions      {sum(counts):,} in {cases} with a tumour mask: see lesions.csv"
        if links := [count for o in outcomes for name, count in o.columns.items() if name.endswith("_links")]:
            yield f"  links        {sum(links):,} made in {counted(len(links), 'vessel mask')}: see bridges.csv"
