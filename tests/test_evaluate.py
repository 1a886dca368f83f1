"""`evaluate`: scores equal independent ones, and no mix-up of grids, numbers or names gives a wrong one silently."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.evaluate import kind
from ctprep.engine.evaluate.intervals import summarise
from helpers import AFFINE, add_case, needs, prepare, save, scan, table
from scipy import ndimage, stats
from scipy.spatial.distance import cdist

pytestmark = pytest.mark.usefixtures("inline")
TRUTH = scan()[1]
PREDICTED = np.roll(TRUTH, (2, -1), (0, 1))


@pytest.fixture
def evaluate(tmp_path):
    """Save the maps that are given, score them, and return the cohort and the rows by case and class."""
    runs = iter(range(99))

    def run(truth=None, predicted=None, affine=AFFINE, sides=("truth", "predicted"), out=None, **options):
        for side, maps in zip(sides, (truth, predicted), strict=True):
            for name, array in ({"a": maps} if isinstance(maps, np.ndarray) else maps or {}).items():
                save(tmp_path / side / f"{name}.nii.gz", array, affine)
        out = tmp_path / (out or f"scores{next(runs)}")
        cohort = jobs.evaluate(*(tmp_path / side for side in sides), out, progress=False, device="cpu", **options)
        return cohort, {(row.pop("case"), row.pop("class")): row for row in table(out / "scores.csv")}

    return run


def describe(folder, **labels):
    folder.mkdir(exist_ok=True)
    (folder / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **labels}}))


def blobs(seed, shape=(70, 24, 14)):
    """Five ragged classes, with small pieces far from the rest."""
    rng = np.random.default_rng(seed)
    fields = [ndimage.gaussian_filter(rng.normal(size=shape), (5, 3, 1.5)) for _ in range(5)]
    noise = ndimage.gaussian_filter(rng.normal(size=(5, *shape)), (0, 2, 2, 1))
    truth, predicted = (
        np.argmax([np.full(shape, 0.03), *f], axis=0).astype(np.uint8) for f in (fields, fields + noise / 4)
    )
    predicted[predicted == 5], predicted[:4, :4, :2] = 0, 5
    return truth, predicted


def brute_force(true, predicted, affine, tolerance=2.0, overlap=0.0):
    points = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) @ affine[:3, :3].T for mask in (true, predicted)]
    apart, ml = cdist(*points), abs(np.linalg.det(affine[:3, :3])) / 1000
    both, counts = [apart.min(axis=1), apart.min(axis=0)], []
    for own, other in ((true, predicted), (predicted, true)):
        pieces, count = ndimage.label(own, np.ones((3, 3, 3)))
        counts += [count, sum(other[pieces == n].mean() >= max(overlap, 1e-9) for n in range(1, count + 1))]
    sizes = int(true.sum()), int(predicted.sum())
    return [
        *(2 * (true & predicted).sum() / sum(sizes), max(np.percentile(d, 95) for d in both)),
        (np.concatenate(both) <= tolerance + 1e-5).mean(),
        *(sizes[0] * ml, sizes[1] * ml, (sizes[1] - sizes[0]) * ml, 100 * (sizes[1] / sizes[0] - 1)),
        *(*counts[:3], counts[2] - counts[3]),
    ]


def numbers(row):
    return [float(cell) for cell in row.values()]


@pytest.mark.parametrize(("seed", "tilt", "tolerance", "overlap"), [(0, 0, 2, 0), (1, 0.9, 2.6, 0.5), (2, 0, 40, 1)])
def test_scores_equal_brute_force(evaluate, seed, tilt, tolerance, overlap):
    (truth, predicted), affine = blobs(seed), AFFINE.copy()
    affine[1, 2] = tilt
    options = {"tolerance": tolerance, "lesion_overlap": overlap}
    _, rows = evaluate(truth, predicted, affine, **options)
    assert list(rows) == [("a", name) for name in "12345"]
    for (_, name), row in rows.items():
        expected = brute_force(truth == int(name), predicted == int(name), affine, tolerance, overlap)
        assert numbers(row) == pytest.approx(expected, rel=1e-5, abs=1e-5)
    _, rows = evaluate(labels="Both=1+2,second=2:3", **options)
    expected = brute_force(np.isin(truth, (1, 2)), np.isin(predicted, (1, 2)), affine, tolerance, overlap)
    assert numbers(rows["a", "Both"]) == pytest.approx(expected, rel=1e-5, abs=1e-5)
    assert float(rows["a", "second"]["predicted_ml"]) == pytest.approx((predicted == 3).sum() * 0.9 * 1.2 * 2.6e-3)


def test_scores_equal_monais(evaluate):
    torch, metrics = needs("torch"), needs("monai.metrics")
    truth, predicted = blobs(3)
    _, rows = evaluate(truth, predicted, np.diag([0.5, 1, 2, 1]))  # many distances are exactly the tolerance
    pair = [torch.from_numpy(labels == np.arange(6)[:, None, None, None])[None] for labels in (predicted, truth)]
    expected = [
        metrics.compute_dice(*pair, include_background=False),
        metrics.compute_hausdorff_distance(*pair, percentile=95, spacing=(0.5, 1.0, 2.0)),
        metrics.compute_surface_dice(*pair, [2.0] * 5, spacing=(0.5, 1.0, 2.0)),
    ]
    np.testing.assert_allclose([numbers(row)[:3] for row in rows.values()], torch.cat(expected).T, atol=1e-4)


def test_an_empty_mask_scores_zero_and_a_class_on_neither_side_has_no_row(evaluate):
    empty, one = np.zeros_like(TRUTH), np.uint8(TRUTH == 1)
    cohort, rows = evaluate(
        {"missed": one, "invented": empty, "none": empty}, {"missed": empty, "invented": one, "none": empty}
    )
    assert cohort.exit_code == 0 and set(rows) == {("missed", "1"), ("invented", "1")}
    assert {(row["dice"], row["hd95_mm"], row["surface_dice"]) for row in rows.values()} == {("0.0", "inf", "0.0")}
    assert [row["volume_error_percent"] for row in rows.values()] == ["", "-100.0"]
    (summary,) = table(cohort.path / "summary.csv")
    assert [summary[key] for key in ("cases_missed", "cases_invented", "hd95_mm", "dice_low")] == ["1", "1", "inf", ""]
    assert "Infinity" not in (cohort.path / "report.html").read_text().split("<script>")[0]


def test_grids(evaluate, tmp_path):
    _, expected = evaluate(TRUTH, PREDICTED)
    turned = nib.Nifti1Image(PREDICTED, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nib.save(turned, tmp_path / "predicted/a.nii.gz")
    assert evaluate()[1] == expected
    save(tmp_path / "predicted/a.nii.gz", PREDICTED, np.eye(4))
    assert "header puts it somewhere else" in evaluate(resample=True)[0].quarantined[0].reason
    finer = AFFINE @ [[1 / 3, 0, 0, -1 / 3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    save(tmp_path / "predicted/a.nii.gz", PREDICTED.repeat(3, axis=0), finer)
    assert "not on the truth's grid" in evaluate()[0].quarantined[0].reason
    assert evaluate(resample=True)[1] == expected
    save(tmp_path / "truth/a.nii.gz", TRUTH[:20], AFFINE)
    assert "outside the truth's grid" in evaluate(resample=True)[0].outcomes[0].review[0]


@pytest.mark.parametrize(
    ("predicted", "doubt"),
    [(TRUTH[::-1], "mirrored left to right"), (np.uint8([0, 2, 1, 3])[TRUTH], "the true 1 matches the predicted 2")],
)
def test_a_mix_up_that_no_header_shows_is_doubted(evaluate, predicted, doubt):
    cohort, _ = evaluate({"a": TRUTH, "b": TRUTH}, {"a": predicted, "b": np.where(TRUTH == 3, 1, PREDICTED)})
    assert doubt in " ".join(cohort.outcomes[0].review) and not cohort.outcomes[1].review


def test_missing_stray_double_and_bad_predictions(evaluate, tmp_path):
    truth = dict.fromkeys(["Good", "absent", "double", "soft"], TRUTH)
    cohort, rows = evaluate(
        truth, dict.fromkeys(["good_seg", "stray", "double", "double_pred"], TRUTH) | {"soft": TRUTH / 4}
    )
    assert {case for case, _ in rows} == {"Good"} and cohort.exit_code == 3
    reasons = {outcome.case: outcome.reason for outcome in cohort.quarantined}
    for case, words in {"absent": "no prediction", "double": "several", "soft": "whole", "stray": "no labels"}.items():
        assert words in reasons[case]
    assert "no score: 4 of 5" in (cohort.path / "report.html").read_text()
    assert evaluate(missing="empty")[1]["absent", "2"]["dice"] == "0.0"
    cohort, _ = evaluate(missing="skip")
    assert "absent" not in [outcome.case for outcome in cohort.outcomes] and "no prediction: 1" in cohort.notes[0]
    with pytest.raises(jobs.UsageError, match="No prediction has the name"):
        evaluate(None, {"other": TRUTH}, sides=("truth", "others"))


def test_classes_are_matched_by_name(evaluate, tmp_path):
    describe(tmp_path / "truth", liver=1, spleen=2, tumor=3)
    _, expected = evaluate(TRUTH, PREDICTED)
    assert [name for _, name in expected] == ["liver", "spleen", "tumor"]
    describe(tmp_path / "predicted", Tumor=1, liver=2, spleen=7)
    assert evaluate(None, np.uint8([0, 2, 7, 1])[PREDICTED])[1] == expected
    assert evaluate(labels=["tumor"])[1] == {("a", "tumor"): expected["a", "tumor"]}
    describe(tmp_path / "predicted", tumour=1, liver=2, spleen=7)
    with pytest.raises(jobs.UsageError, match="tumor=tumor:tumour"):
        evaluate()
    assert evaluate(labels="liver,spleen,tumor=tumor:tumour")[1] == expected
    with pytest.raises(jobs.UsageError, match="'lung' is not a class of the truth"):
        evaluate(labels="lung")


def test_the_sources_description_does_not_name_a_models_numbers(evaluate, tmp_path):
    describe(tmp_path, liver=1, spleen=2, tumor=3)
    describe(tmp_path / "truth", tumor=1)
    _, rows = evaluate(np.uint8(TRUTH == 3), np.uint8(TRUTH == 3) * 255)
    assert {name: row["dice"] for (_, name), row in rows.items()} == {"tumor": "1.0"}


def test_names_that_only_the_predictions_have_are_announced(evaluate, tmp_path):
    describe(tmp_path / "predicted", tumor=1)
    cohort, _ = evaluate(TRUTH, np.uint8(TRUTH == 3))
    assert "1 is tumor" in cohort.notes[0] and "the true 3 matches the predicted 1" in cohort.outcomes[0].review[0]
    assert [row["dice"] for row in evaluate(labels="tumor=3:tumor")[1].values()] == ["1.0"]


def test_voxels_labelled_ignore_do_not_count(evaluate, tmp_path):
    describe(tmp_path / "truth", liver=1, spleen=2, ignore=3)
    _, rows = evaluate(TRUTH, np.where(TRUTH == 3, 1, TRUTH))
    assert {name: row["dice"] for (_, name), row in rows.items()} == {"liver": "1.0", "spleen": "1.0"}


def test_a_cohort_with_nnunets_numbers_and_restored_predictions(evaluate, tmp_path, source):
    for name, split in (("a", "Tr"), ("b", "Tr"), ("held", "Ts")):
        add_case(source, name, scan(ord(name[0]))[0], np.uint8([0, 2, 3, 9])[TRUTH], split=split)
    prepare(source, tmp_path / "cohort", spacing=1.5, task="abdomen")
    jobs.export(tmp_path / "cohort", export := tmp_path / "nnunet/Dataset001_A", format="nnunet", progress=False)
    own = "nnunet/Dataset001_A/gt_segmentations"
    cohort, rows = evaluate(sides=("cohort", own))
    assert len(rows) == 6 and {row["dice"] for row in rows.values()} == {"1.0"} and cohort.exit_code == 0
    assert "their split" in cohort.notes[0] and cohort[0].store.attachments == ["errors.jpg"]
    jobs.restore(tmp_path / "cohort", tmp_path / own, tmp_path / "restored", progress=False)
    for sides in (("in", "restored"), ("cohort", "restored"), ("in", "cohort")):
        cohort, found = evaluate(sides=sides)
        assert cohort.exit_code == 0 and min(float(row["dice"]) for row in found.values()) > 0.75
    (export / "dataset.json").unlink()
    with pytest.raises(jobs.UsageError, match="may hold nnU-Net's class numbers"):
        evaluate(sides=("cohort", own))
    assert evaluate(sides=("cohort", own), numbering="nnunet")[1] == rows


def test_it_resumes_replays_and_follows_a_changed_prediction(evaluate, tmp_path):
    _, first = evaluate({"a": TRUTH, "b": TRUTH}, {"a": PREDICTED, "b": TRUTH}, out="scores")
    cohort, rows = evaluate(None, {"b": 0 * TRUTH}, out="scores")
    assert [outcome.resumed for outcome in cohort.outcomes] == [True, False]
    assert rows["a", "1"] == first["a", "1"] and rows["b", "1"]["dice"] == "0.0"
    again = jobs.replay(cohort.path, tmp_path / "again", progress=False, device="cpu")
    assert [outcome.columns["replay"] for outcome in again.outcomes] == ["identical"] * 2
    assert not any(jobs.verify(cohort.path, progress=False).values())
    assert "Raise --memory-limit" in evaluate(memory_limit=300_100_000)[0].quarantined[0].remedy


@pytest.mark.parametrize("fault", ["dice", "hd95_mm", "surface_dice", "truth_ml", "false_lesions", "distances"])
def test_the_verifier_catches_a_wrong_score(evaluate, monkeypatch, fault):
    def faulty(*arguments, real=kind.score):
        own = real(*arguments)
        if fault == "distances":
            return replace(own, distances=tuple(distances * 1.01 for distances in own.distances))
        return replace(own, row=own.row | {fault: own.row[fault] + 1e-3})

    monkeypatch.setattr(kind, "score", faulty)
    cohort, rows = evaluate(TRUTH, PREDICTED)
    assert not rows and ("other surface" if fault == "distances" else fault) in cohort.quarantined[0].reason


def test_intervals_resample_patients_not_cases():
    dice = np.random.default_rng(0).uniform(0.5, 1, 40)
    rest = dict.fromkeys(["surface_dice", "volume_error_ml", "lesions", "lesions_found", "predicted_lesions"], 1)
    rows = [{"class": "c", "dice": d, "hd95_mm": 9 * d if d < 0.9 else None, "false_lesions": 0, **rest} for d in dice]
    (once,), (repeated,) = (summarise([(str(n), row) for n, row in enumerate(rows)] * k) for k in (1, 5))
    expected = stats.bootstrap([dice], np.mean, method="percentile").confidence_interval
    assert (once["dice"], once["hd95_mm"]) == pytest.approx((dice.mean(), 9 * np.median(dice)), abs=1e-5)
    assert (once["dice_low"], once["dice_high"]) == pytest.approx(expected, abs=0.006)
    assert repeated == once | {"cases": 200}


def test_the_map_of_errors_is_stored_with_the_usual_axes(evaluate):
    truth, predicted = (labels == 2 for labels in (TRUTH, PREDICTED))
    case = evaluate(truth.astype(np.uint8), predicted.astype(np.uint8))[0][0]
    assert np.array_equal(case.labels[:], (truth + 2 * predicted).T[:, ::-1, ::-1])
    assert np.array_equal(np.sign(case.affine[:3, :3]), np.eye(3)[::-1])
