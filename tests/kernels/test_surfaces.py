import numpy as np
import pytest
from ctprep.kernels import surface_mesh


def volume(vertices, faces):
    return np.linalg.det(vertices.astype(float)[faces]).sum() / 6


def assert_closed_and_manifold(faces):
    """Each edge is walked once in each direction."""
    edges = np.stack([faces, np.roll(faces, 1, axis=1)], axis=2).reshape(-1, 2).tolist()
    assert len({*map(tuple, edges)}) == len(edges)
    assert sorted(edges) == sorted(edge[::-1] for edge in edges)


@pytest.mark.parametrize("share", [0.15, 0.5, 0.7])
def test_the_surface_of_noise_is_its_voxels_faces(run, share):
    rng = np.random.default_rng(1)
    for shape in run.shapes(3, 8, largest=20):
        mask = rng.random(shape) < share
        vertices, faces = run(surface_mesh, mask, smooth=False)
        assert_closed_and_manifold(faces)
        assert volume(vertices, faces) == pytest.approx(mask.sum())
        corners = vertices[faces]
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        for side, expected in ((-0.5, True), (0.5, False)):
            beside = np.rint(corners.mean(axis=1) + side * normals).astype(int) + 1
            assert (np.pad(mask, 1)[tuple(beside.T)] == expected).all()


def test_smoothing_keeps_thin_things_in_size_and_place(run):
    for shape in [(2, 1, 2)] if run.small else [(1, 1, 1), (1, 1, 40), (2, 2, 40), (1, 9, 9), (3, 3, 3)]:
        mask = np.ones(shape, np.uint8)
        (vertices, faces), (corners, same) = run(surface_mesh, mask), run(surface_mesh, mask, smooth=False)
        np.testing.assert_array_equal(faces, same)
        assert volume(vertices, faces) == pytest.approx(mask.size, rel=0.03)
        assert np.abs(vertices - corners).max() < 1


def test_a_ball_comes_out_round(run):
    if run.small:
        pytest.skip("too large for the simulator")
    centre = np.array([13.2, 12.7, 13.5])
    vertices, faces = run(surface_mesh, np.linalg.norm(np.indices((28,) * 3).T - centre, axis=3).T <= 11)
    errors = np.abs(np.linalg.norm(vertices - centre, axis=1) - 11)
    assert errors.mean() < 0.1
    assert errors.max() < 0.5  # the voxels' corners are up to 0.85 off
    assert len(vertices) - len(faces) // 2 == 2


def test_an_empty_mask_has_an_empty_mesh(run):
    assert [part.shape for part in run(surface_mesh, np.zeros((2, 3, 4), bool))] == [(0, 3), (0, 3)]
