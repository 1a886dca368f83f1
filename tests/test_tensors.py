"""Kernels on tensors, channels and 2-D images, and the MONAI transforms beside MONAI's own."""

import pickle

import numpy as np
import pytest
from ctprep import jobs, kernels
from ctprep.kernels.tensors import for_any_array
from helpers import needs
from scipy import ndimage
from scipy.spatial.transform import Rotation

RNG = np.random.default_rng(0)
LABELS = np.digitize(ndimage.gaussian_filter(RNG.normal(size=(2, 21, 18, 13)), 1), [0.1, 0.25]).astype(np.uint8)
IMAGE = RNG.normal(0, 500, LABELS.shape).astype(np.float32)
AFFINE = np.eye(4)
AFFINE[:3] = np.c_[Rotation.from_euler("xz", [20, 100], degrees=True).as_matrix() * (-0.83, 1.07, 2.53), (9, -30, 4)]
SHIFTED = kernels.Sampling((5, 6, 7), np.c_[np.eye(3)[::-1] * 1.5, (1, 2, 0.5)])
CALLS = {
    **dict.fromkeys(["distance_transform", "signed_distance"], (LABELS, (2, 1, 0.5))),
    **dict.fromkeys(["ball_dilation", "ball_erosion", "ball_closing"], (LABELS, 1.5)),
    **dict.fromkeys(["connected_components", "skeletonize"], (LABELS,)),
    **dict.fromkeys(["body_mask", "histogram"], (IMAGE,)),
    "map_intensity": (IMAGE, [(0, 0), (100, 1)]),
    "resample": (IMAGE, (7, 30, 13)),
    "resample_labels": (LABELS, (7, 30, 13)),
    "sample_image": (IMAGE, SHIFTED),
    "sample_labels": (LABELS, SHIFTED),
}


@pytest.fixture
def monai():
    return needs("monai")


def meta(array, affine=AFFINE):
    return needs("monai.data").MetaTensor(needs("torch").from_numpy(array), affine=affine, meta={"note": "kept"})


def first(result):
    return result[0] if type(result) is tuple else result


@pytest.mark.parametrize("name", CALLS)
def test_tensors_and_channels_give_what_each_volume_gives(name):
    torch, kernel, (array, *rest) = needs("torch"), getattr(kernels, name), CALLS[name]
    expected = np.stack([first(kernel(volume, *rest)) for volume in array])
    for given, own in ((array, expected), (array[0], expected[0]), (array[None], expected[None])):
        for wrapped in (given, torch.from_numpy(given), meta(given)):
            result = first(kernel(wrapped, *rest))
            assert type(result) is (torch.Tensor if name == "histogram" and wrapped is not given else type(wrapped))
            np.testing.assert_array_equal(np.asarray(result), own)
    assert pickle.loads(pickle.dumps(kernel)) is kernel


def test_no_voxel_is_copied_either_way():
    torch = needs("torch")
    for tensor in (torch.ones(4, 5, 6, requires_grad=True), torch.ones(4, 5), meta(IMAGE[:1])):
        assert for_any_array(lambda array: array)(tensor).data_ptr() == tensor.data_ptr()


def test_2d_equals_scipy():
    torch, mask = needs("torch"), LABELS[0, :, :, 3] > 0
    for own in (mask, np.ones_like(mask)):
        expected = ndimage.distance_transform_edt(own, (2, 0.7))
        np.testing.assert_allclose(kernels.distance_transform(own, (2, 0.7)), expected, 1e-6)
        np.testing.assert_allclose(
            kernels.distance_transform(torch.tensor(np.stack([~own, own])), (2, 0.7))[1], expected, 1e-6
        )
    pieces, count = kernels.connected_components(mask, 6)
    np.testing.assert_array_equal(pieces, ndimage.label(mask)[0])
    assert [kernels.measure_labels(pieces).box(n + 1) for n in range(count)] == ndimage.find_objects(pieces)
    image = torch.from_numpy(IMAGE[:, 0])
    expected = torch.nn.functional.interpolate(image[None], (9, 20), mode="bilinear")[0]
    np.testing.assert_allclose(kernels.resample(image, (9, 20)), expected, atol=0.01)
    assert kernels.body_box(np.pad([[0]], ((1, 2), (3, 4)), constant_values=-1000)) == (slice(1, 2), slice(3, 4))
    with pytest.raises(ValueError, match="two numbers"):
        kernels.distance_transform(mask, (1, 1, 1))


