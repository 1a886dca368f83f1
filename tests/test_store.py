"""The stored form, resuming, and exporting."""

import json
import os
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import zarr
from ctprep import jobs
from ctprep.storage.output_folder import claim
from ctprep.storage.zarr import shards
from helpers import PLAIN, add_case, assert_true_to, prepare, save, scan, stored, table
from ome_zarr_models.v05 import Image, ImageLabel
from references import noise

pytestmark = pytest.mark.usefixtures("inline")


def recomputed(cohort):
    return [outcome.case for outcome in cohort.outcomes if not outcome.resumed]


@pytest.mark.parametrize("dtype", ["float32", "int16", "uint8", "uint16"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (33, 65, 130), (161, 70, 5)])
def test_zarr_python_reads_our_shards(tmp_path, monkeypatch, shape, dtype):
    monkeypatch.setattr(shards, "SHARD_VOXELS", 45_000)
    array = noise(shape, dtype=dtype)[::-1]
    array[:, 30:] = 0
    shards.write_shards(tmp_path, shards.declare_array(tmp_path, shape, dtype), array, threads=2)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[:], array, strict=True)
    np.testing.assert_array_equal(shards.read_array(tmp_path, {}), array, strict=True)
    for corners in np.random.default_rng(0).integers(shape, size=(20, 2, 3)):
        box = tuple(map(slice, corners.min(axis=0).tolist(), (corners.max(axis=0) + 1).tolist()))
        np.testing.assert_array_equal(shards.Shards(tmp_path)[box], array[box], strict=True)


