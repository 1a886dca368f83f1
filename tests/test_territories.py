"""Vessel trees, their territories, and what a cut disconnects."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ctprep.engine.hardware import one_blas_thread
from ctprep.engine.resection.assessment import Assessor
from ctprep.engine.resection.rules import Rules
from ctprep.engine.resection.search.propose import propose
from ctprep.engine.resection.supply.trees import Supply
from ctprep.kernels.masks.bits import Bits
from ctprep.kernels.territories import nearest_sites
from helpers import SHARED, needs_shared
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from trees import HEPATIC, PORTAL, Liver, dome, real_anatomy

STEPS = {
    "plain": None,
    "turned": Rotation.from_euler("zx", [12, 8], degrees=True).as_matrix()[:, ::-1] * [3, 1.7, 2.1],
    "sheared": np.array([[0, 0, 2], [0.6, 2.2, 0], [3, 0, 0]]),
}


@cache
def phantom(name="plain"):
    return Liver(STEPS[name])


def assessor(anatomy):
    return Assessor(anatomy, Rules(), Supply.of(anatomy))


def pit(top, normal, bend, liver, **vessels):
    """The resection by a paraboloid, around a lesion that lies under its top."""
    lesion = liver.balls((np.subtract(top, 13 * np.divide(normal, np.linalg.norm(normal))), 4.5))
    return assessor(liver.anatomy(lesion, **vessels))((dome(top, normal, bend),))


def served(liver, mask, root, resection):
    """By brute force: the least and most of the remnant whose nearest vessel voxel is still joined to the root.

    They differ at ties, and at a stump's last voxels, whose way to the centreline an oblique cut may have taken.
    """
    piece, cube = resection.piece.unpack(), np.ones((3, 3, 3))
    labels = ndimage.label(mask & ~piece, cube)[0]
    is_joined = labels == labels[tuple(np.rint(liver.grid.index(root)[0]).astype(int))]
    points = liver.points[resection.remnant.unpack()]

    def lead(live):
        return KDTree(liver.points[mask & ~live]).query(points)[0] - KDTree(liver.points[live]).query(points)[0]

    return lead(is_joined & ~ndimage.binary_dilation(piece & mask, cube)) > 1e-6, lead(is_joined) >= -1e-6


def test_the_nearest_site_is_that_of_brute_force():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        shape, spacing = rng.integers(1, 14, 3), rng.uniform(0.3, 5, 3)
        sites = np.unique(rng.integers(0, shape, (rng.integers(1, 40), 3)), axis=0)
        wanted = rng.random(shape) < rng.uniform(0.1, 1.5)
        apart = cdist(np.argwhere(wanted) * spacing, sites * spacing)
        owners = nearest_sites(sites, wanted, spacing)[wanted]
        np.testing.assert_allclose(apart[np.arange(len(apart)), owners], apart.min(axis=1), atol=1e-9)


@pytest.mark.parametrize("grid", STEPS)
def test_territories_equal_brute_force(grid):
    liver = phantom(grid)
    cuts = [((-22, -8, 3), (0, 0, 1), 0.25), ((-14, 26, 8), (0, 0, -1), 0.2), ((35, 0, 0), (-1, 0, 0), 0)]
    for top, normal, bend in cuts[:: 1 if grid == "plain" else 3]:
        found = pit(top, normal, bend, liver, portal=liver.portal, hepatic=liver.hepatic)
        remnant = found.remnant.unpack()
        for ours, mask, root in ((found.perfused, liver.portal, PORTAL), (found.drained, liver.hepatic, HEPATIC)):
            if (mask & found.piece.unpack()).any():
                least, most = served(liver, mask, root[0][0], found)
                assert (least <= ours.unpack()[remnant]).all() and (ours.unpack()[remnant] <= most).all()
                assert ours.count() > 0.99 * most.sum()
        lost = found.figures["remnant_ml"] - found.figures["functional_remnant_ml"]
        assert lost > 100 if bend else lost < 20
        both = found.perfused.unpack() & found.drained.unpack()
        assert found.figures["functional_remnant_ml"] == pytest.approx(both.sum() * liver.grid.voxel_ml, abs=1e-3)


def test_one_mask_is_split_at_its_two_roots_even_where_the_trees_touch():
    liver = phantom()
    touching = liver.tubes([((-55, -18, 0), (-56, 0, 12), 1.6)])
    supply = Supply.of(liver.anatomy(liver.balls(((0, 0, 30), 6)), vessel=liver.portal | liver.hepatic | touching))
    assert supply.is_split and supply.status.startswith("estimated")
    for tree, own, other in zip(
        supply.trees, (liver.portal, liver.hepatic), (liver.hepatic, liver.portal), strict=True
    ):
        assert own[tuple(tree.voxels.T)].sum() > 0.97 * own.sum() and other[tuple(tree.voxels.T)].mean() < 0.03


def test_an_unconnected_piece_is_lost_only_with_the_branch_that_it_continues():
    liver = phantom()
    broken = liver.portal & (np.abs(liver.points[..., 0] + 38) > 2.5) & (np.abs(liver.points[..., 0] - 44) > 2.5)
    assert ndimage.label(broken, np.ones((3, 3, 3)))[1] == 4
    apart = pit((0, 0, 18), (0, 0, -1), 0.1, liver, portal=broken).figures
    assert apart["perfused_remnant_ml"] == apart["remnant_ml"] and apart["drained_remnant_ml"] is None
    whole, mended = (pit((-22, -8, 3), (0, 0, 1), 0.25, liver, portal=m).figures for m in (liver.portal, broken))
    assert mended["perfused_remnant_ml"] == pytest.approx(whole["perfused_remnant_ml"], rel=0.01)


def test_a_vessel_is_severed_even_if_the_liver_mask_leaves_it_out():
    liver, cut = phantom(), (dome((-22, -8, 3), (0, 0, 1), 0.25),)
    whole = liver.anatomy(liver.balls(((-22, -8, -18), 4.5)), portal=liver.portal)
    hollow = replace(whole, organ=liver.liver > liver.portal)
    ours, theirs = (assessor(anatomy)(cut).figures["functional_remnant_percent"] for anatomy in (hollow, whole))
    assert ours == pytest.approx(theirs, abs=2) and ours < 70


@pytest.mark.parametrize(
    ("top", "normal", "flaw"), [((15, 20, 0), (0, -1, 0), "the vena cava"), ((8, -8, -12), (0, 0, 1), "portal trunk")]
)
def test_a_cut_through_a_trunk_is_not_admissible(top, normal, flaw):
    liver = phantom()
    assert flaw in " ".join(pit(top, normal, 0.1, liver, portal=liver.portal, hepatic=liver.hepatic).flaws)


@pytest.mark.parametrize("centre", [(-12, 22, 1), (-5, 30, 2)], ids=["by a vein", "by the cava"])
def test_the_search_spares_what_a_blind_search_cuts(centre):
    liver = phantom()
    anatomy = liver.anatomy(liver.balls((centre, 5)), portal=liver.portal, hepatic=liver.hepatic)
    assess = assessor(anatomy)
    with one_blas_thread():
        best, blind = (assess(propose(own)["best"]) for own in (assess, assessor(replace(anatomy, vessels={}))))
    assert not best.flaws and not (best.piece.unpack() & liver.cava).any()
    assert best.figures["functional_remnant_percent"] > 90
    assert blind.figures["functional_remnant_percent"] < 75 or (blind.piece.unpack() & liver.cava).any()


def test_masks_that_are_no_trees_leave_the_supply_unchecked():
    liver = phantom()
    speck = liver.balls(((0.1, 0.3, 0.4), 1.9))
    for mask in (
        liver.liver,
        liver.portal > ndimage.binary_dilation(liver.liver),
        np.zeros_like(speck),
        speck & (np.cumsum(speck).reshape(speck.shape) == 1),
    ):
        assert Supply.of(liver.anatomy(speck, portal=mask)).status.startswith("unchecked")


@needs_shared
def test_on_a_real_tree_a_main_branch_loses_its_territory_and_an_edge_almost_nothing():
    """Portal and hepatic veins are in one mask of 59 pieces. The benchmark tries the other real trees."""
    anatomy = real_anatomy(SHARED / "masks/msd_liver_vessel/011", "vessel_tumour")
    organ, grid, (portal, hepatic) = anatomy.organ_bits, anatomy.grid, Supply.of(anatomy).trees
    voxels = organ.voxels()
    points = grid.world(voxels)
    assert hepatic.points[hepatic.root, 2] > portal.points[portal.root, 2] + 30

    def lost(tree, is_removed):
        (piece := np.zeros(grid.shape, bool))[tuple(voxels[is_removed].T)] = True
        rest = Bits.of(anatomy.organ > piece)
        return rest.unpack() > tree.served(rest, tree.severed(Bits.of(piece))).unpack()

    is_right = hepatic.points[:, 0] < hepatic.points[hepatic.root, 0] - 15
    vein = hepatic.points[np.argmax(hepatic.radii * is_right * (hepatic.shares > 0.3))]
    congested = lost(hepatic, np.linalg.norm(points - vein, axis=1) < 12)
    assert 0.3 < congested.sum() / organ.count() < 0.7
    assert np.percentile(grid.world(np.argwhere(congested))[:, 0], 99) < hepatic.points[hepatic.root, 0] + 10
    for height in (points[:, 2], -points[:, 0], points[:, 0]):
        edge = height < np.percentile(height, 2)
        assert (lost(portal, edge) | lost(hepatic, edge)).sum() < 0.015 * organ.count()
