import tracemalloc

import numpy as np
import pytest
import references
from ctprep.kernels import (
    ball_closing,
    ball_dilation,
    ball_erosion,
    connected_components,
    distance_transform,
    signed_distance,
    skeletonize,
)
from scipy import ndimage

SPACINGS = [(1, 1, 1), (2.5, 0.8, 0.7), (0.1, 30, 1.3), (40, 0.2, 0.05)]


def shapes(run):
    lopsided = (
        [(1, 1, 70), (9, 1, 2)] if run.small else [(1, 1, 700), (900, 2, 3), (2, 800, 1), (300, 3, 40), (1, 1, 1)]
    )
    return [*run.shapes(1, 6, largest=90), *lopsided]


@pytest.mark.parametrize("density", [0, 0.5, 0.97, 0.9995, 1])
def test_distances_equal_scipys(run, density):
    for seed, shape in enumerate(shapes(run)):
        mask, spacing = np.random.default_rng(seed).random(shape) < density, SPACINGS[seed % len(SPACINGS)]
        found = run(distance_transform, mask, spacing)
        assert found.dtype == np.float32
        # Beyond a few metres, float32 itself is coarser than a micron.
        np.testing.assert_allclose(found, ndimage.distance_transform_edt(mask, spacing), atol=1e-3, rtol=2e-7)


@pytest.mark.parametrize("spacing", SPACINGS[:3])
def test_far_from_a_few_voxels(run, spacing):
    mask = np.ones((2, 3, 34) if run.small else (70, 200, 210), bool)
    mask[tuple(np.random.default_rng(3).integers(mask.shape, size=(5, 3)).T)] = False
    expected = ndimage.distance_transform_edt(mask, spacing)
    np.testing.assert_allclose(run(distance_transform, mask, spacing), expected, atol=1e-3, rtol=0)


def test_signed_distance_is_negative_inside(run):
    mask = np.pad(references.blobs((2, 3, 5) if run.small else (20, 40, 70), 3) == 2, [(0, 2), (2, 0), (1, 2)])
    expected = ndimage.distance_transform_edt(~mask, SPACINGS[1]) - ndimage.distance_transform_edt(mask, SPACINGS[1])
    np.testing.assert_allclose(run(signed_distance, mask, SPACINGS[1]), expected, atol=1e-3)


def test_signed_distance_without_a_surface(run):
    assert (run(signed_distance, np.zeros((2, 3, 4), bool)) == np.inf).all()
    assert (run(signed_distance, np.ones((2, 3, 4), bool)) == -np.inf).all()


@pytest.mark.parametrize("spacing", [0, -1, (1, 1), (1, np.nan, 1)])
def test_a_bad_spacing_is_refused(run, spacing):
    with pytest.raises(ValueError, match="spacing"):
        run(distance_transform, np.ones((2, 2, 2), bool), spacing)


@pytest.mark.parametrize(("radius", "spacing"), [(0, 1), (2, 1), (2.4, (2.5, 0.8, 0.6)), (7.3, (1.1, 0.7, 0.9))])
def test_morphology_keeps_what_is_within_a_radius(run, radius, spacing):
    def grown(mask):
        return ndimage.distance_transform_edt(~mask, spacing) <= radius + 1e-9 if mask.any() else mask

    shape = (7, 9, 12) if run.small else (30, 50, 140)
    for mask in [references.blobs(shape, 40) == 39, np.zeros(shape, bool)][: 1 if run.small else 2]:
        np.testing.assert_array_equal(run(ball_dilation, mask, radius, spacing), grown(mask))
        np.testing.assert_array_equal(run(ball_erosion, ~mask, radius, spacing), ~grown(mask))
        np.testing.assert_array_equal(run(ball_closing, mask, radius, spacing), ~grown(~grown(mask)))


@pytest.mark.parametrize("spacing", [(1, 1, 1), (2, 1.5, 0.05)])
def test_dilation_crosses_words_and_stretches_of_a_plane(run, spacing):
    mask = np.random.default_rng(0).random((2, 2, 130) if run.small else (5, 230, 577)) < (0.02 if run.small else 5e-4)
    mask[0, 0, 63] = mask[-1, -1, 128] = True
    expected = ndimage.distance_transform_edt(~mask, spacing) <= 3 + 1e-9
    np.testing.assert_array_equal(run(ball_dilation, mask, 3, spacing), expected)


def test_a_negative_radius_is_refused(run):
    with pytest.raises(ValueError, match="radius"):
        run(ball_dilation, np.ones((2, 2, 2), bool), -1)


@pytest.mark.parametrize("function", [distance_transform, connected_components, skeletonize])
@pytest.mark.parametrize("shape", [(200_000, 1, 1), (1, 200_000, 1), (1, 1, 200_000), (450, 450, 1), (3000, 8, 8)])
def test_memory_follows_the_volume_whatever_its_shape(run, function, shape):
    if run.xp is not np:
        pytest.skip("only host memory can be traced")
    mask = np.random.default_rng(0).random(shape) < 0.5
    function(mask)
    tracemalloc.start()
    function(mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 * mask.size
