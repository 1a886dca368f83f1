"""Archive what a release of ctprep stores for every job, together with the generated input.

    PYTHONPATH=tests python tests/released/make.py path/to/that/releases/ctprep tests/released/NAME.tar.xz

Run it once for each new format. Never remake an archive: it stands for what users have on their disks.
"""

import csv
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from anatomy import moved, patient, rigid, write
from helpers import add_case, save

ROOT = "{root}"
"""Stands for the archive's folder in each sources.csv."""


def write_livers(folder):
    """An egg with a lesion and two vessels, one of them with a gap. Only one of the two cases has a scan."""
    spacing, shape = np.array([2.5, 2.5, 3]), np.array([34, 28, 18])
    x, y, z = ((np.indices(shape).T - shape // 2) * spacing).T
    masks = {"liver": (x / 38) ** 2 + (y / 30) ** 2 + (z / 22) ** 2 < 1}
    masks["tumor"] = np.linalg.norm([x - 22, y - 4, z - 3], axis=0) < 6
    masks["portal"] = masks["liver"] & (np.hypot(y + 10, z + 6) < 4) & (x != -5)
    masks["hepatic"] = masks["liver"] & (np.hypot(x - 10, z - 9) < 3)
    affine = np.diag([*spacing, 1])
    for case in ("scanned", "unscanned"):
        for name, mask in masks.items():
            save(folder / case / f"{name}.nii.gz", mask.astype(np.uint8), affine)
    hu = np.where(masks["liver"], 90 + x + y - 50 * masks["tumor"], -1000)
    save(folder / "scanned/ct.nii.gz", hu.astype(np.int16), affine)


def write_pair(folder):
    image, labels = patient()
    truth = rigid(image, (4, -3, 6), (9, -5, 8))
    for name, volume in (("base", image), ("later", moved(image, truth))):
        write(folder / f"{name}.nii.gz", sitk.Cast(sitk.BinShrink(volume, [2] * 3), sitk.sitkInt16))
    grid = sitk.ReadImage(folder / "later.nii.gz")
    write(folder / "organs.nii.gz", sitk.Resample(moved(labels, truth), grid, interpolator=sitk.sitkNearestNeighbor))


def raise_surface(path):
    with path.open(newline="") as file:
        rows = list(csv.reader(file))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *([*row[:-1], round(float(row[-1]) + 2, 2)] for row in rows[1:])])


def make(command, root):
    def run(line):
        subprocess.run([command, *line.split()], cwd=root, check=True)

    add_case(root / "scans", "a")
    add_case(root / "scans", "b", seed=1, split="Ts")
    (root / "scans/dataset.json").write_text(
        json.dumps({"labels": {"0": "background", "1": "liver", "2": "tumor", "3": "cyst"}})
    )
    write_livers(root / "livers")
    write_pair(root / "pair")
    run("prepare scans prepared --spacing 2.5 --distances liver --instances tumor --device cpu")
    run("prepare scans native --spacing native --intensity hu --device cpu")
    run("liver livers measured --device cpu")
    run("plan measured planned --device cpu")
    run("edit planned scanned")
    raise_surface(root / "planned/edits/scanned/surface.csv")
    run("plan measured planned --device cpu")
    run("confirm planned scanned")
    run("sequence planned scanned")
    run("confirm planned unscanned")
    run("register pair/base.nii.gz pair/later.nii.gz aligned --labels pair/organs.nii.gz --spacing 12 --device cpu")
    for table in root.glob("*/sources.csv"):
        table.write_bytes(table.read_bytes().replace(bytes(root), ROOT.encode()))


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return None if Path(member.name).name in ("report.html", ".cache") else member


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[2], "x:xz") as archive:
        make(Path(sys.argv[1]).absolute(), Path(folder).resolve())
        for part in sorted(Path(folder).iterdir()):
            archive.add(part, part.name, filter=anonymous)
