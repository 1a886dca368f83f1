"""Masks that are corrected in the workspace: drafts, saved versions, and all that follows from a save."""

import json
import shutil

import dicoms
import livers
import nibabel as nib
import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.corrections.showing import TO_ADD, TO_ERASE
from ctprep.engine.corrections.verdicts import VerdictRecord
from ctprep.engine.outcome import Outcome
from ctprep.jobs.workspace import masks as saving
from ctprep.storage.output_folder import claim
from dicom_labels import blocks, seg
from helpers import AFFINE, PLAIN, add_case, contents, prepare, save, scan, table
from scipy import ndimage
from served import Client, Refused, ball, served, within

pytestmark = pytest.mark.usefixtures("inline")
SPOT = (8, 18, 10)
"""Healthy liver, in the stored phantom."""


@pytest.fixture
def measured(source, out, inline):
    for name in ("a", "b"):
        livers.write(source / name, masks := livers.phantom())
        save(source / name / "ct.nii.gz", livers.scan(masks) - 60 * masks["tumor"].astype(np.int16), livers.AFFINE)
    return livers.liver(source, out)


def rows(out, name, case):
    return [row for row in table(out / name) if row["case"] == case]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_save_gives_what_liver_gives_for_the_corrected_masks(measured, source, out, tmp_path):
    case, sources = measured["a"], files(source)
    tumour = case.mask("tumor") | within(case.shape, case.spacing, SPOT, 3)
    tumour[case.layer("lesions")[:] == 2] = False
    with served(out) as client:
        client.edit("a", ball("tumor", SPOT, 3))
        client.edit("a", {"op": "delete_lesion", "lesion": 2})
        assert jobs.open_cohort(out)["a"].seal == case.seal
        assert client.save("a") == 1
    now = jobs.open_cohort(out)
    assert np.array_equal(now["a"].mask("tumor"), tumour)
    assert (now["b"].seal, files(source), jobs.verify(out, progress=False)) == (measured["b"].seal, sources, {})

    jobs.export(out, tmp_path / "export", progress=False)
    livers.liver(tmp_path / "export", fresh := tmp_path / "fresh")
    for name in ("lesions.csv", "bridges.csv"):
        assert table(out / name) == table(fresh / name)
    (ours,), (theirs,) = (rows(folder, "cases.csv", "a") for folder in (out, fresh))
    assert {key: ours[key] for key in theirs if key != "notes"} == {k: v for k, v in theirs.items() if k != "notes"}
    assert ours["mask_version"] == "1"
    assert str(now.outcomes[0].columns["tumor_ml"]) in (out / "report.html").read_text()


def test_corrections_survive_reruns_overwriting_and_replay(measured, source, out, tmp_path):
    with served(out) as client:
        for voxel in (SPOT, (12, 18, 45)):
            client.edit("a", ball("tumor", voxel, 3))
            client.save("a")
    saved, tables = contents(out), table(out / "lesions.csv")
    assert [o.resumed for o in livers.liver(source, out).outcomes] == [True, True]
    shutil.rmtree(out / "cases/a.ome.zarr")
    assert (livers.liver(source, out).exit_code, contents(out), table(out / "lesions.csv")) == (0, saved, tables)
    again = jobs.replay(out, tmp_path / "again", progress=False)
    assert [o.columns["replay"] for o in again.outcomes] == ["identical"] * 2
    other = livers.liver(source, out, min_lesion_voxels=1, overwrite=True)
    assert [o.columns["lesions"] for o in other.outcomes] == [5, 3]


