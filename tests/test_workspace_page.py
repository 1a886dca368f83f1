"""Whole tasks in the workspace, done in Chromium with the mouse and the keys."""

import json
import re
import signal
from contextlib import contextmanager

import endpoints
import livers
import numpy as np
import pytest
from ctprep import jobs
from helpers import needs, save, start, table
from page_scripts import CONTROL_POINT, PIXEL_OF
from served import served

AWKWARD = "a<img src=x onerror=alert(1)>&%41"
YELLOW_CENTRE = """(id) => {
  const canvas = document.querySelector(`#${id} canvas`), { width, height } = canvas;
  const pixels = canvas.getContext("2d").getImageData(0, 0, width, height).data, found = [];
  for (let at = 0; at < pixels.length; at += 4) if (pixels[at + 1] > 180 && pixels[at + 2] < 70) found.push(at / 4);
  const mean = (place) => found.reduce((sum, at) => sum + place(at), 0) / found.length;
  return [mean((at) => at % width) / width, mean((at) => Math.floor(at / width)) / height];
}"""


@pytest.fixture
def expect():
    (expect := needs("playwright.sync_api").expect).set_options(timeout=90_000)
    return expect


@pytest.fixture
def tab(chromium):
    """Opens a tab. A script error, an alert or a request to elsewhere fails the test."""
    needs("fastapi")
    trouble, context = [], chromium.new_context(viewport={"width": 1280, "height": 760})
    context.set_default_timeout(90_000)
    context.on("weberror", lambda error: trouble.append(error.error))
    context.on("dialog", lambda own: (own.type == "beforeunload" or trouble.append(own.message), own.accept()))
    context.on("request", lambda own: own.url.startswith(("http://127.0.0.1:", "data:")) or trouble.append(own.url))

    def open_tab(address):
        (page := context.new_page()).goto(address)
        return page

    yield open_tab
    assert not trouble


@contextmanager
def command(*words, **options):
    """A server in a process of its own, and the address that it prints."""
    with start(*words, **options) as process:
        said = ""
        while not (address := re.search(r"Open (http\S+)", said)):
            said += (line := process.stdout.readline())
            assert line, said
        yield process, address[1]


def write_case(folder):
    livers.write(folder, masks := livers.phantom())
    save(folder / "ct.nii.gz", livers.scan(masks), livers.AFFINE)


