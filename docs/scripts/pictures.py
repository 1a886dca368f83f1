"""Run the tutorial as it is written, and draw the manual's pictures: python docs/scripts/pictures.py

It needs the `dev` and `torch` extras, the real scans of the tests, and Chromium on the PATH.
"""

import contextlib
import csv
import importlib
import io
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import highdicom
import matplotlib.pyplot as plt
import nibabel as nib
import numpy as np
from ctprep.jobs import open_cohort, serve
from ctprep.jobs.workspace.demo import make_demo
from markdown_it import MarkdownIt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image
from playwright.sync_api import sync_playwright

DOCS = Path(__file__).resolve().parents[1]
COLOURS = {1: "#e69f00", 2: "#f0308c", 3: "#56b4e9", 4: "#009e73"}
WINDOW_HU = (-200, 300)
CENTRE_OF_SCENE = (850, 300)
SCANS = Path("ctprep-demo/phantoms")


def run_tutorial() -> None:
    variables: dict[str, Any] = {}
    for block in MarkdownIt().parse((DOCS / "tutorial.md").read_text()):
        if block.info == "python":
            exec(block.content, variables)
        elif block.info == "toml":
            Path("liver.toml").write_text(block.content)
        elif block.info == "sh" and block.content.startswith("ctprep "):
            for line in block.content.splitlines():
                subprocess.run([Path(sys.executable).with_name("ctprep"), *shlex.split(line)[1:]], check=True)


def dice_scores(folder: str) -> dict[str, float]:
    rows = csv.DictReader(Path(folder, "scores.csv").read_text("utf-8-sig").splitlines())
    return {row["class"]: float(row["dice"]) for row in rows}


def show(axes: Axes, title: str, image: np.ndarray, labels: np.ndarray | None = None, **limits: float) -> None:
    axes.imshow(image, cmap="gray", interpolation="nearest", **limits)
    for value, colour in COLOURS.items() if labels is not None else ():
        if (labels == value).any():
            axes.contour(labels == value, [0.5], colors=colour, linewidths=1.2)
    axes.set_title(title, fontsize=9)
    axes.set_anchor("N")
    axes.axis("off")


def save(name: str, png: bytes, colours: int = 64) -> None:
    """With a palette, which keeps the files small."""
    picture = Image.open(io.BytesIO(png)).convert("RGB").quantize(colours, Image.Quantize.MAXCOVERAGE, kmeans=2)
    picture.save(DOCS / "images" / f"{name}.png", optimize=True)


def rendered(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), dpi=90, bbox_inches="tight")
    return buffer.getvalue()


def draw_scans() -> Figure:
    figure, row = plt.subplots(1, 6, figsize=(10, 2), layout="constrained")
    for axes, path in zip(row, sorted(SCANS.glob("images*/*"), key=lambda path: path.name), strict=True):
        scan = nib.load(path)
        (width, _, thickness), middle = scan.header.get_zooms(), scan.get_fdata()[:, :, scan.shape[2] // 2].T
        title = f"{path.name.partition('.')[0]}\n{width:.3g} × {width:.3g} × {thickness:g} mm"
        show(axes, title, middle, vmin=WINDOW_HU[0], vmax=WINDOW_HU[1])
    return figure


def draw_prepared() -> Figure:
    figure, row = plt.subplots(1, 6, figsize=(10, 2), layout="constrained")
    for axes, case in zip(row, open_cohort("prepared"), strict=True):
        z = case.mask("tumor").sum(axis=(1, 2)).argmax()
        show(axes, f"{case.name}\n{case.spacing[0]:g} mm voxels", case.image[z], case.labels[z])
    return figure


def draw_restored() -> Figure:
    folders = SCANS / "imagesTs", SCANS / "labelsTs", Path("restored")
    scan, truth, found = (nib.load(folder / "phantom_6.nii.gz").get_fdata() for folder in folders)
    z = (truth == 2).sum(axis=(0, 1)).argmax()
    figure, row = plt.subplots(1, 3, figsize=(9, 2.9), layout="constrained")
    panels = {"The test scan": np.zeros_like(truth), "True labels": truth, "Restored prediction": found}
    for axes, (title, labels) in zip(row, panels.items(), strict=True):
        show(axes, title, scan[:, :, z].T, labels[:, :, z].T, vmin=WINDOW_HU[0], vmax=WINDOW_HU[1])
    names = [f"{name}: Dice {score:.2f}" for name, score in dice_scores("scores").items()]
    lines = [Line2D([], [], color=colour) for colour in COLOURS.values()]
    figure.legend(lines, names, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def draw_seg() -> Figure:
    shutil.unpack_archive(next(Path("studies/test").iterdir()), "study")
    slices = sorted(map(highdicom.imread, Path("study/ct").iterdir()), key=lambda d: d.ImagePositionPatient[2])
    truth = np.asarray(nib.load("study/liver.nii.gz").dataobj).T[:, ::-1]
    seg = highdicom.seg.segread(next(Path("liver/for-pacs").glob("*.dcm")))
    found = seg.get_pixels_by_source_instance([d.SOPInstanceUID for d in slices], assert_missing_frames_are_empty=True)
    figure, row = plt.subplots(1, 3, figsize=(9, 2.7), layout="constrained")
    for axes, z in zip(row, (2, 10, 17), strict=True):
        show(axes, f"Slice {z + 1}", slices[z].get_frame(1), truth[z], vmin=WINDOW_HU[0], vmax=WINDOW_HU[1])
        axes.contour(found[z, ..., 0], [0.5], colors=COLOURS[3], linewidths=1.2)
        axes.set(xlim=(70, 460), ylim=(420, 130))
    names = ["The study's label", f"The SEG: Dice {dice_scores('liver/scores')['liver']:.2f}"]
    lines = [Line2D([], [], color=COLOURS[value]) for value in (1, 3)]
    figure.legend(lines, names, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def photograph_report() -> bytes:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("chromium-browser"))
        page = browser.new_page(viewport={"width": 1000, "height": 680})
        page.goto(Path("prepared/report.html").resolve().as_uri())
        return page.screenshot()


def photograph_workspace() -> bytes:
    make_demo(folder := Path("demo"))
    with serve(folder, port=0) as server, sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("chromium-browser"))
        page = browser.new_page(viewport={"width": 1400, "height": 760})
        page.goto(f"{server.url}#case=phantom_3&tab=plan")
        page.get_by_role("button", name="Confirm").click()
        page.get_by_label("Step of the cutting order").fill("120")
        page.mouse.move(*CENTRE_OF_SCENE)
        page.mouse.wheel(0, 300)
        page.wait_for_timeout(3000)
        return page.screenshot()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sys.path.append(str(DOCS.parent / "tests"))
        importlib.import_module("real_studies").write_zips(Path("studies").resolve())
        run_tutorial()
        save("scans", rendered(draw_scans()))
        save("prepared", rendered(draw_prepared()))
        save("restored", rendered(draw_restored()))
        save("seg", rendered(draw_seg()))
        save("report", photograph_report())
        save("workspace", photograph_workspace(), 256)
