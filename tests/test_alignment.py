"""Registration in memory: accuracy, reach, and the same result every time."""

import numpy as np
import pytest
import SimpleITK as sitk
from anatomy import error_mm, image_of, moved, patient, rigid
from ctprep.engine.register.poses import motion
from ctprep.engine.register.pyramids import COARSE, Pair
from ctprep.engine.register.rigid.alignment import align
from ctprep.engine.register.rigid.outlines import OUTLINE_WINDOW_HU, _both_ways, align_outlines
from ctprep.kernels.backend.device import get_device
from ctprep.kernels.backend.threads import get_threads, set_threads
from ctprep.storage.grid import Grid
from ctprep.storage.volume import Volume


def volume(image):
    steps = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return Volume(sitk.GetArrayFromImage(image), Grid.of(image.GetSize()[::-1], steps[:, ::-1], image.GetOrigin()))


def pair_of(*scans):
    return Pair.of(*(scan if isinstance(scan, Volume) else volume(scan) for scan in scans), get_device("cpu"))


def miss(found, truth, image):
    assert found.converged
    return error_mm(sitk.AffineTransform(found.pose[:3, :3].ravel().tolist(), found.pose[:3, 3].tolist()), truth, image)


@pytest.mark.parametrize("metric", ["mi", "correlation"])
@pytest.mark.parametrize("seed", range(4))
def test_a_known_pose_is_found_to_a_tenth_of_a_voxel(seed, metric):
    rng, (fixed, _) = np.random.default_rng(seed), patient(seed % 2)
    truth = rigid(fixed, rng.uniform(-10, 10, 3), rng.uniform(-20, 20, 3))
    assert miss(align(pair_of(fixed, moved(fixed, truth, 10, seed)), metric), truth, fixed) < 0.3


@pytest.mark.parametrize("seed", range(12))
def test_far_origins_large_turns_noise_and_a_cut_field_of_view(seed):
    rng, (fixed, _) = np.random.default_rng(seed), patient()
    truth = rigid(fixed, rng.uniform(-25, 25, 3), rng.uniform(-2000, 2000, 3))
    moving, kept = moved(fixed, truth, 30, seed), [slice(None)] * 3
    third = fixed.GetSize()[seed % 3] // 3
    kept[seed % 3] = slice(third, None) if seed % 2 else slice(-third)
    assert miss(align(pair_of(fixed, moving[tuple(kept)])), truth, fixed) < 0.5


@pytest.mark.parametrize("degrees", [(0, 0, 180), (0, 0, 85), (180, 0, 0), (45, 0, 5)])
def test_a_header_with_the_wrong_orientation(degrees):
    fixed, _ = patient()
    truth = rigid(fixed, degrees, (5, -8, 3))
    assert miss(align(pair_of(fixed, moved(fixed, truth, 10))), truth, fixed) < 0.5


@pytest.mark.parametrize("part", [np.s_[:, :, 30:], np.s_[20:55, 20:55, 10:30]], ids=["short overlap", "small field"])
def test_scans_that_share_only_a_part(part):
    fixed, _ = patient()
    truth = rigid(fixed, (3, -2, 4), (310, 4, -697))
    assert miss(align(pair_of(fixed[:, :, :42], moved(fixed, truth, 10)[part])), truth, fixed) < 1


def test_mutual_information_holds_when_contrast_reorders_the_tissues():
    fixed, _ = patient()
    enhanced = np.interp(
        sitk.GetArrayFromImage(fixed), [-1000, -100, 30, 70, 160, 600], [-1000, -100, 250, 120, 40, 600]
    )
    truth = rigid(fixed, (4, 6, -7), (9, -12, 15))
    assert miss(align(pair_of(fixed, moved(image_of(enhanced.astype(np.float32)), truth, 10))), truth, fixed) < 0.5


def test_uneven_slices_are_placed_where_they_lie():
    fixed, _ = patient()
    truth = rigid(fixed, (4, 6, -7), (9, -12, 15))
    whole, kept = volume(moved(fixed, truth)), [*range(25), *range(25, 56, 2)]
    uneven = Volume(whole.array[kept], Grid.of((len(kept), 76, 100), whole.grid.steps, whole.grid.origin, kept))
    assert miss(align(pair_of(fixed, uneven)), truth, fixed) < 0.4


def test_the_pose_has_the_same_bits_on_any_number_of_threads():
    fixed, _ = patient()
    moving, threads, poses = moved(fixed, rigid(fixed, (20, 6, -17), (40, -12, 45)), 20), get_threads(), set()
    try:
        for count in (1, 2, 3):
            set_threads(count)
            poses.add(align(pair_of(fixed, moving)).pose.tobytes())
    finally:
        set_threads(threads)
    assert len(poses) == 1


def test_another_patient_is_placed_by_the_organs_that_both_have():
    (fixed, _), (other, _) = patient(), patient(1, width=0.9)
    truth = rigid(fixed, (0, 0, 0), (210, -95, 515))
    pair = pair_of(fixed, moved(other, truth, 10)[:, :, 12:]).narrowed(OUTLINE_WINDOW_HU)
    assert miss(align_outlines(pair), truth, fixed) < 12


def test_the_gradient_of_both_directions_is_that_of_their_value():
    pair = pair_of(patient()[0], patient(1)[0]).narrowed(OUTLINE_WINDOW_HU)
    pose = motion(np.array([0.04, -0.06, 0.05, 9, -7, 12]), np.array([0, 0, 400.0]))
    there = pair.sample(COARSE, pose, 20_000, 0, "either").points
    back = pair.reversed().sample(COARSE, np.linalg.inv(pose), 20_000, 0, "either").points
    sizes = np.array([1e-3] * 3 + [0.1] * 3)

    def value(step):
        return _both_ways(pair, there, back, pose @ motion(step, there.centre)).value[0]

    changes = [(value(step) - value(-step)) / 2 for step in np.diag(sizes)]
    np.testing.assert_allclose(_both_ways(pair, there, back, pose).gradient[0] * sizes, changes, rtol=0.03, atol=1e-5)
