import csv
import json
import shutil

import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.resection import bezier, execute
from ctprep.engine.resection.bezier import Patch
from ctprep.engine.resection.edits import SurfaceEdits
from ctprep.jobs import UsageError
from ctprep.storage.errors import CaseError
from helpers import SHARED, ctprep, needs_shared, table
from livers import liver, write
from scipy.interpolate import BPoly
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.usefixtures("inline")
QUIET = {"progress": False, "device": "cpu"}
TURNED = Rotation.from_euler("zx", [37, 20], degrees=True).as_matrix()
SHEARED = np.array([[1, 0, 0], [0, 1, 0.3], [0, 0, 1]])


def phantom(folder, lesions=(((22, 4, 6), 9),), steps=None):
    """An egg of 120×90×70 mm with two vessels. A lesion is a centre and a radius; with no radius, one voxel."""
    steps = np.diag([2.0, 2, 2.5]) if steps is None else steps
    shape = (np.array([130, 110, 80]) / np.linalg.norm(steps, axis=0)).astype(int)
    x, y, z = at = (np.indices(shape).T - shape // 2).T * np.linalg.norm(steps, axis=0)[:, None, None, None]
    masks = {"liver": (x / 60) ** 2 + (y / 45) ** 2 + (z / 35) ** 2 < 1, "tumor": np.zeros(shape, bool)}
    for centre, radius in lesions:
        apart = np.linalg.norm(at.T - centre, axis=3).T
        masks["tumor"] |= apart <= max(radius, apart.min())
    masks["portal"] = masks["liver"] & (np.hypot(y - 8, z - 14) < 3)
    masks["hepatic"] = masks["liver"] & (np.hypot(x - 30, z - 22) < 2.5)
    affine = np.eye(4)
    affine[:3] = np.column_stack([steps, [40, -200, 310]])
    write(folder, masks, affine)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("plan")
    phantom(root / "in" / "a")
    liver(root / "in", root / "measured")
    jobs.plan(root / "measured", root / "out", **QUIET)
    return root


@pytest.fixture
def measured(original, out):
    """With `out` already planned from it."""
    shutil.copytree(original / "out", out)
    return original / "measured"


def plan(measured, out, **options):
    cohort = jobs.plan(measured, out, **QUIET, **options)
    assert [o.reason for o in cohort.outcomes if o.reason] == []
    return cohort


def surface_points(control_points, count=300):
    weights = BPoly(np.eye(4)[:, None], [0, 1])(np.linspace(0, 1, count))
    return np.einsum("ai,bj,ijk->abk", weights, weights, control_points, optimize=True).reshape(-1, 3)


def world(case, mask):
    return np.argwhere(mask) @ case.affine[:3, :3].T + case.affine[:3, 3]


def assert_margins(case, source, least=4.95):
    """From the stored control points and masks alone."""
    record, lesions = case.records["execution"], source.layer("lesions")[:]
    for row in (row for row in record["surfaces"] if row["admissible"] == "yes"):
        for cut in (cut for cut in record["cuts"] if cut["surface"] == row["surface"]):
            tree = KDTree(world(case, np.isin(lesions, list(map(int, cut["lesions"].split())))))
            points = surface_points(record["control_points"][cut["cut"]], 60)
            assert tree.query(points, distance_upper_bound=50)[0].min() >= cut["margin_mm"] >= row["margin_mm"] >= least
        piece, tree = case.mask(row["surface"]), KDTree(world(case, lesions))
        assert case.records["verification"]["true_margin_mm"][row["surface"]] >= least
        assert piece[lesions > 0].all()
        assert np.isinf(tree.query(world(case, source.mask("liver") & ~piece), distance_upper_bound=least)[0]).all()


def change(path, heights):
    rows = table(path)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"height_mm": heights(float(row["height_mm"]))} for row in rows)


