"""Every measurement against brute force on the NIfTI's own voxels and affine."""

import nibabel as nib
import numpy as np
import pytest
from helpers import SHARED, needs_shared, prepare, save, table
from livers import AFFINE, SHAPE, liver, measured, phantom, scan, write
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.usefixtures("inline")

ANISOTROPIC = np.diag([0.8, 1.2, 3.0])
STEPS = {
    "isotropic": np.eye(3),
    "anisotropic": ANISOTROPIC,
    "rotated": Rotation.from_euler("z", 37, degrees=True).as_matrix() @ ANISOTROPIC,
    "oblique": Rotation.from_rotvec([0.9, -0.6, 1.7]).as_matrix() @ ANISOTROPIC,
    "sheared": ANISOTROPIC + np.array([[0, 0, 0], [0, 0, 1.1], [0, 0, 0]]),
}


def affine(steps):
    return np.block([[steps, np.c_[[12.0, -40.0, 3.0]]], [np.eye(4)[3]]])


def brute_force(masks, steps, least=10):
    labels, count = ndimage.label(masks["tumor"])
    for voxels in (np.argwhere(labels == n + 1) for n in range(count)):
        if len(voxels) >= least:
            points = voxels @ steps.T
            row = {"volume_ml": len(voxels) * abs(np.linalg.det(steps)) / 1000}
            row["diameter_mm"] = pdist(points).max(initial=0)
            axial = np.argmax(np.abs(steps[2]) / np.linalg.norm(steps, axis=0))
            sections = (points[voxels[:, axial] == level] for level in np.unique(voxels[:, axial]))
            row["axial_diameter_mm"] = max(pdist(section).max(initial=0) for section in sections)
            for name in ("portal", "hepatic"):
                row[f"{name}_distance_mm"] = KDTree(np.argwhere(masks[name]) @ steps.T).query(points)[0].min()
            yield row


def assert_equal_rows(rows, expected):
    assert len(rows) == len(expected) > 0
    assert [int(row["lesion"]) for row in rows] == list(range(1, len(rows) + 1))
    volumes = [float(row["volume_ml"]) for row in rows]
    assert volumes == sorted(volumes, reverse=True)
    found = np.array([[float(row[key]) for key in expected[0]] for row in rows])
    apart = cdist(found, [list(row.values()) for row in expected], "chebyshev")
    assert max(apart.min(axis=0).max(), apart.min(axis=1).max()) < 1e-3


@pytest.mark.parametrize("grid", STEPS)
@pytest.mark.parametrize("least", [1, 10])
def test_random_lesions(source, out, grid, least):
    field = ndimage.gaussian_filter(np.random.default_rng(len(grid)).normal(size=(3, 50, 40, 24)), (0, 2, 2, 2))
    masks = dict(
        zip(("tumor", "portal", "hepatic"), field > np.c_[[1.6, 2.6, 3]][..., None, None] * field.std(), strict=True)
    )
    write(source / "a", masks, affine(STEPS[grid]))
    summary = measured(source, out, min_lesion_voxels=least)[1]["measurements"]
    expected = list(brute_force(masks, STEPS[grid], least))
    assert_equal_rows(table(out / "lesions.csv"), expected)
    assert summary["lesions"] + summary["fragments"] == ndimage.label(masks["tumor"])[1]
    assert summary["portal_ml"] == pytest.approx(masks["portal"].sum() * abs(np.linalg.det(STEPS[grid])) / 1000, 1e-4)


@pytest.mark.parametrize("grid", STEPS)
def test_round_flat_and_straight_lesions(source, out, grid):
    x, y, z = np.indices((130, 130, 30))
    tumor = (x - 20) ** 2 + (y - 20) ** 2 + (z - 12) ** 2 <= 11**2
    tumor |= ((y - 70) ** 2 + (z * 4 - 60) ** 2 <= 55**2) & (x == 40)
    tumor |= ((x - 85) ** 2 + (y - 70) ** 2 <= 40**2) & (z == 2)
    tumor |= (x == 128) & (z == 29)
    masks = {"tumor": tumor, "portal": (x == 0) & (y == 0), "hepatic": (x == 60) & (z == 9)}
    write(source / "a", masks, affine(STEPS[grid]))
    measured(source, out)
    assert_equal_rows(table(out / "lesions.csv"), list(brute_force(masks, STEPS[grid])))


