"""Plant a fault in a reader, or change a file during a run, and see that no job stores the case."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from ctprep import jobs
from ctprep.jobs.kinds.prepare import PrepareJob
from ctprep.storage.cases import ImageFile
from ctprep.storage.dicom.series import Series
from ctprep.storage.formats import nifti, streams
from ctprep.storage.grid import Grid
from ctprep.storage.volume import Collector, Volume
from dicoms import series, write
from helpers import PLAIN, add_case, prepare, save, scan

pytestmark = pytest.mark.usefixtures("inline")


def on_voxels(change, content="image"):
    def faulty(real):
        def read(source, header, kind, *rest):
            array = real(source, header, kind, *rest)
            return np.ascontiguousarray(change(array)) if kind == content and array is not None else array

        return read

    def plant(monkeypatch):
        monkeypatch.setattr(streams, "read_voxels", faulty(streams.read_voxels))
        monkeypatch.setattr(nifti, "_inflate_at_once", faulty(nifti._inflate_at_once))

    return plant


def on_geometry(change):
    def plant(monkeypatch):
        real = streams.Header.__init__
        monkeypatch.setattr(streams.Header, "__init__", lambda self, grid, *rest: real(self, change(grid), *rest))

    return plant


def without_spots(monkeypatch):
    real = ImageFile.read
    monkeypatch.setattr(ImageFile, "read", lambda *args: Volume((read := real(*args)).array[::-1], read.grid))


FAULTS = {
    "mirror": on_voxels(lambda array: array[:, :, ::-1]),
    "slice order": on_voxels(lambda array: array[::-1]),
    "two slices swapped": on_voxels(lambda array: array[[0, 1, 3, 2, *range(4, len(array))]]),
    "slope": on_voxels(lambda array: array * np.float32(1.01)),
    "intercept": on_voxels(lambda array: array + 1),
    "mirrored mask": on_voxels(lambda array: array[:, :, ::-1], "labels"),
    "mirrored affine": on_geometry(lambda grid: Grid.of(grid.shape, grid.steps * [1, 1, -1], grid.origin)),
    "origin off by a tenth": on_geometry(lambda grid: Grid.of(grid.shape, grid.steps, grid.origin + 0.1)),
    "no second reading": without_spots,
}


def assert_caught(cohort):
    (outcome,) = cohort.outcomes
    assert outcome.state == "quarantined" and "verification failed" in outcome.reason, outcome


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("fault", FAULTS)
def test_prepare_catches_a_faulty_reader(source, out, tmp_path, monkeypatch, fault, ending):
    for path in add_case(tmp_path / "made", "c"):
        (source / path.parent.name).mkdir()
        sitk.WriteImage(sitk.ReadImage(path), source / path.parent.name / f"c{ending}", True)
    FAULTS[fault](monkeypatch)
    assert_caught(prepare(source, out, **PLAIN))


@pytest.mark.parametrize("fault", ["mirror", "slice order", "slope", "mirrored mask"])
def test_register_and_liver_catch_it_too(source, tmp_path, monkeypatch, fault):
    image, labels = scan()
    path, mask = save(source / "c/ct.nii", image), save(source / "c/liver.nii", np.uint8(labels > 0))
    FAULTS[fault](monkeypatch)
    assert_caught(jobs.register(path, path, tmp_path / "registered", labels=mask, progress=False))
    assert_caught(jobs.liver(source, tmp_path / "measured", progress=False))


@pytest.mark.parametrize("change", [lambda a: a[:, :, ::-1], lambda a: a[::-1], lambda a: a * np.float32(1.01)])
@pytest.mark.parametrize("pixel_mm", [0.15, 0.8])
def test_a_faulty_dicom_reader_is_caught(source, out, monkeypatch, change, pixel_mm):
    write(source, series(size=(60, 60), spacing=(pixel_mm, pixel_mm)))
    real = Series.read
    monkeypatch.setattr(Series, "read", lambda *args: replace(read := real(*args), array=change(read.array)))
    assert_caught(prepare(source, out, **PLAIN))


def test_a_slope_that_the_reader_drops_is_caught(source, out, monkeypatch):
    save(source / "c.nii", scan()[0], scl_slope=1.02, scl_inter=0)
    real = Collector.add
    monkeypatch.setattr(Collector, "add", lambda self, block, *_: real(self, block))
    assert_caught(prepare(source, out, **PLAIN))


def test_spots_are_right_across_blocks_and_byte_orders(tmp_path):
    image = np.random.default_rng(0).normal(0, 300, (90, 80, 70)).astype(">f8")
    volume = nifti.read_volume(save(tmp_path / "c.nii.gz", image), "c", "image", {})
    z, y, x = np.rint(volume.grid.index(volume.spots.world)).astype(int).T
    np.testing.assert_array_equal(volume.spots.values, image[x, y, z])
    assert len(set(z)) == 70


@pytest.mark.parametrize("which", [0, 1])
def test_a_file_that_changes_after_it_was_found_is_refused_until_the_next_run(source, out, monkeypatch, which):
    path, real = add_case(source, "c")[which], PrepareJob.survey
    with monkeypatch.context() as patch:
        patch.setattr(PrepareJob, "survey", lambda *args: (save(path, scan(1)[which][::-1]), real(*args))[1])
        (outcome,) = prepare(source, out, **PLAIN).outcomes
    assert (outcome.state, outcome.run["category"]) == ("quarantined", "changed_input")
    assert prepare(source, out, **PLAIN).exit_code == 0
