"""The report, in headless Chromium."""

import base64
import json

import imagecodecs
import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.volumes.phantoms import write_cohort
from dicoms import write_tie
from helpers import AFFINE, add_case, ctprep, prepare, save, scan, table

NAMES = ["<script>alert(1)<", "=1+1", '"><img src=x onerror=alert(2)>', "<!--"]


def cells(page, section, column=0):
    return page.locator(f"#{section} tbody tr td:nth-child({column + 1})").all_inner_texts()


def test_the_page_shows_the_run_and_keeps_names_as_text(inline, source, out, visit):
    for name in (*NAMES, "plain"):
        add_case(source, name)
    add_case(source, "thick", affine=AFFINE * [1, 1, 4, 1])
    add_case(source, "empty")[0].write_bytes(b"")
    (source / "dataset.json").write_text(json.dumps({"labels": {"1": "</script><b>liver"}}))
    write_tie(source)
    prepare(source, out, task="abdomen", spacing=3)
    page = visit(out / "report.html")
    assert set(NAMES) < set(cells(page, "list"))
    assert "'=1+1" in [row["case"] for row in table(out / "cases.csv")]
    assert (cells(page, "stopped"), cells(page, "stopped", 3)) == (["empty"], ["Copy or export the file again."])
    assert "taken in a tie" in cells(page, "doubts", 1)[0]
    assert cells(page, "classes")[0] == "</script><b>liver"
    assert page.locator("figure h3").all_inner_texts()[-1] == "Mean time for each stage"
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [336] * 7
    page.locator("#list th button").first.click()
    page.locator("#list th button").first.click()
    assert cells(page, "list")[0] == "thick"
    page.locator("#list input").fill("outlier: slice step")
    assert cells(page, "list") == ["thick"]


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
    assert ctprep("report", out).stdout.strip() == str(out / "report.html")


def test_five_thousand_cases_keep_the_document_small(source, out, visit):
    report_copies(source, out, {f"c{n}": {} for n in range(5000)})
    page = visit(out / "report.html")
    assert page.evaluate("document.querySelectorAll('*').length") < 2000
    page.locator("#list input").fill("c4999")
    assert cells(page, "list") == ["c4999"]


def test_a_click_on_a_dot_puts_its_case_first(source, out, visit):
    volumes = {f"ac1{n}": 1000 for n in range(60)} | {"c1": 3000} | {f"c1{n}": 1000 for n in range(60)}
    report_copies(source, out, {name: {"liver_ml": ml, "lesions": 1} for name, ml in volumes.items()})
    page = visit(out / "report.html")
    for _ in ("unsorted", "ascending", "descending"):
        page.locator("circle.alert").click()
        assert cells(page, "list")[0] == "c1"
        page.locator("#list th button").first.click()


def test_an_outliers_dot_stays_on_top_of_ordinary_ones(source, out, visit):
    volumes = {"a": 1000, "b": 1000, "far": 400_000, "odd": 1600, "x": 1000, "y": 1000, "z": 1000}
    columns = {name: {"liver_ml": ml, "lesions": 0} for name, ml in volumes.items()}
    columns["far"]["lesions"], columns["z"]["lesions"] = 100, 1  # z lies two pixels from the others
    report_copies(source, out, columns)
    page = visit(out / "report.html")
    plot = page.locator("figure", has_text="Liver and lesions")
    assert plot.locator("circle").all_text_contents() == ["z: 1000, 1", "odd: 1600, 0", "far: 400000, 100"]
    plot.locator("circle.alert", has_text="odd").click()
    assert cells(page, "list") == ["odd"]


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
    assert len(cells(page, "lesions")) == (job == "liver")
    assert page.locator("figure circle").count() > 0
