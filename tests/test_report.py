"""The report, in headless Chromium."""

import base64
import json
import shutil

import imagecodecs
import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.volumes.phantoms import write_cohort
from ctprep.jobs.cli import app
from ctprep.jobs.kinds.prepare import PrepareJob
from dicoms import series, write, write_tie
from helpers import AFFINE, add_case, prepare, save, scan, table
from typer.testing import CliRunner

pytestmark = pytest.mark.usefixtures("inline")

NAMES = ["<script>alert(1)<", "=1+1", '"><img src=x onerror=alert(2)>', "<!--"]


def cells(page, section, column=0):
    return page.locator(f"#{section} tbody tr td:nth-child({column + 1})").all_inner_texts()


def opened(page):
    return page.locator("dialog[open] h2").inner_text()


def test_the_page_shows_the_run_and_keeps_names_as_text(source, out, visit):
    for name in (*NAMES, "plain"):
        add_case(source, name)
    add_case(source, "thick", affine=AFFINE * [1, 1, 4, 1])
    add_case(source, "empty")[0].write_bytes(b"")
    (source / "dataset.json").write_text(json.dumps({"labels": {"1": "</script><b>liver", "2": "tumor", "3": "cyst"}}))
    write_tie(source)
    prepare(source, out, task="abdomen", spacing=3)
    page = visit(out / "report.html")
    assert set(NAMES) < set(cells(page, "list"))
    assert "'=1+1" in [row["case"] for row in table(out / "cases.csv")]
    assert (cells(page, "stopped"), cells(page, "stopped", 3)) == (["empty"], ["Copy or export the file again."])
    assert "taken in a tie" in cells(page, "doubts", 1)[0]
    assert cells(page, "classes")[0] == "</script><b>liver"
    assert page.locator("figure h3").all_inner_texts()[-1] == "Mean time for each stage"
    page.wait_for_function("() => [...document.images].filter(image => image.naturalWidth == 336).length == 7")
    assert (cells(page, "list")[0], "thick" in cells(page, "outliers")) == ("empty", True)
    page.locator("#list th button").first.click()
    page.locator("#list th button").first.click()
    assert cells(page, "list")[0] == "thick"
    page.locator("#list input").fill("outlier: source slice step")
    assert cells(page, "list") == ["thick"]
    page.locator("#list input").fill("")
    page.locator("#list select").select_option("Outliers")
    assert {*cells(page, "list")} == {*cells(page, "outliers")}
    page.locator("#list select").select_option("All cases")
    for title in ("median HU", "source slice step"):
        for _ in ("ascending", "descending"):
            page.locator("#list th button", has_text=title).click()
    assert cells(page, "list")[0] == "thick"
    for name in NAMES:
        page.locator("#list a").get_by_text(name, exact=True).click()
        assert opened(page) == name
        page.keyboard.press("Escape")


def test_what_needs_attention_is_first_and_on_screen(source, out, visit):
    wide = {f"measure_{n}": 1234.5 for n in range(40)}
    report_copies(source, out, {f"c{n}": wide for n in range(30)} | {"z" * 90: wide | {"review": "look here " * 30}})
    page = visit(out / "report.html")
    page.set_viewport_size({"width": 1280, "height": 720})
    assert (page.locator("section").first.get_attribute("id"), cells(page, "list")[0]) == ("doubts", "z" * 90)
    assert page.evaluate("document.documentElement.scrollWidth") == 1280
    doubts, listed = (page.locator(f"#{part} td", has_text="look here").bounding_box() for part in ("doubts", "list"))
    assert doubts["y"] + doubts["height"] < 720
    assert max(box["x"] + box["width"] for box in (doubts, listed)) < 1280


def test_a_case_opens_large_with_its_sides_marked(source, out, visit):
    report_copies(source, out, {"a": {"verdict": "It is <b>fine"}, "b é#": {}})
    page = visit(out / "report.html")
    page.locator("#list .planes").first.click()
    assert (opened(page), page.locator("dialog .finding").all_inner_texts()) == ("a", ["It is <b>fine"])
    frame, right, left = (
        page.locator(f"dialog .planes {part}").first.bounding_box() for part in ("img", "i:text('R')", "i:text('L')")
    )
    assert frame["width"] > 1200
    assert right["x"] < frame["x"] + frame["width"] / 6 < left["x"] < frame["x"] + frame["width"] / 3
    assert page.locator("dialog .key").inner_html() == page.locator("#list .key").inner_html() != ""
    page.keyboard.press("ArrowRight")
    page.locator("dialog h2", has_text="b é#").wait_for()
    page.reload()
    assert opened(page) == "b é#"


def test_only_sources_csv_leads_from_a_quarantined_study_to_its_folder(source, out, visit):
    add_case(source, "c")
    write(folder := source / 'Quixote, "Don"\n#1', series()[:1])
    (stopped,) = prepare(source, out).quarantined
    assert "Quixote" not in (out / "report.html").read_text()
    page = visit(out / "report.html")
    for file, seen in (("cases.csv", "#stopped .folders .alert"), ("sources.csv", "#stopped .folders a")):
        with page.expect_file_chooser() as asked:
            page.locator("#stopped").get_by_text("Find in sources.csv").click()
        asked.value.set_files(out / file)
        page.wait_for_selector(seen)
    assert cells(page, "stopped") == [stopped.case]
    assert page.locator("#stopped .folders a").get_attribute("href") == folder.as_uri() + "/"


