"""The records stored with every case: their types, and the chain of digests that shows any change to them.

docs/output.md describes each field. Records of format 1 are read by the same types, so a new field needs a default.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from ..storage.files import Fingerprint, digest_json
from ..storage.zarr.store import FORMAT_VERSION, Store
from .policy.guard import Choice

State = Literal["complete_agent", "complete_fallback", "quarantined", "failed_system", "pending"]
Versions = dict[str, int | str]
Payloads = dict[str, Any]
"""The content of each record as plain JSON, by the record's name. This is what `case.records` gives users."""


class BrokenRecords(ValueError):
    """Stored records have been changed, or do not have the fields that ctprep writes."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    @property
    def details(self) -> dict[str, Any]:
        """The fields that are particular to the kind of job, such as liver's "lesions"."""
        return self.model_extra or {}


class DecisionRecord(_Record):
    """Which input was chosen, and the plan for it. A policy may add "confidence" and "rationale"."""

    key: str
    """Digests of the settings and of the input's headers, by which a rerun tells that the case is up to date."""
    policy: str
    tried: list[Choice]
    """Every choice that was attempted, in order. The last one succeeded."""
    choice: Choice
    plan: dict[str, Any]
    """The `Plan` of the kind of job, as JSON."""

    @property
    def is_of_this_release(self) -> bool:
        """Whether the running release of ctprep made it. If not, its key cannot be compared with a new one."""
        return self.key.startswith(key_prefix())


class ExecutionRecord(_Record):
    """Which bytes were read and written. The job's results are in `details`."""

    input: Fingerprint
    output: Fingerprint
    predicted_bytes: dict[str, int] | None = None
    """The memory that the case was expected to need, on the "host" and on the "device"."""


class VerificationRecord(_Record):
    """What the verifier measured is in `details`."""

    signature: dict[str, Any]
    """What a replay must reproduce: the chosen series, the geometry, the classes and the job's key results."""
    picture: str
    """Three planes through the case, as a JPEG in base64."""


class History(_Record):
    """The stages that a case went through."""

    transitions: list[str]
    policy_calls: int
    seconds: dict[str, float]
    """For each stage."""


class RunRecord(_Record):
    """The outcome of a complete case, from which a rerun restores its row of cases.csv."""

    case: str
    state: State
    split: str
    notes: list[str]
    review: list[str] = []
    """Those of the notes that a person should check."""
    columns: dict[str, Any]
    run: History
    voxels: str = ""
    """A digest of the source scan's voxels, equal for copies of it in any file format. Only `prepare` takes one."""


class CaseRecords(BaseModel):
    """The five records of a stored case, in the order in which they are chained."""

    model_config = ConfigDict(frozen=True)

    profile: dict[str, Any]
    """What the headers said about each candidate scan."""
    decision: DecisionRecord
    execution: ExecutionRecord
    verification: VerificationRecord
    run: RunRecord

    @staticmethod
    def read(store: Store) -> "tuple[CaseRecords, str]":
        """A store's records and their seal. Raises OSError if they cannot be read, and BrokenRecords if changed."""
        try:
            linked = store.records
        except (ValueError, LookupError):
            raise BrokenRecords("the records are unreadable") from None
        try:
            return CaseRecords.model_validate(unlink(linked)), seal_of(linked)
        except ValidationError as error:
            raise BrokenRecords(f"the {error.errors()[0]['loc'][0]} record is incomplete") from None

    def changed(self, **fields: Mapping[str, Any]) -> "CaseRecords":
        """A copy with other values for some fields, given by the name of their record."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=new) for name, new in fields.items()}
        )

    def write(self, store: Store) -> str:
        """Chain the records, store them, and return their seal."""
        store.write_records(linked := link(self.model_dump()))
        return seal_of(linked)


def signature_of(facts: Mapping[str, Any], coverage: Mapping[str, Any], store: Store) -> dict[str, Any]:
    """What a replay must reproduce, even on a device that rounds differently."""
    grid, classes = store.grid(), {layer: store.classes(layer) for layer in store.layers}
    signature = {**facts, "shape": grid.shape, "affine": grid.affine, "label coverage": coverage, "classes": classes}
    return json.loads(json.dumps(signature))


class _Link(BaseModel):
    """One stored record: its content, with the digests that chain it to the record before."""

    versions: Versions
    previous: str | None
    payload: Any
    digest: str


_CHAIN = TypeAdapter(dict[str, _Link])


@cache
def versions() -> Versions:
    """The version of the format, and of each package that can affect a result."""
    return {"format": FORMAT_VERSION, **{name: version(name) for name in ("ctprep", "numba", "numpy")}}


def key_prefix() -> str:
    """What the key of each decision that this release makes begins with."""
    return f"{versions()['ctprep']} "


def link(payloads: Mapping[str, Any]) -> dict[str, Any]:
    """Chain JSON payloads in the order given: each record holds the digest of the one before it."""
    records, previous = {}, None
    for name, payload in payloads.items():
        record = {"versions": versions(), "previous": previous, "payload": json.loads(json.dumps(payload))}
        previous = digest_json(record)
        records[name] = {**record, "digest": previous}
    return records


def seal_of(records: Mapping[str, Any]) -> str:
    """The digest of a chain's last record, which changes if any record does."""
    return next((record["digest"] for record in reversed(list(records.values()))), "")


def unlink(records: Mapping[str, Any]) -> Payloads:
    """Check a chain and return its payloads. Raises BrokenRecords, naming the first record that has been changed."""
    try:
        links, previous = _CHAIN.validate_python(records), None
    except ValidationError:
        raise BrokenRecords("the records have been changed") from None
    for name, stored in links.items():
        content = {key: value for key, value in records[name].items() if key != "digest"}
        if stored.previous != previous or stored.digest != digest_json(content):
            raise BrokenRecords(f"the {name} record has been changed")
        previous = stored.digest
    return {name: stored.payload for name, stored in links.items()}
