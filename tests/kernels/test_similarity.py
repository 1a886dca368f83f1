"""The registration kernels, against SciPy, plain NumPy and finite differences."""

import numpy as np
import pytest
from ctprep.kernels.backend.device import to_host
from ctprep.kernels.backend.threads import get_threads, set_threads
from ctprep.kernels.registration.points import Lattice, Points, scatter, values_at
from ctprep.kernels.registration.pyramid import Level
from ctprep.kernels.registration.similarity import coefficient, correlation, mutual_information
from scipy import ndimage
from scipy.interpolate import BSpline
from scipy.spatial.transform import Rotation

WINDOW = (-900, 900)
CENTRE = np.array([3.0, -2.0, 5.0])
BINS = 12


def rigid(step, centre=CENTRE):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_rotvec(step[:3]).as_matrix()
    pose[:3, 3] = centre - pose[:3, :3] @ centre + step[3:]
    return pose


POSE = rigid(np.array([0.05, -0.08, 0.03, 0.6, -0.4, 0.9]))


def blobs(seed, dtype=np.float32):
    """A smooth volume with three different spacings and turned axes, centred on CENTRE."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(14, 17, 20)), 2)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec([0.1, 0.2, -0.1]).as_matrix()[:, ::-1] * [2.5, 1.8, 1.4]
    affine[:3, 3] = CENTRE - affine[:3, :3] @ (np.array(field.shape) - 1) / 2
    return (field / field.std() * 450).astype(dtype), affine


def index_of(affine, pose, places):
    return (np.linalg.inv(affine) @ pose @ np.column_stack([places + CENTRE, np.ones(len(places))]).T)[:3]


def look_up(array, affine, pose, places):
    return ndimage.map_coordinates(array, index_of(affine, pose, places), float, order=1, mode="nearest").clip(*WINDOW)


def scene(run, dtype, count=3000, reach=11):
    """A volume on the host and on the device, and points that hold a noisy function of it."""
    rng, (array, affine) = np.random.default_rng(1), blobs(0, dtype)
    places = rng.uniform(-reach, reach, (150 if run.small else count, 3)).astype(np.float32)
    values = (0.7 * look_up(array, affine, np.eye(4), places) + rng.normal(40, 30, len(places))).astype(np.float32)
    points = Points(run.xp.asarray(np.column_stack([places, values])), CENTRE)
    return Level(run.xp.asarray(array), affine), points, values, lambda pose: look_up(array, affine, pose, places)


def slope(metric, size=1e-5):
    return [(metric(POSE @ rigid(step)) - metric(POSE @ rigid(-step))) / (2 * size) for step in size * np.eye(6)]


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_shrinking_is_a_tent_filter_on_the_voxels_that_are_read(run, dtype):
    rng = np.random.default_rng(2)
    for shape in run.shapes(3, 12):
        array, factors, strides = rng.normal(0, 700, shape).astype(dtype), rng.integers(1, 6, 3), rng.integers(1, 4, 2)
        level = Level(run.xp.asarray(array), np.eye(4)).shrink(factors, WINDOW, strides)
        expected = array[:: strides[0], :: strides[1]].clip(*WINDOW).astype(float)
        for axis, (factor, stride) in enumerate(zip(factors, [*strides, 1], strict=True)):
            count = expected.shape[axis]
            fine, centres = np.arange(-10, count + 20), np.arange(0, count, factor) + (factor - 1) / 2
            weights = np.maximum(1 - abs(fine - centres[:, None]) / factor, 0) / factor
            expected = np.moveaxis(np.tensordot(weights, expected.take(fine, axis, mode="clip"), (1, axis)), 0, axis)
            placed = level.affine[axis, axis] * np.arange(len(centres)) + level.affine[axis, 3]
            np.testing.assert_allclose(placed, centres * stride)
        np.testing.assert_allclose(to_host(level.array), expected, atol=0.01)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_each_cell_gets_a_point_with_its_value_and_its_bodies(run, dtype):
    (array, affine), other = blobs(0, dtype), blobs(1)[0]
    masks = (array > 0).view(np.uint8), (other > -200).view(np.uint8)
    fixed, fixed_body, moving, moving_body = (
        Level(run.xp.asarray(part), affine) for part in (array, masks[0], other, masks[1])
    )
    lattice = Lattice.of(CENTRE - [15, 17, 20], CENTRE + np.array([15, 17, 20]), 100 if run.small else 20_000)
    points, bodies = scatter(lattice, (fixed, fixed_body), (moving, moving_body), POSE, WINDOW, 1.0, seed=4)
    rows, bodies = to_host(points.rows), to_host(bodies)
    cells = np.floor((rows[:, :3] / lattice.size + 0.5) * lattice.cells + 1e-4)
    np.testing.assert_array_equal(cells, np.indices(lattice.cells[::-1]).reshape(3, -1).T[:, ::-1])
    here, there = (index_of(affine, pose, rows[:, :3]) for pose in (np.eye(4), POSE))
    inside = np.all([(at.T >= 1) & (np.array(array.shape) - 2 >= at.T) for at in (here, there)], axis=(0, 2))
    found = [ndimage.map_coordinates(m, at, order=0) for m, at in zip(masks, (here, there), strict=True)]
    assert np.mean(bodies != inside * (found[0] + 2 * found[1])) < 1e-3
    assert set(bodies) == {0, 1, 2, 3}
    np.testing.assert_allclose(rows[bodies > 0, 3], look_up(array, affine, np.eye(4), rows[bodies > 0, :3]), atol=0.01)
    assert len(points.only(run.xp.asarray(bodies == 3))) == np.sum(bodies == 3)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_values_are_interpolated_and_hold_outside(run, dtype):
    level, points, _, moved = scene(run, dtype, reach=30)
    np.testing.assert_allclose(to_host(values_at(points, level, POSE, WINDOW)), moved(POSE), atol=0.01)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_correlation_and_its_gradient(run, dtype):
    level, points, values, moved = scene(run, dtype)
    found = correlation(points, level, np.array([POSE, np.eye(4)]), WINDOW)
    for value, pose in zip(found.value, (POSE, np.eye(4)), strict=True):
        assert coefficient(value) == pytest.approx(np.corrcoef(values, moved(pose))[0, 1], abs=1e-5)
    expected = slope(lambda pose: -np.log(1.0001 - np.corrcoef(values, moved(pose))[0, 1] ** 2) / 2)
    np.testing.assert_allclose(found.gradient[0], expected, rtol=0.01, atol=2e-3)
    stepped = POSE @ rigid(np.linalg.solve(found.curvature[0], found.gradient[0]))
    assert abs(stepped - np.eye(4)).max() < 0.25 * abs(POSE - np.eye(4)).max()


def test_correlation_leaves_out_points_beyond_its_reach(run):
    level, points, values, moved = scene(run, np.float32, reach=20)
    at = index_of(level.affine, POSE, to_host(points.rows)[:, :3]).T
    near = ((at >= -0.5) & (at <= np.array(level.array.shape) - 0.5)).all(axis=1)
    found = correlation(points, level, POSE, WINDOW, reach=0.5)
    assert 0 < found.count[0] == near.sum() < len(near)
    assert coefficient(found.value[0]) == pytest.approx(np.corrcoef(values[near], moved(POSE)[near])[0, 1], abs=1e-5)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_mutual_information_and_its_gradient(run, dtype):
    level, points, values, moved = scene(run, dtype)
    width, knots = (WINDOW[1] - WINDOW[0]) / BINS, np.arange(-2, 2.1, 0.25)
    spline = BSpline.basis_element(np.arange(-2, 3))(knots)

    def mattes(pose):
        shares = np.interp((moved(pose)[:, None] - WINDOW[0]) / width - np.arange(-1, BINS + 2), knots, spline)
        joint = np.eye(BINS)[((values - WINDOW[0]) // width).astype(int)].T @ shares / len(values) + 1e-12
        return (joint * np.log(joint / joint.sum(axis=0) / joint.sum(axis=1, keepdims=True))).sum()

    found = mutual_information(points, level, POSE, WINDOW, BINS)
    assert found.value[0] == pytest.approx(mattes(POSE), abs=1e-4)
    np.testing.assert_allclose(found.gradient[0], slope(mattes), rtol=0.02, atol=2e-3)
    assert np.linalg.eigvalsh(found.curvature[0]).min() > 0


def test_the_number_of_threads_changes_no_bit(run):
    level, points, _, _ = scene(run, np.float32, count=40_000)
    threads, results = get_threads(), []
    try:
        for count in (1, 3):
            set_threads(count)
            both = correlation(points, level, POSE, WINDOW), mutual_information(points, level, POSE, WINDOW, BINS)
            results.append([part.tobytes() for found in both for part in vars(found).values()])
    finally:
        set_threads(threads)
    assert results[0] == results[1]
