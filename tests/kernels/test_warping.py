"""Resampling through a transform, against SimpleITK."""

import numpy as np
import pytest
import SimpleITK as sitk
from ctprep.engine.register.poses import motion
from ctprep.engine.volumes import resampling
from ctprep.engine.volumes.geometry import sampling
from ctprep.engine.volumes.transform import Field, Transform, nodes, spanning
from ctprep.kernels import sample_image, sample_labels
from ctprep.kernels.backend.device import get_device
from ctprep.storage.grid import ZYX_TO_LPS, Grid
from ctprep.storage.volume import Volume
from scipy import ndimage


def as_image(array, grid):
    image = sitk.GetImageFromArray(array, isVector=array.ndim == 4)
    image.SetSpacing(grid.spacing[::-1].tolist())
    image.SetDirection((grid.steps / grid.spacing)[:, ::-1].ravel().tolist())
    image.SetOrigin(grid.origin.tolist())
    return image


def example(size, turn=0.0):
    """A moving volume, a fixed grid that is turned by `turn` radians, and a transform with a field."""
    rng, rotation = np.random.default_rng(size), motion(np.array([turn, turn, 0, 0, 0, 0]), np.zeros(3))[:3, :3]
    moving = Grid.of((size, size + 1, size + 2), ZYX_TO_LPS * [2.5, -1.1, 1.3], [0, size, 0])
    fixed = Grid.of((size + 2, size, size + 1), rotation @ ZYX_TO_LPS * [2, 1, 1.2], [0.3, 0.1, 0.2])
    grid = spanning(fixed.corners(), 6)
    field = Field.of(ndimage.gaussian_filter(rng.normal(0, 4, (3, *grid.shape)), (0, 1, 1, 1)), grid)
    matrix = motion(np.array([0.1, 0, -0.05, 1, -1, 0.5]), np.zeros(3)) @ np.diag([1.1, 0.9, 1, 1])
    return Volume(rng.normal(0, 100, moving.shape).astype(np.float32), moving), fixed, Transform.of(matrix, field)


@pytest.mark.parametrize("turn", [0, 0.3])
def test_images_and_labels_go_where_simpleitk_puts_them(run, turn):
    moving, fixed, transform = example(3 if run.small else 24, turn)
    whole = as_image(np.moveaxis(transform.displacement(), 0, -1).astype(float), transform.field.grid)
    theirs, like = sitk.DisplacementFieldTransform(whole), as_image(np.zeros(fixed.shape), fixed)
    where, labels = sampling(transform.place(moving.grid), fixed), np.digitize(moving.array, [-50, 50]).astype(np.uint8)
    expected = sitk.Resample(as_image(moving.array, moving.grid), like, theirs, sitk.sitkLinear, -7)
    found = run(sample_image, moving.array, where, outside=-7)
    np.testing.assert_allclose(found, sitk.GetArrayFromImage(expected), atol=0.01)
    expected = sitk.Resample(as_image(labels, moving.grid), like, theirs, sitk.sitkLabelLinear)
    assert np.mean(run(sample_labels, labels, where) != sitk.GetArrayFromImage(expected)) < 1e-3


def test_pieces_give_what_the_whole_gives(monkeypatch):
    moving, fixed, transform = example(40)
    placed = Volume(moving.array, transform.place(moving.grid))
    whole = sample_image(moving.array, sampling(placed.grid, fixed))
    monkeypatch.setattr(resampling, "PIECE_BYTES", 80_000)
    np.testing.assert_allclose(resampling.resampled(placed, fixed, sample_image, get_device("cpu")), whole, atol=1e-3)


def test_the_inverse_undoes_a_transform_and_json_keeps_it():
    moving, fixed, transform = example(24)
    points = nodes(fixed)[::7]
    there = transform.to_moving(points)
    np.testing.assert_allclose(transform.to_fixed(there), points, atol=0.01)
    inside = (abs(moving.grid.index(there) - 11) < 11).all(axis=1)
    assert np.linalg.norm(transform.inverse(moving.grid).to_moving(there) - points, axis=1)[inside].mean() < 0.05
    assert np.array_equal(Transform.model_validate_json(transform.model_dump_json()).to_moving(points), there)