def test_a_resampled_metatensor_has_a_true_affine():
    def world(tensor):
        return np.einsum(
            "ab,b...->a...", tensor.affine[:3], np.r_[np.indices(tensor.shape[1:]), np.ones((1, *tensor.shape[1:]))]
        )

    source = meta(world(meta(IMAGE)))
    for result in (kernels.resample(source, (7, 11, 13)), kernels.sample_image(source, SHIFTED)):
        np.testing.assert_allclose(result.numpy(), world(result), atol=1e-4)
        assert result.meta["note"] == "kept"
    np.testing.assert_array_equal(source.affine, AFFINE)


@pytest.mark.parametrize("pixdim", [1.5, (2.4, 0.5, 5), 0.7, (0.8, 1, 2.5), 9.0])
@pytest.mark.parametrize("form", ["oblique", "upright", "sheared", "2-D"])
def test_spacing_and_its_inverse_equal_monais(monai, pixdim, form):
    affine = {"oblique": AFFINE, "sheared": AFFINE + 0.3 * np.eye(4, k=1)}.get(form, np.diag([0.8, 1, 2.5, 1]))
    sample = {"image": IMAGE, "label": LABELS[:1]}
    sample = {key: meta(array[..., 0] if form == "2-D" else array, affine) for key, array in sample.items()}
    results = []
    for spacing in (jobs.Spacingd, monai.transforms.Spacingd):
        before = monai.transforms.Compose([spacing(list(sample), pixdim, mode=["bilinear", "nearest"])])
        done = before(sample)
        done |= {"soft": done["image"].clone(), "hard": done["label"].clone()}
        results.append(monai.transforms.Invertd(["soft", "hard"], before, "image", nearest_interp=[False, True])(done))
    for key, (ours, theirs) in {key: [result[key] for result in results] for key in results[0]}.items():
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=0.01, err_msg=key)
        np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-9)
        assert (ours.dtype, len(ours.applied_operations)) == (theirs.dtype, len(theirs.applied_operations))


def test_a_batch_goes_through_all_three_transforms_and_back(monai):
    labels = np.zeros((1, 20, 20, 10), np.uint8)
    labels[0, 2:12, 2:12, 2:8], labels[0, 16:, 16:, :3] = 4, 4
    spacing = jobs.Spacingd(["label", "edge"], 0.6, mode="labels")
    before = monai.transforms.Compose([spacing, jobs.LargestComponentd("label"), jobs.Distanced("edge")])
    before = pickle.loads(pickle.dumps(before))
    (done,) = monai.data.decollate_batch(
        monai.data.list_data_collate([before({"label": meta(labels), "edge": meta(labels)})])
    )
    expected = ndimage.distance_transform_edt(
        spacing({"label": meta(labels), "edge": meta(labels)})["edge"][0].numpy(), 0.6
    )
    np.testing.assert_allclose(done["edge"][0].numpy(), expected, 1e-5)
    back = monai.transforms.Invertd("label", before)(done)["label"]
    labels[0, 16:] = 0
    assert (back.numpy() != labels).sum() < 20 and np.allclose(back.affine, AFFINE) and not back.applied_operations


@pytest.mark.parametrize(
    "array", [LABELS[:1], LABELS[:1, 5], np.float32(LABELS[0] == np.arange(3)[:, None, None, None])]
)
def test_the_largest_component_equals_monais(monai, array):
    needs("skimage")
    kept = array.copy()
    ours = jobs.LargestComponentd("x")({"x": meta(array)})["x"]
    np.testing.assert_array_equal(array, kept)
    np.testing.assert_array_equal(ours, monai.transforms.KeepLargestConnectedComponentd("x")({"x": meta(kept)})["x"])
