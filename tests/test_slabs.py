"""A spilled case, worked through in slabs, equals the same case in memory."""

import json

import nibabel as nib
import numpy as np
import pytest
import zarr
from ctprep.engine.prepare import derive, verify_derived
from ctprep.engine.prepare.kind import Prepare
from ctprep.engine.volumes import resampling
from ctprep.jobs import UsageError
from ctprep.kernels.masks.bits import Bits
from ctprep.kernels.masks.components import Components
from ctprep.kernels.masks.stitching import Piece, stitch
from ctprep.storage.zarr import shards, spill
from helpers import AFFINE, add_case, contents, peak_of, prepare, save, scan
from scipy import ndimage
from scipy.spatial.transform import Rotation

SHAPE = (50, 44, 60)


def shrink(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_VOXELS", 100_000)
    monkeypatch.setattr(spill, "SLAB_VOXELS", 7_000)
    monkeypatch.setattr(spill, "_MAPPED_BYTES", 20_000)
    monkeypatch.setattr(derive, "SLAB_VOXELS", 50_000)
    monkeypatch.setattr(verify_derived, "_SAMPLES", 3)
    monkeypatch.setattr(resampling, "PIECE_BYTES", 600_000)


def force_spill(monkeypatch):
    monkeypatch.setattr(Prepare, "peak", lambda *_: (4 * 10**8, True))


def awkward_cohort(source):
    rng, (image, labels) = np.random.default_rng(0), scan(shape=SHAPE)
    image[rng.random(SHAPE) < 0.02] = 300
    labels[rng.random(SHAPE) < 0.002] = 2
    labels[25, 21, 50] = 7
    add_case(source, "plain", image, labels)
    add_case(source, "wide", np.where(np.arange(60) > 40, image + 0.25, image), labels * np.uint16(100))
    for name, angles in {"tilted": (20, 0, 0), "oblique": (35, 50, 10), "sagittal": (0, 90, 180)}.items():
        affine = AFFINE.copy()
        affine[:3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() @ AFFINE[:3]
        add_case(source, name, image, labels, affine)
    save(source / "parts/ct.nii.gz", image)
    mask = nib.Nifti1Image((labels > 0).astype(np.uint8), AFFINE)
    nib.save(mask.as_reoriented([[2, -1], [0, 1], [1, -1]]), source / "parts/all_turned.nii.gz")
    nib.save(nib.Nifti1Image((labels == 3).astype(np.uint8), AFFINE).slicer[5:45, 3:, 9:50], source / "parts/b.nii.gz")
    coarse = AFFINE @ [[2, 0, 0, 0.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]]
    save(source / "parts/coarse.nii.gz", (labels[::2, ::2, ::2] == 1).astype(np.uint8), coarse)


@pytest.mark.parametrize(
    "options",
    [
        {"spacing": 1.1, "distances": "1,2", "instances": [2]},
        {"spacing": 3.7, "interpolation": "cubic", "task": "lung"},
        {"spacing": "native", "intensity": "hu"},
    ],
)
def test_slabs_give_the_same_bytes(inline, monkeypatch, source, tmp_path, options):
    awkward_cohort(source)
    usual = prepare(source, tmp_path / "usual", **options)
    shrink(monkeypatch)
    held = prepare(source, tmp_path / "held", **options)
    force_spill(monkeypatch)
    spilled = prepare(source, tmp_path / "spilled", **options)
    assert [(o.state, o.reason) for o in spilled.outcomes] == [("complete_agent", "")] * 6
    assert all(case.records["execution"]["in_slabs"] for case in spilled)
    assert contents(spilled.path) == contents(held.path)
    assert spilled.recipe == usual.recipe
    for case in spilled:
        np.testing.assert_allclose(case.image[:], usual[case.name].image[:], atol=2e-3)
        assert np.mean(case.labels[:] != usual[case.name].labels[:]) < 1e-4
    assert not (spilled.path / ".staging").exists()


def test_a_spilled_body_calibrates_and_crops_alike(inline, monkeypatch, source, tmp_path):
    image = scan(shape=SHAPE)[0]
    image[np.random.default_rng(1).random(SHAPE) < 0.5] = -900
    save(source / "speckled.nii", np.pad(image, 9, constant_values=-1000))
    held = prepare(source, tmp_path / "held")
    monkeypatch.setattr(spill, "SLAB_VOXELS", 13_000)
    force_spill(monkeypatch)
    spilled = prepare(source, tmp_path / "spilled")
    assert (spilled.recipe["calibration"]["foreground"], spilled.recipe) == ("body", held.recipe)
    assert contents(spilled.path) == contents(held.path)


@pytest.mark.parametrize("connectivity", [6, 18, 26])
@pytest.mark.parametrize(("step", "margin"), [(1, 1), (2, 4), (7, 1), (22, 2)])
def test_stitched_components_are_scipys(connectivity, step, margin):
    mask = np.random.default_rng(step).random((23, 9, 70)) < {6: 0.3, 18: 0.14, 26: 0.1}[connectivity]
    expected, count = ndimage.label(mask, ndimage.generate_binary_structure(3, [6, 18, 26].index(connectivity) + 1))
    tops = range(0, 23, step)
    boxes = [slice(max(top - margin, 0), top + step + margin) for top in tops]
    parts = [Components.of(Bits.of(mask[box]), connectivity) for box in boxes]
    numbers, regions = stitch(
        [Piece.of(p, slice(t, min(t + step, 23)), margin, 23) for p, t in zip(parts, tops, strict=True)]
    )
    for box, part, own in zip(boxes, parts, numbers, strict=True):
        np.testing.assert_array_equal(own[part.labels()], expected[box])
    np.testing.assert_array_equal(regions.sizes[1:], np.bincount(expected.ravel())[1:])
    assert [regions.box(n + 1) for n in range(count)] == ndimage.find_objects(expected)


@pytest.mark.parametrize("spilled", [False, True])
def test_distances_and_instances_are_scipys(inline, monkeypatch, source, out, spilled):
    image, labels = scan(shape=SHAPE)
    labels[np.random.default_rng(0).random(SHAPE) < 0.01] = 2
    add_case(source, "c", image, labels)
    add_case(source, "lacking", image, labels * (labels != 2))
    (source / "dataset.json").write_text(json.dumps({"labels": {"1": "liver", "2": "Tumor", "3": "cyst"}}))
    if spilled:
        shrink(monkeypatch)
        monkeypatch.setattr(shards, "SHARD_VOXELS", 20_000)
        force_spill(monkeypatch)
    cohort = prepare(source, out, spacing="native", distances="liver, TUMOR", instances="tumor")
    case = cohort["c"]
    for name in ("liver", "Tumor"):
        mask = case.mask(name)
        outside, inside = (ndimage.distance_transform_edt(side, case.spacing) for side in (~mask, mask))
        np.testing.assert_allclose(case.distance(name)[:], outside - inside, atol=1e-3)
    np.testing.assert_array_equal(case.instances(2)[:], ndimage.label(case.mask(2), np.ones((3, 3, 3)))[0])
    assert "distance_1" in zarr.open_group(case.path, mode="r")["derived"]
    with pytest.raises(KeyError, match="no class 'Tumor'"):
        cohort["lacking"].distance("Tumor")
    with pytest.raises(UsageError, match="'spleen' is not a class"):
        prepare(source, out, distances="spleen", overwrite=True)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("across_planes", lambda real: lambda squares, step: real(squares, step * 1.1)),
        ("across_planes", lambda real: lambda squares, step: np.sqrt(squares)),
        ("stitch", lambda real: lambda found: ([n.clip(0, 2) for n in real(found)[0]], real(found)[1])),
        ("CONNECTIVITY", lambda real: 6),
    ],
)
def test_a_wrong_derived_map_is_caught(monkeypatch, source, out, name, fault):
    image, labels = scan(shape=SHAPE)
    labels[np.random.default_rng(0).random(SHAPE) < 0.01] = 2
    add_case(source, "c", image, labels)
    monkeypatch.setattr(derive, name, fault(getattr(derive, name)))
    (outcome,) = prepare(source, out, spacing="native", distances=1, instances=2).outcomes
    assert (outcome.state, outcome.run["category"]) == ("quarantined", "verification")


def test_a_volume_over_the_limit_is_shared_out_within_the_prediction(source, tmp_path):
    image, labels = (np.tile(array, (1, 1, 10)) for array in scan(shape=(512, 512, 30)))
    save(source / "imagesTr/tall.nii", image)
    save(source / "labelsTr/tall.nii", labels)
    options = ("--spacing", 1.5, "--task", "abdomen", "--device", "cpu", "--workers", 2)
    for name, limit in (("held", "4GB"), ("spilled", "700MB")):
        peak = peak_of("prepare", source, tmp_path / name, *options, "--memory-limit", limit)
        group = zarr.open_group(tmp_path / name / "cases/tall.ome.zarr/records", mode="r")
        execution = group.attrs["execution"]["payload"]
        assert execution["in_slabs"] == (name == "spilled")
        assert peak < execution["predicted_bytes"]["host"]
    assert contents(tmp_path / "held") == contents(tmp_path / "spilled")