def test_a_plan_has_three_surfaces_and_the_best_is_tight(original):
    case, source = jobs.open_cohort(original / "out")["a"], jobs.open_cohort(original / "measured")["a"]
    (row,), rows = table(original / "out/plans.csv"), table(original / "out/surfaces.csv")
    assert_margins(case, source)
    assert [(r["surface"], r["admissible"], "not refined" in r["review"]) for r in rows] == [
        ("best", "yes", False),
        ("second", "yes", True),
        ("third", "yes", True),
    ]
    volumes = sorted(float(r["resected_ml"]) for r in rows)
    assert volumes[0] == float(row["resected_ml"]) < 80 and min(np.diff(volumes)) > 8
    assert 5 <= float(row["margin_mm"]) < 5.3
    assert float(row["remnant_ml"]) == pytest.approx(case.mask("remnant").sum() * 0.01)
    assert float(row["remnant_ml"]) + volumes[0] == pytest.approx(source.mask("liver").sum() * 0.01, abs=0.5)
    assert row["sequence"] == "refused: no surface has been confirmed" and not row["minutes"]


@pytest.mark.parametrize(
    ("steps", "margin"), [(TURNED * [1.6, 2.4, 3], 5), (SHEARED * [-2, 2, 5], 10)], ids=["turned", "sheared"]
)
def test_every_lesion_keeps_its_margin(tmp_path, out, steps, margin):
    rng = np.random.default_rng(margin)
    phantom(tmp_path / "in/a", [(rng.uniform([10, -20, -15], [40, 20, 15]), r) for r in (11, 5, 0)], steps)
    source = liver(tmp_path / "in", tmp_path / "measured", labels="ignore=portal+hepatic")[0]
    cohort = plan(tmp_path / "measured", out, margin=margin)
    assert cohort.outcomes[0].columns["admissible"] == "yes"
    assert_margins(cohort[0], source, margin - 0.05)


def test_cases_without_an_admissible_surface_are_flagged_or_quarantined(tmp_path, out):
    phantom(
        tmp_path / "in/full", [((0, 0, 0), 6), *((at, 22) for at in np.vstack([np.eye(3), -np.eye(3)]) * [38, 24, 14])]
    )
    phantom(tmp_path / "in/healthy", [])
    phantom(tmp_path / "in/unread")
    (tmp_path / "in/unread/tumor.nii.gz").write_bytes(b"broken")
    liver(tmp_path / "in", tmp_path / "measured")
    full, healthy, unread = jobs.plan(tmp_path / "measured", out, min_remnant=50, **QUIET).outcomes
    assert full.columns["admissible"] == "no" and full.columns["review"].startswith("no admissible surface")
    assert full.columns["tumor_left_ml"] == 0 and full.columns["margin_mm"] >= 4.95
    assert "tumor mask is empty" in healthy.reason and "was not measured" in unread.reason
    assert [row["case"] for row in table(out / "plans.csv")] == ["full"]
    with pytest.raises(UsageError, match=r"not admissible.*remnant"):
        jobs.confirm(out, "full")
    with pytest.raises(UsageError, match="has no plan"):
        jobs.edit(out, "healthy")


@needs_shared
def test_real_livers_with_many_lesions(source, tmp_path, out):
    for name in ("liver_0", "liver_13"):
        shutil.copy(SHARED / f"masks/msd_liver_tumour/{name}.nii.gz", source)
    sources = liver(source, tmp_path / "measured", labels="liver=1,tumor=2")
    cohort = plan(tmp_path / "measured", out)
    assert [(o.columns["admissible"], o.columns["tumor_left_ml"]) for o in cohort.outcomes] == [("yes", 0), ("yes", 0)]
    assert cohort.outcomes[0].columns["remnant_percent"] > 70
    assert_margins(cohort[1], sources[1])