def test_corrections_are_never_laid_over_other_masks(measured, source, out):
    with served(out) as client:
        client.edit("a", ball("tumor", SPOT, 3))
        client.save("a")
    saved, masks = contents(out), livers.phantom()
    masks["tumor"][40:44, 10:14, 8:11] = True
    livers.write(source / "a", masks)
    outcome = livers.liver(source, out).outcomes[0]
    assert (outcome.attempt, contents(out)) == ("quarantined", saved)
    assert "changed since these corrections were saved" in outcome.reason


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_with_undo_and_redo_match_brute_force(measured, out, seed):
    rng, case = np.random.default_rng(seed), measured["a"]
    states, at = [{name: case.mask(name) for name in ("tumor", "portal")}], 0
    with served(out) as client:
        for _ in range(25):
            kind, name = rng.choice(["paint", "erase", "flat", "piece", "undo", "redo"]), rng.choice(list(states[0]))
            voxel, radius, mask = rng.integers(case.shape).tolist(), float(rng.uniform(0, 9)), states[at][name].copy()
            region, operation = (
                within(case.shape, case.spacing, voxel, radius),
                ball(name, voxel, radius, kind == "erase"),
            )
            if kind in ("undo", "redo"):
                client.post(f"cases/a/draft/{kind}")
                at = int(np.clip(at + (1 if kind == "redo" else -1), 0, len(states) - 1))
                continue
            if kind == "flat":
                operation["flat_along"] = axis = int(rng.integers(3))
                region &= np.indices(case.shape)[axis] == voxel[axis]
            if kind == "piece" and mask.any():
                voxel, pieces = rng.choice(np.argwhere(mask)).tolist(), ndimage.label(mask, np.ones((3, 3, 3)))[0]
                region, operation = pieces == pieces[*voxel], {"op": "delete_piece", "structure": name, "voxel": voxel}
            mask[region] = operation["op"] == "brush" and kind != "erase"
            client.edit("a", json.loads(json.dumps(operation, default=bool)))
            states, at = [*states[: at + 1], states[at] | {name: mask}], at + 1
        client.save("a")
    for name, mask in states[at].items():
        assert np.array_equal(jobs.open_cohort(out)["a"].mask(name), mask)


def test_a_fast_stroke_leaves_no_gap(measured, out):
    line = {"op": "brush", "structure": "portal", "points": [[3, 15, 5], [3, 30, 50]], "radius_mm": 0, "flat_along": 0}
    with served(out) as client:
        client.edit("a", line)
        client.save("a")
    drawn = jobs.open_cohort(out)["a"].mask("portal") & ~measured["b"].mask("portal")
    assert (ndimage.label(drawn, np.ones((3, 3, 3)))[1], drawn.sum(), drawn[3].sum()) == (1, 46, 46)


def test_a_candidate_is_shown_and_is_not_saved_until_it_is_kept(measured, out):
    lesion = measured["a"].layer("lesions")[:] == 1
    voxel = np.argwhere(lesion).mean(axis=0).round().astype(int).tolist()
    click = {"op": "clicks", "structure": "tumor", "clicks": [{"voxel": voxel, "positive": True}]}
    with served(out) as client:
        client.edit("a", {"op": "delete_lesion", "lesion": 1}, is_candidate=True)
        shown = client.get(f"cases/a/overlay/0/{voxel[0]}")
        assert np.array_equal(shown & TO_ERASE > 0, lesion[voxel[0]].ravel())
        assert client.save("a") == 0
        client.edit("a", {"op": "delete_lesion", "lesion": 1})
        client.edit("a", click, is_candidate=True)
        assert (client.get(f"cases/a/overlay/0/{voxel[0]}") & TO_ADD).any()
        client.post("cases/a/draft/keep")
        client.save("a")
    found = jobs.open_cohort(out)["a"].layer("lesions")[:] == 1
    assert 2 * (found & lesion).sum() / (found.sum() + lesion.sum()) > 0.6


def test_links_are_rejected_and_accepted(measured, out):
    with served(out) as client:
        made, refused = client.get("cases/a")["links"]
        assert (made["vessel"], made["accepted"], refused["vessel"]) == ("portal", True, "hepatic")
        client.edit("a", {"op": "link", "link": made["link"], "accept": False})
        client.edit("a", {"op": "link", "link": refused["link"], "accept": True})
        client.save("a")
        case = jobs.open_cohort(out)["a"]
        pieces = [ndimage.label(case.mask(f"{v}_mended"), np.ones((3, 3, 3)))[1] for v in ("portal", "hepatic")]
        assert (pieces, [row["reason"] for row in rows(out, "bridges.csv", "a")]) == (
            [2, 1],
            ["a reviewer rejected it"],
        )
        client.edit("a", {"op": "link", "link": 0, "accept": True})
        client.save("a")
    for layer in ("portal", "portal_mended"):
        assert np.array_equal(jobs.open_cohort(out)["a"].mask(layer), jobs.open_cohort(out)["b"].mask(layer))


