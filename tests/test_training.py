"""The PyTorch datasets, and splits by patient."""

import os
import pickle
from hashlib import md5
from multiprocessing import get_context

import numpy as np
import pytest
from ctprep import jobs
from ctprep.engine.stored import decoded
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


@pytest.fixture
def chunks_read(monkeypatch):
    read, real = [], Shards._decode
    monkeypatch.setattr(Shards, "_decode", lambda *args: read.append(1) or real(*args))
    return read


def epoch(dataset):
    torch.manual_seed(3)
    return [{key: np.asarray(value) for key, value in sample.items()} for sample in dataset]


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


def test_foreground_is_oversampled_by_class_and_few_chunks_are_read(cohort, chunks_read):
    def shares(foreground):
        torch.manual_seed(1)
        patches = jobs.PatchDataset(cohort, size=12, foreground=foreground, per_case=100, memory_limit=0)
        return np.mean([[(sample["label"] == value).any() for value in (2, 5)] for sample in patches], axis=0)

    always, never = shares(1), shares(0)
    assert (always.sum(), always.min() > 0.38, never.max() < 0.1) == (1, True, True)
    assert len(chunks_read) < 400 * 4


def test_derived_maps_come_as_channels(cohort):
    sample = jobs.CaseDataset(cohort, derived=True)[0]
    np.testing.assert_array_equal(sample["distance"][0] < 0, sample["label"][0] == 2)
    assert (sample["distance"][1].any(), sample["instances"].max()) == (False, 1)
    assert jobs.PatchDataset(cohort, derived=True)[0]["distance"].shape == (2, 144, 144, 144)


def test_a_seed_gives_the_patches_of_the_first_release(cohort):
    corners = [sample["affine"][:3, 3] for sample in epoch(jobs.PatchDataset(cohort, size=(20, 30, 200), per_case=8))]
    assert md5(np.round(corners).astype(int).tobytes()).hexdigest()[:8] == "89e37629"


@pytest.mark.parametrize("options", [{}, {"rotate": 40, "scale": (0.6, 1.5)}, {"scale": (1.2, 1.5)}])
def test_kept_cases_give_the_same_patches_and_are_read_once(cohort, chunks_read, options):
    def dataset(limit):
        return jobs.PatchDataset(cohort, size=(20, 30, 90), per_case=3, derived=True, memory_limit=limit, **options)

    expected, kept, partly = epoch(dataset(0)), dataset(None), dataset("12MB")
    for sample in epoch(kept):
        sample["image"][:], sample["label"][:] = 7, 7
    for own, is_whole in ((kept, True), (pickle.loads(pickle.dumps(partly)), False)):
        epoch(own)
        chunks_read.clear()
        np.testing.assert_equal(epoch(own), expected)
        assert bool(chunks_read) != is_whole


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_what_a_worker_decodes_serves_all_and_has_no_file(cohort, chunks_read, start):
    dataset = jobs.PatchDataset(cohort, size=16, per_case=2)
    if start == "fork":
        assert len(list(torch.utils.data.DataLoader(dataset, num_workers=1))) == 4
    else:  # without the loader, whose worker would take seconds to import PyTorch
        arrays = [Shards(case.store.array_path(layer)) for case in dataset.cases for layer in (None, "segmentation")]
        worker = get_context(start).Process(target=list, args=(map(dataset._decoded.whole, arrays),))
        worker.start()
        worker.join()
    found, file = epoch(dataset), dataset._decoded._file
    assert not chunks_read and os.fstat(file).st_nlink == 0
    np.testing.assert_equal(found, epoch(jobs.PatchDataset(cohort, size=16, per_case=2, memory_limit=0)))
    del dataset
    with pytest.raises(OSError):
        os.fstat(file)


@pytest.mark.parametrize("lacking", ["memfd_create", "pwrite", "memory"])
def test_patches_come_from_the_store_when_memory_is_short(cohort, monkeypatch, chunks_read, lacking):
    expected, dataset = epoch(jobs.PatchDataset(cohort, size=16, per_case=2)), None
    if lacking == "memory":
        dataset, free = jobs.PatchDataset(cohort, size=16, per_case=2), decoded.psutil.virtual_memory()
        monkeypatch.setattr(decoded.psutil, "virtual_memory", lambda: free._replace(available=10**6))
    else:
        monkeypatch.setattr(decoded.os, lacking, lambda *_: os.close(-1))
    epoch(dataset := dataset or jobs.PatchDataset(cohort, size=16, per_case=2))
    chunks_read.clear()
    np.testing.assert_equal(epoch(dataset), expected)
    assert chunks_read


def test_turned_patches_equal_scipys_in_true_millimetres(inline, source, out):
    add_case(source, "a", *scan(shape=(60, 50, 16)))
    cohort = prepare(source, out, spacing="native", intensity="hu", distances=2)
    case, size, zooms = jobs.CaseDataset(cohort, derived=True)[0], (12, 40, 36), []
    steps = case["affine"].numpy()[:3, :3]
    assert np.ptp(cohort[0].spacing) > 1
    for rotate in (60, (25, 0, 0)):
        options = {"size": size, "per_case": 6, "derived": True, "rotate": rotate, "scale": (0.7, 1.4)}
        for sample in epoch(jobs.PatchDataset(cohort, **options)):
            motion = sample["affine"][:3, :3] @ np.linalg.inv(steps)
            zooms.append(zoom := 1 / np.cbrt(np.linalg.det(motion)))
            np.testing.assert_allclose(motion.T @ motion * zoom**2, np.eye(3), atol=1e-5)
            if rotate != 60:
                np.testing.assert_allclose(motion @ steps[:, 0] * zoom, steps[:, 0], atol=1e-5)
                assert np.cos(np.radians(25)) < (np.trace(motion * zoom) - 1) / 2 < 1 - 1e-6
            index = np.tensordot(
                np.linalg.solve(case["affine"], sample["affine"])[:3], [*np.indices(size), np.ones(size)], 1
            )
            inside = (abs(index.T - np.subtract(cohort[0].shape, 1) / 2) < np.divide(cohort[0].shape, 2)).all(-1).T

            def at(array, index=index):
                return ndimage.map_coordinates(np.float64(array[0]), index, order=1, mode="nearest")

            np.testing.assert_allclose(sample["image"][0], np.where(inside, at(case["image"]), -1000), atol=0.01)
            np.testing.assert_allclose(sample["distance"][0], at(case["distance"]), atol=0.001)
            shares = np.array([at(case["label"] == value) for value in range(4)])
            assert (sample["label"][0] != shares.argmax(0) * inside).mean() < 1e-4
    assert 0.7 < min(zooms) < 0.9 and 1.2 < max(zooms) < 1.4


def test_a_turned_patch_keeps_its_foreground_and_a_share_is_turned(cohort):
    options = {"size": 6, "foreground": 1, "per_case": 30, "rotate": 180, "scale": (0.5, 0.5), "augmented": 0.5}
    samples = epoch(jobs.PatchDataset(cohort, **options))
    assert all(sample["label"].any() for sample in samples)
    assert 20 < sum(abs(np.linalg.det(sample["affine"])) > 7 for sample in samples) < 40


@pytest.mark.parametrize(
    "option",
    [{"rotate": -5}, {"rotate": (-30, 30)}, {"scale": 1.2}, {"scale": (2, 1)}, {"augmented": 2}, {"device": "gpu"}]
    + [{"memory_limit": bad} for bad in ("lots", -1)],
)
def test_impossible_options_are_refused(cohort, option):
    with pytest.raises(jobs.UsageError):
        jobs.PatchDataset(cohort, **option)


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
