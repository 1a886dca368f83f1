"""The PyTorch datasets, and splits by patient."""

import numpy as np
import pytest
from ctprep import jobs
from ctprep.storage.zarr.shards import Shards
from dicoms import series, uid, write
from helpers import AFFINE, add_case, needs, prepare, save, scan, table
from scipy import ndimage

torch, monai = needs("torch"), needs("monai")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    image, labels = scan(shape=(160, 130, 50))
    labels[labels != 2] = 0
    labels[20:23, 60:63, 5:7] = 5
    for name in "ab":
        add_case(folder / "in", name, image, labels)
    add_case(folder / "in", "held_out", split="Ts")
    save(folder / "in/imagesTr/unlabelled.nii.gz", image)
    return prepare(folder / "in", folder / "out", spacing=1, intensity="hu", distances="2,9", instances=5)


def test_a_case_lies_where_monai_finds_its_source(cohort):
    dataset = jobs.CaseDataset(cohort.path)
    assert [(s["case"], "label" in s) for s in dataset] == [("a", True), ("b", True), ("unlabelled", False)]
    assert [s["case"] for s in jobs.CaseDataset(cohort, "test")] == ["held_out"]
    source = monai.transforms.LoadImage(ensure_channel_first=True)(cohort.path.parent / "in/imagesTr/a.nii.gz")
    matched = monai.transforms.ResampleToMatch()(source, dataset[0]["image"], padding_mode="border")
    np.testing.assert_allclose(dataset[0]["image"], matched, atol=0.1)


@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, monai.data.DataLoader])
def test_patches_lie_where_their_affines_say_in_several_workers(cohort, loader):
    torch.manual_seed(0)
    dataset, source = jobs.PatchDataset(cohort, size=(24, 32, 200), per_case=4), scan(shape=(160, 130, 50))[0]
    batches, corners = list(loader(dataset, batch_size=2, num_workers=2)), set()
    for batch in batches:
        assert batch["image"].shape == batch["label"].shape == (2, 1, 24, 32, 200)
        if loader is monai.data.DataLoader:
            np.testing.assert_array_equal(batch["image"].affine, batch["affine"])
        for image, affine in zip(np.asarray(batch["image"]), batch["affine"].numpy(), strict=True):
            expected = ndimage.affine_transform(
                source, np.linalg.solve(AFFINE, affine), 0, (24, 32, 200), float, 1, "nearest"
            )
            kept = image[0] != -1000
            assert 0.3 < kept.mean() < 0.8
            np.testing.assert_allclose(image[0][kept], expected[kept], atol=0.1)
            corners.add(affine.tobytes())
    assert (len(batches), len(corners)) == (4, 8)


def test_a_batch_of_narrow_and_wide_label_maps_keeps_every_value(inline, source, out):
    add_case(source, "a")
    add_case(source, "b", labels=scan()[1] * np.uint16(256))
    dataset = jobs.PatchDataset(prepare(source, out, spacing=2), size=32, per_case=1)
    (batch,) = torch.utils.data.DataLoader(dataset, batch_size=2, num_workers=1)
    assert [np.unique(own).tolist() for own in np.asarray(batch["label"])] == [[0, 1, 2, 3], [0, 256, 512, 768]]


def test_foreground_is_oversampled_by_class_and_few_chunks_are_read(cohort, monkeypatch):
    def shares(foreground):
        torch.manual_seed(1)
        patches = jobs.PatchDataset(cohort, size=12, foreground=foreground, per_case=100)
        return np.mean([[(sample["label"] == value).any() for value in (2, 5)] for sample in patches], axis=0)

    decoded, real = [], Shards._decode
    monkeypatch.setattr(Shards, "_decode", lambda *args: decoded.append(1) or real(*args))
    always, never = shares(1), shares(0)
    assert (always.sum(), always.min() > 0.38, never.max() < 0.1) == (1, True, True)
    assert len(decoded) < 400 * 4


def test_derived_maps_come_as_channels(cohort):
    sample = jobs.CaseDataset(cohort, derived=True)[0]
    np.testing.assert_array_equal(sample["distance"][0] < 0, sample["label"][0] == 2)
    assert (sample["distance"][1].any(), sample["instances"].max()) == (False, 1)
    assert jobs.PatchDataset(cohort, derived=True)[0]["distance"].shape == (2, 144, 144, 144)


def assert_together(sides, groups):
    for group in groups:
        assert sum(bool(group & {case.name for case in side}) for side in sides.values()) <= 1


def test_a_patients_studies_stay_together(inline, source, out):
    patients = ["MRNUMBER-771", "MRNUMBER-772", "mrnumber-771", "MRNUMBER-773", "MRNUMBER-772", "", "", "ANONYMOUS"]
    for n, patient in enumerate(patients):
        slices = series(offset=n)
        for d in slices:
            d.update({"StudyInstanceUID": uid(n), "SeriesInstanceUID": uid(100 + n), "PatientID": patient})
        write(source / ("test" if n == 4 else "") / str(n), slices)
    cohort = prepare(source, out, spacing=3, intensity="hu")
    case_of = {row["file"].split("/")[-2]: row["case"] for row in table(out / "sources.csv") if row["case"]}
    groups = [{case_of["0"], case_of["2"]}, {case_of["1"], case_of["4"]}]
    assert len({case.patient for case in cohort}) == 6
    assert "several splits: 1" in cohort.notes[0]
    for seed in range(10):
        sides = jobs.open_cohort(out).split(0.4, seed)
        assert {case.name for case in sides["test"]} == groups[1]
        for fold in (sides, *cohort.folds(3, seed)):
            assert_together(fold, groups)
    assert sum(len(fold["val"]) for fold in cohort.folds(3)) == 6
    texts = [file for file in out.rglob("*") if file.suffix in (".csv", ".json")]
    assert [file for file in texts if b"MRNUMBER" in file.read_bytes().upper()] == [out / "sources.csv"]


def test_a_manifest_names_patients(inline, source, out):
    add_case(source, "c")
    rows = [f"{name},imagesTr/c.nii.gz,{patient}" for name, patient in zip("abcd", ["Doe", "", "doe", ""], strict=True)]
    (source / "list.csv").write_text("\n".join(["case,image,Patient ID", *rows]))
    assert [case.patient for case in prepare(source / "list.csv", out)] == list("abad")
    assert "doe" not in (out / "cases.csv").read_text().casefold()
