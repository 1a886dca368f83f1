"""How often bridging mends what it should, and that it leaves alone what it should not."""

import nibabel as nib
import numpy as np
import pytest
import vessels
from ctprep.kernels import bridge_gaps, connected_components, skeletonize
from helpers import SHARED, needs_shared
from scipy import ndimage

GRIDS = [vessels.GRIDS[n] for n in (0, 2, 4)]


def joined(draw, spacing, count):
    cases = [*vessels.pairs(draw, spacing, count), *vessels.pairs(draw, spacing, count // 4, upright=True)]
    return np.mean([vessels.are_joined(bridge_gaps(a | b, spacing)[0], a, b) for a, b in cases])


@pytest.mark.parametrize("spacing", GRIDS)
@pytest.mark.parametrize("draw", [vessels.cut_tube, vessels.cut_fork])
def test_cuts_are_mended(draw, spacing):
    assert joined(draw, spacing, 32) >= 0.9


@pytest.mark.parametrize("spacing", GRIDS)
@pytest.mark.parametrize("draw", [vessels.wide_gap, vessels.side_by_side, vessels.right_angle])
def test_strangers_stay_apart(draw, spacing):
    assert joined(draw, spacing, 24) == 0


@pytest.mark.parametrize(
    ("draw", "slice_mm", "seed"),
    [
        (vessels.side_by_side, 2.5, 388),
        (vessels.side_by_side, 5, 54),
        (vessels.side_by_side, 7, 23),
        (vessels.rounded_side_by_side, 5, 180),
        (vessels.right_angle, 5, 354),
        (vessels.crossing, 5, 33),
    ],
)
def test_strangers_that_thick_slices_disguise_stay_apart(draw, slice_mm, seed):
    """The first pair of each seed keeps every rule on gaps, angles and radii."""
    for a, b in vessels.pairs(draw, spacing := (slice_mm, 0.8, 0.8), 8, seed):
        assert not vessels.are_joined(bridge_gaps(a | b, spacing)[0], a, b)


def test_a_plain_cut_is_mended_on_thick_slices():
    vessel = np.zeros((5, 12, 70), bool)
    vessel[2, 4:8, 2:68] = True
    vessel[..., 34:36] = False
    assert len(bridge_gaps(vessel, (3, 0.8, 0.8))[1]) == 1


def test_an_end_is_used_once():
    scene = vessels.Scene(np.random.default_rng(0), GRIDS[0], upright=True)
    fork = scene.along_u(-22, -1, 2.5) | scene.along_u(2, 22, 1.4, v=2.2) | scene.along_u(2, 22, 1.4, v=-2.2)
    assert connected_components(fork)[1] == 3
    assert len(bridge_gaps(fork, GRIDS[0])[1]) == 1


def test_two_pieces_are_joined_once():
    _, y, x = np.indices((1, 70, 70)) - 34.5
    z = np.arange(-3, 4)[:, None, None]
    ring = ((np.hypot(y, x) - 30) ** 2 + z**2 <= 4) & (np.abs(x) > 1)
    assert len(bridge_gaps(ring, 1)[1]) == 1


@pytest.mark.parametrize("seed", range(6))
def test_any_mask_gains_only_sound_links(seed):
    rng = np.random.default_rng(seed)
    fields = ndimage.gaussian_filter(rng.normal(size=(2, 40, 60, 70)), (0, 4, 4, 4))
    mask = (((fields / fields.std()) ** 2).sum(axis=0) < 0.12) & (rng.random((40, 1, 1)) > 0.15)
    avoid, spacing = rng.random(mask.shape) < 0.002, vessels.GRIDS[seed % 5]
    mended, links = bridge_gaps(mask, spacing, avoid=avoid)
    added = mended & ~mask
    assert links
    assert (mended >= mask).all()
    assert not (added & avoid).any()
    assert ndimage.label(added, vessels.CUBE)[1] == len(links)
    assert ndimage.label(mask, vessels.CUBE)[1] - ndimage.label(mended, vessels.CUBE)[1] == len(links)
    assert added.sum() * np.prod(spacing) == pytest.approx(sum(link.added_mm3 for link in links), abs=0.1)
    assert added.sum() <= 0.2 * mask.sum()


@needs_shared
def test_cuts_in_a_real_tree_are_mended():
    image = nib.load(SHARED / "masks" / "msd_liver_vessel" / "375" / "vessel.nii.gz")
    tree, spacing = np.asanyarray(image.dataobj).T > 0, image.header.get_zooms()[::-1]
    tree = tree[ndimage.find_objects(tree.view(np.uint8))[0]]
    mended = []
    for cut, a, b in vessels.cut_trees(tree, spacing, skeletonize(tree), 40):
        labels = connected_components(bridge_gaps(cut, spacing)[0])[0]
        mended.append(labels[a] == labels[b])
    assert len(mended) == 40
    assert np.mean(mended) >= 0.75
