"""--spacing along three axes, --window, --labels and --crop-to."""

import json
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from ctprep import jobs
from ctprep.engine.prepare import labels as reading
from ctprep.engine.prepare import plan
from ctprep.engine.prepare.spacing import median_spacing
from ctprep.jobs import UsageError
from ctprep.jobs.results.summary import summarise
from helpers import AFFINE, PLAIN, add_case, contents, needs, prepare, save, scan, stored
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.usefixtures("inline")
IMAGE, LABELS = scan()
NATIVE = {"spacing": "native", "intensity": "hu", "crop": False}
KNOTS = [[-1000, 0], [-100, 0.2], [0, 0.9], [80, 0.4], [160, 0.4], [400, 1]]
OBLIQUE = np.vstack([Rotation.from_euler("x", 12, degrees=True).as_matrix() @ AFFINE[:3], AFFINE[3]])


def name_classes(source):
    (source / "dataset.json").write_text(json.dumps({"labels": {"Liver": 1, "livertumor01": 2, "livertumor02": 3}}))


def add_structures(source, case, **masks):
    save(source / case / "ct.nii.gz", IMAGE)
    for name, mask in masks.items():
        save(source / case / "segmentations" / f"{name}.nii.gz", np.uint8(mask))


def as_given(array):
    """A stored array at native spacing, in the test files' axis order."""
    return array.T[::-1, ::-1]


@pytest.mark.parametrize("spacing", ["0.8x1.1x2.5", "0.8 × 1.1 × 2.5 mm", [0.8, 1.1, 2.5]])
def test_three_spacings_are_left_right_front_back_head_foot_and_agree_with_simpleitk(source, out, spacing):
    path = add_case(source, "c")[0]
    cohort = prepare(source, out, spacing=spacing, intensity="hu")
    image, _, affine = stored(out, "c")
    grid = {"size": image.shape[::-1], "outputOrigin": affine[:3, 3].tolist(), "outputSpacing": (0.8, 1.1, 2.5)}
    expected = sitk.Resample(sitk.ReadImage(path, sitk.sitkFloat32), **grid, defaultPixelValue=-1000)
    np.testing.assert_allclose(image, sitk.GetArrayFromImage(expected), atol=0.05)
    assert (cohort["c"].spacing, cohort.patch_size) == ((2.5, 1.1, 0.8), [64, 128, 176])
    assert "0.8 mm left-right, 1.1 front-back, 2.5 head-foot" in "".join(summarise(cohort))


def test_the_median_spacing_is_nnunets():
    planner = needs("nnunetv2.experiment_planning.experiment_planners.default_experiment_planner").ExperimentPlanner
    rng = np.random.default_rng(0)
    for _ in range(200):
        order = rng.permutation(3)
        spacings = np.column_stack([rng.choice([0.5, 1, 5, 5, 7.5], 7), *[rng.uniform(0.6, 1, 7)] * 2])[:, order]
        shapes = np.column_stack([rng.integers(30, 300, 7), [512] * 7, [512] * 7])[:, order]
        facts = {"spacings": spacings, "shapes_after_crop": shapes}
        theirs = SimpleNamespace(overwrite_target_spacing=None, dataset_fingerprint=facts, anisotropy_threshold=3)
        expected = planner.determine_fullres_target_spacing(theirs)
        np.testing.assert_allclose(median_spacing(spacings, shapes), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("window", "knots"),
    [("-100,240", [[-100, 0], [240, 1]]), (KNOTS, KNOTS), ("-100:1, 240:0", [[-100, 1], [240, 0]])],
)
@pytest.mark.parametrize("options", [{"spacing": 2}, {"spacing": 2, "interpolation": "cubic"}, {"spacing": "native"}])
def test_a_window_maps_the_resampled_hu(source, out, tmp_path, window, knots, options):
    add_case(source, "straight")
    add_case(source, "oblique", affine=OBLIQUE)
    cohort = prepare(source, out, window=window, calibration=False, **options)
    for case in prepare(source, tmp_path / "hu", intensity="hu", **options):
        expected = np.interp(case.image[:], *np.transpose(knots))
        np.testing.assert_allclose(cohort[case.name].image[:], expected, atol=1e-5)


