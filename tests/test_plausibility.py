"""Damaged or implausible voxels are quarantined, and ordinary scans never are."""

import tarfile
from functools import cache
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import SimpleITK as sitk
from ctprep import jobs
from ctprep.engine.quality.reading import check_scan
from ctprep.storage.cases import SetAside
from ctprep.storage.errors import CaseError, Doubt
from ctprep.storage.grid import Grid
from ctprep.storage.volume import Spots, Volume
from helpers import AFFINE, PLAIN, SHARED, add_case, needs_shared, prepare, save, scan, stored, table

pytestmark = pytest.mark.usefixtures("inline")
IMAGE = scan()[0]
GRID = Grid.of(IMAGE.T.shape, np.diag([2.6, 1.2, 0.9])[::-1], [0, 0, 0])
ANY_SCAN = SetAside(CaseError("scan", "", ""), ())
REAL = {
    "chest": "dicom/cmb_crc_chest.tar.xz",
    "abdomen": "dicom/crlm_1004.tar.xz",
    "head": "dicom/ge_head_tilt_uneven.tar.xz",
    "small abdomen": "nifti/totalsegmentator/example_ct_sm.nii.gz",
    "one lung": "pairs/lung_followup/moving.mha",
}


@cache
def real(name):
    """Read by SimpleITK, with the scanner's padding, at about 3 mm."""
    path = SHARED / REAL[name]
    with TemporaryDirectory() as folder:
        if path.suffix == ".xz":
            with tarfile.open(path) as archive:
                archive.extractall(folder, filter="data")
            path = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(folder, recursive=True)
        image = sitk.ReadImage(path)
    steps = np.maximum(np.divide(3, image.GetSpacing()).astype(int), 1)
    image = image[:: int(steps[0]), :: int(steps[1]), :: int(steps[2])]
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return sitk.GetArrayFromImage(image).astype(np.float32), Grid.of(image.GetSize()[::-1], axes[:, ::-1], [0, 0, 0])


def check(array, grid=GRID, task=None, zero=0):
    spots = Spots("test", np.zeros((0, 3)), np.zeros(0), zero)
    grid = Grid.of(array.shape, grid.steps, grid.origin)
    return check_scan(Volume(np.array(array, np.float32, order="C"), grid, spots), ANY_SCAN, task)


def doubts(checked):
    return [note for note in checked.notes if isinstance(note, Doubt)]


def padded(array, value):
    y, x = (np.linspace(-1, 1, n) for n in array.shape[1:])
    return np.where(np.hypot(y[:, None], x) > 1, value, array)


def in_8_bits(array):
    return np.rint((array.clip(-160, 240) + 160) * 255 / 400)


NOT_HU = {
    **{f"times {factor}": lambda a, factor=factor: a * factor for factor in (2, 1.5, 0.5, 10, -1)},
    **{f"plus {shift}": lambda a, shift=shift: a + shift for shift in (300, 500, 1024, -300, -500, -1024)},
    "8 bits": in_8_bits,
    "signed 8 bits": lambda a: in_8_bits(a) - 128,
    "8 bits with an intercept": lambda a: in_8_bits(a) - 1024,
}


@pytest.mark.parametrize("change", NOT_HU)
@pytest.mark.parametrize("name", ["phantom", *(pytest.param(name, marks=needs_shared) for name in REAL)])
def test_values_that_cannot_be_hu_are_refused(name, change):
    array, grid = (IMAGE.T.astype(float), GRID) if name == "phantom" else real(name)
    for original in (array, padded(array, -2048)):
        with pytest.raises(CaseError, match=r"not HU|no tissue"):
            check(NOT_HU[change](original), grid)