def test_the_store_is_valid_ome_zarr_with_linked_records(source, out):
    add_case(source, "c")
    (source / "dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "liver", "2": "a", "3": "b"}}))
    case = prepare(source, out)["c"]
    group = zarr.open_group(case.path, mode="r")
    assert Image.from_zarr(group).labels.attributes.ome.labels == ["segmentation"]
    assert ImageLabel.from_zarr(group["labels/segmentation"])
    assert group["0"].shards
    assert group.attrs["ctprep"]["format_version"] == 2
    assert case.classes == {1: "liver", 2: "a", 3: "b"}
    assert list(case.records) == ["profile", "decision", "execution", "verification", "run"]
    stages = ["inspect", "policy", "guard", "load", "resolve", "execute", "verify", "preview", "complete_agent"]
    assert case.records["run"]["run"]["transitions"] == stages
    assert sum(path.is_file() for path in case.path.rglob("*")) <= 12
    records = case.path / "records" / "zarr.json"
    records.write_text(records.read_text().replace('"linear"', '"cubic"'))
    with pytest.raises(ValueError, match="decision record has been changed"):
        _ = case.records


def test_a_rerun_recomputes_exactly_what_changed(source, out):
    paths = {name: add_case(source, name) for name in "abcde"}
    assert recomputed(prepare(source, out, **PLAIN)) == list("abcde")
    assert recomputed(prepare(source, out, **PLAIN)) == []
    before = paths["a"][0].stat()
    save(paths["a"][0], scan(7)[0])
    os.utime(paths["a"][0], ns=(before.st_atime_ns, before.st_mtime_ns))
    paths["b"][0].touch()
    save(paths["c"][1], scan()[1] // 2)
    (out / "cases/d.ome.zarr/0/c/0/0/0").write_bytes(b"damaged")
    assert recomputed(prepare(source, out, **PLAIN)) == ["a", "c", "d"]
    assert_true_to(out, "a", scan(7)[0])
    assert_true_to(out, "d", scan()[0])
    assert stored(out, "c")[1].max() == 1
    assert recomputed(prepare(source, out, **PLAIN | {"spacing": 2}, overwrite=True)) == list("abcde")


def test_only_overwriting_calibrates_again(source, out):
    add_case(source, "a")
    prepare(source, out)
    add_case(source, "t", seed=2, split="Ts")
    assert recomputed(prepare(source, out, overwrite=True)) == ["t"]
    add_case(source, "b", seed=1)
    assert recomputed(prepare(source, out)) == ["b"]
    assert recomputed(prepare(source, out, overwrite=True)) == ["a", "b", "t"]


def test_results_whose_input_is_gone_are_set_aside_and_overwriting_withdraws_bad_ones(source, out):
    paths = {name: add_case(source, name) for name in "abc"}
    prepare(source, out, **PLAIN)
    paths["a"][0].write_bytes(b"")
    for path in paths["b"]:
        path.unlink()
    prepare(source, out, **PLAIN)
    assert os.listdir(out / "retired") == ["b.ome.zarr"]
    prepare(source, out, **PLAIN, overwrite=True)
    assert os.listdir(out / "cases") == ["c.ome.zarr"]
    assert (out / "retired/a.ome.zarr").exists()


def test_an_io_failure_leaves_nothing_and_is_retried(source, out, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    add_case(source, "c")
    with monkeypatch.context() as patch:
        patch.setattr("ctprep.storage.zarr.store.Store.declare_layer", full)
        assert prepare(source, out, **PLAIN).exit_code == 1
    assert table(out / "cases.csv")[0]["state"] == "failed_system"
    assert not list(out.rglob("zarr.json"))
    assert prepare(source, out, **PLAIN).exit_code == 0


def test_other_peoples_folders_are_left_alone(source, out):
    add_case(source, "c")
    before = {path: path.read_bytes() for path in source.rglob("*") if path.is_file()}
    prepare(source, out)
    for target in (source, source / "imagesTr", source / "imagesTr" / "c.nii.gz"):
        with pytest.raises(jobs.UsageError, match="not made by ctprep"):
            prepare(source, target)
        with pytest.raises(jobs.UsageError, match="not made by ctprep"):
            jobs.export(out, target)
    with pytest.raises(jobs.UsageError, match="holds the output of 'prepare'"):
        jobs.export(out, out)
    with claim(out, "prepare"), pytest.raises(jobs.UsageError, match="Another run"):
        prepare(source, out)
    assert {path: path.read_bytes() for path in source.rglob("*") if path.is_file()} == before


def test_output_inside_the_input_is_not_input(source):
    add_case(source, "c")
    prepare(source, source / "out")
    jobs.export(source / "out", source / "export", progress=False)
    assert len(prepare(source, source / "out").outcomes) == 1


def test_a_newer_format_is_refused(source, out):
    add_case(source, "c")
    prepare(source, out)
    (out / "run.json").write_text(json.dumps({"format_version": 99}))
    for attempt in (lambda: jobs.open_cohort(out), lambda: prepare(source, out)):
        with pytest.raises(jobs.UsageError, match="newer ctprep"):
            attempt()


def test_export(source, out, tmp_path):
    for name in "abc":
        add_case(source, name)
    prepare(source, out, **PLAIN)
    assert jobs.export(out, tmp_path / "x", progress=False) == {}
    image, labels, affine = stored(out, "a")
    for folder, expected in (("images", image), ("labels", labels)):
        exported = sitk.ReadImage(tmp_path / "x" / folder / "a.nii.gz")
        np.testing.assert_array_equal(sitk.GetArrayFromImage(exported), expected, strict=True)
        np.testing.assert_allclose(exported.TransformIndexToPhysicalPoint((1, 2, 3)), (affine @ [3, 2, 1, 1])[:3], 1e-6)
    assert nib.aff2axcodes(nib.load(tmp_path / "x/images/a.nii.gz").affine) == tuple("LPS")
    zarr.open_array(out / "cases/b.ome.zarr/0")[0, 0, 0] = 5
    shutil.rmtree(out / "cases/c.ome.zarr/0/c")
    assert list(jobs.export(out, tmp_path / "x", progress=False)) == ["b", "c"]
    assert os.listdir(tmp_path / "x/images") == ["a.nii.gz"]
