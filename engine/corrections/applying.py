"""Make a corrected case from a stored one. It needs no source file, so it works wherever the results are."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...storage.errors import CaseError, Doubt
from ...storage.files import Digests, Fingerprint, stamp
from ...storage.zarr.store import Store
from ..records import CaseRecords, signature_of
from ..volumes.preview import preview
from .saved import Applied, Corrections, masks_digest

VERSION_COLUMN = "mask_version"


@dataclass(frozen=True)
class Structure:
    """Something that a user can paint."""

    name: str
    colour: tuple[int, ...]
    value: int
    layers: tuple[str, ...]
    """The label layers in which it has that value. The last holds all of it, and none need exist yet."""


@dataclass(frozen=True)
class Corrected:
    """What has changed in a case's records. Whatever is not named here stays as it was."""

    execution: Mapping[str, Any]
    columns: Mapping[str, Any]
    notes: list[str]
    """All of them."""
    signature: dict[str, Any]
    digests: Digests
    focus: tuple[int, ...] | None = None
    verification: Mapping[str, Any] = field(default_factory=dict)


class Corrector(ABC):
    """What a kind of job supplies if users can correct its masks."""

    @abstractmethod
    def structures(self, store: Store) -> list[Structure]:
        """What can be painted in a case. A later structure is drawn over an earlier one."""

    @abstractmethod
    def recompute(self, old: Store, records: CaseRecords, corrections: Corrections, new: Store) -> Corrected:
        """Write the case into `new` with the corrected layers and all that follows from them, and verify it."""

    def editable(self, store: Store) -> list[str]:
        return list(dict.fromkeys(layer for structure in self.structures(store) for layer in structure.layers))

    def apply(self, old: Store, records: CaseRecords, corrections: Corrections, new: Store) -> CaseRecords:
        """Write the corrected case into `new`, and return its records. `old` may have earlier corrections."""
        applied, subject = Applied.of(records), old.path.name
        if not corrections.lead_to(records):
            remedy = "Run the command that made it again."
            raise CaseError(subject, "it has corrections that are no longer among its saved ones", remedy)
        if not records.execution.output.matches(old.files):
            raise CaseError(subject, "it has changed since it was verified", "Run the command that made it again.")
        corrections.check(None if applied.version else masks_digest(old, {*self.editable(old)} & {*old.layers}))
        done, files = self.recompute(old, records, corrections, new), new.files
        execution = {**done.execution, "corrections": corrections.stamp.model_dump()}
        execution["output"] = Fingerprint.of(files, stamp(files), done.digests)
        signature = signature_of(records.verification.signature, done.signature, new)
        verification = {**done.verification, "signature": signature, "picture": preview(new, done.focus)}
        run = {"columns": {**records.run.columns, **done.columns, VERSION_COLUMN: corrections.number}}
        review = [note for note in done.notes if note in records.run.review or isinstance(note, Doubt)]
        run |= {"notes": list(map(str, done.notes)), "review": list(map(str, review))}
        return records.changed(execution=execution, verification=verification, run=run)
