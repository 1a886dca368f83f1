import numpy as np
import pytest
from ctprep.kernels import histogram, map_intensity
from references import noise


@pytest.mark.parametrize("knots", [[(-200, 0), (300, 1)], [(-1000, 0), (-100, 0.2), (100, 0.7), (250, 1)]])
def test_maps_are_clipped_and_piecewise_linear(run, knots):
    array = noise((3, 4, 70))
    np.testing.assert_allclose(run(map_intensity, array, knots), np.interp(array, *np.transpose(knots)), atol=1e-6)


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
