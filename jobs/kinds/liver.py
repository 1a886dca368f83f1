"""`liver`: find or make the masks, run every case, and gather the lesions and links of all into tables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...engine.flow import CORRECT_ONLY, Flow
from ...engine.liver.kind import Liver, lacks_masks
from ...engine.liver.options import Labels, Options, label_table
from ...engine.liver.structures import VESSELS, mended
from ...engine.policy.rules import POLICIES
from ...engine.segmenting.choosing import choose, settled
from ...engine.segmenting.segmenter import MODEL_BYTES, Model
from ...storage.cases import Case, Dataset, Mask, MaskFile
from ...storage.discovery.labelling import with_masks
from ...storage.discovery.mask_sets import with_mask_sets
from ...storage.discovery.prepared import find_prepared, is_prepared
from ...storage.errors import CaseError, UsageError
from ...storage.formats.tables import write_table
from ..driver import Batch, Request, open_batch
from ..executors.resources import Resources
from ..results.cohort import Cohort

_MODEL_SECONDS = 4 * 3600

_LESION_COLUMNS = [
    *("lesion", "volume_ml", "diameter_mm"),
    *(f"{name}_distance_mm" for name in VESSELS),
    *(f"{name}_contact" for name in VESSELS),
    *(f"{mended(name)}_distance_mm" for name in VESSELS),
    *("voxels", "centre_l_mm", "centre_p_mm", "centre_s_mm", "spacing_zyx_mm", "review"),
]
_SIDE_COLUMNS = ("piece", "radius_mm", "angle", "tolerance", "l_mm", "p_mm", "s_mm")
_LINK_COLUMNS = [
    *("vessel", "accepted", "reason", "kind", "gap_mm", "tube_radius_mm", "added_mm3"),
    *(f"{side}_{column}" for side in ("start", "stop") for column in _SIDE_COLUMNS),
]
_TABLES = {"lesions.csv": ("lesions", _LESION_COLUMNS), "bridges.csv": ("links", _LINK_COLUMNS)}


def liver(
    input: str | Path,
    out: str | Path,
    *,
    labels: Labels = None,
    min_lesion_voxels: int = 10,
    bridging: bool = True,
    review: bool = True,
    segmenter: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    memory_limit: int | str | None = None,
    time_limit: float | str | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Cohort:
    """Mend the vessels and measure the lesions of the masks at `input`, into the folder `out`, or resume doing so.

    The arguments are the options of `ctprep liver`. A bad case is quarantined in the result; only a request
    that cannot be carried out at all raises, with `UsageError`.

    >>> cohort = liver("Task03_Liver", "measured", labels={"liver": 1, "tumor": 2})
    >>> cohort["liver_31"].records["execution"]["lesions"]
    """
    options = Options.parse(labels, min_lesion_voxels, bridging, review)
    resources = Resources.parse(device, workers, memory_limit, scheduler, time_limit)
    asked = {"labels": label_table(labels), "min_lesion_voxels": min_lesion_voxels, "bridging": bridging}
    asked |= {"review": review, "segmenter": None if segmenter is None else settled(segmenter)}
    chosen = None if segmenter is None else choose(segmenter, options.wanted)
    resources = _for_a_model(resources) if chosen else resources
    with open_batch(Request("liver", {"input": input}, asked), out, resources, progress) as batch:
        dataset = _discover(batch, Path(os.path.abspath(input)), options, chosen is not None)
        model = None
        if chosen and any(map(lacks_masks, dataset.cases)):
            batch.display.once(f"Getting the weights of {chosen.name} ready.")
            model = Model.fetched(chosen)
        kind = Liver(options, dataset.classes, resources.hardware, model)
        flow = Flow(kind, POLICIES["auto"], CORRECT_ONLY)
        for name in _TABLES:  # an interrupted run must not leave an earlier one's rows
            (batch.workspace.root / name).unlink(missing_ok=True)
        batch.enrol(dataset.cases)
        batch.run("Measuring", flow, dataset.cases, {case.name: _peak(case, kind) for case in dataset.cases})
        cohort = batch.finish()
        write_tables(cohort)
        return cohort


def write_tables(cohort: Cohort) -> None:
    """Write lesions.csv and bridges.csv from the records of the complete cases."""
    spacings = {outcome.case: outcome.columns.get("spacing_zyx_mm") for outcome in cohort.outcomes}

    def rows(key: str) -> Iterator[Mapping[str, Any]]:
        for case in cohort:
            shared = {"case": case.name, "spacing_zyx_mm": spacings[case.name]}
            yield from (shared | row for row in case.records["execution"][key])

    for name, (key, columns) in _TABLES.items():
        write_table(cohort.path / name, ["case", *columns], rows(key))


def _for_a_model(resources: Resources) -> Resources:
    """On the CPU one model can use every core, and takes far longer than a measurement."""
    workers = resources.workers or (1 if resources.device == "cpu" else None)
    return replace(resources, workers=workers, time_limit=resources.time_limit or _MODEL_SECONDS)


def _discover(batch: Batch, source: Path, options: Options, wants_scans: bool) -> Dataset:
    root = batch.workspace.root.resolve()
    if source.resolve().is_relative_to(root):
        raise UsageError(f"{source} is part of {root}, which the results would replace. Choose another OUT.")
    if is_prepared(source):
        dataset = find_prepared(source)
    else:
        found = batch.discover(source)
        dataset = with_mask_sets(source, found, options.structure_of, wants_scans)
        batch.notes += dataset.notes[len(found.notes) :]
    if options.numbers:
        cases = [with_masks(case, lambda scan: [_by_number(m, options) for m in scan.masks]) for case in dataset.cases]
        dataset = replace(dataset, cases=cases)
    if not dataset.cases:
        raise UsageError(f"{source} holds no case with masks. Check the path.")
    return dataset


def _by_number(mask: Mask, options: Options) -> Mask:
    """A segmentation whose names mean nothing to us is a label map, where the user has given its values."""
    if isinstance(mask, MaskFile) and mask.is_one_layer:
        numbered = (segment for segment in mask.segments if segment.value in options.numbers)
        return (
            mask if all(options.structure_of(s.name) for s in numbered) else replace(mask, structure=None, segments=())
        )
    return mask


def _peak(case: Case, kind: Liver) -> int:
    peaks = [MODEL_BYTES if kind.model and lacks_masks(case) else 0]
    for scan in (scan for scan in case.scans if scan.masks):
        with suppress(CaseError, OSError):
            peaks.append(kind.peak(scan)[0])
    return max(peaks)