def test_every_version_can_be_brought_back(measured, out):
    with served(out) as client:
        stood = [contents(out)]
        for operation in (
            ball("tumor", SPOT, 3),
            {"op": "link", "link": 0, "accept": False},
            ball("liver", SPOT, 6, True),
        ):
            client.edit("a", operation)
            client.save("a")
            stood.append(contents(out))
        for version in (1, 0, 3, 2):
            client.edit("a", {"op": "restore", "version": version})
            client.save("a")
            assert contents(out) == stood[version]
        assert [version["number"] for version in client.get("cases/a")["versions"]] == list(range(1, 8))


def test_going_back_removes_a_mask_that_was_never_supplied(source, out):
    livers.write(source / "a", {name: livers.phantom()[name] for name in ("liver", "tumor")})
    livers.liver(source, out)
    delivered = contents(out)
    with served(out) as client:
        client.edit("a", ball("portal", SPOT, 3))
        client.save("a")
        assert client.get("cases/a")["columns"]["portal_ml"] > 0
        client.edit("a", {"op": "restore", "version": 0})
        client.save("a")
    assert contents(out) == delivered


def test_nothing_is_saved_on_top_of_versions_that_were_moved_away(measured, source, out, tmp_path):
    with served(out) as client:
        client.edit("a", ball("tumor", SPOT, 3))
        client.save("a")
        (out / "edits/a/versions").rename(tmp_path / "away")
        client.edit("a", ball("tumor", (12, 18, 45), 3))
        with pytest.raises(Refused, match="no longer among its saved versions"):
            client.save("a")
        livers.liver(source, out)
        assert (client.save("a"), client.get("cases/a")["columns"]["lesions"]) == (1, 3)


def test_a_rejection_reaches_the_plan_and_no_other_input_s_namesake(measured, source, out, tmp_path):
    with served(out) as client:
        client.post("cases/a/verdict", verdict="rejected")
    assert jobs.plan(out, tmp_path / "planned", progress=False).rejected == {"a"}
    livers.write(tmp_path / "other/a", livers.phantom())
    assert livers.liver(tmp_path / "other", out, overwrite=True).rejected == set()
    assert "rejected" in (out / "retired/verdicts.jsonl").read_text()


@pytest.mark.parametrize(
    ("seen", "state", "seal", "holds"),
    [
        ("1", "complete_agent", "1", True),
        ("1", "complete_agent", "2", False),
        ("1", "complete_agent", "", False),
        ("1", "quarantined", "", False),
        ("", "quarantined", "", True),
        ("", "complete_agent", "", False),
    ],
)
def test_an_acceptance_holds_only_for_the_result_that_was_seen(seen, state, seal, holds):
    accepted, rejected = (VerdictRecord(case="a", verdict=own, seal=seen) for own in ("accepted", "rejected"))
    assert [record.holds_for(Outcome("a", state, seal=seal)) for record in (accepted, rejected)] == [holds, True]


def test_two_tabs_cannot_overwrite_each_other(measured, out):
    case, places = measured["a"], (SPOT, (12, 18, 45))
    with served(out) as first:
        second, seen = Client(first.server, "two"), first.get("cases/a")["seal"]
        first.edit("a", ball("tumor", places[0], 3))
        second.edit("a", ball("tumor", places[1], 3))
        first.save("a")
        with pytest.raises(Refused, match="409: Nothing was saved, since version 1"):
            second.save("a")
        with pytest.raises(Refused, match=r"409: .*numbers may have changed"):
            second.edit("a", {"op": "delete_lesion", "lesion": 2}, seal=seen)
        assert second.save("a") == 2
    painted = np.any([within(case.shape, case.spacing, place, 3) for place in places], axis=0)
    assert np.array_equal(jobs.open_cohort(out)["a"].mask("tumor"), painted | jobs.open_cohort(out)["b"].mask("tumor"))


@pytest.mark.parametrize("finisher", ["serve", "liver"])
def test_a_save_that_was_never_measured_is_not_lost(measured, source, out, tmp_path, monkeypatch, finisher):
    with monkeypatch.context() as crash, served(out) as client:
        crash.setattr(saving, "apply_corrections", lambda *_: None)
        client.edit("a", ball("tumor", SPOT, 3))
        client.save("a")
    for problems in (jobs.verify(out, progress=False), jobs.export(out, tmp_path / "export", progress=False)):
        assert list(problems) == ["a"]
        assert "have not been applied" in problems["a"]
    if finisher == "serve":
        with served(out) as client:
            assert client.settle() == {}
    else:
        livers.liver(source, out)
    assert (len(rows(out, "lesions.csv", "a")), jobs.verify(out, progress=False)) == (3, {})


