"""The kernels of deformable registration, against NumPy and SciPy."""

from itertools import product

import numpy as np
import pytest
from ctprep.engine.register.evidence import least_jacobian
from ctprep.kernels.registration import fields
from ctprep.kernels.registration.matching import CELL, Matcher
from ctprep.kernels.registration.pyramid import Level
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve


def smooth(seed, shape, size):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1, axes=(-3, -2, -1))
    return (values * size / values.std()).astype(np.float32)


def test_a_windows_terms_are_those_of_a_fit_with_free_gain_and_offset(run):
    shape = (3, 3, 3) if run.small else (4, 5, 6)
    fixed = smooth(0, [CELL * n + 6 for n in shape], 100)
    moving, field = (2 * fixed + smooth(1, fixed.shape, 20) + 50).astype(np.int16), smooth(2, (3, *shape), 0.05)
    nodes = np.diag([CELL, CELL, CELL, 1.0])
    nodes[:3, 3] = 3.5

    def measure(fixed, moving, field):
        matcher = Matcher(Level(fixed, np.eye(4)), Level(moving, np.eye(4)), nodes, shape, (-2000, 2000))
        return matcher.measure(np.eye(4), field, noise=0, trust=0)

    terms = run(measure, fixed, moving, field)
    for node in product(*(range(1, n - 1) for n in shape)):
        index = np.indices([2 * CELL] * 3).reshape(3, -1) + (np.array(node)[:, None] - 1) * CELL + 4
        moved = index + [CELL * ndimage.map_coordinates(part, (index - 3.5) / CELL, order=1) for part in field]
        f, m = fixed[*index], ndimage.map_coordinates(moving, moved, float, order=1)
        slopes, basis = CELL * np.array(np.gradient(fixed))[:, *index].T, np.column_stack([f, np.ones_like(f)])
        slopes = slopes - basis @ np.linalg.lstsq(basis, slopes)[0]
        r = np.corrcoef(f, m)[0, 1]
        curvature, gradient = r * r * slopes.T @ slopes / f.var(), -r * slopes.T @ m / (f.std() * m.std())
        expected = np.concatenate([curvature[np.triu_indices(3)], gradient]) / len(f)
        np.testing.assert_allclose(terms[:9, *node], expected, atol=2e-3)


def test_what_lies_outside_either_scan_has_no_say(run):
    volume, beside = smooth(0, (8, 8, 8), 100), np.eye(4)
    beside[0, 3] = 50

    def measure(volume, field, nodes, pose):
        level = Level(volume, np.eye(4))
        return Matcher(level, level, np.array(nodes) * [3, 3, 3, 1], (3, 3, 3), (-999, 999)).measure(
            np.array(pose), field, 5, 0
        )

    still, near, far = np.zeros((3, 3, 3, 3), np.float32), np.eye(4).tolist(), beside.tolist()
    assert [run(measure, volume, still, *where).any() for where in ((near, near), (near, far), (far, near))] == [
        1,
        0,
        0,
    ]


def test_a_step_solves_the_springs_and_the_terms_together(run):
    shape = (2, 3, 2) if run.small else (5, 6, 7)
    field, count, rng = smooth(3, (3, *shape), 0.2), np.prod(shape), np.random.default_rng(0)
    roots, pull = rng.normal(size=(count, 3, 3)), rng.normal(size=(count, 3))
    curvature = roots @ roots.transpose(0, 2, 1) + np.eye(3)
    terms = (
        np.vstack([curvature[:, *np.triu_indices(3)].T, pull.T, np.ones(count)]).reshape(10, *shape).astype(np.float32)
    )
    rest = field
    for axis in (1, 2, 3):
        rest = ndimage.correlate1d(rest, np.array([1, 4, 6, 4, 1]) / 16, axis, mode="nearest")
    u, rest, numbers = field.reshape(3, -1).T, 0.9 * rest.reshape(3, -1).T, np.arange(count).reshape(shape)
    nodes = sparse.identity(count, format="csr")
    edges = sparse.vstack(
        [nodes[np.delete(numbers, 0, a).ravel()] - nodes[np.delete(numbers, -1, a).ravel()] for a in range(3)]
    )
    springs = edges.T @ sparse.diags(2 / np.sqrt(1 + ((edges @ (u - rest)) ** 2).sum(axis=1) / 0.1**2)) @ edges
    matrix = sparse.block_diag(curvature) + sparse.kron(springs, np.eye(3))
    expected = u.ravel() + spsolve(matrix.tocsc(), (pull - springs @ (u - rest)).ravel())
    found = run(fields.step, field, terms, fields.Springs(2, 0.1, 0.9), 0 * field[0]).reshape(3, -1).T.ravel()
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected - u.ravel())


@pytest.mark.parametrize(("solid", "swollen"), [(1, 0), (0, 1)])
def test_only_solid_tissue_regains_its_volume(run, solid, swollen):
    shape = (3, 3, 3) if run.small else (6, 6, 6)
    field, terms = np.zeros((3, *shape), np.float32), np.zeros((10, *shape), np.float32)
    terms[9] = solid
    found = run(
        lambda *given: fields.step(*given, 0 * given[0][0], 1.03), field, terms, fields.Springs(1, 0.1, 0, 1 / 3)
    )
    assert 1.03 * least_jacobian(found[::-1], 1) == pytest.approx(1 + 0.03 * swollen, abs=0.01)


@pytest.mark.parametrize("seed", range(2))
def test_folds_are_smoothed_away_and_nothing_else_changes(run, seed):
    field = smooth(seed, (3, *((3, 3, 3) if run.small else (9, 10, 16))), 0.03)
    np.testing.assert_array_equal(run(fields.unfolded, field, 0.15), field)
    field[seed, 1, 1, 1] = 2.5
    mended = run(fields.unfolded, field, 0.15)
    assert least_jacobian(field[::-1], 1) < 0 < 0.1499 < least_jacobian(mended[::-1], 1)
    np.testing.assert_array_equal(mended[..., 8:], field[..., 8:])


def test_a_finer_lattice_has_the_same_displacements(run):
    field, shape = smooth(4, (3, 2, 3, 3), 1), (3, 4, 5)
    expected = [2 * ndimage.map_coordinates(part, np.indices(shape) / 2, order=1) for part in field]
    np.testing.assert_allclose(run(fields.refined, field, shape), expected, atol=1e-5)
