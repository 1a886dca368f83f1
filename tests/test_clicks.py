"""Clicks, on drawn lesions whose voxels are known and on the real tumours."""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from ctprep.engine.segmenting.clicks import Click, segment_clicks
from ctprep.engine.segmenting.sam2 import Sam2
from ctprep.storage.errors import UsageError
from ctprep.storage.grid import placed, shape_of, whole, widened
from helpers import SHARED, needs, needs_shared
from scipy import ndimage

ROOT = Path(__file__).resolve().parents[1]
SPACING = (2.5, 1.0, 1.0)
SHAPE = (32, 96, 112)


def ellipsoid(centre, radii_mm, shape=SHAPE, spacing=SPACING):
    axes = zip(np.ogrid[whole(shape)], centre, spacing, np.broadcast_to(radii_mm, 3), strict=True)
    return sum(((index - middle) * step / radius) ** 2 for index, middle, step, radius in axes) <= 1


def liver(lesion, contrast=-45):
    noise = np.random.default_rng(0).normal(0, 12, lesion.shape)
    return (100 + ndimage.gaussian_filter(contrast * lesion.astype(float), (0.3, 0.8, 0.8)) + noise).astype(np.int16)


def clicked(image, inside, outside=(), spacing=SPACING, segment=segment_clicks):
    """The whole image's mask, after checking what every result promises."""
    clicks = [Click(voxel, True) for voxel in inside] + [Click(voxel, False) for voxel in outside]
    box, part = segment(image, spacing, clicks)
    assert part.dtype == bool and part.shape == shape_of(box)
    assert all(0 <= side.start < side.stop <= size for side, size in zip(box, image.shape, strict=True))
    mask = placed(part, box, whole(image.shape))
    assert [mask[click.voxel] for click in clicks] == [click.positive for click in clicks]
    return mask


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


@pytest.mark.parametrize(
    ("radii", "contrast", "spacing"),
    [
        ((7, 6, 8), -45, SPACING),
        ((15, 22, 12), 40, SPACING),
        ((30, 33, 40), -20, SPACING),
        ((14, 12, 16), -45, (7.5, 0.7, 0.7)),
    ],
    ids=["small", "bright", "large and faint", "thick slices"],
)
def test_one_click_off_centre_finds_a_lesion_in_all_its_slices(radii, contrast, spacing):
    lesion = ellipsoid((16, 48, 56), radii, spacing=spacing)
    mask = clicked(liver(lesion, contrast), [(16, 48 + radii[1] // 3, 56 - radii[2] // 4)], spacing=spacing)
    assert dice(mask, lesion) > 0.85


def test_a_lesion_may_be_cut_by_the_images_edges():
    lesion = ellipsoid((1, 5, 106), 15)
    assert dice(clicked(liver(lesion), [(2, 7, 104)]), lesion) > 0.85


def test_positive_clicks_bring_in_what_surrounds_a_dead_core():
    lesion, core = ellipsoid((16, 48, 56), 26), ellipsoid((16, 48, 56), 11)
    image = liver(lesion, -25) - 70 * core
    assert dice(clicked(image, [(16, 48, 56)]), core) > 0.8
    assert dice(clicked(image, [(16, 48, 56), (16, 48, 75), (16, 30, 50)]), lesion) > 0.85


def test_a_negative_click_takes_away_most_of_a_neighbour():
    lesion, neighbour = ellipsoid((16, 48, 48), 13), ellipsoid((16, 48, 64), 11)
    image, extra = liver(lesion | neighbour), neighbour & ~lesion
    before, after = (clicked(image, [(16, 48, 52)], outside) for outside in ([], [(16, 48, 66)]))
    assert after[extra].mean() < before[extra].mean() / 2 and after[lesion].mean() > 0.8


@pytest.mark.parametrize("columns", [(30, 62), (20, 80), (20, 55, 100), (15, 185)], ids=str)
def test_clicks_in_separate_lesions_do_not_join_them(columns):
    lesions = np.any([ellipsoid((12, 30, x), 9, (24, 60, 200)) for x in columns], axis=0)
    mask = clicked(liver(lesions), [(12, 30, x) for x in columns])
    assert dice(mask, lesions) > 0.85 and ndimage.label(mask)[1] == len(columns)


def test_only_a_small_lesions_neighbourhood_is_read():
    near, start, reads = liver(ellipsoid((16, 48, 56), 9)), np.array([400, 2000, 3000]), []

    class Huge:
        shape = (1000, 5000, 5000)

        def __getitem__(self, box):
            reads.append(shape_of(box))
            return placed(near - 100, tuple(map(slice, start, start + SHAPE)), box) + 100

    box, mask = segment_clicks(Huge(), SPACING, [Click((416, 2048, 3056), True)])
    assert dice(placed(mask, box, tuple(map(slice, start, start + SHAPE))), ellipsoid((16, 48, 56), 9)) > 0.85
    assert len(reads) == 1 and (np.multiply(reads[0], SPACING) < 110).all()


def test_the_result_depends_on_the_clicks_alone_and_the_later_of_two_counts():
    image = liver(ellipsoid((16, 48, 56), 14)).astype(np.float32)
    before, clicks = image.copy(), [Click((16, 48, 56), True), Click((16, 48, 66), False)]
    box, mask = segment_clicks(image, SPACING, clicks)
    again = segment_clicks(image, SPACING, [clicks[0], Click((16, 48, 66), True), clicks[1]])
    assert box == again[0] and np.array_equal(mask, again[1]) and np.array_equal(image, before)


def test_no_positive_click_gives_no_voxels():
    image = np.zeros((4, 5, 6))
    assert not clicked(image, []).any() and not clicked(image, [], [(1, 2, 3)]).any()


@pytest.mark.parametrize("voxel", [(-1, 0, 0), (0, 5, 0)])
def test_a_click_beside_the_image_is_refused(voxel):
    with pytest.raises(UsageError, match="not in the image"):
        segment_clicks(np.zeros((4, 5, 6)), SPACING, [Click(voxel, False)])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 40, 40), (30, 2, 1), (12, 30, 30)], ids=str)