def test_a_save_while_another_run_holds_the_folder_waits(measured, out):
    with served(out) as client:
        client.edit("a", ball("tumor", SPOT, 3))
        with claim(out, "liver"):
            assert client.post("cases/a/save") == {"version": 1}
            assert "Another run is writing" in client.settle()["a"]
            assert client.get("cases/a/overlay/0/8").reshape(36, 60)[SPOT[1:]] == 2
        client.post("cases/a/measure")
        assert (client.settle(), client.get("cases/a")["columns"]["lesions"]) == ({}, 3)


@pytest.mark.parametrize(
    ("operation", "words"),
    [
        (ball("tumor", (99, 0, 0), 3), "outside the scan"),
        (ball("tumor", (10**30, 0, 0), 3), "outside the scan"),
        (ball("links", SPOT, 3), "Choose from liver, tumor"),
        (ball("tumor", SPOT, 51), "radius_mm"),
        ({"op": "delete_piece", "structure": "tumor", "voxel": SPOT}, "no tumor at this place"),
        ({"op": "delete_lesion", "lesion": 0}, "no lesion 0"),
        ({"op": "link", "link": 1, "accept": False}, "left this gap open"),
        ({"op": "restore", "version": 1}, "no version 1"),
        ({"op": "clicks", "structure": "tumor", "clicks": [{"voxel": SPOT, "positive": False}]}, "inside the lesion"),
    ],
)
def test_a_bad_operation_is_explained(shared, operation, words):
    with pytest.raises(Refused, match=f"400: .*{words}"):
        shared.edit("a", operation)
    assert shared.get("cases/a")["draft"]["steps"] == []


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    source = tmp_path_factory.mktemp("in")
    livers.write(source / "a", masks := livers.phantom())
    save(source / "a/ct.nii.gz", livers.scan(masks), livers.AFFINE)
    with served(livers.liver(source, tmp_path_factory.mktemp("out")).path) as client:
        yield client


def test_planes_are_the_stored_voxels_in_hu(source, out):
    add_case(source, "a")
    case = prepare(source, out, spacing="native", crop=False, window="-100,300", calibration=False)[0]
    hu, labels = (array.T[:, ::-1, ::-1] for array in scan())
    with served(out) as client:
        for axis, index in enumerate((9, 14, 20)):
            shown = client.get(f"cases/a/image/{axis}/{index}")
            np.testing.assert_allclose(shown, hu.take(index, axis).clip(-100, 300).ravel(), atol=0.01)
            assert np.array_equal(client.get(f"cases/a/overlay/{axis}/{index}"), labels.take(index, axis).ravel())
        with pytest.raises(Refused, match="no slice 16"):
            client.get(f"cases/a/image/0/{case.shape[0]}")


