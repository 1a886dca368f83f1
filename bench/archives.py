"""Zipped DICOM studies, beside unzipping them on all cores and then preparing the folders."""

import shutil
import sys

from . import data
from .cohort import CTPREP
from .dicom import studies
from .measure import CORES, command, row

COUNT = 6


def zipped():
    """An archive for each study, as a PACS exports them."""
    folder = data.CACHE / f"zipped-{COUNT}"
    if not (folder / "done.txt").exists():
        for number in range(COUNT):
            shutil.make_archive(str(folder / str(number)), "zip", studies(COUNT) / str(number))
        (folder / "done.txt").touch()
    return folder


def run():
    source, options = zipped(), "--spacing native --intensity hu --no-crop --device cpu"
    unzip = 'unzip -q "$1"/%.zip -d "$2"/in/%' if shutil.which("unzip") else '"$3" -m zipfile -e "$1"/%.zip "$2"/in/%'
    each = f'mkdir -p "$2"/in; seq 0 {COUNT - 1} | xargs -P {CORES} -I % {unzip}'
    script = f'{each} && "$0" prepare "$2"/in "$2"/out {options}'
    peer = command(lambda out: ["sh", "-c", script, CTPREP, source, out, sys.executable], 2)
    ours = command(lambda out: [CTPREP, "prepare", source, out, *options.split()], 2)
    row(f"{COUNT} zipped DICOM studies", ours, {"unzip, then ctprep": peer}, 1)
