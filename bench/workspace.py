"""How soon the workspace answers on full-size cases, timed in Chromium from the user's act to the drawn result."""

import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from ctprep import jobs
from playwright.sync_api import sync_playwright

from tests.page_scripts import CONTROL_POINT, PIXEL_OF

from . import data, report
from .cohort import CTPREP

LABELS = "liver=5,vessel=6,tumor=7,ignore=1+2+3+4"
TARGETS = {
    "First picture, from a new server": 1,
    "First picture of the next case": 1,
    "Next slice": 0.05,
    "A click's candidate": 0.3,
    "A brush stroke": None,
    "A drag's figures": 0.2,
    "New measurements after a save": 2,
    "The new plan after that save": None,
    "20,000 cases: first picture": None,
    "20,000 cases: a search": None,
    "20,000 cases: a verdict, and the next case": None,
    "20,000 cases: new measurements after a save": None,
}
_PLANES = "[...document.querySelectorAll('#axial, #coronal, #sagittal')].every((pane) => pane.ariaBusy === 'false')"
_TITLE = "document.querySelector('#axial .title').textContent"
_MEASURED = "document.querySelector('#chips').textContent === 'saved version {}' && !document.querySelector('.stale')"
_UNTIL = """() => new Promise((done, fail) => {{
  setTimeout(() => fail(new Error(`no answer in 30 s: ${{document.querySelector('#toast').textContent}}`)), 30000);
  const look = () => ({}) && (observer.disconnect(), done(performance.now() - (window.acted ?? 0)));
  const observer = new MutationObserver(look);
  observer.observe(document, {{ subtree: true, childList: true, attributes: true }});
  look();
}})"""
_NOTE_ACTS = """for (const kind of ['wheel', 'pointerdown', 'pointerup', 'pointermove', 'keydown', 'input'])
  addEventListener(kind, (event) => (kind === window.timed) && (window.acted = event.timeStamp), true)"""


@contextmanager
def opened(browser, folder):
    """A page on a new server, opened as soon as that prints its address."""
    words = [CTPREP, "serve", folder, "--port", "0", "--no-browser"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http\S+", server.stdout.readline())[0]
            (page := browser.new_page(viewport={"width": 1500, "height": 900})).add_init_script(_NOTE_ACTS)
            page.goto(address, wait_until="commit")
            page.wait_for_selector("#axial canvas")
            yield page
            page.close()
        finally:
            server.terminate()


def until(page, condition):
    """The seconds from the last timed act, or from the page's start, until a condition holds."""
    return page.evaluate(_UNTIL.format(condition)) / 1000


def timed(page, event, act, condition):
    page.evaluate("(kind) => (window.timed = kind)", event)
    act()
    return until(page, condition)


def at_rest(page):
    page.wait_for_selector("#scene[aria-busy=false]")
    page.wait_for_function("() => !document.querySelector('#activity').textContent", timeout=300_000)
    time.sleep(1)


def stroke(page, offset):
    x, y = page.evaluate(PIXEL_OF, [0, None])
    page.keyboard.press("b")
    page.mouse.move(x + offset, y + 25)
    page.mouse.down()
    page.mouse.move(x + offset + 8, y + 30, steps=4)
    return timed(page, "pointerup", page.mouse.up, f"document.querySelector('#chips .warn') && {_PLANES}")


def save(page, version):
    return timed(page, "keydown", lambda: page.keyboard.press("Control+s"), _MEASURED.format(version))


def look_and_click(page, times):
    at_rest(page)
    page.mouse.move(*page.evaluate(PIXEL_OF, [0, None]))
    for direction in [1] * 10 + [-1] * 10:
        changed = f"{_TITLE} !== '{page.evaluate(_TITLE)}'"
        times["Next slice"].append(timed(page, "wheel", lambda by=direction: page.mouse.wheel(0, 100 * by), changed))
    for offset in range(0, 12, 4):
        at_rest(page)
        page.keyboard.press("c")
        x, y = page.evaluate(PIXEL_OF, [0, None])
        shown = f"!document.querySelector('#candidate').hidden && {_PLANES}"
        times["A click's candidate"].append(timed(page, "pointerdown", lambda: page.mouse.click(x + offset, y), shown))  # noqa: B023
        page.keyboard.press("Escape")
        until(page, "document.querySelector('#candidate').hidden")


def drag(page, times):
    page.get_by_role("tab", name="Plan").click()
    figures = "document.querySelector('#figures')?.ariaBusy === 'false'"
    until(page, figures)
    at_rest(page)
    x, y = page.evaluate(CONTROL_POINT)
    page.mouse.move(x, y)
    page.mouse.down()
    for moved in range(3, 18, 3):
        page.evaluate("document.querySelector('#figures').ariaBusy = true")
        times["A drag's figures"].append(
            timed(page, "pointermove", lambda by=moved: page.mouse.move(x + by, y + by), figures)
        )
        time.sleep(0.3)
    page.mouse.up()
    page.keyboard.press("Control+z")
    page.get_by_role("tab", name="Case").click()


def paint_and_save(page, times, is_planned):
    for version in (1, 2):
        at_rest(page)
        times["A brush stroke"].append(stroke(page, 10 * version))
        times["New measurements after a save"].append(save(page, version))
        replanned = until(page, "!document.querySelector('#activity').textContent")
        times["The new plan after that save"] += [replanned] * is_planned
    page.keyboard.press("v")


def next_case(page, key):
    changed = f"document.querySelector('#name').textContent !== '{page.inner_text('#name')}' && {_PLANES}"
    return timed(page, "keydown", lambda: page.keyboard.press(key), changed)


def many_cases(browser, out, times):
    jobs.liver(data.cohort(1), many := out.with_name("many"), labels=LABELS, progress=False)
    real = jobs.open_cohort(many).outcomes[0]
    report.multiply(many, keep=1)
    with opened(browser, many) as page:
        times["20,000 cases: first picture"].append(until(page, _PLANES))
        at_rest(page)
        time.sleep(8)
        assert page.inner_text("#name") == real.case
        stroke(page, 0)
        times["20,000 cases: new measurements after a save"].append(save(page, 1))
        for _ in range(3):
            at_rest(page)
            times["20,000 cases: a verdict, and the next case"].append(next_case(page, "a"))
        at_rest(page)
        found = "document.querySelector('#tally').textContent.includes(' of ')"
        times["20,000 cases: a search"].append(timed(page, "input", lambda: page.fill("#search", "4e1"), found))
        (many / "run.json").unlink()  # spares the server its report


def run():
    times = {name: [] for name in TARGETS}
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        cohort = jobs.liver(data.cohort(4), out := Path(folder) / "out", labels=LABELS, progress=False)
        plans = jobs.plan(out, out / "planned", progress=False)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("chromium-browser"))
        with opened(browser, out) as page:
            times["First picture, from a new server"].append(until(page, _PLANES))
            time.sleep(8)  # as a user looks at the case, while the server loads its kernels
            for number, case in enumerate(cohort):
                if number:
                    at_rest(page)
                    times["First picture of the next case"].append(next_case(page, "j"))
                look_and_click(page, times)
                if case.name in plans:
                    drag(page, times)
                paint_and_save(page, times, case.name in plans)
        many_cases(browser, out, times)
    print("\n| Wait | Times | Median | Longest | Target |\n|---|--:|--:|--:|--:|")
    for name, target in TARGETS.items():
        median, longest = np.median(times[name]), max(times[name])
        verdict = f"{target:g} s{' missed' * bool(median > target)}" if target else ""
        print(f"| {name} | {len(times[name])} | {median:.3f} s | {longest:.3f} s | {verdict} |")
