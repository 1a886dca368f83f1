"""The typed records of a case, and when a rerun trusts them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from ctprep import jobs
from ctprep.engine.prepare.kind import Prepare
from ctprep.engine.records import BrokenRecords, CaseRecords, History, link, unlink
from ctprep.engine.register.pairing import notes_in_role
from ctprep.storage.errors import Doubt
from helpers import PLAIN, add_case, prepare

pytestmark = pytest.mark.usefixtures("inline")


def test_doubts_are_kept_apart_from_routine_notes(source, out, monkeypatch):
    def execute(*args, real=Prepare.execute):
        return replace(real(*args), notes=notes_in_role("moving", ["routine", Doubt("look at it")]))

    add_case(source, "c")
    monkeypatch.setattr(Prepare, "execute", execute)
    first, second = (prepare(source, out, **PLAIN) for _ in range(2))
    assert second.outcomes[0].resumed
    for (outcome,) in (first.outcomes, second.outcomes, jobs.open_cohort(out).outcomes):
        assert (outcome.notes, outcome.review) == (["moving: routine", "moving: look at it"], ["moving: look at it"])
    assert first[0].records["run"]["review"] == ["moving: look at it"]


def test_typed_records_hold_all_that_is_stored(source, out):
    add_case(source, "c")
    case = prepare(source, out, **PLAIN)[0]
    records, seal = CaseRecords.read(case.store)
    assert (records.model_dump(), seal) == (case.records, case.seal)
    assert records.execution.details["labels"] == case.records["execution"]["labels"]


def test_the_docs_describe_every_field_of_the_records(source, out):
    add_case(source, "c")
    records = prepare(source, out, **PLAIN)[0].records
    del records["profile"]
    page = (Path(__file__).parents[1] / "docs/format.md").read_text()
    names = [*records, *History.model_fields, *(name for record in records.values() for name in record)]
    assert [name for name in names if f"`{name}`" not in page] == []


def without_tried(group):
    payloads = unlink(group["attributes"])
    del payloads["decision"]["tried"]
    return json.dumps(group | {"attributes": link(payloads)})


@pytest.mark.parametrize(
    "damage",
    [
        lambda group: "{",
        lambda group: "{}",
        lambda group: json.dumps(group | {"attributes": []}),
        lambda group: json.dumps(group | {"attributes": {}}),
        lambda group: json.dumps(group | {"attributes": group["attributes"] | {"run": 3}}),
        lambda group: json.dumps(group).replace('"linear"', '"cubic"'),
        without_tried,
    ],
)
def test_a_case_with_damaged_records_is_computed_again(source, out, damage):
    add_case(source, "c")
    case = prepare(source, out, **PLAIN)[0]
    file = case.path / "records/zarr.json"
    file.write_text(damage(json.loads(file.read_text())))
    with pytest.raises((BrokenRecords, OSError)):
        CaseRecords.read(case.store)
    (outcome,) = prepare(source, out, **PLAIN).outcomes
    assert outcome.is_complete and not outcome.resumed


def test_a_fault_while_resuming_is_reported_and_not_taken_for_a_changed_case(source, out, monkeypatch):
    def files(kind, case, choice, real=Prepare.files):
        if case.name == "c":
            raise TypeError("planted")
        return real(kind, case, choice)

    add_case(source, "c")
    prepare(source, out, **PLAIN)
    monkeypatch.setattr(Prepare, "files", files)
    add_case(source, "d", seed=1)
    stored, new = prepare(source, out, **PLAIN).outcomes
    assert (stored.attempt, stored.reason, new.state) == ("failed_system", "TypeError: planted", "complete_agent")
    assert "in resume" in "".join(stored.run["traceback"])
