"""Labels that cannot be a scan's own do not pass, and `liver` leaves out only what truly repeats."""

import json
import shutil

import livers
import nibabel as nib
import numpy as np
import pytest
from ctprep.jobs import UsageError, export
from helpers import PLAIN, add_case, prepare, save, scan
from livers import AFFINE, as_map, liver, measured, phantom, write

pytestmark = pytest.mark.usefixtures("inline")


def reasons(cohort):
    return {outcome.case: outcome.reason.partition(": ")[2] for outcome in cohort.quarantined}


def describe(source, labels):
    (source / "dataset.json").write_text(json.dumps({"labels": labels}))


def test_a_value_that_dataset_json_does_not_name(source, out):
    add_case(source, "good")
    add_case(source, "odd", labels=np.uint8(scan()[1] == 1) * 255, seed=1)
    describe(source, {"background": 0, "organ": 1, "vessels": [2, 3]})
    assert reasons(prepare(source, out, **PLAIN)) == {"odd": "it holds the label 255, which dataset.json does not name"}


def test_masks_of_0_and_255_join_those_of_0_and_1(source, out):
    for seed, (name, value) in enumerate({"a": 1, "b": 255}.items()):
        add_case(source, name, labels=np.uint8(scan()[1] == 1) * value, seed=seed)
    cohort = prepare(source, out, **PLAIN)
    assert cohort.classes == {1: "1"}
    np.testing.assert_array_equal(cohort["b"].labels[:], cohort["a"].labels[:])


def test_masks_in_air(source, out):
    image, labels = scan()
    outside, cavity = np.zeros((2, *labels.shape), np.uint8)
    outside[:3, :3, 4:9] = cavity[22:25, 12:15] = 1
    image[cavity > 0] = -1000
    masks = {"shifted": outside, "airway": 2 * cavity, "liver_in_airway": cavity, "stray": (labels == 1) + 3 * outside}
    for n, (name, mask) in enumerate(masks.items()):
        add_case(source, name, image + n, np.uint8(mask))
    add_case(source, "unnamed_outside", image + 9, 3 * outside)
    describe(source, {"liver": 1, "trachea": 2, "marker": 3})
    cohort = prepare(source, out, **PLAIN)
    wrong = {"liver_in_airway": "liver", "shifted": "liver", "unnamed_outside": "marker"}
    assert reasons(cohort) == {case: f"its mask of {name} lies wholly in air" for case, name in wrong.items()}
    doubts = {o.case: [note for note in o.review if "in the air" in note] for o in cohort.outcomes}
    assert (doubts["airway"], doubts["stray"]) == ([], ["its mask of marker lies wholly in the air outside the body"])


def test_liver_refuses_a_liver_in_air(source, out):
    write(source / "p", {"liver": ~phantom()["liver"]})
    save(source / "p/ct.nii.gz", livers.scan(phantom()), AFFINE)
    assert reasons(liver(source, out)) == {"p": "its mask of liver lies wholly in air"}


@pytest.mark.parametrize(
    ("masks", "labels"),
    [("map", "liver=1,tumor=7"), ("map", "liver=1,tumor=GTV"), ("named", "tumor=GTV"), ("liver", "liver=1,tumor=2")],
)
def test_labels_that_match_nothing(source, out, masks, labels):
    choices = {"map": {"labels": as_map(phantom())}, "named": phantom(), "liver": {"liver": phantom()["liver"]}}
    write(source / "p", choices[masks])
    with pytest.raises(UsageError, match="for tumor matches nothing"):
        liver(source, out, labels=labels)


def test_a_map_may_lack_a_tumour(source, out):
    write(source / "p", {"labels": phantom()["liver"]})
    assert measured(source, out, labels="liver=1,tumor=2", review=False)[1]["measurements"]["lesions"] == 0


def test_a_folder_of_further_lesions_is_used(source, out):
    masks, further = phantom(), np.zeros(livers.SHAPE, np.uint8)
    further[5:8, 12:15, 12:15], further[40:43, 12:15, 12:15] = 1, 2
    write(source, {"liver/p": masks["liver"], "tumor/p": masks["tumor"], "lesions/p": further})
    assert len(measured(source, out, review=False)[1]["lesions"]) == 4


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return tmp_path_factory.mktemp("exported")


