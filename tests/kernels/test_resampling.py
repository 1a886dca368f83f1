import numpy as np
import pytest
from ctprep.kernels import Sampling, resample, resample_labels, sample_image, sample_labels
from references import ORIENTATIONS, assert_argmax, blobs, coordinates, interpolate, noise
from scipy.spatial.transform import Rotation

TOLERANCE_HU = {1: 0.01, 3: 0.3}
"""On white noise over the whole CT range. The cubic's allowance is for its weights being cut at 16 taps."""


def centred(source, shape, linear, slices=None):
    middle = (np.array(source) - 1) / 2
    if slices is not None:
        middle[0] = (slices[0] + slices[-1]) / 2
    offset = middle - linear @ (np.array(shape) - 1) / 2 + 0.0137
    return Sampling(tuple(shape), np.column_stack([linear, offset]), slices)


@pytest.mark.parametrize("order", [1, 3])
def test_random_shapes_agree_with_scipy(run, order):
    for seed, (old, new) in enumerate(zip(run.shapes(1, 30), run.shapes(2, 30), strict=True)):
        array = noise(old, seed)
        result = run(resample, array, new, order)
        assert result.dtype == np.float32
        expected = interpolate(array, coordinates(Sampling.same_extent(old, new)), order)
        np.testing.assert_allclose(result, expected, atol=TOLERANCE_HU[order])


def test_same_extent_means_align_corners_false(run):
    ramp = np.array([[[0, 4]]], np.int16)
    assert run(resample, ramp, (1, 1, 4)).ravel().tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("order", [1, 3])
def test_wide_planes_are_done_in_bands(run, order):
    if run.small:
        pytest.skip("too large for the simulator")
    array, shape = noise((7, 300, 520)), (40, 410, 333)
    at = coordinates(Sampling.same_extent(array.shape, shape))[:, ::13]
    np.testing.assert_allclose(run(resample, array, shape, order)[::13], interpolate(array, at, order), atol=0.3)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int32", "float32", "float64"])
def test_any_real_type(run, dtype):
    array = (noise((3, 4, 5)) % 3).astype(dtype)
    at = coordinates(Sampling.same_extent(array.shape, (4, 3, 7)))
    np.testing.assert_allclose(run(resample, array, (4, 3, 7)), interpolate(array, at, 1), atol=1e-5)
    labels = run(resample_labels, array, (4, 3, 7))
    assert labels.dtype == dtype
    assert_argmax(labels, array, at)


def test_same_shape_changes_nothing_even_in_a_view(run):
    array = noise((4, 5, 12))[::-1, :, ::2].transpose(2, 0, 1)
    np.testing.assert_array_equal(run(resample, array, array.shape), array)
    np.testing.assert_array_equal(run(resample_labels, array, array.shape), array)


def test_every_orientation(run):
    source = (4, 5, 6) if run.small else (13, 17, 22)
    array, labels = noise(source), blobs(source, 5)
    for turn in ORIENTATIONS[:: 17 if run.small else 1]:
        step = np.diag([0.7, 1.3, 0.9]) @ turn
        sampling = centred(
            source, (np.abs(turn).T @ (np.divide(source, [0.7, 1.3, 0.9]) - 1)).astype(int).tolist(), step
        )
        assert sampling.separate(source)
        at = coordinates(sampling)
        for order in (1, 3):
            result = run(sample_image, array, sampling, order)
            np.testing.assert_allclose(result, interpolate(array, at, order), atol=TOLERANCE_HU[order])
        assert_argmax(run(sample_labels, labels, sampling), labels, at)


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("degrees", [0, 0.01, 25])
def test_oblique_and_uneven_grids(run, degrees, uneven):
    source, shape = ((4, 5, 6), (4, 4, 5)) if run.small else ((12, 19, 23), (12, 21, 25))
    rng = np.random.default_rng(3)
    slices = np.cumsum(rng.choice([0.4, 1, 2.1], source[0])) if uneven else None
    turn = Rotation.from_rotvec(np.radians(degrees) * np.array([0.6, 0.48, 0.64])).as_matrix()
    sampling = centred(source, shape, turn * 0.8, slices)
    array, labels, at = noise(source), blobs(source, 6), coordinates(sampling)
    knots = [(-1000, 0), (-100, 200), (100, 700), (2500, 1000)]
    for order in (1, 3):
        expected = np.interp(interpolate(array, at, order, outside=-777), *np.transpose(knots))
        np.testing.assert_allclose(run(sample_image, array, sampling, order, knots, -777), expected, atol=0.5)
    assert_argmax(run(sample_labels, labels, sampling), labels, at)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int64"])
def test_labels_of_random_shapes_are_the_one_hot_argmax(run, dtype):
    limits = np.iinfo(dtype)
    values = np.array([0, 1, 7, 100, limits.max - 1, limits.max, limits.min], dtype)
    for seed, (old, new) in enumerate(zip(run.shapes(3, 10), run.shapes(4, 10), strict=True)):
        labels = values[blobs(old, 7, seed) if seed % 2 else noise(old, seed) % 7]
        result = run(resample_labels, labels, new)
        assert result.dtype == dtype
        at = coordinates(Sampling.same_extent(old, new))
        assert_argmax(
            np.searchsorted(np.unique(values), result) + 1, np.searchsorted(np.unique(values), labels) + 1, at
        )


@pytest.mark.parametrize(("width", "way"), [(333, 1), (333, -1), (7, 1), (1500, -1)])
def test_long_rows_with_even_stretches(run, width, way):
    rng = np.random.default_rng(width)
    row = rng.choice([0, 1, 2, 255], 40).repeat(rng.choice([1, 2, 63, 130], 40))[:600].astype(np.uint8)
    labels = np.tile(row, (1, 2, 1))
    sampling = centred(labels.shape, (1, 2, width), np.diag([1, 1, way * len(row) / width]))
    assert_argmax(run(sample_labels, labels, sampling), labels, coordinates(sampling))


def test_a_tie_goes_to_the_lowest_label(run):
    assert run(resample_labels, np.array([[[9, 4]]], np.uint8), (1, 1, 1)).item() == 4
    assert run(resample_labels, np.array([[[9, 4], [7, 5]]], np.uint8), (1, 1, 1)).item() == 4


def test_nan_stays_near_where_it_was(run):
    array = np.ones((6, 6, 6), np.float32)
    array[0, 0, 0] = np.nan
    result = run(resample, array, (6, 7, 5))
    assert np.isnan(result[0, 0, 0])
    assert np.isfinite(result[2:]).all()


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (resample, (np.ones((2, 2)), (2, 2, 2)), "3-D"),
        (resample, (np.ones((2, 2, 2)), (2, 0, 2)), "positive"),
        (resample, (np.ones((2, 2, 2)), (2, 2, 2), 2), "order"),
        (resample_labels, (np.full((2, 2, 2), 0.5), (2, 2, 2)), "whole numbers"),
    ],
)
def test_bad_arguments(run, function, args, message):
    with pytest.raises(ValueError, match=message):
        run(function, *args)