@pytest.mark.parametrize("spacing", [(0.1, 0.1, 0.1), (10, 0.5, 0.5), (40, 9, 9)], ids=str)
def test_any_clicks_are_obeyed_on_flat_and_broken_images(shape, spacing):
    rng = np.random.default_rng([*shape, int(spacing[0])])
    voxels = list(dict.fromkeys(map(tuple, rng.integers(shape, size=(7, 3)).tolist())))
    broken = rng.choice([np.nan, np.inf, -3024, 0, 60], shape)
    mask = clicked(broken if spacing[0] == 10 else np.zeros(shape), voxels[::3], voxels[1::3], spacing)
    pieces, count = ndimage.label(mask, np.ones((3, 3, 3)))
    assert {pieces[voxel] for voxel in voxels[::3]} == set(range(1, count + 1))


def deepest(mask, spacing):
    box = ndimage.find_objects(mask.view(np.uint8))[0]
    depth = ndimage.distance_transform_edt(np.pad(mask[box], 1), spacing)
    return tuple(
        int(n + side.start - 1) for n, side in zip(np.unravel_index(depth.argmax(), depth.shape), box, strict=True)
    )


@needs_shared
def test_five_clicks_reach_a_median_dice_of_80_percent_on_the_real_tumours():
    livers = [(f"msd_liver_small/imagesTr/liver_{n}", f"msd_liver_small/labelsTr/liver_{n}", 2) for n in (31, 45)]
    scores = []
    for *names, value in [*livers, ("sts_002/image", "sts_002/mask", 1)]:
        files = [nib.load(SHARED / "nifti" / f"{name}.nii.gz") for name in names]
        image, labels = (np.ascontiguousarray(np.asarray(file.dataobj).T) for file in files)
        spacing, (lesions, count) = (
            files[0].header.get_zooms()[::-1],
            ndimage.label(labels == value, np.ones((3, 3, 3))),
        )
        near = widened(ndimage.find_objects(np.sign(lesions))[0], 30, image.shape)
        image, lesions = image[near], lesions[near]
        for lesion in (lesions == number for number in range(1, count + 1)):
            mask, inside, outside = np.zeros_like(lesion), [], []
            while len(inside + outside) < 5 and dice(mask, lesion) < 0.8:
                missed, extra = lesion & ~mask, mask & ~lesion
                clicks, error = (inside, missed) if missed.sum() >= extra.sum() else (outside, extra)
                clicks.append(deepest(error, spacing))
                mask = clicked(image, inside, outside, spacing)
            scores.append(dice(mask, lesion))
    assert len(scores) == 10 and np.median(scores) >= 0.8


def test_sam2_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match="'sam2' extra"):
        Sam2("facebook/sam2.1-hiera-tiny")


@pytest.fixture
def transformers(monkeypatch):
    """It imports a package called `kernels`, which our folder hides if the project's root is on the path."""
    monkeypatch.setattr(sys, "path", [path for path in sys.path if Path(path).resolve() != ROOT])
    needs("transformers")


def test_sam2_says_what_a_folder_of_weights_holds(transformers, tmp_path):
    with pytest.raises(UsageError, match=r"model\.safetensors"):
        Sam2(tmp_path)


def test_sam2_carries_a_click_into_the_next_slices(transformers):
    sam2, shape = Sam2("facebook/sam2.1-hiera-tiny"), (3, 64, 96)
    lesion, other = ellipsoid((1, 24, 66), (8, 10, 14), shape), ellipsoid((1, 44, 20), 9, shape)
    image = liver(lesion | other, -70)
    mask = clicked(image, [(1, 24, 66)], [(2, 44, 20)], segment=sam2)
    assert min(map(dice, mask, lesion)) > 0.8
    assert not clicked(image, [], segment=sam2).any()