def test_a_prepared_case_gets_new_maps_and_its_raw_export_the_correction(source, out, tmp_path):
    for name in "ab":
        add_case(source, name, seed=ord(name))
    case = prepare(source, out, spacing=1.5, distances=[2], instances=[2])["a"]
    old, spot = case.labels[:], [5, case.shape[1] // 2, case.shape[2] // 3]
    with served(out) as client:
        client.edit("a", {"op": "delete_piece", "structure": "2", "voxel": np.argwhere(old == 2)[0].tolist()})
        client.edit("a", ball("2", spot, 4))
        client.save("a")
    case, painted = jobs.open_cohort(out)["a"], within(case.shape, case.spacing, spot, 4)
    assert np.array_equal(case.labels[:], np.where(painted, 2, np.where(old == 2, 0, old)))
    assert np.array_equal(case.distance(2)[:] < 0, painted)
    assert np.array_equal(case.instances(2)[:], painted)
    assert jobs.verify(out, progress=False) == {}
    assert [o.resumed for o in prepare(source, out, spacing=1.5, distances=[2], instances=[2]).outcomes] == [True] * 2

    raw = tmp_path / "Dataset001_Raw"
    assert jobs.export(out, raw, "nnunet-raw", progress=False) == {}
    image = nib.as_closest_canonical(nib.load(raw / "labelsTr/a.nii.gz"))
    exported, given = np.asarray(image.dataobj), scan()[1]
    centre = np.diag([-1, -1, 1]) @ (case.affine @ [*spot, 1])[:3]
    distances = np.linalg.norm(nib.affines.apply_affine(AFFINE, np.indices(given.shape).T).T.T - centre, axis=-1).T
    assert (exported[distances < 2.7] == 2).all()
    assert not (exported[distances > 5.4] == 2).any()
    untouched = (distances > 11) & (ndimage.distance_transform_edt(given != 2, np.diag(AFFINE)[:3]) > 7)
    assert np.array_equal(exported[untouched], given[untouched])


def overlapping(source, out):
    image, labels = scan()
    save(source / "a/ct.nii.gz", image)
    for name, mask in {"liver": np.isin(labels, (1, 3)), "tumor": labels == 3}.items():
        save(source / f"a/segmentations/{name}.nii.gz", mask.astype(np.uint8))
    return prepare(source, out, spacing="native", intensity="hu")[0]


def test_erasing_a_class_uncovers_the_one_beneath(source, out):
    case = overlapping(source, out)
    liver, voxel = case.mask("liver"), np.argwhere(case.mask("tumor"))[0].tolist()
    with served(out) as client:
        client.edit(case.name, {"op": "delete_piece", "structure": "tumor", "voxel": voxel})
        client.save(case.name)
    assert np.array_equal(jobs.open_cohort(out)[0].labels[:], liver)


def test_painting_an_organ_spares_the_tumour_that_lies_over_it(source, out):
    case = overlapping(source, out)
    liver, tumour = case.mask("liver"), case.mask("tumor")
    with served(out) as client:
        client.edit(case.name, ball("liver", voxel := np.argwhere(tumour)[0].tolist(), 8.75))
        client.save(case.name)
    assert np.array_equal(case.mask("tumor"), tumour)
    assert np.array_equal(case.mask("liver"), liver | within(case.shape, case.spacing, voxel, 8.75))


def test_a_case_without_labels_can_be_given_the_classes_of_the_others(source, out, tmp_path):
    add_case(source, "a")
    save(source / "imagesTs/b.nii.gz", scan(1)[0])
    case = prepare(source, out, spacing=1.5)["b"]
    with served(out) as client:
        client.edit("b", ball("3", (9, 9, 9), 4))
        client.save("b")
    assert np.array_equal(case.labels[:], 3 * within(case.shape, case.spacing, (9, 9, 9), 4))
    assert jobs.export(out, tmp_path / "Dataset001_Raw", "nnunet-raw", progress=False) == {}
    exported = np.asarray(nib.load(tmp_path / "Dataset001_Raw/labelsTs/b.nii.gz").dataobj)
    assert (exported == 3).sum() * np.linalg.det(AFFINE) == pytest.approx(4 / 3 * np.pi * 4**3, rel=0.2)
    (out / "edits/b/versions").rename(tmp_path / "versions")
    again = prepare(source, out, spacing=1.5)
    assert (again.exit_code, again["b"].classes) == (0, {})


def test_removing_corrections_does_not_excuse_emptied_source_labels(source, out, tmp_path):
    add_case(source, "a")
    prepare(source, out, **PLAIN)
    with served(out) as client:
        client.edit("a", ball("3", (9, 9, 9), 4))
        client.save("a")
    (out / "edits/a/versions").rename(tmp_path / "versions")
    add_case(source, "a", labels=np.zeros_like(scan()[1]))
    assert "its labels are now empty" in prepare(source, out, **PLAIN).outcomes[0].reason


def test_a_painted_class_never_becomes_another(source, out):
    """Only the correction gives `a` a tumour, so its own masks are the same under each of these options."""
    add_case(source, "a", labels=np.uint8(scan()[1] == 1))
    add_case(source, "b", seed=1)

    def run(labels):
        return prepare(source, out, labels=labels, overwrite=True, **PLAIN)

    run("liver=1,tumor=2")
    with served(out) as client:
        client.edit("a", ball("tumor", (9, 9, 9), 4))
        client.save("a")
    saved = contents(out)
    assert prepare(source, out, labels="liver=1,tumor=2", **PLAIN).outcomes[0].resumed
    assert "label 2 was painted as 'tumor', and would now be 'cyst'" in run("liver=1,cyst=3").outcomes[0].reason
    assert "would now be '2'" in run("liver=1").outcomes[0].reason
    assert run("organ=1,tumor=2+3")["a"].classes == {1: "organ", 2: "tumor"}
    assert (run("liver=1,tumor=2").exit_code, contents(out)) == (0, saved)


def test_a_correction_leaves_every_channel_as_it_was(source, out):
    image, labels = scan()
    for number, array in enumerate((image, np.float32(0.01 * (image > -500) + 0.03 * labels))):
        save(source / f"imagesTr/a_{number:04}.nii.gz", array)
    save(source / "labelsTr/a.nii.gz", labels)
    (source / "dataset.json").write_text(json.dumps({"channel_names": {0: "CT", 1: "PET"}}))
    case = prepare(source, out, **PLAIN)["a"]
    channels, old = case.image[:], case.labels[:]
    with served(out) as client:
        client.edit("a", ball("2", (9, 9, 9), 4))
        client.save("a")
    assert np.array_equal(case.labels[:], np.where(within(case.shape, case.spacing, (9, 9, 9), 4), 2, old))
    assert (case.channels, jobs.verify(out, progress=False)) == (["ct", "pet"], {})
    assert np.array_equal(case.image[:], channels)


def test_dicom_exports_hold_the_corrected_masks(source, out, tmp_path):
    dicoms.write(source, slices := dicoms.series())
    seg(slices, given := blocks()).save_as(source / "labels.dcm")
    case, spot = prepare(source, out, **dicoms.NATIVE)[0], (5, 9, 10)
    with served(out) as client:
        client.edit(case.name, ball("Tumor", spot, 3))
        client.edit(case.name, {"op": "delete_piece", "structure": "Dot", "voxel": (10, 0, 0)})
        client.save(case.name)
    expected = {"Liver": given[..., 0], "Tumor": given[..., 1] | within(case.shape, case.spacing, spot, 3)}
    for format in ("dicom-seg", "rtstruct"):
        assert jobs.export(out, tmp_path / format, format, progress=False) == {}
        (tmp_path / format / f"{case.name}.dcm").replace(source / "labels.dcm")
        (series,) = dicoms.scans_in(source)
        found = {own.structure: own.volume.array > 0 for mask in series.masks for own in mask.read(series.grid, {})}
        np.testing.assert_equal(found, expected)


def test_a_piece_that_is_deleted_from_a_label_map_leaves_no_hole(source, out):
    add_case(source, "a")
    old = prepare(source, out, spacing="native", intensity="hu")[0].labels[:]
    with served(out) as client:
        client.edit("a", {"op": "delete_piece", "structure": "3", "voxel": np.argwhere(old == 3)[0].tolist()})
        client.save("a")
    assert np.array_equal(jobs.open_cohort(out)[0].labels[:], np.where(old == 3, 1, old))


def test_rejected_cases_leave_exports_and_splits_and_nobody_changes_fold(source, out, tmp_path):
    for seed in range(6):
        add_case(source, f"c{seed}", seed=seed)
    cohort, dest = prepare(source, out, spacing="native", intensity="hu"), tmp_path / "export"

    def names(folds):
        return [
            {side: [case.name for case in cases if case.name != "c2"] for side, cases in fold.items()} for fold in folds
        ]

    before = names(cohort.folds(3))
    jobs.export(out, dest, progress=False)
    with served(out) as client:
        for name, verdict in (("c1", "rejected"), ("c2", "rejected"), ("c1", None), ("c3", "accepted")):
            client.post(f"cases/{name}/verdict", verdict=verdict)
        client.edit("c3", ball("1", (3, 9, 9), 3))
        client.save("c3")
    with (out / "edits/verdicts.jsonl").open("a") as file:
        file.write('{"case": "c4", "verd')
    cohort = prepare(source, out, spacing="native", intensity="hu")
    with served(out) as client:
        assert [row[2] for row in client.get("cases")["cases"]] == [None, None, "rejected", "changed", None, None]
    assert jobs.export(out, dest, progress=False) == {}
    assert sorted(path.name[:2] for path in dest.glob("images/*")) == ["c0", "c1", "c3", "c4", "c5"]
    assert [{side: [case.name for case in cases] for side, cases in fold.items()} for fold in cohort.folds(3)] == before
    assert len(cohort.split()["train"]) == 5
