"""Find the label maps of the truth and of the predictions, and pair them by name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from ...kernels import measure_labels
from ...storage.cases import Case, Dataset, MaskFile, Split, Traits, safe_name, volume_stem
from ...storage.discovery.descriptions import Descriptions
from ...storage.discovery.naming import composed
from ...storage.discovery.prepared import StoredLabels, StoredScan
from ...storage.errors import CaseError, UsageError
from ...storage.files import Digests, read_json
from ...storage.grid import Grid
from ...storage.volume import Volume
from ...storage.zarr.store import MAIN_LAYER, Store
from ..restore import VALUES_KEY
from ..stored.case import StoredCase, check_records
from ..stored.predictions import spellings
from ..volumes.verify_reader import verify_reader

_GRID = TypeAdapter(Grid)


@dataclass(frozen=True)
class LabelMap:
    """One side of a case: a label map in a file, or the main one of a stored case. It stands in for a `Scan`."""

    subject: str
    source: MaskFile | Store
    made_from: Grid | None = None
    """For a prepared case, the grid of its source scan."""
    masks = ()
    traits = Traits()

    @property
    def files(self) -> tuple[Path, ...]:
        return (StoredLabels(self.source) if isinstance(self.source, Store) else self.source).files

    def header(self) -> tuple[Grid, tuple[str, ...]]:
        return (StoredScan(self.source, ()) if isinstance(self.source, Store) else self.source).header()

    def read(self, digests: Digests, threads: int = 1) -> Volume:
        if isinstance(self.source, Store):
            return next(StoredLabels(self.source).read(self.header()[0], digests)).volume
        verify_reader(volume := self.source.read_as("labels", digests), self.subject, is_mask=True)
        return volume


@dataclass(frozen=True)
class Side:
    """The truth or the predictions: a case for each label map, and what is known of their numbers."""

    cases: list[Case]
    names: dict[int, str] = field(default_factory=dict)
    """The name of each number that the maps are said to hold."""
    values: list[int] | None = None
    """For nnU-Net's numbers: the cohort's value for each."""
    named_by: str = ""
    """Where the names come from, for messages."""

    def numbers(self) -> Iterator[set[int]]:
        """The numbers in each map that can be read."""
        for scan in (scan for case in self.cases for scan in case.scans):
            try:
                yield set(measure_labels(scan.read({}).array).present.tolist())
            except (CaseError, OSError):
                continue


def stored_side(cases: Iterable[StoredCase], names: dict[int, str], role: str) -> Side:
    """The complete cases of a cohort."""
    found = []
    for stored in cases:
        subject = f"the {role} {stored.path.name}"
        case = Case(stored.name, (), stored.split, patient=stored.group, is_named=True)  # type: ignore
        if finding := check_records(stored):
            found.append(replace(case, problem=CaseError(subject, finding, "Run the command that made it again.")))
        elif MAIN_LAYER in stored.store.layers:
            source = stored.records["decision"]["plan"].get("source")
            grid = _GRID.validate_python(source) if isinstance(source, dict) and "affine" in source else None
            found.append(replace(case, scans=(LabelMap(subject, stored.store, grid),)))
    return Side(found, names, named_by="their cohort")


def folder_side(path: Path, role: str) -> Side:
    """One file, the files in a folder, or else those in its labels* folders, or else those one folder down."""
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a folder of label maps, or a cohort.")
    layouts = [[path]] if path.is_file() else (path.glob(pattern) for pattern in ("*", "[lL]abels*/*", "[!.]*/*"))
    files = next(filter(None, (sorted(file for file in found if volume_stem(file.name)) for found in layouts)), None)
    if not files:
        raise UsageError(f"{path} holds no label maps. Name a folder of NIfTI, NRRD or MetaImage files, or a cohort.")
    cases = []
    for file in files:
        subject, name = f"the {role} {file.name}", safe_name(composed(volume_stem(file.name) or ""))
        split: Split = "test" if file.parent.name.casefold() == "labelsts" else "train"
        cases.append(Case(name, (LabelMap(subject, MaskFile(file, subject)),), split, is_named=True))
    return _described(cases, files[0], is_truth=role == "truth")


def _described(cases: list[Case], first: Path, is_truth: bool) -> Side:
    """nnU-Net copies dataset.json beside its predictions, and two folders above those of its validation.

    Any other one above the predictions describes the source, whose numbers a model need not have learnt.
    """
    if not (path := next(filter(Path.is_file, (folder / "dataset.json" for folder in first.parents[:3])), None)):
        return Side(cases)
    if problem := (own := Descriptions([path]).nearest(path)).problem:
        raise UsageError(f"{path}: {problem.cause}. {problem.remedy}")
    facts, is_data_set = read_json(path), is_truth or first.parent.name.casefold().startswith("labels")
    if not (is_data_set or path.parent == first.parent or {VALUES_KEY, "file_ending"} & {*facts}):
        return Side(cases)
    values = facts.get(VALUES_KEY)
    if values is not None and not (isinstance(values, list) and all(type(v) is int and v >= 0 for v in values)):
        raise UsageError(f"{path} is damaged in its {VALUES_KEY}. Copy it from the export again, or remove it.")
    return Side(cases, own.classes, values, "their dataset.json")


def paired(truth: Side, predictions: Side, missing: str, is_one_pair: bool) -> Dataset:
    """A case for each true map, with the scans (truth, prediction), and a quarantined one for each stray prediction."""
    owners: dict[str, list[Case]] = defaultdict(list)
    for case in truth.cases:
        owners[next(spellings(case.name))].append(case)
    shortened = defaultdict(list)
    for key in owners:
        for shorter in list(spellings(key))[1:]:
            shortened[shorter].append(key)
    known = {shorter: keys[0] for shorter, keys in shortened.items() if len(keys) == 1} | {key: key for key in owners}
    found: dict[str, list[Case]] = defaultdict(list)
    for case in predictions.cases:
        tried = list(owners if is_one_pair else spellings(case.name))
        found[next((known[key] for key in tried if key in known), tried[0])].append(case)
    if not (splits := {case.split for key in found if key in owners for case in owners[key]}):
        examples = [f"{side.cases[0].name!r}" if side.cases else "none" for side in (truth, predictions)]
        cause = "No prediction has the name of a labelled case of the truth (the first of each: {} and {})"
        raise UsageError(f"{cause.format(*examples)}. Name each prediction <case>.nii.gz.")
    expected = {key: cases for key, cases in owners.items() if cases[0].split in splits}
    notes = []
    if others := len(owners) - len(expected):
        notes.append(f"Left out, since no case of their split has a prediction: {others}.")
    if (absent := len(expected.keys() - found.keys())) and missing != "quarantine":
        notes.append(
            f"{'Left out' if missing == 'skip' else 'Scored as empty'}, since they have no prediction: {absent}."
        )
    keys = [*found, *(key for key in expected if key not in found and missing != "skip")]
    cases = [_pair(owners.get(key, []), found.get(key, []), missing) for key in keys]
    return Dataset(sorted(cases, key=lambda case: case.name), notes=tuple(notes))


def _pair(true: list[Case], predicted: list[Case], missing: str) -> Case:
    first, *_ = both = [*true, *predicted]
    problem = next((case.problem for case in both if case.problem), None)
    if len(true) > 1 or len(predicted) > 1:
        cause = f"there are several {'true maps' if len(true) > 1 else 'predictions'} of this name"
        remedy = "Keep one label map a case. If there is a file for each structure, prepare them, and name that cohort."
        problem = CaseError(first.name, cause, remedy)
    elif not true:
        remedy = "Name it as its case is named, or take it out of the folder."
        problem = CaseError(first.name, "it has a prediction, and the truth has no labels of this name", remedy)
    elif not predicted and missing == "quarantine":
        remedy = "Predict it, or give --missing empty to score it as 0, or --missing skip to leave it out."
        problem = CaseError(first.name, "it has no prediction", remedy)
    scans, patient = tuple(scan for case in both for scan in case.scans), first.patient or both[-1].patient
    return replace(first, scans=scans, problem=problem, patient=patient)
