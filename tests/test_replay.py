"""`replay`, `verify`, and adding cases under a frozen recipe."""

import json
import shutil

import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.policy.rules import Rules
from ctprep.engine.prepare import execute
from ctprep.engine.records import link, seal_of, unlink
from dicoms import series, uid, write
from helpers import AFFINE, add_case, contents, ctprep, prepare, save, scan

RECIPES = [{"task": "abdomen"}, {"spacing": "native", "intensity": "hu"}, {"policy": "fixed", "interpolation": "cubic"}]


@pytest.fixture
def mixed(source, inline):
    add_case(source, "labelled")
    save(source / "imagesTs/held_out.nii.gz", scan(1)[0])
    slices = series(offset=300)
    for d in slices:
        d.StudyInstanceUID = uid(1)
    write(source / "study", slices)
    return source


def replay(out, **options):
    return jobs.replay(out, out.with_name("again"), device="cpu", progress=False, **options)


@pytest.mark.parametrize("options", RECIPES)
def test_nine_exact_replays_ask_no_policy(mixed, out, monkeypatch, options):
    prepare(mixed, out, **options)
    add_case(mixed, "later", seed=5)
    monkeypatch.setattr(Rules, "choose", lambda *_: pytest.fail("a policy was asked"))
    again = replay(out)
    assert [(o.columns["replay"], o.run["policy_calls"]) for o in again.outcomes] == [("identical", 0)] * 3
    assert contents(again.path) == contents(out)
    assert not jobs.verify(again.path, progress=False)


def edit_records(out, change, relink=False, reseal=False):
    path = out / "cases/labelled.ome.zarr/records/zarr.json"
    group, run = json.loads(path.read_text()), json.loads((out / "run.json").read_text())
    payloads = unlink(group["attributes"])
    change(payloads["decision"]["plan"])
    group["attributes"] = link(payloads) if relink else group["attributes"]
    if reseal:
        next(case for case in run["cases"] if case["case"] == "labelled")["seal"] = seal_of(group["attributes"])
    path.write_text(json.dumps(group))
    (out / "run.json").write_text(json.dumps(run))


def one_voxel(path, role):
    array = scan()[role]
    array[3, 3, 3] += 1
    save(path, array)


def shift(plan):
    plan["target"]["affine"][0][3] += 0.2


def shorten(plan):
    plan["target"]["shape"][0] -= 1


def other_ties(source, out, monkeypatch):
    """Labels that the verifier accepts, since the sampled weights tie, but that cover other voxels."""
    real = execute.sample_labels
    monkeypatch.setattr(execute, "sample_labels", lambda labels, where: 3 - real(3 - labels, where))


MUTATIONS = {
    "image voxel": ("changed_input", lambda s, o, m: one_voxel(s / "imagesTr/labelled.nii.gz", 0)),
    "label voxel": ("changed_input", lambda s, o, m: one_voxel(s / "labelsTr/labelled.nii.gz", 1)),
    "header": ("changed_input", lambda s, o, m: add_case(s, "labelled", affine=AFFINE * [1.01, 1, 1, 1])),
    "plan's map": (
        "changed_plan",
        lambda s, o, m: edit_records(o, lambda p: p["recipe"].update(knots=[[0, 0], [9, 1]])),
    ),
    "plan's grid": ("changed_plan", lambda s, o, m: edit_records(o, shift)),
    "plan relinked": ("changed_plan", lambda s, o, m: edit_records(o, shorten, relink=True)),
    "affine": ("changed_result", lambda s, o, m: edit_records(o, shift, relink=True, reseal=True)),
    "shape": ("changed_result", lambda s, o, m: edit_records(o, shorten, relink=True, reseal=True)),
    "label coverage": ("changed_result", other_ties),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_nine_mutations_are_refused_at_the_right_stage(mixed, out, monkeypatch, name):
    prepare(mixed, out, spacing=1.8, intensity="hu")
    category, mutate = MUTATIONS[name]
    mutate(mixed, out, monkeypatch)
    again = replay(out)
    (outcome,) = again.quarantined
    assert (outcome.case, outcome.run["category"], len(again)) == ("labelled", category, 2)
    assert ("execute" in outcome.run["transitions"]) == (category == "changed_result")
    assert not (again.path / "cases/labelled.ome.zarr").exists()


def test_the_input_may_move_and_a_lost_case_is_reported(mixed, out):
    prepare(mixed, out)
    moved = mixed.rename(mixed.with_name("moved"))
    (moved / "imagesTs/held_out.nii.gz").unlink()
    with pytest.raises(jobs.UsageError, match="does not exist"):
        replay(out)
    result = ctprep("replay", out, out.with_name("again"), "--input", moved)
    assert (result.returncode, "2 identical" in result.stdout, "input is gone" in result.stdout) == (3, True, True)


def test_verify_names_each_damaged_case(source, out, inline):
    for name in "abcdef":
        add_case(source, name)
    prepare(source, out)
    assert ctprep("verify", out).returncode == 0
    shard = out / "cases/a.ome.zarr/0/c/0/0/0"
    shard.write_bytes(shard.read_bytes()[:99] + b"?" + shard.read_bytes()[100:])
    shutil.rmtree(out / "cases/b.ome.zarr/labels")
    (out / "cases/c.ome.zarr/records/zarr.json").write_text("{")
    shutil.rmtree(out / "cases/d.ome.zarr")
    shutil.copytree(out / "cases/e.ome.zarr", out / "cases/d.ome.zarr")
    (out / "cases/e.ome.zarr").rename(out / "cases/x.ome.zarr")
    assert list(jobs.verify(out, progress=False)) == list("abcdex")
    result = ctprep("verify", out)
    assert (result.returncode, "e: its store is missing" in result.stdout) == (1, True)
    prepare(source, out)
    assert not jobs.verify(out, progress=False)


def test_added_cases_can_keep_the_frozen_recipe(source, out, tmp_path, inline):
    def add(name, structure, offset):
        image, labels = scan()
        save(source / name / "ct.nii.gz", image + np.int16(offset))
        save(source / name / f"{structure}.nii.gz", (labels == 1).astype(np.uint8))

    add("first", "liver", 0)
    before = prepare(source, out, task="abdomen")
    add("second", "aorta", 40)
    after = prepare(source, out, recipe=out)
    assert [outcome.resumed for outcome in after.outcomes] == [True, False]
    assert (after.recipe["knots"], after.recipe["structures"]) == (before.recipe["knots"], {"liver": 1, "aorta": 2})
    elsewhere = prepare(source / "second", tmp_path / "test", task="abdomen", recipe=out)
    np.testing.assert_array_equal(elsewhere[0].image[:], after["second"].image[:])
    with pytest.raises(jobs.UsageError, match="made with task abdomen"):
        prepare(source, out, task="lung", recipe=out)
    refitted = prepare(source, out, task="abdomen", overwrite=True)
    assert refitted.recipe["knots"] != before.recipe["knots"]
    assert "retired/" in refitted.notes[0]
