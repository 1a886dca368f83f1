"""How long the report of 20,000 cases takes to write, and to open in Chromium from a file."""

import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from ctprep import jobs
from playwright.sync_api import sync_playwright

from . import data

CASES = 20_000
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def multiply(out, keep=0):
    """Make one real case stand for many, each with measurements of its own. The first `keep` stay as they are."""
    run, rng = json.loads((out / "run.json").read_text()), np.random.default_rng(0)
    first = run["cases"][0]
    run["cases"] = run["cases"][:keep]
    for n in range(CASES - keep):
        own = {"liver_ml": rng.normal(1500, 300), "tumor_ml": rng.exponential(20), "lesions": int(rng.integers(30))}
        run["cases"].append(first | {"case": (name := f"study-{n:012x}"), "columns": first["columns"] | own})
        (out / f"cases/{name}.ome.zarr").symlink_to(f"{first['case']}.ome.zarr")
    (out / "run.json").write_text(json.dumps(run))


def run():
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        out = Path(folder) / "out"
        jobs.liver(data.SHARED / "nifti/msd_liver_small", out, labels="liver=1,tumor=2", workers=1, progress=False)
        multiply(out)
        start = time.perf_counter()
        report = jobs.report(out)
        writing, opening = time.perf_counter() - start, []
        browser = driver.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("chromium-browser"))
        for _ in range(3):
            page, start = browser.new_page(), time.perf_counter()
            page.goto(report.as_uri())
            page.evaluate(_PAINTED)
            opening.append(time.perf_counter() - start)
        beside = sum(file.stat().st_size for file in (out / "report").iterdir())
        print("\n| Cases | report.html | report/ | Writing | Opening |\n|--:|--:|--:|--:|--:|")
        sizes = f"{report.stat().st_size / 1e6:.1f} MB | {beside / 1e6:.0f} MB"
        print(f"| {CASES:,} | {sizes} | {writing:.1f} s | {np.median(opening):.2f} s |")
