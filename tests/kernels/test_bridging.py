import numpy as np
import pytest
from ctprep.kernels import audit_gaps, bridge_gaps
from scipy import ndimage

SPACING = (1.0, 1.0, 1.0)


def broken(gap=3, length=12):
    """A tube of five voxels' section along x, with a gap in its middle."""
    mask = np.zeros((5, 5, 2 * length + gap), bool)
    mask[2, 1:4] = mask[1:4, 2] = True
    mask[:, :, length : length + gap] = False
    return mask


def pieces(mask):
    return ndimage.label(mask, np.ones((3, 3, 3)))[1]


def test_a_gap_is_filled_at_the_vessels_width(run):
    mask = broken()
    mended, (link,) = run(bridge_gaps, mask, SPACING)
    assert mended.dtype == bool
    np.testing.assert_array_equal(mended, np.broadcast_to(mask[:, :, :1], mask.shape))
    assert (link.kind, link.gap_mm, link.added_mm3, set(link.pieces)) == ("end_to_end", 3, 15, {1, 2})
    assert {link.start[2], link.stop[2]} == {11, 15}


def test_a_wide_gap_is_refused_and_audited(run):
    mended, (link,) = run(audit_gaps, broken(gap=5), SPACING)
    assert pieces(mended) == 2
    assert (link.accepted, link.gap_mm, link.reason) == (False, 5, "the gap is too wide")


@pytest.mark.parametrize(("name", "reason"), [("avoid", "avoid"), ("inside", "leave the organ")])
def test_one_voxel_in_the_way_stops_a_link(run, name, reason):
    mask = broken()
    obstacle = np.zeros_like(mask)
    obstacle[1, 2, 13] = True
    mended, (link,) = run(audit_gaps, mask, SPACING, **{name: obstacle if name == "avoid" else ~obstacle})
    np.testing.assert_array_equal(mended, mask)
    assert reason in link.reason


@pytest.mark.parametrize("fill", [False, True])
def test_nothing_to_mend(run, fill):
    mended, links = run(bridge_gaps, np.full((2, 3, 4), fill), SPACING)
    assert (mended == fill).all()
    assert links == []


def test_specks_are_left_alone(run):
    mask = np.zeros((1, 1, 9), np.uint8)
    mask[0, 0, ::4] = 7
    mended, links = run(audit_gaps, mask, SPACING)
    np.testing.assert_array_equal(mended, mask > 0)
    assert links == []


def test_a_mask_of_another_shape_is_refused(run):
    with pytest.raises(ValueError, match="avoid has the shape"):
        run(bridge_gaps, broken(), SPACING, avoid=np.zeros((2, 2, 2), bool))
