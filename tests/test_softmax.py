"""`restore` takes what MONAI and nnU-Net save: their file names, and softmax maps."""

import json

import nibabel as nib
import numpy as np
import pytest
from ctprep import jobs
from helpers import AFFINE, add_case, needs, prepare, save, scan
from scipy import ndimage, special
from scipy.spatial.transform import Rotation


@pytest.fixture
def case(inline, source, out):
    affine = AFFINE.copy()
    affine[:3] = Rotation.from_euler("xyz", (9, -5, 14), degrees=True).as_matrix() @ affine[:3]
    add_case(source, "c.1", *scan(), affine)
    return prepare(source, out, spacing=2, intensity="hu")[0]


def ras(case):
    return np.diag([-1, -1, 1, 1]) @ case.affine


def softmax(case, count=4):
    """Smooth, with a last class that is likely only in one small place."""
    logits = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 30, (count, *case.shape)), (0, 1.5, 1.5, 1.5))
    logits[-1], logits[-1, 9:12, 9:11, 8:11] = -30, 8
    return special.softmax(logits, axis=0).astype(np.float32)


def restore(out, **options):
    return jobs.restore(out, out.parent / "predicted", out.parent / "back", progress=False, **options)


def assert_is_argmax(result, case, probabilities, values=range(9)):
    """Of SciPy's linear interpolation, wherever that has a clear winner."""
    back = nib.load(result.files[case.name])
    points = nib.affines.apply_affine(np.linalg.solve(ras(case), back.affine), np.indices(back.shape).T).T
    sampled = np.array([ndimage.map_coordinates(p, points, order=1, mode="nearest") for p in probabilities])
    inside = (np.abs(points.T - (np.array(case.shape) - 1) / 2) < np.array(case.shape) / 2).all(axis=-1).T
    expected = np.array(values)[sampled.argmax(0)] * inside
    is_clear = np.diff(np.sort(sampled, axis=0)[-2:], axis=0)[0] > 2e-3
    assert is_clear.mean() > 0.98 and values[len(probabilities) - 1] in expected
    np.testing.assert_array_equal(np.asarray(back.dataobj)[is_clear], expected[is_clear])


@pytest.mark.parametrize("form", ["nifti", "mirrored", "npz", "fortran", "float16"])
def test_probabilities_are_resampled_before_the_argmax(form, case, out, tmp_path):
    p, folder = softmax(case), tmp_path / "predicted"
    folder.mkdir()
    if form in ("nifti", "mirrored"):
        image = nib.Nifti1Image(np.moveaxis(p, 0, -1), ras(case))
        nib.save(nib.as_closest_canonical(image) if form == "mirrored" else image, folder / "c.1_softmax.nii.gz")
    else:
        array = {"npz": p, "fortran": np.asfortranarray(p), "float16": p.astype(np.float16)}[form]
        np.savez_compressed(folder / "c.1.npz", probabilities=array)
    assert_is_argmax(restore(out), case, p)


def test_nnunet_probabilities_are_used_unless_their_label_map_was_edited(case, out, tmp_path):
    p, folder, values = softmax(case), tmp_path / "predicted", [0, 1, 5, 7]
    labels = p.argmax(0).astype(np.uint8)
    save(folder / "c.1.nii.gz", labels.T, ras(case)[:, [2, 1, 0, 3]])
    np.savez_compressed(folder / "c.1.npz", probabilities=p)
    names = {"background": 0, "a": 1, "b": 2, "c": 3}
    (folder / "dataset.json").write_text(json.dumps({"labels": names, "ctprep_values": values}))
    assert_is_argmax(restore(out), case, p, values)
    assert json.loads((tmp_path / "back/dataset.json").read_text())["labels"]["7"] == "c"
    save(folder / "c.1.nii.gz", np.where(labels == 3, 0, labels).T, ras(case)[:, [2, 1, 0, 3]])
    result = restore(out)
    assert "not the argmax of c.1.npz" in result.notes[0]
    assert set(np.unique(nib.load(result.files["c.1"]).dataobj)) == {0, 1, 5}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (np.log1p, "sum to 1"),
        (special.logit, "sum to 1"),
        (np.sqrt, "sum to 1"),
        (lambda p: np.where(p > 0.999, np.nan, p), "sum to 1"),
        (lambda p: p[:, 1:], "does not tell where it lies"),
        (lambda p: p[0], "of the shape"),
        (lambda p: p.astype(object), "is object"),
        (None, "cannot be read"),
    ],
)
def test_what_is_no_softmax_is_refused(change, words, case, out, tmp_path):
    (path := tmp_path / "predicted/c.1.npz").parent.mkdir()
    np.savez(path, probabilities=(change or np.copy)(softmax(case)))
    path.write_bytes(path.read_bytes()[: None if change else 9000])
    assert words in restore(out).problems["c.1.npz"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("labels", {}),
        ("labels", {"output_postfix": "model 7", "output_dtype": np.uint8, "resample": True}),
        ("labels", {"output_postfix": "", "separate_folder": False, "output_ext": ".nii"}),
        ("softmax", {"separate_folder": False}),
    ],
)
def test_what_monai_saves_is_restored(kind, settings, case, out, tmp_path):
    monai, p = needs("monai"), softmax(case)
    turn = monai.transforms.Orientationd(["image", "label"], "RAS", labels=None)
    for batch in monai.data.DataLoader(jobs.CaseDataset(out, transform=turn)):
        (sample,) = monai.data.decollate_batch(batch)
        scores = sample["image"] * 0 + turn.ornt_transform(monai.data.MetaTensor(p, affine=sample["affine"]))
        saver = monai.transforms.SaveImage(tmp_path / "predicted", print_log=False, **settings)
        saver(sample["label"] if kind == "labels" else scores)
    result = restore(out)
    assert not result.problems
    if kind == "softmax":
        return assert_is_argmax(result, case, p)
    assert np.mean(np.asarray(nib.load(result.files["c.1"]).dataobj) == scan()[1]) > 0.98