@pytest.fixture
def copy(exported, tmp_path):
    """An export of `liver` to correct, and what was measured for it."""
    if not (exported / "nifti").exists():
        write(exported / "in/p", phantom())
        export(liver(exported / "in", exported / "out", review=False).path, exported / "nifti", progress=False)
    return shutil.copytree(exported / "nifti", tmp_path / "nifti")


def correct(folder, change):
    image = nib.load(folder / "p.nii.gz")
    save(folder / "p.nii.gz", np.uint8(change(np.asanyarray(image.dataobj))), image.affine)


@pytest.mark.parametrize("has_ledger", [True, False])
def test_an_untouched_export_repeats_itself(copy, out, has_ledger):
    for hidden in () if has_ledger else copy.glob(".*"):
        hidden.unlink()
    case, record = measured(copy, out, review=False)
    assert (len(record["lesions"]), record["measurements"]["portal_links"]) == (2, 1)
    (note,) = case.records["run"]["notes"]
    assert sorted(note.partition(": ")[2].split(", ")) == [
        f"{folder}/p.nii.gz" for folder in ("hepatic_mended", "labels", "lesions", "portal_mended")
    ]


def test_a_corrected_mask_goes_before_what_was_made_from_it(copy, out):
    correct(copy / "tumor", np.zeros_like)
    assert measured(copy, out, review=False)[1]["lesions"] == []


@pytest.mark.parametrize(
    ("folder", "change", "cause", "way_out"),
    [
        ("labels", lambda a: np.where(a == 2, 1, a), "its liver|its tumor", "ignore=labels"),
        ("labels", lambda a: np.where(np.roll(a, 2, 1) == 3, 3, a), "its portal differs", "ignore=labels"),
        ("lesions", lambda a: a == 1, "two versions of the tumor", "ignore=lesions"),
        ("portal_mended", lambda a: a | np.roll(a, 1, 1), "no longer the portal", "portal=portal_mended,ignore=portal"),
    ],
)
def test_a_correction_in_what_was_made_is_not_dropped(copy, out, tmp_path, folder, change, cause, way_out):
    correct(copy / folder, change)
    (outcome,) = liver(copy, out, review=False).quarantined
    assert outcome.reason.startswith(f"{folder}/p.nii.gz")
    assert any(words in outcome.reason for words in cause.split("|"))
    portal = measured(copy, tmp_path / "again", labels=way_out, review=False)[1]["measurements"]["portal_ml"]
    mask = nib.load(copy / ("portal_mended" if "mended" in way_out else "portal") / "p.nii.gz")
    assert portal == pytest.approx(mask.get_fdata().sum() * np.prod(mask.header.get_zooms()) / 1000, abs=1e-4)


def test_no_single_file_stops_a_cohort(source, out):
    add_case(source, "good")
    (source / "imagesTr/loop.nii.gz").symlink_to("loop.nii.gz")
    (source / "imagesTr/gone.nii.gz").symlink_to("nowhere.nii.gz")
    (source / "circle").symlink_to("circle")
    (source / "labelsTr/empty.nii.gz").touch()
    (source / "sub").mkdir()
    (source / "sub/dataset.json").symlink_to("dataset.json")
    (source / "meta.csv").write_bytes(b"\xff\xfe\0")
    cohort = prepare(source, out, **PLAIN)
    assert [case.name for case in cohort] == ["good"]
    assert {"empty", "gone", "loop"} <= reasons(cohort).keys()


@pytest.mark.parametrize(
    ("folder", "change", "options"),
    [
        ("lesions", lambda a: np.where(a == 1, 0, a), {"labels": "ignore=tumor"}),
        ("labels", lambda a: np.where((a == 2) & (np.arange(a.shape[2]) > 8), 1, a), {"masks": "labels/{case}"}),
    ],
)
def test_a_correction_in_what_was_made_can_be_measured(copy, out, folder, change, options):
    correct(copy / folder, change)
    assert [row["voxels"] for row in measured(copy, out, review=False, **options)[1]["lesions"]] == [24]