def drawn(page, expect):
    expect(
        page.locator("#axial[aria-busy=false], #coronal[aria-busy=false], #sagittal[aria-busy=false]")
    ).to_have_count(3)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_correcting_and_reviewing_survive_a_kill(source, out, tab, expect, inline, tmp_path):
    for name in ("b", "c"):
        write_case(source / name)
    livers.liver(source, out)
    with command("serve", out, "--port", 0, "--no-browser") as (process, address):
        page = tab(address)
        page.locator("[data-lesion='2']").click()
        expect(page.locator("#axial .title")).to_have_text(re.compile("Axial [56] / 21"))
        page.keyboard.press("0")
        page.mouse.move(*page.evaluate(PIXEL_OF, [0, [0, 18, 10]]))
        page.get_by_label("Axial slice").fill("9")
        page.mouse.wheel(0, 100)
        expect(page.locator("#axial .title")).to_have_text("Axial 8 / 21")

        page.keyboard.press("b")
        page.get_by_label("Brush radius").fill("2")
        page.mouse.down()
        page.mouse.move(*page.evaluate(PIXEL_OF, [0, [8, 18, 15]]), steps=3)
        page.mouse.up()
        expect(page.locator("#chips")).to_contain_text("1 unsaved edit")
        page.keyboard.press("Control+z")
        expect(button(page, "Save masks")).to_be_disabled()
        page.keyboard.press("Control+Shift+z")
        expect(button(page, "Save masks")).to_be_enabled()
        page.reload()
        expect(page.locator("#chips")).to_contain_text("1 unsaved edit")
        expect(page.locator(".tiles")).to_contain_text("2Lesions")

        other = tab(address)
        button(other, "Delete lesion 2").click()
        expect(other.locator("#candidate")).to_contain_text("Delete lesion 2")
        expect(button(other, "Save masks")).to_be_disabled()
        button(other, "Keep").click()
        button(other, "Save masks").click()
        expect(other.locator(".tiles")).to_contain_text("1Lesions")
        other.close()
        button(page, "Save masks").click()
        expect(page.get_by_role("alert")).to_contain_text("Nothing was saved")
        with page.expect_response(lambda answer: "/save" in answer.url):
            page.keyboard.press("Control+s")
        process.kill()
        expect(page.locator("#activity")).to_contain_text("does not answer")
        page.close()

    with command("serve", out, "--port", 0, "--no-browser") as (process, address):
        page = tab(address)
        expect(page.locator("#chips")).to_have_text("saved version 2")
        expect(page.locator(".tiles")).to_contain_text("2Lesions")
        page.keyboard.press("a")
        expect(page.locator("#name")).to_have_text("c")
        page.keyboard.press("r")
        expect(page.locator("#tally")).to_have_text("2 cases · 1 ✓ · 1 ✗")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    cohort = jobs.open_cohort(out)
    painted = np.argwhere(cohort["b"].mask("tumor") & ~cohort["c"].mask("tumor"))
    assert (painted.min(axis=0).tolist(), painted.max(axis=0).tolist()) == ([8, 17, 8], [8, 19, 17])
    assert (jobs.verify(out, progress=False), jobs.export(out, tmp_path / "export", progress=False)) == ({}, {})
    assert [path.name for path in tmp_path.glob("export/tumor/*")] == ["b.nii.gz"]


@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, -1, -1)])
def test_left_is_left_and_names_stay_text(source, out, tab, expect, inline, signs):
    """One lesion, on the patient's right, in front and high up, however the file's axes run."""
    affine = np.diag([*np.multiply(signs, 2.0), 1])
    affine[:3, 3] = -affine[:3, :3] @ np.full(3, 19.5)
    ras = np.indices((40, 40, 40)).T @ affine[:3, :3].T + affine[:3, 3]
    masks = {"liver": np.abs(ras).max(axis=-1).T < 36, "tumor": np.linalg.norm(ras - 20, axis=-1).T < 8}
    livers.write(source / "a", masks, affine)
    (source / "a").rename(source / AWKWARD)
    name = livers.liver(source, out)[0].name
    with served(out) as client:
        page = tab(client.server.url)
        expect(page.locator("#name")).to_have_text(name)
        drawn(page, expect)
        for pane, letters in {"axial": "RA", "coronal": "RS", "sagittal": "AS"}.items():
            assert max(page.evaluate(YELLOW_CENTRE, pane)) < 0.42
            assert "".join(page.locator(f"#{pane} .west, #{pane} .north").all_inner_texts()) == letters
        page.mouse.move(*page.evaluate(PIXEL_OF, [0, [0, 10, 10]]))
        expect(page.locator("#probe")).to_have_text(re.compile(r"tumor .* R 19 +A 19 +S (19|21) mm"))