def test_only_a_confirmed_surface_is_sequenced_and_an_edit_voids_it(measured, out):
    with pytest.raises(UsageError, match="no surface has been confirmed"):
        jobs.sequence(out, "a", **QUIET)
    jobs.confirm(out, "a", "second")
    steps, (row,) = table(path := jobs.sequence(out, "a", **QUIET)), table(out / "plans.csv")
    assert (row["surface"], row["confirmed"], row["sequence"]) == ("second", "yes", "done")
    assert int(row["cells"]) * 0.16 == pytest.approx(float(row["area_cm2"]), rel=0.05) and int(row["vessel_cells"])
    assert steps[-1]["blood_ml"] == row["blood_ml"] == "" and "was made for" in row["blood_note"]
    points = np.array([[step[f"{axis}_mm"] for axis in "lps"] for step in steps if step["action"] != "lift"], float)
    net = jobs.open_cohort(out)["a"].records["execution"]["control_points"]["second"]
    assert KDTree(surface_points(net)).query(points)[0].max() < 0.6
    assert np.median(np.linalg.norm(np.diff(points, axis=0), axis=1)) == pytest.approx(4.5, abs=0.5)

    change(edit := jobs.edit(out, "a"), lambda height: height + 2)
    written = edit.read_bytes()
    with pytest.raises(UsageError, match="changed since it was checked"):
        jobs.confirm(out, "a")
    with pytest.raises(UsageError, match="the edit has been changed since the surface was confirmed"):
        jobs.sequence(out, "a", **QUIET)
    (after,) = table(out / "plans.csv")
    assert not path.exists() and (after["surface"], after["confirmed"], after["minutes"]) == ("edited", "no", "")
    assert float(row["margin_mm"]) < float(after["margin_mm"]) <= float(row["margin_mm"]) + 2.001
    with pytest.raises(UsageError, match="already holds an edit"):
        jobs.edit(out, "a", "best")
    assert jobs.confirm(out, "a")["surface"] == "edited"
    assert jobs.sequence(out, "a", **QUIET).exists() and edit.read_bytes() == written
    assert [entry["name"] for entry in json.loads(edit.with_name("confirmed.json").read_text())] == ["second", "edited"]
    assert plan(measured, out).outcomes[0].resumed and not jobs.verify(out, progress=False)

    again = jobs.replay(out, out.with_name("again"), **QUIET)
    assert again.outcomes[0].columns["replay"] == "identical"
    assert again[0].store.attachment("sequence.csv").read_bytes() == path.read_bytes()


def test_other_masks_or_rules_make_a_confirmation_stale(measured, out, tmp_path):
    jobs.confirm(out, "a")
    kept = (out / "edits/a/confirmed.json").read_bytes()
    assert "--margin" in plan(measured, out, margin=4, overwrite=True).outcomes[0].columns["sequence"]
    phantom(tmp_path / "in/a", [((22, 4, 6), 9), ((30, 4, 20), 0)])
    liver(tmp_path / "in", tmp_path / "measured")
    assert "masks have changed" in plan(tmp_path / "measured", out, overwrite=True).outcomes[0].columns["sequence"]
    assert (out / "edits/a/confirmed.json").read_bytes() == kept


@pytest.mark.parametrize(("by", "flaw"), [(-2, "margin of"), (-14, "mL of tumour"), (90, "rim lies in the liver")])
def test_a_bad_edit_is_flagged(measured, out, by, flaw):
    change(jobs.edit(out, "a"), lambda height: height + by)
    row = plan(measured, out).outcomes[0].columns
    assert row["admissible"] == "no" and flaw in row["review"]
    with pytest.raises(UsageError, match=flaw):
        jobs.confirm(out, "a")
    assert jobs.confirm(out, "a", force=True)["admissible"] == "no"


def test_an_unreadable_edit_quarantines_its_case_and_is_kept(measured, out):
    change(edit := jobs.edit(out, "a"), lambda _: "high")
    written, (outcome,) = edit.read_bytes(), jobs.plan(measured, out, **QUIET).outcomes
    assert outcome.reason == "edits/a/surface.csv: line 2 has 'high' for height_mm"
    assert edit.read_bytes() == written and table(out / "plans.csv") == []
    with pytest.raises(UsageError, match="line 2 has 'high'"):
        jobs.sequence(out, "a", **QUIET)


def test_an_edit_reads_the_same_from_a_spreadsheet(measured, out):
    path, edits = jobs.edit(out, "a"), SurfaceEdits(out, "a")
    text, expected = path.read_text(), jobs.open_cohort(out)["a"].records["decision"]["plan"]["surfaces"]["best"]
    header, *rows = text.splitlines()
    for variant in (
        text,
        "\ufeff" + text.replace(",", ";").replace(".", ","),
        "\r\n".join(["Plan", header.upper(), *rows[::-1], ",,"]),
    ):
        path.write_text(variant)
        assert json.loads(json.dumps(vars(edits.read_edit()[0]))) == expected
    for lines, cause in (
        (rows[1:], "no row for A1"),
        ([*rows, rows[3]], "'A4', which is repeated"),
        ([rows[0] + ",5", *rows[1:]], "under no heading"),
        ([rows[0].rpartition(",")[0] + ',"1,234"', *rows[1:]], "'1,234'"),
        ([rows[0].rpartition(",")[0] + ",nan", *rows[1:]], "'nan'"),
    ):
        path.write_text("\n".join([header, *lines]))
        with pytest.raises(CaseError, match=cause):
            edits.read_edit()
    path.write_text(text)
    bent = edits.read_edit()[0].table
    bent[1, 1, 0] += 1
    with pytest.raises(ValueError, match="rectangle"):
        Patch.of(bent)