def with_metal(array):
    y, x = (np.arange(n) - n // 2 for n in array.shape[1:])
    radius, streaked = np.hypot(y[:, None], x) + 1, array.copy()
    streaked[::3] += np.where(radius < 5, 20000, np.sin(17 * np.arctan2(y[:, None], x)) * 10000 / radius)
    return streaked


@needs_shared
@pytest.mark.parametrize(
    ("name", "region"),
    [("chest", "chest"), ("abdomen", "abdomen"), ("head", "head"), ("small abdomen", "abdomen"), ("one lung", "chest")],
)
def test_real_scans_and_their_variations_pass(name, region):
    (array, grid), rng = real(name), np.random.default_rng(0)
    noisy = array + (array > -1200) * rng.normal(0, 60, array.shape)
    variations = [array, noisy, with_metal(array), np.where(array > 60, array * 2.5, array), padded(array, -8192)]
    for variation in variations:
        checked = check(variation, grid)
        assert checked.region.startswith(region) and not doubts(checked)
    sagittal = Grid.of(array.shape[::-1], grid.steps[:, ::-1] * [1, 1, -1], grid.origin)
    assert check(array.T[:, :, ::-1], sagittal).region.startswith(region)
    for _ in range(100):
        size = rng.integers(np.minimum(15, array.shape), np.add(array.shape, 1))
        crop = array[tuple(map(slice, start := rng.integers(array.shape - size + 1), start + size))]
        if (crop > -300).mean() > 0.02 and crop.min() < -20:
            check(crop, grid)


@needs_shared
@pytest.mark.parametrize(
    ("name", "refused"), [("chest", ["abdomen"]), ("abdomen", ["lung"]), ("head", ["abdomen", "lung"])]
)
def test_another_part_of_the_body_than_the_tasks_is_refused(name, refused):
    for task in ("abdomen", "lung", "bone"):
        if task in refused:
            with pytest.raises(CaseError, match=f"it shows the {name}, and --task {task}"):
                check(*real(name), task)
        else:
            assert not doubts(check(*real(name), task))


@needs_shared
def test_a_scan_from_head_to_abdomen_suits_every_task():
    parts = [real(name)[0][:: -1 if real(name)[1].steps[2, 0] < 0 else 1] for name in ("abdomen", "chest", "head")]
    parts = [parts[0][:28].repeat(2, 0), parts[1], parts[2].repeat(2, 0)]
    centred = [
        np.pad(p, [(0, 0), *[((200 - n) // 2, (201 - n) // 2) for n in p.shape[1:]]], constant_values=-1000)
        for p in parts
    ]
    whole = np.concatenate(centred)
    for task in ("abdomen", "lung"):
        assert (
            check(whole, Grid.of(whole.shape, np.diag([2.5, 2.6, 2.6])[::-1], [0, 0, 0]), task).region
            == "head, chest, abdomen"
        )


@needs_shared
def test_the_region_is_shown_and_a_head_stays_out_of_an_abdomen_cohort(source, out):
    for name in ("head", "small abdomen"):
        array, grid = real(name)
        save(source / f"{name}.nii", array.T.astype(np.int16), np.diag([-1, -1, 1, 1]) @ grid.matrix[:, [2, 1, 0, 3]])
    forecast = jobs.inspect(source, task="abdomen", spacing="median", progress=False)
    head, abdomen = forecast.cases
    assert "it shows the head" in head["reason"] and abdomen["region"] == "abdomen"
    cohort = prepare(source, out, task="abdomen", spacing=6)
    assert [(row["state"], row["region"]) for row in table(out / "cases.csv")] == [
        ("quarantined", ""),
        ("complete_agent", "abdomen"),
    ]
    assert cohort.recipe["calibration"]["cases"] == 1
    assert forecast.spacing == prepare(source, out, task="abdomen", spacing="median", overwrite=True).recipe["spacing"]


@pytest.mark.parametrize(
    ("part", "value", "zero", "cause"),
    [
        (np.s_[7], 0, 0, "slice 8 of 16 is all zero"),
        (np.s_[8:], 0, 0, "slices 9 to 16 are all zero"),
        (np.s_[:, 15:], 0, 0, "one side of every slice"),
        (np.s_[..., :18], 0, 0, "one side of every slice"),
        (np.s_[7, 15:], 0, 0, "part of slice 8 of 16"),
        (np.s_[7], -1000, 0, "slice 8 of 16 is blank"),
        (np.s_[8:], -1024, -1024, "slices 9 to 16 are blank"),
        (np.s_[0], -1024, -1024, "slice 1 of 16 is blank"),
        (np.s_[15, 15:], -1024, -1024, "part of slice 16 of 16"),
    ],
)
def test_blank_slices_are_refused(part, value, zero, cause):
    array = IMAGE.T.copy()
    array[part] = value
    with pytest.raises(CaseError, match=cause):
        check(array, zero=zero)


def test_filling_at_an_end_is_only_a_doubt():
    resampled, lengthened = IMAGE.T.copy(), IMAGE.T.copy()
    resampled[-1], lengthened[12:] = 0, -1000
    assert doubts(check(resampled)) == ["slice 16 of 16 is all zero"]
    assert doubts(check(lengthened)) == ["slices 13 to 16 are blank (every voxel is -1000)"]
    assert not doubts(check(np.where(lengthened < -500, -1000, lengthened)))


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
@pytest.mark.parametrize("padding", [-1500, -2048, -3024, -8192])
def test_padding_gives_the_same_result_as_air(source, out, padding, dtype):
    for name, value in (("air", -1000), ("padded", padding)):
        save(source / f"{name}.nii", padded(IMAGE.T, value).T.astype(dtype))
    assert prepare(source, out, **PLAIN, interpolation="cubic").exit_code == 0
    np.testing.assert_array_equal(stored(out, "padded")[0], stored(out, "air")[0])


def test_a_body_that_fills_its_padded_field_is_hu():
    checked = check(padded(np.random.default_rng(0).normal(30, 40, (8, 40, 40)).round(), -8192))
    assert checked.volume.array.min() == -1000


def test_nothing_of_use_is_stored(source, out):
    air = np.random.default_rng(0).normal(-1000, 20, IMAGE.shape).astype(np.int16)
    save(source / "air.nii", air)
    save(source / "metres.nii", IMAGE, np.diag([0.002, 0.002, 0.003, 1]))
    save(source / "micro.nii", IMAGE.repeat(8, 0).repeat(8, 1), np.diag([0.05, 0.05, 0.05, 1]))
    save(source / "small.nii", IMAGE, np.diag([0.2, 0.2, 0.2, 1]))
    save(source / "soft.nii", np.minimum(IMAGE, 150))
    causes = ["no tissue", "probably in metres", "micro-CT", "would be only", "every voxel of the result"]
    for outcome, cause in zip(prepare(source, out, spacing=1.5, task="bone").outcomes, causes, strict=True):
        assert outcome.state == "quarantined" and cause in outcome.reason


def test_a_micro_ct_of_one_millimetre_is_not_taken_for_metres():
    assert not doubts(check(IMAGE.T, Grid.of(IMAGE.T.shape, np.eye(3) * 0.018, [0, 0, 0])))


def test_micro_ct_keeps_a_spacing_near_its_own(source, out):
    save(source / "mouse.nii", IMAGE, np.diag([0.09, 0.09, 0.09, 1]))
    cohort = prepare(source, out, crop=False)
    assert cohort.recipe["spacing"] == 0.09 and cohort["mouse"].image.shape == IMAGE.T.shape


def test_doubts_are_shown_apart_from_notes(source, out):
    add_case(source, "placeholder", affine=np.eye(4))
    add_case(source, "plain", padded(IMAGE.T, -3024).T, affine=AFFINE)
    summary = list(jobs.results.summary.summarise(prepare(source, out)))
    doubted, plain = table(out / "cases.csv")
    assert "looks like a placeholder" in doubted["review"]
    assert (plain["review"], plain["notes"]) == ("", "its padding of -3024 HU was made air")
    assert "1 to review" in summary[0] and "".join(summary).count("looks like") == 1
    assert summary[summary.index("For review:") + 1] == f"  placeholder: {doubted['review']}"