def test_the_demo_is_clicked_planned_confirmed_and_voided(out, tab, expect):
    with command("demo", "--serve", out, "--workers", 1) as (_, address):
        page = tab(f"{address}#tab=plan")
        figures = page.locator("#figures[aria-busy=false]")
        expect(figures).to_contain_text("admissible")
        expect(page.locator("#scene")).to_have_attribute("aria-busy", "false")
        before, (x, y) = figures.inner_text(), page.evaluate(CONTROL_POINT)
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x - 50, y)
        expect(figures).to_contain_text("Not admissible: its margin")
        page.mouse.up()
        button(page, "Undo surface edit").click()
        expect(figures).to_have_text(before, use_inner_text=True)
        button(page, "Wider by 1 mm").click()
        button(page, "Save surface").click()
        expect(page.locator("#plan-panel [aria-current=true]")).to_contain_text("edited")
        button(page, "Confirm").click()
        button(page, "Play").click()
        expect(page.locator("#step")).to_have_text(re.compile(r"Step \d\d+ of"))
        button(page, "Pause").click()
        assert [table(out / "planned/plans.csv")[0][key] for key in ("surface", "sequence")] == ["edited", "done"]

        case = jobs.open_cohort(out / "measured")[0]
        z, *place = missed = np.rint(np.median(np.argwhere(unmasked_lesion(case)), axis=0)).astype(int).tolist()
        page.get_by_role("tab", name="Case").click()
        page.get_by_label("Axial slice").fill(str(z))
        expect(page.locator("#axial .title")).to_contain_text(f"Axial {z} /")
        page.keyboard.press("c")
        page.mouse.click(*page.evaluate(PIXEL_OF, [0, [z, *place]]))
        expect(page.locator("#candidate")).to_contain_text("mL of tumor")
        page.keyboard.press("Enter")
        button(page, "Save masks").click()
        expect(page.locator("#measurements:not(.stale) .tiles")).to_contain_text("3Lesions")
        page.get_by_role("tab", name="Plan").click()
        expect(page.locator("#plan-panel")).to_contain_text("void: the masks have changed")
        expect(button(page, "Play")).to_have_count(0)
        remarks = table(out / "planned/plans.csv")[0]["review"]
        assert "loses inflow or outflow" in remarks
        expect(page.locator("#plan-review")).to_contain_text(remarks)
    assert jobs.open_cohort(out / "measured")[0].mask("tumor")[*missed]


def unmasked_lesion(case):
    from scipy import ndimage

    is_dark = ndimage.uniform_filter(case.image[:].astype(float), 3) < 70
    return is_dark & ndimage.binary_erosion(case.mask("liver"), iterations=2) & ~case.mask("tumor")


def test_a_case_is_uploaded_questioned_and_given_a_proposed_edit(source, out, tab, expect, inline):
    write_case(source)
    out.mkdir()
    calls = [
        {"skill": "liver_analysis", "show": ["liver_ml"]},
        {"skill": "segmentation_modification", "delete_lesions": [2], "show": ["proposal"]},
    ]
    with endpoints.serving() as endpoint, served(out, llm_url=endpoint.url, llm_model="Tiny") as client:
        endpoint.script = lambda _: endpoints.said(json.dumps({"calls": calls}))
        page = tab(client.server.url)
        button(page, "Upload a case").click()
        page.get_by_label("Scan").set_input_files(source / "ct.nii.gz")
        button(page, "Upload and measure").click()
        expect(page.locator("#upload-problem")).to_contain_text("at least one mask")
        for label, name in {"Liver": "liver", "Tumour": "tumor"}.items():
            page.get_by_label(label, exact=True).set_input_files(source / f"{name}.nii.gz")
        button(page, "Upload and measure").click()
        expect(page.locator(".tiles")).to_contain_text("45 mLLiver")

        page.get_by_role("tab", name="Skills").click()
        page.get_by_label("Skill", exact=True).select_option("liver_analysis")
        button(page, "Run skill").click()
        expect(page.locator("#result")).to_contain_text(re.compile("computed.*mask version 0"))

        page.get_by_role("tab", name="Ask").click()
        page.get_by_label("Question").fill("How large is the liver? And drop lesion 2.")
        page.keyboard.press("Enter")
        expect(page.locator("#talk")).to_contain_text(re.compile("(?=.*reused)(?=.*computed)"))
        page.locator("#talk a[href*=propose]").click()
        expect(page.locator("#candidate")).to_contain_text("Delete lesion 2")
        page.get_by_role("tab", name="Ask").click()
        page.locator(".answer").get_by_role("link", name="44.7").click()
        expect(page.locator("#result").get_by_text("44.71")).to_be_visible()
    assert not (out / "measured/edits").exists()
