import numpy as np
import pytest
from ctprep.kernels import histogram, map_intensity
from ctprep.kernels.masks.relabelling import relabel
from references import noise


@pytest.mark.parametrize("knots", [[(-200, 0), (300, 1)], [(-1000, 0), (-100, 0.2), (100, 0.7), (250, 1)]])
def test_maps_are_clipped_and_piecewise_linear(run, knots):
    array = noise((3, 4, 70))
    np.testing.assert_allclose(run(map_intensity, array, knots), np.interp(array, *np.transpose(knots)), atol=1e-6)


@pytest.mark.parametrize("count", [5, 8, 37])
def test_a_map_may_have_many_knots_and_may_fall(run, count):
    array, rng = noise((2, 3, 70)), np.random.default_rng(count)
    knots = np.column_stack([np.linspace(array.min() + 50, array.max() - 50, count).round(), rng.random(count)])
    array[0, 0, :count] = knots[:, 0]
    np.testing.assert_allclose(run(map_intensity, array, knots.tolist()), np.interp(array, *knots.T), atol=1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_labels_are_looked_up(run, dtype):
    labels = np.random.default_rng(0).integers(5, size=(2, 3, 70)).astype(dtype)
    np.testing.assert_array_equal(run(relabel, labels, {1: 2, 4: 2, 3: 1, 300: 7}), np.array([0, 2, 0, 1, 2])[labels])


def test_knots_must_ascend(run):
    with pytest.raises(ValueError, match="ascending"):
        run(map_intensity, noise((2, 2, 2)), [(1, 0), (1, 1)])


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_histograms_are_exact(run, dtype):
    array = (noise((3, 4, 130)) * 7.3).astype(dtype)
    mask = noise(array.shape, 1) > 0
    bins = np.floor(array + 0.5).astype(int) + 32768
    np.testing.assert_array_equal(run(histogram, array), np.bincount(bins.ravel(), minlength=65536))
    np.testing.assert_array_equal(run(histogram, array, mask), np.bincount(bins[mask], minlength=65536))


def test_histograms_clip_and_skip_nan(run):
    counts = run(histogram, np.array([[[-1e9, np.inf, np.nan]]], np.float32))
    assert (counts[0], counts[-1], counts.sum()) == (1, 1, 2)