def test_calibration_follows_the_window_and_the_chosen_labels(source, out):
    add_case(source, "c")
    prepare(source, out, window=[-100, 240])
    case = prepare(source, out, window=[-100, 240], labels="2", spacing="native", overwrite=True)["c"]
    inside = case.image[:][case.labels[:] == 1]
    assert (inside.mean(), inside.std()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "table", "names"),
    [
        ("tumor=2+3,liver=1", [0, 2, 1, 1], ["tumor", "liver"]),
        (" LIVER , Tumor=LiverTumor*", [0, 1, 2, 2], ["Liver", "Tumor"]),
        ({"all": ["liver", 3]}, [0, 1, 0, 1], ["all"]),
        (["3", "livertumor?1"], [0, 0, 2, 1], ["livertumor02", "livertumor01"]),
        ("livertumor*", [0, 0, 1, 2], ["livertumor01", "livertumor02"]),
    ],
)
def test_labels_are_selected_merged_and_renamed(source, out, labels, table, names):
    add_case(source, "c")
    name_classes(source)
    cohort = prepare(source, out, labels=labels, **NATIVE)
    np.testing.assert_array_equal(as_given(cohort["c"].labels[:]), np.array(table)[LABELS])
    assert cohort.classes == dict(enumerate(names, 1))


def test_labels_are_merged_before_resampling(source, out, tmp_path):
    parts = np.where(LABELS > 0, np.random.default_rng(0).integers(1, 6, LABELS.shape), 0).astype(np.uint8)
    add_case(source, "c", labels=parts)
    add_case(tmp_path / "merged", "c", labels=np.uint8(parts > 0))
    expected = prepare(tmp_path / "merged", tmp_path / "expected", **PLAIN)["c"].labels[:]
    np.testing.assert_array_equal(prepare(source, out, labels="all=1+2+3+4+5", **PLAIN)["c"].labels[:], expected)


def test_structures_are_merged_and_those_of_added_cases_join_their_class(source, out):
    add_structures(source, "a", liver=LABELS % 2, livertumor01=LABELS == 2, vessel=LABELS == 3)
    options = {"labels": "liver,tumor=livertumor*", **NATIVE}
    prepare(source, out, **options)
    add_structures(source, "b", livertumor02=LABELS == 2, livertumor03=LABELS == 3)
    add_structures(source, "c", vessel=LABELS == 3)
    cohort = prepare(source, out, **options)
    assert [outcome.resumed for outcome in cohort.outcomes] == [True, False, False]
    for name, table in {"a": [0, 1, 2, 1], "b": [0, 0, 2, 2], "c": [0, 0, 0, 0]}.items():
        np.testing.assert_array_equal(as_given(cohort[name].labels[:]), np.array(table)[LABELS])
    assert cohort.classes == {1: "liver", 2: "tumor"}


def test_a_value_that_no_unnamed_map_holds_is_pointed_out(source, out):
    add_case(source, "c")
    summary = "\n".join(summarise(prepare(source, out, labels="liver=1,tumor=9", **PLAIN)))
    assert "liver, from 1\n" in summary and "tumor, from 9; no case has it" in summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "liver=livr"}, "'livr' in --labels matches no label.*Liver, livertumor01"),
        ({"labels": "tumor=2+9"}, "'9' in --labels matches no label"),
        ({"labels": "liver=liver*,tumor=2"}, "puts livertumor01 in both liver and tumor"),
        ({"labels": "a=1,A=2"}, "two classes called a"),
        ({"labels": "1=liver"}, "new name first"),
        ({"labels": "2+3"}, "tumor=2"),
        ({"crop_to": "spleen"}, "'spleen' in --crop-to matches no label"),
        ({"crop_to": "2", "labels": "liver"}, "'2' in --crop-to matches no label"),
        ({"crop_to": "liver", "crop": False}, "--no-crop"),
        ({"margin": 5}, "belongs to --crop-to"),
        ({"window": "240,-100"}, "ascending"),
        ({"window": "0,nan"}, "not a valid window"),
        ({"window": "0,1", "intensity": "lung"}, "Drop one"),
        ({"spacing": "1x1"}, "left-right, front-back and head-foot"),
    ],
)
def test_what_cannot_be_meant_is_refused_before_any_work(source, out, options, message):
    add_case(source, "c")
    name_classes(source)
    with pytest.raises(UsageError, match=message):
        prepare(source, out, **options)
    assert not out.exists()


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("labels", [None, "liver"])
def test_the_crop_holds_the_class_and_its_margin_and_restore_undoes_it(source, out, tmp_path, labels, separate):
    if separate:
        add_structures(source, "c", liver=LABELS == 1, livertumor01=LABELS == 2, livertumor02=LABELS == 3)
    else:
        add_case(source, "c")
        name_classes(source)
    case = prepare(source, out, spacing="native", intensity="hu", labels=labels, crop_to="*01", margin=3)["c"]
    at, reach = np.argwhere(LABELS == 2), np.array([4, 3, 2])
    box = tuple(map(slice, at.min(axis=0) - reach, at.max(axis=0) + 1 + reach))
    np.testing.assert_array_equal(as_given(case.image[:]), IMAGE[box])
    jobs.export(out, tmp_path / "files", progress=False)
    back = jobs.restore(out, tmp_path / "files/labels", tmp_path / "back", progress=False).files["c"]
    expected = np.zeros_like(LABELS)
    expected[box] = (LABELS == 1 if labels else LABELS)[box]
    np.testing.assert_array_equal(nib.load(back).dataobj, expected)


