"""Copy one case for sharing. Of its records only what is listed here is kept, so nothing in it points to the source."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...storage.files import Fingerprint, digest_file
from ...storage.formats.transforms import transform_files
from ...storage.zarr.store import ATTACHMENTS, Store
from ..outcome import Outcome
from ..records import CaseRecords
from .case import StoredCase
from .writer import Files, Writer

WITHHELD = "withheld"
"""In place of a policy's name, which may be a path."""
_COLUMNS = ("shape_zyx", "spacing_zyx_mm", "phase", "region", "match", "review")
_COLUMNS += ("phase_from", "maker", "kernel", "source_spacing_zyx_mm")
_RESULTS = ("labels", "derived", "measurements", "lesions", "links")
_CHECKS = ("picture", "source_spacing_zyx", "tissue_hu")


def shared_files(case: StoredCase) -> Files:
    own = [f"cases/{case.shared_name}.ome.zarr/{file}" for file in (*_arrays(case), "records/zarr.json")]
    return dict.fromkeys([*own, *_transforms(case)])


def write_shared(writer: Writer, outcome: Outcome) -> Outcome:
    """Write the case's `shared_files`, and return the copy's outcome."""
    case, name, written = writer.case, writer.case.shared_name, {}
    store = Store(writer.path(folder := f"cases/{name}.ome.zarr"))
    for file in _arrays(case):
        copy = shutil.copyfile(case.path / file, writer.path(f"{folder}/{file}"))
        writer.digests[case.path / file] = written[copy] = digest_file(copy)
    for transform, original in _transforms(case).items():
        shutil.copyfile(original, writer.path(transform))
    old, digests = case.records, {"input": Fingerprint("", ""), "output": Fingerprint.of(store.files, "", written)}
    review = ["the original is marked for review: ask its owner why"] * bool(outcome.review)
    run = {"case": name, "state": outcome.state, "split": case.split, "notes": review, "review": review}
    run |= {
        "columns": harmless(outcome.columns, _COLUMNS),
        "run": {"transitions": [], "policy_calls": 0, "seconds": {}},
    }
    payloads = {
        "profile": {},
        "decision": {"key": "", "policy": WITHHELD, "tried": [], "choice": {}, "plan": old["decision"]["plan"]},
        "execution": harmless(old["execution"], _RESULTS) | digests,
        "verification": harmless(old["verification"], _CHECKS) | {"signature": {}},
        "run": run,
    }
    records = CaseRecords.model_validate(payloads)
    return Outcome.of(records.run, records.write(store))


def harmless(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """The values of these keys, and all that are plain numbers."""
    return {key: value for key, value in values.items() if key in keys or isinstance(value, int | float)}


def _transforms(case: StoredCase) -> dict[str, Path]:
    """The file of a registered case's transform, under its name in the copy."""
    files = zip(
        transform_files(Path(), case.shared_name), transform_files(case.path.parents[1], case.name), strict=True
    )
    return {copy.as_posix(): original for copy, original in files if original.exists()}


def _arrays(case: StoredCase) -> list[Path]:
    """A store's files, without its records and its review pages."""
    return [own for file in case.store.files if (own := file.relative_to(case.path)).parts[0] != ATTACHMENTS]