def test_a_job_adds_its_worst_cases_and_its_own_tables(source, out, visit, monkeypatch):
    monkeypatch.setattr(PrepareJob, "worst", {"dice": "lowest"})
    monkeypatch.setattr(PrepareJob, "sections", lambda cohort: {"Best": [{"case": "c8", "of": len(cohort)}]})
    report_copies(source, out, {f"c{n}": {"dice": (n + 5) % 9 / 10} for n in range(9)})
    page = visit(out / "report.html")
    assert [text.split()[-1] for text in page.locator("#worst .cards > a").all_inner_texts()] == [
        "c4",
        "c5",
        "c6",
        "c7",
    ]
    page.locator("section", has_text="Best").get_by_text("9").click()
    assert opened(page) == "c8"


def test_the_picture_is_hung_as_a_radiologist_would(source, out):
    image, labels = np.full((60, 60, 60), -150, np.int16), np.zeros((60, 60, 60), np.uint8)
    image[:20] = 300  # the patient's left
    labels[35:50, 40:55, 40:55] = 1  # right, anterior and superior
    add_case(source, "c", image, labels, np.eye(4))
    (case,) = prepare(source, out, spacing=1, intensity="hu")
    picture = imagecodecs.jpeg8_decode(base64.b64decode(case.records["verification"]["picture"])).astype(int)
    axial, coronal, sagittal = np.split(picture, 3, axis=1)
    for tile in (axial, coronal, sagittal):
        assert (np.argwhere(np.ptp(tile, axis=2) > 30).mean(axis=0) < 45).all()
    assert min(axial[:, 90:].mean(), coronal[:, 90:].mean()) > 240


def report_copies(source, out, columns):
    """Report on copies of one case, each with a name and further columns of its own."""
    add_case(source, "c")
    prepare(source, out)
    run = json.loads((out / "run.json").read_text())
    (case,), run["job"] = run["cases"], "liver" if any("liver_ml" in own for own in columns.values()) else "prepare"
    run["cases"] = [
        case | {"case": name, "columns": case["columns"] | {"review": ""} | own} for name, own in columns.items()
    ]
    (out / "run.json").write_text(json.dumps(run))
    for name in columns:
        (out / f"cases/{name}.ome.zarr").symlink_to("c.ome.zarr")
    assert CliRunner().invoke(app, ["report", str(out)]).output.strip() == str(out / "report.html")


def test_a_large_cohort_keeps_its_pictures_beside_a_small_page(source, out, visit):
    report_copies(source, out, {f"c{n}": {} for n in range(2000)})
    assert (out / "report.html").stat().st_size < 50_000 + 250 * 2000
    page = visit(out / "report.html")
    assert page.evaluate("document.querySelectorAll('*').length") < 2000
    page.locator("#list input").fill("c1999")
    assert cells(page, "list") == ["c1999"]
    page.locator("#list .planes").scroll_into_view_if_needed()
    page.wait_for_function("() => document.querySelector('#list img')?.naturalWidth")
    assert page.locator("script[src]").count() <= 2
    shutil.rmtree(out / "report")
    page.reload()
    page.locator("#list a").first.click()
    assert "must stay beside this page" in page.locator("dialog[open]").inner_text()


def test_a_click_on_a_dot_opens_its_case(source, out, visit):
    volumes = {f"ac1{n}": 1000 for n in range(6)} | {"c1": 3000}
    report_copies(source, out, {name: {"liver_ml": ml, "lesions": 1} for name, ml in volumes.items()})
    page = visit(out / "report.html")
    assert cells(page, "outliers", 1) == ["liver ml 3000 (median 1000)"]
    page.locator("circle.alert").click()
    assert opened(page) == "c1"


def test_an_outliers_dot_stays_on_top_of_ordinary_ones(source, out, visit):
    volumes = {"a": 1000, "b": 1000, "far": 400_000, "odd": 1600, "x": 1000, "y": 1000, "z": 1000}
    columns = {name: {"liver_ml": ml, "lesions": 0} for name, ml in volumes.items()}
    columns["far"]["lesions"], columns["z"]["lesions"] = 100, 1  # z lies two pixels from the others
    report_copies(source, out, columns)
    page = visit(out / "report.html")
    plot = page.locator("figure", has_text="Liver and lesions")
    assert plot.locator("circle").all_text_contents() == ["z: 1000, 1", "odd: 1600, 0", "far: 400000, 100"]
    plot.locator("circle.alert", has_text="odd").click()
    assert opened(page) == "odd"


def test_large_numbers_keep_their_digits(source, out, visit):
    report_copies(source, out, {"a": {"voxels": 123_456_789, "area": 1_234_567.8, "ratio": 0.1 + 0.2}})
    shown = visit(out / "report.html").locator("#list td").all_inner_texts()
    assert {"123456789", "1234568", "0.3"} < set(shown)


@pytest.mark.parametrize("job", ["liver", "register"])
def test_other_jobs_show_their_own_results(source, out, visit, job):
    if job == "liver":
        labels = scan(shape=(120, 100, 50))[1]
        save(source / "c/liver.nii.gz", (labels > 0).astype(np.uint8))
        save(source / "c/tumor.nii.gz", (labels == 2).astype(np.uint8))
        jobs.liver(source, out, progress=False)
    else:
        write_cohort(source)
        jobs.register(*[source / "imagesTr/phantom_1.nii.gz"] * 2, out, progress=False)
    page = visit(out / "report.html")
    assert {"liver": "liver ml", "register": "ncc after"}[job] in page.locator("#list th").all_inner_texts()
    assert "source slice step, mm" in page.locator("#list th").all_inner_texts()
    assert len(cells(page, "lesions")) == (job == "liver")
    assert page.locator("figure circle").count() > 0
