"""Plans with several cuts and with fragments, the verifier's check of blood supply, and the page of a case."""

import json
import shlex
import shutil
from urllib.parse import unquote

import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.resection.edits import SurfaceEdits
from ctprep.engine.resection.supply import trees
from ctprep.jobs.cli import app
from ctprep.storage.errors import CaseError
from helpers import table
from livers import liver
from PIL import Image
from scipy.spatial.distance import cdist
from trees import Liver
from typer.testing import CliRunner

pytestmark = pytest.mark.usefixtures("inline")
QUIET = {"progress": False, "device": "cpu"}
NAME = "it's <b>#1"
LESIONS = ((-58, 8, 10), 8), ((55, -20, 10), 6)
FLOWS = [f"{flow}_remnant_ml" for flow in ("perfused", "drained", "functional")]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """One case with everything. Two have one lesion and no vessels, and one of those has a stray voxel."""
    root, egg = tmp_path_factory.mktemp("cuts"), Liver()
    stray, one = np.zeros_like(egg.liver), egg.balls(LESIONS[0])
    stray[tuple(np.rint(egg.grid.index([10, -20, 0])[0]).astype(int))] = True
    ct = (
        np.where(egg.liver, 100, -100)
        + 90 * (egg.points[..., 0] > 0)
        + np.random.default_rng(0).normal(0, 9, stray.shape)
    )
    egg.write(root / "in" / NAME, tumor=egg.balls(*LESIONS) | stray, portal=egg.portal, hepatic=egg.hepatic, ct=ct)
    egg.write(root / "in/plain", tumor=one)
    egg.write(root / "in/stray", tumor=one | stray)
    egg.write(root / "in/speck", tumor=stray)
    liver(root / "in", root / "measured", review=False, workers=1)
    jobs.plan(root / "measured", root / "out", workers=1, **QUIET)
    return root


@pytest.fixture
def planned(original):
    """A copy beside the original, so that it has the same input."""
    shutil.rmtree(copy := original / "my copy", ignore_errors=True)
    return shutil.copytree(original / "out", copy)


def rows_of(folder, file):
    return {row["case"]: row for row in table(folder / file)}


def test_distant_lesions_get_a_cut_each(original):
    row, case = rows_of(original / "out", "plans.csv")[NAME], jobs.open_cohort(original / "out")[NAME]
    assert (row["cuts"], row["admissible"], row["supply"]) == ("2", "yes", "checked") and float(row["resected_ml"]) < 45
    cuts = [cut for cut in table(original / "out/cuts.csv") if (cut["case"], cut["surface"]) == (NAME, "best")]
    assert [(cut["cut"], cut["lesions"]) for cut in cuts] == [("best_1", "1"), ("best_2", "2")]
    volumes = np.bincount(case.layer("best")[:].ravel())[1:] * 0.01
    assert volumes == pytest.approx([float(cut["resected_ml"]) for cut in cuts])
    assert case.mask("functional").sum() * 0.01 == pytest.approx(float(row["functional_remnant_ml"]))
    assert len(np.unique(case.layer("hepatic_territories")[:])) > 3


def test_a_stray_voxel_is_listed_and_changes_nothing(original):
    plain, stray = (rows_of(original / "out", "plans.csv")[name] for name in ("plain", "stray"))
    assert plain["resected_ml"] == stray["resected_ml"] and (stray["admissible"], stray["fragments_left"]) == (
        "yes",
        "1",
    )
    assert "1 tumour fragment" in stray["review"]
    fragment = rows_of(original / "out", "fragments.csv")["stray"]
    assert [float(fragment[f"centre_{axis}_mm"]) for axis in "lps"] == pytest.approx([10, -20, 0], abs=1.3)
    assert "--min-lesion-voxels" in rows_of(original / "out", "cases.csv")["speck"]["remedy"]


def test_a_lower_least_lesion_size_makes_the_voxel_a_lesion(original, tmp_path, out):
    shutil.copytree(original / "in/stray", tmp_path / "in/stray")
    for least, fragments in ((10, 1), (1, 0)):
        liver(tmp_path / "in", tmp_path / "measured", review=False, min_lesion_voxels=least, overwrite=True)
        assert jobs.plan(tmp_path / "measured", out, **QUIET).outcomes[0].columns["fragments_left"] == fragments


def test_without_vessels_supply_and_blood_are_left_empty(planned):
    jobs.confirm(planned, "plain")
    steps, row = table(jobs.sequence(planned, "plain", **QUIET)), rows_of(planned, "plans.csv")["plain"]
    assert {row[key] for key in (*FLOWS, "blood_ml", "budget_ml")} | {step["blood_ml"] for step in steps} == {""}
    assert "unchecked" in row["review"] and "no vessel mask" in row["blood_note"] and float(row["minutes"]) > 0


def test_a_net_hugs_its_cut(original):
    case = jobs.open_cohort(original / "out")["plain"]
    for name, net in case.records["execution"]["control_points"].items():
        stl = case.store.attachment(f"{name}.stl").read_bytes()
        cut = np.frombuffer(stl, "(4,3)f4,u2", offset=84)["f0"][:, 1]
        assert cdist(np.reshape(net, (-1, 3)), cut).min(axis=1).max() < 0.75 * np.linalg.norm(np.ptp(cut, axis=0))


