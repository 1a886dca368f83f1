import numpy as np
import pytest
from ctprep.kernels.masks.bits import Bits
from ctprep.kernels.masks.surface_distance import Surface, reach
from scipy import ndimage


@pytest.mark.parametrize("spacing", [(2.5, 0.8, 0.7), (5, 5, 0.3)])
def test_surfaces_and_their_distances_equal_scipys(run, spacing):
    rng, spacing = np.random.default_rng(0), np.array(spacing, float)

    def measure(first, second):
        own, other = Surface.of(Bits.of(first)), Surface.of(Bits.of(second))
        found.extend([own.near_distances(other, spacing), own.distances(other, spacing)])
        return own.bits.unpack()

    shapes = [(3, 3, 70)] if run.small else [(9, 40, 200), (5, 6, 128), (1, 1, 1), (30, 7, 3)]
    for shape, density in [(shape, density) for shape in shapes for density in ([0.01] if run.small else [0, 0.01, 1])]:
        first, second, found = rng.random(shape) < 0.9, rng.random(shape) < density, []
        second[0, 0, 0] = first[-1, -1, -1] = True
        own, other = (mask & ~ndimage.binary_erosion(mask) for mask in (first, second))
        np.testing.assert_array_equal(run(measure, first, second), own)
        (near, far), expected = found, ndimage.distance_transform_edt(~other, spacing)[own]
        np.testing.assert_allclose(far, expected, 1e-5)
        np.testing.assert_allclose(near[np.isfinite(near)], expected[np.isfinite(near)], 1e-5)
        assert (expected[np.isinf(near)] > 0.9999 * reach(spacing)).all()