def longest_chord_across(points, ends):
    """Every line between two points lies in the hull, so those that cross a perpendicular give its chord."""
    along = (points - ends[0]) @ (way := (ends[1] - ends[0]) / np.linalg.norm(ends[1] - ends[0]))
    aside, longest = points - along[:, None] * way, 0
    for place in along:
        before, after = np.nonzero((along[:, None] <= place + 1e-9) & (along >= place - 1e-9))
        share = np.clip((place - along[before]) / np.maximum(along[after] - along[before], 1e-9), 0, 1)
        crossings = aside[before] + share[:, None] * (aside[after] - aside[before])
        longest = max(longest, np.linalg.norm(np.ptp(crossings, axis=0)))
    return longest


@pytest.mark.parametrize("grid", ["isotropic", "rotated", "sheared"])
def test_widest_slices_short_axes_and_hu(source, out, grid):
    rng, steps = np.random.default_rng(3), STEPS[grid] * [-1, 1, -1]
    field, masks = ndimage.gaussian_filter(rng.normal(size=SHAPE), 1.6), phantom()
    masks["tumor"], hu = (field > 1.5 * field.std()) & masks["liver"], scan(masks)
    write(source / "a", masks, affine(steps))
    save(source / "a/ct.nii.gz", hu, affine(steps))
    rows, labels = (
        measured(source, out, review=False, min_lesion_voxels=1)[1]["lesions"],
        ndimage.label(masks["tumor"])[0],
    )
    assert len(rows) > 10
    for row in rows:
        ends = np.multiply(row["axial_diameter_ends"], [-1, -1, 1]) - affine(steps)[:3, 3]
        end = np.rint(np.linalg.solve(steps, ends[0])).astype(int)
        own = labels == labels[tuple(end)]
        assert (row["mean_hu"], row["sd_hu"]) == pytest.approx((hu[own].mean(), hu[own].std()), abs=1e-3)
        assert row["widest_slice"] == SHAPE[2] - 1 - end[2]
        points = np.argwhere(own & (np.arange(SHAPE[2]) == end[2])) @ steps.T
        assert row["axial_diameter_mm"] == pytest.approx(pdist(points).max(initial=0), abs=1e-3)
        short = longest_chord_across(points, ends) if len(points) > 1 else 0
        assert row["short_axis_mm"] == pytest.approx(short, abs=1e-3)


def test_a_scan_that_was_clipped_gives_no_false_hu(source, out, tmp_path):
    masks = phantom()
    hu = scan(masks)
    hu[30:33, 21:30, 10:17] += 400  # the larger lesion is calcified
    for name, values in (("whole", hu), ("windowed", hu.clip(-160, 110))):
        write(source / name, masks)
        save(source / name / "ct.nii.gz", values, AFFINE)
    liver(source, out, review=False)
    whole, windowed = np.reshape([row["mean_hu"] for row in table(out / "lesions.csv")], (2, 2))
    assert (whole.astype(float) == pytest.approx([460, 60], abs=10), list(windowed)) == (True, ["", ""])
    prepare(source / "whole", tmp_path / "prepared", spacing="native", intensity="abdomen_soft_tissue")
    (case,) = liver(tmp_path / "prepared", tmp_path / "again", review=False)
    means = [row["mean_hu"] for row in case.records["execution"]["lesions"]]
    assert means == [None, pytest.approx(float(whole[1]), abs=0.3)]


@pytest.mark.parametrize("liver_mask", ["covers its vessels", "has holes for them", "takes in the cava"])
def test_the_cava_does_not_count_in_a_vessels_range(source, out, liver_mask):
    x, y, z = np.indices((64, 64, 70))
    organ, cava = (x - 32) ** 2 + (y - 28) ** 2 + (z - 35) ** 2 <= 22**2, (x - 32) ** 2 + (y - 56) ** 2 <= 5**2
    vein = (np.abs(x - 32) <= 1) & (np.abs(z - 35) <= 1) & (y >= 20) & (y < 56)
    given = {"covers": organ, "has": organ & ~vein, "takes": organ | vein | cava}[liver_mask.split()[0]]
    write(source / "a", {"liver": given, "hepatic": vein | cava}, np.diag([3.0, 3, 3, 1]))
    summary = measured(source, out, review=False)[1]["measurements"]
    assert summary["hepatic_ml"] > 100
    assert summary["hepatic_in_liver_ml"] == pytest.approx((vein & organ).sum() * 0.027, rel=0.05)
    assert "hepatic" not in summary["review"]


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(("shift", "contact"), [(2, "contact"), (3, "touching"), (7, "apart")])
def test_separation_along_each_axis(source, out, axis, shift, contact):
    tumor = np.zeros((14, 14, 14), bool)
    tumor[1:4, 1:4, 1:4] = True
    write(source / "a", {"tumor": tumor, "vessel": np.roll(tumor, shift, axis)}, affine(STEPS["rotated"]))
    measured(source, out)
    (row,) = table(out / "lesions.csv")
    assert float(row["vessel_distance_mm"]) == pytest.approx((shift - 2) * ANISOTROPIC[axis, axis], abs=1e-3)
    assert (row["vessel_contact"], row["portal_distance_mm"]) == (contact, "")


