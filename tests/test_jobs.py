"""Jobs as values: specifications, options declared once, events, cancelling and plug-ins."""

import inspect
import json
import pickle
import threading
import time
from collections import Counter

import jsonschema
import numpy as np
import plug_in
import pytest
from ctprep import jobs
from ctprep.jobs import JobSpec, UsageError, spec
from ctprep.jobs.cli import app
from ctprep.jobs.executors.resources import Resources
from ctprep.jobs.executors.runner import Runner
from ctprep.jobs.progress import Display
from helpers import add_case, contents, ctprep, prepare, scan, table
from typer.main import get_command

BATCH = [*spec.BUILT_IN, "replay"]


@pytest.mark.parametrize("name", [*BATCH, "inspect", "bench", "submit"])
def test_the_command_and_the_function_take_the_same_options(name):
    flags = {option.name for option in get_command(app).get_command(None, name).params}
    keywords = set(inspect.signature(getattr(jobs, name)).parameters)
    assert flags - {"as_json", "words"} == keywords - {"progress", "cancel", "spec"}
    assert all(f"    {keyword}: " in getattr(jobs, name).__doc__ for keyword in keywords)
    if name in BATCH:
        assert set(jobs.schema(name)["properties"]) == flags


def test_dir_lists_the_api():
    assert {"prepare", "submit", "open_cohort", "PatchDataset", "UsageError"} <= set(dir(jobs))
    assert not [name for name in dir(jobs) if name.startswith("_")]
    assert all(callable(getattr(jobs, name)) for name in jobs.__all__)


@pytest.mark.parametrize(
    ("job", "paths", "options"),
    [
        ("prepare", ["in", "out"], {"task": " Abdomen", "spacing": "1.5", "distances": "Liver, 2", "phase": 2}),
        ("prepare", ["in", "out"], {"spacing": np.float32(2), "workers": np.int64(2), "memory_limit": "4GB"}),
        ("liver", ["in", "out"], {"labels": "liver=1,tumor=2+3", "segmenter": "VISTA3D", "bridging": False}),
        ("plan", ["in", "out"], {"margin": 10, "ranker": "Serpentine"}),
        ("register", ["out"], {"pairs": "pairs.csv", "fixed_phase": "portal"}),
        ("register", ["moving", "out"], {"fixed": "fixed", "spacing": "NATIVE"}),
    ],
)
def test_a_specification_survives_json_and_fits_its_schema(job, paths, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = jobs.specify(job, *paths, **options)
    assert made == JobSpec.from_json(made.to_json()) == pickle.loads(pickle.dumps(made))
    assert made == jobs.specify(job, **made.arguments)
    assert made.arguments["out"] == str(tmp_path / "out")
    assert len(made.arguments) == len(paths) + len(options)
    jsonschema.validate(json.loads(made.to_json())["arguments"], jobs.schema(job))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ("prepare", {"task": "knee"}, "--task takes abdomen, lung, bone or mediastinum"),
        ("prepare", {"spacing": 51}, "--spacing takes a number from 0.01 to 50; three of them"),
        ("prepare", {"spacing": True}, "not a valid spacing"),
        ("prepare", {"crop": "perhaps"}, "--crop takes true or false"),
        ("prepare", {"workers": 1.5}, "--workers takes a whole number of at least 1"),
        ("prepare", {"spcing": 1}, "There is no option 'spcing'"),
        ("plan", {"margin": 0.5}, "--margin takes a number from 1 to 50"),
        ("register", {"metric": 3}, "--metric takes mi or correlation"),
    ],
)
def test_the_check_and_the_schema_refuse_the_same_values(job, options, message):
    paths = {"fixed": "a", "moving": "b", "out": "c"} if job == "register" else {"input": "a", "out": "b"}
    with pytest.raises(UsageError, match=message):
        jobs.specify(job, **paths, **options)
    jsonschema.validate(paths, jobs.schema(job))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(paths | options, jobs.schema(job))