def test_cases_that_lack_the_class_to_crop_to(source, out):
    add_case(source, "has")
    add_case(source, "lacks", labels=LABELS * (LABELS != 2))
    save(source / "imagesTs/unlabelled.nii.gz", IMAGE)
    has, lacks, unlabelled = prepare(source, out, crop_to=2, margin=4).outcomes
    assert has.is_complete and "no 2 to crop to" in lacks.reason and "cropped to the body" in unlabelled.review[0]


def test_all_together_in_slabs_and_in_a_replay(source, out, tmp_path, monkeypatch):
    add_case(source, "straight")
    add_case(source, "oblique", affine=OBLIQUE)
    options = {"spacing": "1x1.3x2", "window": KNOTS, "labels": "b=2+3,a=1", "crop_to": "b", "margin": 2}
    assert prepare(source, out, **options, distances="a").exit_code == 0
    replayed = jobs.replay(out, tmp_path / "again", progress=False)
    assert [outcome.columns["replay"] for outcome in replayed.outcomes] == ["identical"] * 2
    prepare(source, tmp_path / "lent", recipe=out)
    monkeypatch.setattr("ctprep.engine.hardware.Hardware.fit", lambda _, held, spilled: (spilled, True))
    monkeypatch.setattr("ctprep.storage.zarr.spill.SLAB_VOXELS", 3000)
    prepare(source, tmp_path / "spilled", **options, distances="a")
    assert contents(tmp_path / "spilled") == contents(tmp_path / "lent") == contents(out)


def test_the_verifier_finds_a_wrong_merge_and_a_short_margin(source, tmp_path, monkeypatch):
    add_case(source, "c")
    monkeypatch.setattr(reading, "relabel", lambda labels, _: np.uint8(labels == 2))
    monkeypatch.setattr(plan, "with_margin", lambda box, *_: box)
    assert "sums of their parts" in prepare(source, tmp_path / "a", labels="t=2+3", **PLAIN).outcomes[0].reason
    assert "margin" in prepare(source, tmp_path / "b", crop_to=2, margin=6, spacing=1).outcomes[0].reason


def test_the_raw_export_has_the_chosen_labels_and_crop(source, out, tmp_path):
    add_structures(source, "c", liver=LABELS == 1, cyst=LABELS == 2, tumor=LABELS == 3)
    prepare(source, out, spacing=2, labels="lesion=tumor+cyst", crop_to="lesion")
    folder = tmp_path / "Dataset001_A"
    assert jobs.export(out, folder, "nnunet-raw", progress=False) == {}
    assert nib.load(folder / "imagesTr/c_0000.nii.gz").shape == tuple(np.ptp(np.argwhere(LABELS > 1), axis=0) + 1)
    back = jobs.restore(out, folder / "labelsTr", tmp_path / "back", progress=False).files["c"]
    np.testing.assert_array_equal(nib.load(back).dataobj, LABELS > 1)