@pytest.mark.parametrize("empty", ["liver", "tumor", "portal", "liver tumor portal hepatic"])
def test_an_empty_mask_is_measured_as_nothing(source, out, empty):
    write(source / "a", {name: mask & (name not in empty) for name, mask in phantom().items()})
    summary = measured(source, out)[1]["measurements"]
    assert all(summary[f"{name}_ml"] == 0 for name in empty.split())
    assert summary["lesions"] == (0 if "tumor" in empty else 2)
    assert (summary["portal_distance_mm"] is None) == (empty != "liver")


def test_a_missing_tumour_mask_is_not_zero_lesions(source, out):
    write(source / "a", {"liver": phantom()["liver"]})
    measured(source, out)
    assert "lesions" not in table(out / "cases.csv")[0]
    assert (out / "lesions.csv").read_text().startswith("case,lesion,volume_ml,diameter_mm,portal_distance_mm,hepatic")


def test_unusual_sizes_are_marked(source, out):
    write(source / "small", phantom())
    write(source / "usual", phantom(), np.diag([3.0, 3, 4, 1]))
    liver(source, out)
    small, usual = table(out / "cases.csv")
    assert "liver_ml is outside 500 to 2500" in small["review"]
    assert "1 of 2 lesions" in small["review"]
    assert usual["review"] == ""
    assert [row["review"] for row in table(out / "lesions.csv")] == ["", "volume_ml is outside 0.1 to 500", "", ""]


def test_more_lesions_than_a_byte_can_number(source, out):
    tumor = np.zeros((20, 20, 8), np.uint8)
    tumor[::2, ::2, ::2] = 255
    save(source / "a" / "tumor.nii.gz", tumor)
    case, _ = measured(source, out, min_lesion_voxels=1, review=False)
    assert np.unique(case.layer("lesions")[:]).tolist() == list(range(401))


@needs_shared
def test_real_lesions(out):
    path = SHARED / "masks" / "msd_liver_tumour" / "liver_13.nii.gz"
    image = nib.load(path)
    labels, steps = np.asanyarray(image.dataobj), image.affine[:3, :3]
    summary = measured(path, out, labels="portal=1,tumor=2")[1]["measurements"]
    expected = list(brute_force({"tumor": labels == 2, "portal": labels == 1, "hepatic": labels == 1}, steps))
    assert_equal_rows(
        table(out / "lesions.csv"), [{k: v for k, v in r.items() if "hepatic" not in k} for r in expected]
    )
    assert summary["tumor_ml"] == pytest.approx(1380 * 12 / 1000)


def test_speckled_lesions_within_a_shell_on_a_tilted_scan(source, out):
    radii = np.linalg.norm(np.indices((48, 48, 48)).T - 23.5, axis=-1)
    tumour = (radii < 18) & (np.random.default_rng(0).random(radii.shape) < 0.33)
    write(source / "a", {"tumor": tumour, "portal": (radii > 20) & (radii < 23)}, affine(STEPS["sheared"]))
    rows = measured(source, out, review=False)[1]["lesions"]
    labels = ndimage.label(tumour)[0]
    tree = KDTree(np.argwhere((radii > 20) & (radii < 23)) @ STEPS["sheared"].T)
    pieces = [np.argwhere(labels == n + 1) for n in np.flatnonzero(np.bincount(labels[tumour])[1:] >= 10)]
    expected = sorted(tree.query(piece @ STEPS["sheared"].T)[0].min() for piece in pieces)
    assert rows[0]["voxels"] > 1000
    assert sorted(row["portal_distance_mm"] for row in rows) == pytest.approx(expected, abs=1e-3)


def test_speckle_gets_no_links(source, out):
    write(source / "a", {"vessel": np.random.default_rng(0).random((90, 90, 90)) < 0.05})
    summary = measured(source, out)[1]["measurements"]
    assert summary["vessel_mended_ml"] == summary["vessel_ml"]
    assert "vessel is speckle" in summary["review"]