def test_area_and_curvature_are_those_of_a_paraboloid():
    frame = Patch(((0, 0, 0), (0, 40, 0), (0, 0, 40)), ((0,) * 4,) * 4).frame
    patch = Patch.through(frame, -np.square(frame.nodes).sum(axis=2) / 50)
    samples = patch.sample(*[np.linspace(-1, 1, 401)] * 2)
    is_inner = np.hypot(*(samples.points[..., 1:] - 20).T) < 20
    assert samples.stretch[is_inner].sum() * 0.01 == pytest.approx(2 * np.pi * 625 / 3 * (1.64**1.5 - 1), rel=0.003)
    assert samples.curvature[200, 200] == pytest.approx(1 / 25, rel=0.003)


@pytest.mark.parametrize("fault", ["margin", "piece", "blood"])
def test_the_verifier_catches_a_fault(measured, out, monkeypatch, fault):
    real_under, real_sequence = bezier.under_patch, execute._sequence

    def cheaper(*args):
        figures, steps = real_sequence(*args)
        return figures | {"blood_ml": figures["blood_ml"] - 1}, steps

    jobs.confirm(out, "a")
    if fault == "margin":
        monkeypatch.setattr(Patch, "distances", lambda *args, real=Patch.distances: real(*args) + 0.2)
    elif fault == "piece":
        monkeypatch.setattr(bezier, "under_patch", lambda *args: real_under(*args[:3], args[3] * 0.97))
    else:
        monkeypatch.setattr(execute, "_sequence", cheaper)
        monkeypatch.setattr(execute, "why_no_blood", lambda *_: "")
    (outcome,) = jobs.plan(measured, out, **QUIET).outcomes
    assert "verification failed" in outcome.reason and fault in outcome.reason


@pytest.mark.parametrize("file", ["review/best.stl", "review/scene.html", "labels/third/0/c/0/0/0"])
def test_the_verifier_catches_bytes_that_changed_after_they_were_written(measured, out, monkeypatch, file):
    def spoiled(plan, inputs, store, threads):
        execution = execute.execute(plan, inputs, store, threads)
        content = (store.path / file).read_bytes()
        (store.path / file).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        return execution

    monkeypatch.setattr("ctprep.engine.resection.kind.execute", spoiled)
    (outcome,) = jobs.plan(measured, out.with_name("spoiled"), **QUIET).outcomes
    assert outcome.state == "quarantined" and "verification failed" in outcome.reason


def test_an_outside_ranker_is_used_and_its_failure_is_contained(measured, out, tmp_path, monkeypatch):
    (tmp_path / "rankers.py").write_text("def last(s, cells): return cells[::-1]\ndef broken(s, cells): 1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    jobs.confirm(out, "a")
    row = plan(measured, out, ranker=__import__("rankers").last, overwrite=True).outcomes[0].columns
    assert row["ranker"] == "rankers:last" and row["minutes"] != row["serpentine_minutes"]
    assert (
        "ZeroDivisionError"
        in jobs.plan(measured, out, ranker="rankers:broken", overwrite=True, **QUIET).outcomes[0].reason
    )


@pytest.mark.parametrize(
    "options",
    [{"margin": 0}, {"margin": float("nan")}, {"min_remnant": 0.3}, {"ranker": "best"}, {"ranker": lambda: 0}],
)
def test_bad_options_are_refused(original, out, options):
    with pytest.raises(UsageError):
        jobs.plan(original / "measured", out, **options)
    assert not out.exists()


def test_the_command_names_the_reason_for_a_refusal(original, measured, out):
    result = ctprep("sequence", out, "a")
    assert result.returncode == 2 and "no surface has been confirmed" in result.stderr
    with pytest.raises(UsageError, match="ctprep liver"):
        jobs.plan(original / "in", out.with_name("other"))
