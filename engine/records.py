"""Linked records: each names the one before it by digest, so a change to any of them shows."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from ..storage.files import digest_json
from ..storage.zarr.store import FORMAT_VERSION


@cache
def versions() -> dict[str, Any]:
    return {"format": FORMAT_VERSION, **{name: version(name) for name in ("ctprep", "numba", "numpy")}}


def link(payloads: Mapping[str, Any]) -> dict[str, Any]:
    """Chain JSON payloads in the order given."""
    records, previous = {}, None
    for name, payload in payloads.items():
        record = {"versions": versions(), "previous": previous, "payload": json.loads(json.dumps(payload))}
        previous = digest_json(record)
        records[name] = {**record, "digest": previous}
    return records


def seal_of(records: Mapping[str, Any]) -> str:
    """The last digest, which stands for the whole chain."""
    return next((record["digest"] for record in reversed(list(records.values()))), "")


def unlink(records: Mapping[str, Any]) -> dict[str, Any]:
    """The payloads of a chain, or a ValueError that names its first broken link."""
    previous = None
    for name, record in records.items():
        content = {key: value for key, value in record.items() if key != "digest"}
        if record["previous"] != previous or record["digest"] != digest_json(content):
            raise ValueError(f"the {name} record has been changed")
        previous = record["digest"]
    return {name: record["payload"] for name, record in records.items()}
