"""Policies, the guard, the planner and calibration."""

import json

import numpy as np
import pytest
import references
from ctprep.engine.policy.guard import Catalog, guard
from ctprep.engine.policy.rules import Rules
from ctprep.engine.prepare.spacing import patch_size, planner_spacing
from ctprep.jobs import UsageError
from ctprep.storage.cases import ImageFile
from ctprep.storage.errors import CaseError
from helpers import PLAIN, add_case, prepare, save, scan, stored

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize(
    ("options", "spacing", "intensity"),
    [
        ({}, 1.4, "global_zscore"),
        ({"task": "lung"}, 1.4, "lung"),
        ({"task": "abdomen", "policy": "fixed"}, 1.5, "global_zscore"),
        ({"task": "Abdomen", "policy": "expert"}, 1.5, "abdomen_soft_tissue"),
        ({"task": "bone", "policy": "statistical"}, 1.4, "global_zscore"),
        ({"policy": "fixed", "spacing": "2", "intensity": "abdomen_organ"}, 2, "abdomen_organ"),
        ({"calibration": False}, 1.4, "hu"),
    ],
)
def test_what_each_policy_chooses(source, out, options, spacing, intensity):
    add_case(source, "c")
    cohort = prepare(source, out, **options)
    assert (cohort.recipe["spacing"], cohort.recipe["intensity"]) == (spacing, intensity)
    assert cohort["c"].spacing == (spacing,) * 3


@pytest.mark.parametrize(
    ("spacings", "task", "expected"),
    [
        ([[2, 0.8, 0.8]], "abdomen", 1.1),
        ([[1, 0.7, 0.7]] * 2 + [[5, 0.7, 0.7]] * 8, "abdomen", 0.8),
        ([[3, 3, 3]], "abdomen", 2.0),
        ([[3, 3, 3]], "lung", 1.5),
        ([[0.4, 0.4, 0.4]], "bone", 0.7),
    ],
)
def test_planner(spacings, task, expected):
    assert planner_spacing(np.array(spacings, float), task) == expected


def test_patch_size():
    assert patch_size([1.5, 1.1, 50]) == [96, 128, 16]


@pytest.mark.parametrize("intensity", ["global_zscore", "abdomen_organ"])
@pytest.mark.parametrize("labelled", [True, False])
def test_calibration_is_exact_and_ignores_test_cases(source, out, tmp_path, intensity, labelled):
    foreground = []
    for seed in range(3):
        image, labels = scan(seed)
        add_case(source, f"c{seed}", image + np.int16(9 * seed), labels * labelled)
        foreground.append((image + 9 * seed)[labels > 0 if labelled else references.body(image + 9 * seed)])
    add_case(source, "held_out", scan()[0] + np.int16(200), affine=np.diag([3, 3, 3, 1]), split="Ts")
    cohort = prepare(source, out, intensity=intensity)
    prepare(source, tmp_path / "hu", intensity="hu")
    hu = np.concatenate(foreground)
    ends = np.percentile(hu, [0.5, 99.5])
    knots = (ends, ends) if intensity == "global_zscore" else ([-1000, -100, 100, 250], [0, 0.2, 0.7, 1])
    mapped = np.interp(hu, *knots)
    assert cohort.recipe["spacing"] == 1.4
    for case in cohort:
        expected = (np.interp(stored(tmp_path / "hu", case.name)[0], *knots) - mapped.mean()) / mapped.std()
        np.testing.assert_allclose(case.image[:], expected, atol=1e-4)


def test_a_foreground_without_spread_keeps_the_image(source, out):
    image, labels = scan()
    add_case(source, "c", np.where(labels > 0, np.int16(100), image), labels)
    assert len(np.unique(prepare(source, out)["c"].image[:])) > 100


def test_test_cases_alone_cannot_calibrate(source, out):
    add_case(source, "c", split="Ts")
    with pytest.raises(UsageError, match="no usable training case"):
        prepare(source, out)
    assert prepare(source, out, **PLAIN).exit_code == 0


def test_the_policy_sees_no_names(source, out, monkeypatch):
    seen, choose = [], Rules.choose
    monkeypatch.setattr(Rules, "choose", lambda self, *args: seen.append(args) or choose(self, *args))
    save(source / "Jane_Doe.nii", scan()[0], descrip=b"Jane Doe")
    prepare(source, out)
    assert seen
    assert "Jane" not in json.dumps(seen)
    assert str(source) not in json.dumps(seen)


def test_the_guard_canonicalises_and_ignores_audit_fields():
    answer = {"geometry": " Fixed", "confidence": 0.1, "rationale": "use 9 mm"}
    assert guard(Catalog({"geometry": ("fixed",)}), answer) == {"geometry": "fixed"}


@pytest.mark.parametrize(
    ("answer", "category"),
    [
        ("fixed", "malformed_choice"),
        ({}, "malformed_choice"),
        ({"geometry": 1.5}, "malformed_choice"),
        ({"geometry": "fixed", "spacing": "9"}, "malformed_choice"),
        ({"geometry": "0.3mm"}, "out_of_candidate"),
        ({"quarantine": "unsure"}, "policy_request"),
    ],
)
def test_the_guard_refuses(answer, category):
    with pytest.raises(CaseError) as refusal:
        guard(Catalog({"geometry": ("fixed",)}), answer)
    assert refusal.value.category == category


def test_a_large_cohort_is_calibrated_on_a_fixed_sample_in_any_order(source, tmp_path, monkeypatch):
    monkeypatch.setattr("ctprep.engine.prepare.survey.headers.SAMPLE_CASES", 2)
    rows = []
    for n in range(5):
        add_case(source, f"c{n}", scan(n)[0] + np.int16(7 * n), affine=np.diag([1, 1.2, 2 + n / 4, 1]))
        rows.append(f"c{n},imagesTr/c{n}.nii.gz,{f'labelsTr/c{n}.nii.gz' * (n < 3)}")
    reads, real, recipes = [], ImageFile.read, []
    monkeypatch.setattr(ImageFile, "read", lambda self, *args: reads.append(self.path.name) or real(self, *args))
    for step in (1, -1):
        (source / "cases.csv").write_text("\n".join(["case,image,label", *rows[::step]]))
        recipes.append(prepare(source / "cases.csv", tmp_path / str(step), spacing="median").recipe)
    assert len(reads) == 2 * (5 + 2)
    assert recipes[0] == recipes[1]
    assert (recipes[0]["calibration"]["cases"], recipes[0]["calibration"]["foreground"]) == (2, "labels")
    assert recipes[0]["spacing"] == {"head_foot": 2.5, "front_back": 1.2, "left_right": 1}