class Mine:
    name = "mine"

    def choose(self, view, choices, feedback):
        return {name: options[0] for name, options in choices.items()}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jobs.specify("prepare", "in"), "Give OUT"),
        (lambda: jobs.specify("prepare", "in", ""), "not a valid out"),
        (lambda: jobs.specify("prepare", "a", "b", "c"), "too many paths"),
        (lambda: jobs.specify("status", "out"), "not a batch command"),
        (lambda: jobs.specify("prepare", "a", "b", progress=False), "Give it to run"),
        (lambda: jobs.specify("prepare", "a", "b", policy=Mine()).to_json(), "module:name"),
        (lambda: JobSpec.from_json('{"job": "prepare"}'), "arguments"),
        (lambda: JobSpec.from_json("prepare"), "no job specification"),
        (lambda: jobs.run(JobSpec("prepare", {"input": "a", "out": "b", "task": "knee"})), "not a valid task"),
        (lambda: jobs.submit("prepare"), "takes a JobSpec"),
        (lambda: jobs.add_job("prepare", jobs.Job), "own jobs"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_events_tell_the_phases_and_each_case(inline, source, out, capsys):
    for name in "abc":
        add_case(source, name, seed=ord(name))
    add_case(source, "bad")[0].write_bytes(b"")
    events = []
    prepare(source, out, progress=events.append)
    phases = [event.phase for event in events if isinstance(event, jobs.PhaseStarted)]
    assert phases == ["index", "survey", "freeze", "run", "finalise"]
    ended = Counter((e.phase, e.outcome.is_complete) for e in events if isinstance(e, jobs.CaseFinished))
    assert ended == {("survey", True): 3, ("survey", False): 1, ("run", True): 3}
    assert [e.done for e in events if isinstance(e, jobs.Advanced) and e.title == "Preparing"] == [0, 1, 2, 3]
    assert capsys.readouterr() == ("", "")


def test_a_cancelled_job_keeps_its_finished_cases_and_resumes(inline, source, out, tmp_path):
    for name in "abc":
        add_case(source, name, seed=ord(name))
    cancel = threading.Event()

    def listen(event):
        if isinstance(event, jobs.CaseFinished) and event.phase == "run":
            cancel.set()

    with pytest.raises(jobs.Cancelled):
        prepare(source, out, progress=listen, cancel=cancel)
    assert jobs.open_cohort(out).counts == {"complete_agent": 1, "pending": 2}
    assert sum(outcome.resumed for outcome in prepare(source, out).outcomes) == 1
    assert contents(out) == contents(prepare(source, tmp_path / "whole").path)


def test_cancelling_stops_workers_that_would_never_finish(tmp_path):
    cancel, stopped = threading.Event(), []

    def hang(_):
        (tmp_path / "started").touch()
        time.sleep(1000)

    def job():  # as a server would run it, off the main thread
        with pytest.raises(jobs.Cancelled), Runner(Resources(workers=1), Display(False, cancel)) as runner:
            list(runner.map(hang, [1, 2]))
        stopped.append(True)

    (thread := threading.Thread(target=job, daemon=True)).start()
    while thread.is_alive() and not (tmp_path / "started").exists():
        time.sleep(0.05)
    cancel.set()
    thread.join(120)
    assert stopped


@pytest.fixture
def threshold(tmp_path, monkeypatch):
    """The plug-in is installed for this process, and for commands that are given the returned environment."""
    environment = plug_in.install(tmp_path / "site", broken="no_such_module:Job")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(spec, "_added", {})  # the manual's example adds a job of the same name
    spec.plug_ins.cache_clear()
    yield environment
    spec.plug_ins.cache_clear()


def test_a_plug_in_is_a_command_that_runs_on_workers(threshold, source, out):
    for n in range(2):
        add_case(source, f"c{n}", seed=n)
    assert "The threshold, in HU." in ctprep("threshold", "--help", env=threshold).stdout
    result = ctprep("threshold", source, out, "--above", 300, "--workers", 2, env=threshold)
    counts = [int((scan(n)[0] > 300).sum()) for n in range(2)]
    assert f"{sum(counts):,} voxels are dense" in result.stdout, result.stderr
    assert [int(row["voxels"]) for row in table(out / "cases.csv")] == counts
    assert sum(int(row["voxels"]) for row in table(out / "slices.csv")) == sum(counts)


def test_a_plug_in_is_replayed_verified_and_reported(threshold, inline, source, out, tmp_path, visit, monkeypatch):
    for n in range(2):
        add_case(source, f"c{n}", seed=n)
    jobs.run(jobs.specify("threshold", source, out, above=250), progress=False)
    again = jobs.replay(out, tmp_path / "again", progress=False)
    assert [outcome.columns["replay"] for outcome in again.outcomes] == ["identical"] * 2
    assert again.options == {"above": 250}
    assert again[1].mask("dense").sum() == (scan(1)[0] > 250).sum()
    page = visit(again.path / "report.html")
    assert all(words in page.inner_text("body") for words in ("voxels are dense", "Dense tissue", "highest hu"))
    assert page.locator("#slices tbody tr").count() > 1
    with pytest.raises(UsageError, match="'broken' cannot be loaded"):
        jobs.specify("broken", source, out)

    monkeypatch.setattr(spec, "plug_ins", dict)
    assert (jobs.verify(out, progress=False), jobs.report(out).exists()) == ({}, True)
    with pytest.raises(UsageError, match="install the plug-in"):
        jobs.replay(out, tmp_path / "third")
    monkeypatch.undo()
