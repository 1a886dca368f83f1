import numpy as np
import pytest
import references
from ctprep.kernels import body_box, body_mask, connected_components, measure_components, measure_labels
from ctprep.kernels.masks.bits import Bits
from ctprep.kernels.masks.components import Components
from scipy import ndimage


@pytest.mark.parametrize(("connectivity", "rank"), [(6, 1), (18, 2), (26, 3)])
@pytest.mark.parametrize("density", [0, 0.1, 0.35, 0.7, 1])
def test_components_equal_scipys(run, connectivity, rank, density):
    lopsided = [(1, 2, 64), (2, 1, 130), (70, 1, 1)] + ([] if run.small else [(60, 90, 200)])
    for seed, shape in enumerate([*run.shapes(5, 6, largest=70), *lopsided]):
        mask = np.random.default_rng(seed).random(shape) < density
        expected, count = ndimage.label(mask, ndimage.generate_binary_structure(3, rank))
        labels, found = run(connected_components, mask, connectivity)
        assert found == count
        np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32"])
def test_any_non_zero_value_is_foreground(run, dtype):
    mask = np.array([[[0, 256, 0, -1, 1]]]).astype(dtype)
    assert run(connected_components, mask)[0].ravel().tolist() == [0, 1, 0, 2, 2]


@pytest.mark.parametrize(("dtype", "scale"), [("uint8", 50), ("uint16", 13107)])
def test_sizes_and_boxes(run, dtype, scale):
    labels = references.blobs((3, 5, 90) if run.small else (20, 30, 150), 6).astype(dtype) * scale
    labels[0, 0] = scale
    regions = run(measure_labels, labels)
    assert regions.present.tolist() == np.unique(labels)[1:].tolist()
    for value in regions.present:
        assert regions.sizes[value] == (labels == value).sum()
        assert regions.box(value) == ndimage.find_objects((labels == value).astype(int))[0]


@pytest.mark.parametrize("width", [1, 63, 64, 65, 128, 129])
def test_a_run_of_one_label_ends_with_its_row(run, width):
    rng = np.random.default_rng(width)
    labels = rng.integers(3, size=3 * width).repeat(rng.integers(2, 90, 3 * width))[: 6 * width].astype(np.uint8)
    regions = run(measure_labels, labels := labels.reshape(2, 3, width))
    np.testing.assert_array_equal(regions.sizes[1:], np.bincount(labels.ravel(), minlength=256)[1:])
    assert [regions.box(n) for n in regions.present] == list(filter(None, ndimage.find_objects(labels)))


def test_sizes_and_boxes_of_components(run):
    mask = np.random.default_rng(0).random((3, 4, 66) if run.small else (20, 30, 150)) < 0.25
    labels, _ = ndimage.label(mask)
    regions = run(measure_components, mask, 6)
    np.testing.assert_array_equal(regions.sizes[1:], np.bincount(labels.ravel())[1:])
    assert [regions.box(n) for n in regions.present] == ndimage.find_objects(labels)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_the_least_value_over_chosen_components(run, dtype):
    def least(mask, field):
        return Components.of(Bits.of(mask), 6).renumbered(np.array([3, 1])).least(field, np.array([1, 0, 2])).tolist()

    rng = np.random.default_rng(1)
    mask, field = rng.random((3, 4, 70)) < 0.3, rng.uniform(0, 255, (4, 5, 73)).astype(dtype)
    assert run(least, mask, field) == list(ndimage.minimum(field[1:, :4, 2:72], ndimage.label(mask)[0], [3, 1]))


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_body_is_the_closed_largest_component(run, dtype):
    shape = (5, 6, 70) if run.small else (24, 40, 140)
    hu = np.where(references.blobs(shape, 2) > 0, -499, -500).astype(dtype)
    np.testing.assert_array_equal(run(body_mask, hu), references.body(hu))


def test_the_box_keeps_the_second_leg_and_drops_a_cable(run):
    hu = np.full((6, 10, 20), -1000, np.int16)
    hu[1:5, 2:7, 2:8] = hu[1:5, 3:6, 11:16] = 40
    hu[:, 9, 19] = 2000
    assert run(body_box, hu) == (slice(1, 5), slice(2, 7), slice(2, 16))


def test_air_has_no_body(run):
    hu = np.full((3, 4, 5), -1000, np.int16)
    assert run(body_box, hu) is None
    assert not run(body_mask, hu).any()


def test_measure_labels_takes_the_map_of_the_components(run):
    mask = np.zeros((3, 3, 70) if run.small else (90, 90, 90), bool)
    mask[::2, ::2, ::2] = True  # more pieces than 16 bits hold
    pieces, count = run(connected_components, mask)
    for regions in (
        run(measure_labels, pieces),
        run(measure_labels, np.float32(pieces)),
        measure_labels((pieces, count)),
    ):
        assert regions.sizes.tolist() == [0] + [1] * count
        np.testing.assert_array_equal(regions.starts[1:], np.argwhere(mask))
    for bad in (-1, 0.5, np.nan, 2**32 + 1):
        with pytest.raises(ValueError, match="whole numbers"):
            run(measure_labels, np.full((2, 2, 2), bad))
