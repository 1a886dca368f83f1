"""Random histories of one output folder: run, add, remove, shrink, change options, fill the disk and kill.

Set CTPREP_HISTORIES for more of them.
"""

import errno
import os
import random
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine import results_folder
from ctprep.engine.records import CaseRecords
from ctprep.storage.zarr.store import Store
from helpers import add_case, prepare, scan

HISTORIES = int(os.environ.get("CTPREP_HISTORIES", 4))
STEPS = 25
SHAPE = (20, 18, 12)


class Killed(BaseException):
    pass


@contextmanager
def killed_after(changes):
    """From then on no thread can rename or delete anything, so that no clean-up runs."""
    calls = count()

    def mortal(real):
        def call(*args, **options):
            if next(calls) >= changes:
                raise Killed
            return real(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        patch.setattr(results_folder, "exchange", mortal(results_folder.exchange))
        yield


@contextmanager
def full_after(files, only_stores):
    """With `only_stores` the tables still fit."""
    calls, real = count(), Path.open

    def open_(path, mode="r", *args, **options):
        if "w" in mode and (".staging" in path.parts or not only_stores) and next(calls) >= files:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", open_)
        yield


class History:
    """Each scan has a density of its own, by which a stored image tells which scan it is of."""

    def __init__(self, seed, source, out):
        self.rng, self.source, self.out = random.Random(seed), source, out
        self.files, self.numbers, self.spacing = {}, count(), 3
        self.committed, self.listed, self.places = set(), {}, {}
        for _ in range(3):
            self.add()

    def add(self):
        """Two sites use the same few names."""
        free = sorted({(site, f"c{n}") for site in "AB" for n in range(20)} - set(self.files), key=lambda k: k[::-1])
        self.files[place := self.rng.choice(free[:4])] = [next(self.numbers), self.rng.choice(["Tr", "Tr", "Ts"]), ()]
        self.write(place)

    def write(self, place):
        number, split, _ = self.files[place]
        labels, rng = scan(shape=SHAPE)[1], np.random.default_rng(self.rng.getrandbits(32))
        image = np.where(labels > 0, 100 + 20 * number, scan(shape=SHAPE)[0].clip(None, 0) + rng.integers(-9, 0, SHAPE))
        self.files[place][2] = add_case(self.source / place[0], place[1], image.astype(np.int16), labels, split=split)

    def change(self):
        """This also brings back what was removed or has shrunk."""
        self.write(self.rng.choice(sorted(self.files)))

    def remove(self):
        if len(present := [paths for _, _, paths in self.files.values() if paths[0].exists()]) > 1:
            for path in self.rng.choice(present):
                path.unlink(missing_ok=True)

    def shrink(self):
        image, labels = self.rng.choice(list(self.files.values()))[2]
        if image.exists():
            labels.unlink(missing_ok=True) if self.rng.random() < 0.7 else image.write_bytes(image.read_bytes()[:900])

    def prepare(self, overwrite=False):
        return prepare(self.source, self.out, spacing=self.spacing, intensity="hu", crop=False, overwrite=overwrite)

    def run(self):
        overwrite, trouble = self.rng.random() < 0.15, self.rng.choice(["", "", "kill", "kill", "full"])
        if self.rng.random() < 0.2:
            overwrite, self.spacing = self.rng.random() < 0.6, 7 - self.spacing
        has_results = bool(list(self.out.glob("cases/*")))
        if is_other := has_results and jobs.open_cohort(self.out).options["spacing"] != self.spacing:
            results_folder.ResultsFolder(self.out).sweep()  # even a refused run clears up after a killed one
        before = self.snapshot()
        troubles = {
            "kill": killed_after(self.rng.randrange(90)),
            "full": full_after(self.rng.randrange(20), self.rng.random() < 0.5),
            "": pytest.MonkeyPatch.context(),
        }
        try:
            with troubles[trouble]:
                cohort = self.prepare(overwrite)
            assert overwrite or not is_other
            assert trouble or cohort.exit_code in (0, 3)
        except jobs.UsageError as error:
            assert (is_other, overwrite, "--spacing" in str(error), self.snapshot()) == (True, False, True, before)
            self.spacing = 7 - self.spacing
        except (Killed, OSError):
            assert trouble
        self.check(overwrite)

    def snapshot(self):
        return {path: path.read_bytes() for path in self.out.rglob("*") if path.is_file()}

    def check(self, overwrite):
        def seals(*folders):
            return {CaseRecords.read(Store(p))[1] for name in folders for p in self.out.glob(f"{name}/**/*.ome.zarr")}

        assert self.committed <= seals("cases", "retired", ".replaced")
        self.committed |= seals("cases")
        if not (self.out / "run.json").exists():
            return
        cohort, listed = jobs.open_cohort(self.out), {}
        for case in cohort:
            assert case.is_intact({}) and case.spacing == (cohort.options["spacing"],) * 3
            listed[round((case.image[:].max() - 100) / 20)] = case
        if overwrite:
            self.places = {}
        for number, _, (image, _) in self.files.values():
            if not overwrite and number in self.listed and image.exists():
                assert number in listed and (listed[number].labels is not None) >= self.listed[number]
        for number, case in listed.items():
            place = case.name, case.split, case in cohort.split(0.5)["val"]
            assert self.places.setdefault(number, place) == place
        self.listed = {number: case.labels is not None for number, case in listed.items()}


@pytest.mark.parametrize("seed", range(HISTORIES))
def test_no_committed_result_ever_vanishes(inline, source, out, seed, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if seed % 2:
        monkeypatch.setattr(results_folder, "exchange", lambda *_: False)
    history = History(seed, source, out)
    for _ in range(STEPS):
        history.rng.choice([history.add, history.change, history.change, history.remove, history.shrink])()
        history.run()
    for place in history.files:
        history.write(place)
    cohort = history.prepare(overwrite=True)
    history.check(overwrite=True)
    assert (cohort.exit_code, len(cohort), jobs.verify(out, progress=False)) == (0, len(history.files), {})