def test_several_cuts_are_edited_confirmed_and_sequenced(planned):
    path, edits = jobs.edit(planned, NAME), SurfaceEdits(planned, NAME)
    header, *lines = path.read_text().splitlines()
    assert header.startswith("cut,point") and len(lines) == 32
    for wrong, cause in ((lines[:-1], "cut 2 has no row for D4"), ([*lines[:-1], lines[-1][1:]], "'' for cut")):
        path.write_text("\n".join([header, *wrong]))
        with pytest.raises(CaseError, match=cause):
            edits.read_edit()
    raised = [f"{line.rpartition(',')[0]},{float(line.rpartition(',')[2]) + 0.3:.2f}" for line in lines[16:]]
    path.write_text("\n".join([header, *raised, *lines[:16]]))
    cuts = jobs.plan(planned.with_name("measured"), planned, **QUIET)[NAME].records["execution"]["cuts"]
    best, edited = ([cut["margin_mm"] for cut in cuts if cut["surface"] == name] for name in ("best", "edited"))
    assert edited[0] == best[0] and edited[1] > best[1]
    jobs.confirm(planned, NAME, force=True)
    steps, row = table(jobs.sequence(planned, NAME, **QUIET)), rows_of(planned, "plans.csv")[NAME]
    assert int(row["cells"]) * 0.16 == pytest.approx(float(row["area_cm2"]), rel=0.1)
    assert {float(step["l_mm"]) > 0 for step in steps if step["l_mm"]} == {False, True}
    assert len(json.loads(edits.confirmations.read_text())[0]["patch"]) == 2


@pytest.mark.parametrize(
    ("name", "wrong", "finding"),
    [
        ("nearest_sites", lambda real: lambda sites, organ, _: real(sites, organ, np.ones(3)), "nearest branch"),
        ("without_owners", lambda real: lambda mask, *_: mask, "another"),
    ],
)
def test_the_verifier_recomputes_the_territories(planned, monkeypatch, name, wrong, finding):
    jobs.confirm(planned, NAME)
    monkeypatch.setattr(trees, name, wrong(getattr(trees, name)))
    reason = jobs.plan(planned.with_name("measured"), planned, **QUIET).outcomes[0].reason
    assert "verification failed" in reason and finding in reason


def test_the_picture_shows_the_scan_and_the_side_that_goes(original):
    """Lesion 1 is on the patient's right, and the scan is brighter on the left."""
    picture = np.asarray(Image.open(jobs.open_cohort(original / "out")[NAME].store.attachment("best.jpg")), int)
    axial = picture[40:300]
    red, green, blue = np.moveaxis(axial, 2, 0)
    is_removed = (red > green + 60) & (np.abs(green - blue) < 10)
    assert is_removed[:, :100].sum() > 1000 and not is_removed[:, 120:280].any()
    assert np.median(axial[:, 220:280]) > np.median(axial[:, 120:180]) + 40


def test_the_page_compares_the_surfaces_and_follows_the_confirmation(planned, visit):
    def run_next():
        words = shlex.split(page.locator("#next code").first.inner_text())
        assert CliRunner().invoke(app, words[1:]).exit_code == (
            3 if words[1] == "plan" else 0
        )  # "speck" is quarantined
        page.reload()
        return words[1]

    page, surfaces = visit(planned / f"plans/{NAME}.html"), table(planned / "surfaces.csv")[:3]
    scene = page.frame_locator("iframe")
    assert page.inner_text("h1") == NAME and page.inner_text("#standing") == "No surface is confirmed."
    shown = page.locator("#surfaces tr", has_text="Functional remnant").locator("td").all_inner_texts()
    assert [cell.split()[0] for cell in shown] == [f"{float(row['functional_remnant_ml']):.0f}" for row in surfaces]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [400] * 5
    for row in surfaces[::-1]:
        page.get_by_label(row["surface"]).check()
        verdict = scene.locator("#verdict", has_text=f"{row['surface']} surface").inner_text()
        assert ("Not admissible" in verdict) == (row["admissible"] == "no")
    scene.get_by_label("second").check()
    page.locator("#next", has_text="To confirm second").wait_for()
    assert run_next() == "confirm" and "second surface is confirmed, but" in page.inner_text("#standing")
    assert run_next() == "sequence" and "its cuts are ordered" in page.inner_text("#standing")
    scene.get_by_text("Simulated time, min").wait_for()

    jobs.confirm(planned, NAME, "best")
    (planned / f"plans/{NAME}.html").unlink()
    jobs.report(planned)
    visit(planned / "report.html").locator("#list").get_by_text(NAME, exact=True).click()
    assert "have not been ordered" in page.inner_text("dialog")
    page = visit(planned / unquote(page.get_by_role("link", name="Open the plan").first.get_attribute("href")))
    assert "best surface is confirmed, but" in page.inner_text("#standing") and not page.locator("#sequence").count()
    assert scene.get_by_label("best").is_checked()
    scene.get_by_label("second").check()
    assert not scene.get_by_label("cutting path").is_visible()
    jobs.edit(planned, NAME)
    page.reload()
    assert run_next() == "plan" and page.locator("#surfaces thead label").all_inner_texts()[-1].strip() == "edited"
